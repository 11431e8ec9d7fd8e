"""Geodesics of a manifold that has only a second-order ``flow``."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold

_STEPS_PER_LENGTH = 200  # an error of 1e-6 where the curvature is near 1
_DOUBLINGS = 15  # of the number of steps, before a geodesic is given up
_AGREEMENT = 1e-6  # of two results in a row, relative to the velocity; the second is far better than that
_EXTRAPOLATIONS = 3  # Richardson's; the flow is symmetric, so each gains two orders


def _follow(manifold: Manifold, x: Tensor, v: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The end, the velocity there, and whether every step was taken."""
    v, total = v / steps, torch.zeros_like(x[..., 0])
    for _ in range(steps):
        x, v, log_jacobian = manifold.flow(x, v)
        total = total + log_jacobian
    return x, v * steps, total.isfinite().unsqueeze(-1)


def integrate(
    manifold: Manifold, x: Tensor, v: Tensor, bound: float, shortest: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """``Manifold.geodesic``. ``shortest`` removes whole periods from a difference of two points.

    A finite ``bound`` fixes the work. Without one, the steps are halved until the end no longer moves, so that units
    do not matter, and a geodesic that leaves the manifold gives NaN.
    """
    if bound < math.inf:
        return _follow(manifold, x, v, max(1, math.ceil(_STEPS_PER_LENGTH * bound)))[:2]
    eps = torch.finfo(x.dtype).eps
    tolerance = max(_AGREEMENT, math.sqrt(eps)) * linalg.norm(v)
    y, w, taken = _follow(manifold, x, v, 1)
    estimates = [torch.stack([y, w])]
    for doubling in range(1, _DOUBLINGS):
        coarse, taken_before = estimates, taken
        end, w, taken = _follow(manifold, x, v, 2**doubling)
        y = y + shortest(end - y)
        estimates = [torch.stack([y, w])]
        for order, estimate in enumerate(coarse[:_EXTRAPOLATIONS], 1):
            estimates.append(estimates[-1] + (estimates[-1] - estimate) / (4**order - 1))
        rounding = eps * 2**doubling * linalg.norm(x)
        settled = taken & taken_before & (linalg.norm(estimates[-1][0] - coarse[-1][0]) <= tolerance + rounding)
        if (settled | ~(x + v).isfinite().all(-1, keepdim=True)).all():
            break
    y = manifold.projx(estimates[-1][0])
    return torch.where(settled, y, math.nan), torch.where(settled, manifold.proju(y, estimates[-1][1]), math.nan)
