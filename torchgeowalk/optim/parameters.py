"""The space that each parameter lives in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import Euclidean, Manifold, from_geoopt
from torchgeowalk.regions import Region


@dataclass(frozen=True)
class Slot:
    """A parameter, its manifold, and the region that its group keeps it in."""

    parameter: Tensor
    name: str
    group: int
    manifold: Manifold
    region: Region | None

    def view(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like the parameter, as the manifold lays it out. It shares the tensor's memory."""
        if tensor.is_complex() and not self.manifold.is_complex:
            return torch.view_as_real(tensor.resolve_conj())
        return tensor

    def unview(self, points: Tensor) -> Tensor:
        """Points ``(..., *manifold.shape)`` as values of the parameter."""
        if self.parameter.is_complex() and not self.manifold.is_complex:
            return torch.complex(points[..., 0], points[..., 1])
        return points

    def inside(self, x: Tensor) -> Tensor:
        """Whether each point of the region's manifold in ``x`` is inside: a parameter may hold many."""
        assert self.region is not None
        return self.region.prepared(x.dtype.to_real(), x.device, None).contains(x)

    def checked(self) -> Tensor:
        """The parameter's value in working precision, with rounding error projected away, or an error."""
        x = self.view(self.parameter.detach())
        x = x.to(working(x.dtype))
        if x.is_meta or (type(self.manifold) is Euclidean and self.region is None):
            return x
        try:
            # Half precision cannot hold a point as closely as the manifold asks.
            coarse = torch.finfo(self.parameter.dtype).bits < 32
            near = coarse and torch.allclose(self.manifold.projx(x), x, atol=0.02, rtol=0.02)
            x = self.manifold.accept(self.name, self.manifold.projx(x) if near else x)
        except ValueError as error:
            raise ValueError(
                f"The value of {self.name} is not on {self.manifold}. An initialiser or a checkpoint may have "
                f"overwritten it. Project it first: p.data.copy_(p.manifold.projx(p.data))."
            ) from error
        if self.region is not None and not self.inside(x).all():
            raise ValueError(f"The value of {self.name} is outside its region, {self.region}. Start it inside.")
        return x


def working(dtype: torch.dtype) -> torch.dtype:
    """Geometry and state are never in half precision."""
    return torch.promote_types(dtype, torch.float32)


def slots_of(group: dict[str, Any], index: int) -> list[Slot]:
    """Read a group's manifolds once, since ``clone`` and ``functional_call`` drop them."""
    region = group.get("region")
    if region is not None and not isinstance(region, Region):
        raise TypeError(f"A group's region must be a gw.Region such as gw.Ball, got {region!r}.")
    slots = []
    for position, parameter in enumerate(group["params"]):
        name = f"parameter {position} of group {index}"
        if "param_names" in group:
            name = f"parameter {group['param_names'][position]!r}"
        # Integer and empty parameters cannot be trained, though torch lets them into a group.
        if parameter.numel() and (parameter.is_floating_point() or parameter.is_complex()):
            slots.append(Slot(parameter, name, index, _manifold_of(parameter, name, region), region))
    return slots


def _manifold_of(parameter: Tensor, name: str, region: Region | None) -> Manifold:
    own, shape = getattr(parameter, "manifold", None), tuple(parameter.shape)
    if own is None or type(own) is geoopt.Euclidean:
        manifold: Manifold = Euclidean(*shape, *[2] * parameter.is_complex())
    else:
        manifold = from_geoopt(own, shape, None if parameter.is_meta else parameter)
    if region is None:
        return manifold
    if shape[len(shape) - region.manifold.ndim :] != region.manifold.shape:
        raise ValueError(
            f"A group's region holds each of its parameters, but {name} has shape {shape}, and the points of {region} "
            f"have shape {region.manifold.shape}. Give that parameter a group of its own."
        )
    regions = from_geoopt(region.manifold, shape)
    if type(manifold) is not Euclidean and manifold.dim != regions.dim:
        raise ValueError(f"{name} is on {manifold}, but its region is {region}. Build the region on the same manifold.")
    return regions if type(manifold) is Euclidean else manifold
