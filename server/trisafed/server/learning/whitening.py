"""Evening out a round's change, so that its weak directions learn as fast as its strong ones.

A layer's change is mostly a few strong directions, in which clients overshoot and disagree. They
limit the step, while the many weak ones crawl. Here the strongest keeps its size, as under FedAvg,
and each other is raised towards it. Only ratios count, so the problem's scale does not.
"""

from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from trisafed.common.layout import Array, Group
from trisafed.server.learning.cores import spread

_ROWS = 128  # whitened together. The work for each value grows with this, and the gain hardly does.
_FAINT = (1e-5, 1e-4)  # of the strongest eigenvalue. Below these, a direction is mere rounding.

_blas = cache(ThreadpoolController)


def whiten(group: Group, change: Array, max_gain: float) -> None:
    """In place, for each tensor of two or more dimensions but the head.

    There, an output that changes little may be in small units, and not weak.
    """
    blocks: list[Array] = []
    for slot in group.slots:
        spec = slot.tensor
        if len(spec.shape) > 1 and spec.values and not slot.is_head:
            matrix = change[slot.offset : slot.offset + spec.values].reshape(spec.shape[0], -1)
            wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
            blocks += np.array_split(wide, -(-len(wide) // _ROWS)) if len(wide) > 1 else ()
    # BLAS's own threads go on spinning, and their number would change the last bit.
    with _blas().limit(limits=1, user_api="blas"):
        spread(lambda block: _whiten_block(block, max_gain), blocks, group)


def _whiten_block(block: Array, max_gain: float) -> None:
    if not (largest := max(block.max(), -block.min())) >= np.finfo(block.dtype).tiny:
        return
    rows = np.flatnonzero(block.any(axis=1))
    unit = block[rows] / largest  # squares of the values themselves may overflow or vanish
    strengths, directions = np.linalg.eigh(unit @ unit.T)
    shares, floor = strengths / strengths[-1], max_gain**-2
    if len(rows) > 1 and shares[-2] > _FAINT[0]:
        gains = np.sqrt((1 + floor) / (np.maximum(shares, 0) + floor))
        gains = 1 + (gains - 1) * np.interp(shares, _FAINT, (0, 1)).astype(gains.dtype)
        whitened = (directions * (largest * gains)) @ directions.T @ unit
        whitened *= unit != 0  # whatever no client changed stays bit-identical
        block[rows] = whitened
