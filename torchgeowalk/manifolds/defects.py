"""How far a manifold's ``geodesic`` is from being one, for ``from_geoopt`` and ``gw.testing`` alike."""

import torch
from torch import Tensor

from torchgeowalk.functions import directional_derivative
from torchgeowalk.manifolds.base import Manifold

_CLAMPING = 1e-6  # geoopt's formulas clamp at 1e-7 even in float64
_SPLIT = 0.375  # where a geodesic is cut in two: exact in binary, and off the middle, where errors could cancel


def tolerance(dtype: torch.dtype) -> float:
    """The largest defect that counts as rounding."""
    return max(torch.finfo(dtype).eps ** 0.5, _CLAMPING)


def gap(a: Tensor, b: Tensor | float) -> float:
    """The largest difference, relative to the largest entry if that exceeds 1. NaN counts as infinite."""
    error = (a - b).abs().max() / a.abs().max().clamp_min(1)
    return float(error.detach().nan_to_num(torch.inf, torch.inf))


def point_gap(manifold: Manifold, x: Tensor, y: Tensor) -> float:
    return gap(manifold.features(x), manifold.features(y))


def geodesic_defects(manifold: Manifold, x: Tensor, v: Tensor, across: Tensor, length: float) -> dict[str, float]:
    """The error in each property, along geodesics of this length. ``v`` and ``across`` are unit vectors at ``x``."""

    def follow(start: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
        y, w = manifold.geodesic(start, length * velocity, length)
        return y, w / length

    y, w = follow(x, v)
    back, reversed_velocity = follow(y, -w)
    middle, part = follow(x, _SPLIT * v)
    defects = {
        "unit speed": gap(manifold.norm(y, w), 1),
        "reversal": max(point_gap(manifold, x, back), gap(v, -reversed_velocity)),
        "composition": point_gap(manifold, y, follow(middle, part * (1 / _SPLIT - 1))[0]),
    }
    if manifold.exact:
        along, sideways = (exp_derivative(manifold, x, length * v, u)[1] for u in (v, across))
        defects["velocity"] = gap(w, along)
        # The one-parameter subgroups of a Lie group have all the other properties, whatever the metric.
        defects["Gauss's lemma"] = gap(manifold.inner(x, v, across), manifold.inner(y, w, sideways))
    return defects


def exp_derivative(manifold: Manifold, x: Tensor, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """The end of the geodesic, and how it moves as ``v`` moves along ``u``."""

    def end(flat: Tensor) -> Tensor:
        return manifold.flatten(manifold.expmap(x, manifold.unflatten(flat)))

    y, change = map(manifold.unflatten, directional_derivative(end, manifold.flatten(v), manifold.flatten(u)))
    return y, manifold.proju(y, change) if manifold.quotient else change


def unit_vectors(manifold: Manifold, x: Tensor, z: Tensor) -> Tensor:
    v = manifold.gaussian(x, z)
    return v / manifold.norm(x, v, keepdim=True)
