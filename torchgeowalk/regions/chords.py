"""Where geodesics leave half-spaces."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import TINY


def line_chord(slack: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The times around 0 with ``t * rate <= slack`` for every constraint on the last axis."""
    pace = rate / slack.clamp_min(TINY)
    return 1 / pace.amin(-1).clamp_max(-TINY), 1 / pace.amax(-1).clamp_min(TINY)


def circle_chord(along: Tensor, across: Tensor, limit: Tensor, speed: Tensor) -> tuple[Tensor, Tensor]:
    """The times around 0 with ``along * cos(speed t) + across / speed * sin(speed t) <= limit``, on the last axis."""
    across = across / speed
    amplitude = torch.hypot(along, across)
    peak = torch.atan2(across, along).remainder(2 * math.pi)
    half = (limit / amplitude).clamp(-1, 1).acos()  # the arc outside is peak ± half
    meets = amplitude > limit
    low = torch.where(meets, peak + half - 2 * math.pi, -math.inf).clamp_max(0) / speed
    high = torch.where(meets, peak - half, math.inf).clamp_min(0) / speed
    return low.amax(-1), high.amin(-1)
