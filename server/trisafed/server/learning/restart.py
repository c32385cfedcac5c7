"""Adaptive restart: noticing that the server's step overshoots.

Momentum and whitening narrow the range of learning rates at which a run is stable. Beyond it, each
round's change turns back on the last steps, and grows.
"""

import math
from dataclasses import dataclass

import numpy as np

from trisafed.common.layout import Array

_OPPOSED = -0.9  # the cosine with the momentum. Sound runs swing too, but seldom so far.
_GROWN = 2.5  # times the usual norm, from which any opposition counts
_MEMORY = 0.8
_FULL_CREDIT = 2  # so that a restart or two, as when other clients answer, leave no mark
_BACK_OFF, _RECOVERY = 0.7, 0.005
_SAMPLED_VALUES = 2**16


@dataclass
class Restart:
    credit: float = _FULL_CREDIT
    usual_norm: float = 0

    @property
    def boldness(self) -> float:
        """The share of its momentum and its whitening that the step uses."""
        return min(1, self.credit)

    def is_due(self, gradient: Array, momentum: Array) -> bool:
        stride = len(gradient) // _SAMPLED_VALUES | 1
        g, m = (array[::stride].astype(np.float64) for array in (gradient, momentum))
        along, norm = float((g * m).sum()), math.sqrt((g * g).sum())
        usual = self.usual_norm or norm
        is_opposed = along < _OPPOSED * norm * math.sqrt((m * m).sum())
        if is_opposed or (along < 0 and norm > _GROWN * usual):
            self.credit *= _BACK_OFF
            return True
        self.credit += _RECOVERY * (_FULL_CREDIT - self.credit)
        self.usual_norm = _MEMORY * usual + (1 - _MEMORY) * norm
        return False
