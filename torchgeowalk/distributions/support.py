"""The constraints on points and parameters."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from torchgeowalk import checks
from torchgeowalk.manifolds import Manifold, SpecialOrthogonal, Sphere
from torchgeowalk.regions import Region

_TYPING_ERROR = 1e-3  # enough for a point typed to three or four decimals
_ROUNDING = 4  # units in the last place, which in half precision are more than that


class Support(Constraint):
    """The points of a manifold, to within rounding, or those of them that are in a region."""

    def __init__(self, manifold: Manifold, region: Region | None = None, batch: int | None = None) -> None:
        self.manifold, self.region, self.batch = manifold, region, batch
        self.event_dim = manifold.ndim

    def __repr__(self) -> str:
        return f"Support({self.region or self.manifold})"

    def check(self, value: Tensor) -> Tensor:
        """Which points ``(..., *shape)`` belong. With a ``batch`` of regions, that is the last axis before a point."""
        rounding = _ROUNDING * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        x = self.manifold.cast(value.detach(), torch.promote_types(value.dtype, torch.float32).to_real(), value.device)
        on_manifold = self._error(x) <= max(_TYPING_ERROR, rounding)
        return on_manifold if self.region is None else on_manifold & self.inside(x)

    def inside(self, x: Tensor) -> Tensor:
        """Which points of the manifold are in the region."""
        leading = x.shape[: x.ndim - self.manifold.ndim]
        if self.region is None:
            return torch.ones(leading, dtype=torch.bool, device=x.device)
        leading = torch.broadcast_shapes(leading, (self.batch,) if self.batch else ())
        rows = x.expand(leading + self.manifold.shape).reshape(-1, self.batch or 1, *self.manifold.shape)
        region = self.region.prepared(x.dtype.to_real(), x.device, self.batch)
        return region.contains(rows.transpose(0, 1)).mT.reshape(leading)

    def _error(self, x: Tensor) -> Tensor:
        """Roughly how far each point is from the manifold, against its size."""
        manifold = self.manifold
        if type(manifold) is Sphere:
            return (torch.linalg.vector_norm(x, dim=-1) - 1).abs()
        if type(manifold) is SpecialOrthogonal and manifold.n == 3:  # without the SVD that its projx takes
            crossed = torch.linalg.cross(x.roll(-1, -2), x.roll(-2, -2))
            return (crossed - x).abs().amax((-1, -2)).maximum((x.square().sum((-1, -2)) / 3 - 1).abs()) / 2
        flat = manifold.flatten(x)
        with torch.autocast(x.device.type, enabled=False):
            nearest = manifold.flatten(manifold.projx(manifold.unflatten(flat.nan_to_num(0, 0, 0))))
        return (nearest - flat).abs().amax(-1) / flat.abs().amax(-1).clamp_min(1)


class Finite(Constraint):
    """Finite numbers above ``bound``, or if it is ``closed`` also the bound itself."""

    def __init__(self, bound: float = -math.inf, closed: bool = False, event_dim: int = 0) -> None:
        self.bound, self.closed, self.event_dim = bound, closed, event_dim

    def __repr__(self) -> str:
        return "finite" + ("" if self.bound == -math.inf else f" and {'>=' if self.closed else '>'} {self.bound:g}")

    def check(self, value: Tensor) -> Tensor:
        good = (value >= self.bound if self.closed else value > self.bound) & (value < math.inf)
        return good.flatten(-self.event_dim).all(-1) if self.event_dim else good


def require(name: str, value: Tensor, constraint: Any) -> None:
    """Raise an error that shows the first element outside the constraint."""
    if (good := constraint.check(value)).all():
        return
    index = (~good).nonzero()[0].tolist()
    element = value.expand(good.shape + value.shape[value.ndim - constraint.event_dim :])[tuple(index)]
    shown = f"{name}{index or ''} = {checks.show(element.to(torch.promote_types(value.dtype, torch.float32)))}"
    if not isinstance(constraint, Support):
        raise ValueError(f"{name} must be {constraint}, but {shown}.")
    if constraint.region is not None:
        raise ValueError(f"{shown} is outside {constraint.region}. For -inf there, leave validate_args out.")
    raise ValueError(
        f"{shown} is not on {constraint.manifold}. If the nearest point will do, project it first with "
        f"gw.{constraint.manifold}.projx({name})."
    )
