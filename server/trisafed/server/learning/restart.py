"""Adaptive restart: noticing that the server's step overshoots.

Momentum and whitening narrow the range of learning rates at which a run is stable. Beyond it, each
round's change turns back on the last steps, and grows.
"""

import math
from dataclasses import dataclass

import numpy as np

from trisafed.common.layout import Array

_OPPOSED = -0.6  # the cosine with the momentum. Sound runs swing too, but seldom so far.
_GROWN = 2.5  # times the usual norm, from which any opposition counts
_MEMORY = 0.8
_BACK_OFF, _RECOVERY = 0.7, 0.02
_SAMPLED_VALUES = 2**16


@dataclass
class Restart:
    boldness: float = 1  # the share of its momentum and its whitening that the step uses
    usual_norm: float = 0

    def is_due(self, gradient: Array, momentum: Array) -> bool:
        stride = len(gradient) // _SAMPLED_VALUES | 1
        g, m = (array[::stride].astype(np.float64) for array in (gradient, momentum))
        along, norm = float((g * m).sum()), math.sqrt((g * g).sum())
        usual = self.usual_norm or norm
        is_opposed = along < _OPPOSED * norm * math.sqrt((m * m).sum())
        if is_opposed or (along < 0 and norm > _GROWN * usual):
            self.boldness *= _BACK_OFF
            return True
        self.boldness += _RECOVERY * (1 - self.boldness)
        self.usual_norm = _MEMORY * usual + (1 - _MEMORY) * norm
        return False
