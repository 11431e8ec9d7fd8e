"""The space that each parameter lives in."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import Euclidean, Manifold, from_geoopt
from torchgeowalk.regions import Region

HALF_TOLERANCE = 0.02  # a few roundings of bfloat16, which cannot hold a point as closely as a manifold asks


@dataclass(frozen=True)
class Slot:
    """A parameter, its manifold, and the region that its group keeps it in."""

    parameter: Tensor
    name: str
    group: int
    manifold: Manifold
    region: Region | None
    #: Whether the parameter has neither a curved manifold nor a region.
    plain: bool = False
    #: Whether the manifold holds the transpose of ``parameter.flatten(1)``, as for a wide layer's weight.
    transposed: bool = False

    def view(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like the parameter, as the manifold lays it out. Shards are gathered from their ranks."""
        if is_sharded(tensor):
            tensor = tensor.full_tensor()  # type: ignore[attr-defined]
        if tensor.is_complex() and not self.manifold.is_complex:
            return torch.view_as_real(tensor.resolve_conj())
        if self.transposed:
            return tensor.flatten(1).mT
        return tensor if tensor.ndim == self.manifold.ndim else tensor.flatten(1)

    def unview(self, points: Tensor) -> Tensor:
        """Points ``(..., *manifold.shape)`` as values of the parameter."""
        if self.parameter.is_complex() and not self.manifold.is_complex:
            return torch.complex(points[..., 0], points[..., 1])
        leading = points.shape[: points.ndim - self.manifold.ndim]
        return (points.mT if self.transposed else points).reshape(leading + self.parameter.shape)

    def shard(self, point: Tensor) -> Tensor:
        """What ``local(parameter)`` holds when the parameter is at ``point``."""
        value, parameter = self.unview(point), self.parameter
        if not is_sharded(parameter):
            return value
        from torch.distributed.tensor import distribute_tensor

        layout = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
        return distribute_tensor(value, *layout, src_data_rank=None).to_local()

    def read(self) -> Tensor:
        """The parameter's value in working precision. It may share the parameter's memory."""
        x = self.view(self.parameter.detach())
        return x.to(working(x.dtype))

    def write(self, point: Tensor) -> None:
        local(self.parameter.detach()).copy_(self.shard(point))

    def inside(self, x: Tensor) -> Tensor:
        """Whether each point of the region's manifold in ``x`` is inside: a parameter may hold many."""
        assert self.region is not None
        return self.region.prepared(x.dtype.to_real(), x.device, None).contains(x)

    def checked(self) -> Tensor:
        """The parameter's value in working precision, with rounding error projected away, or an error."""
        x = self.read()
        if x.is_meta or self.plain:
            return x
        try:
            x = self._accepted(x)
        except ValueError as error:
            raise ValueError(f"The value of {self.name} is not on {self.manifold}. {self._remedy(x)}") from error
        if self.region is not None and not self.inside(x).all():
            raise ValueError(f"The value of {self.name} is outside its region, {self.region}. Start it inside.")
        return x

    def constrain(self) -> None:
        """Move the parameter to the nearest point of the manifold, unless it is on it."""
        x = self.read()
        if not self._is_on(x) and self._is_on(nearest := self.manifold.projx(x)):
            self.write(nearest)

    def _remedy(self, x: Tensor) -> str:
        if not x.isfinite().all():
            return "It has entries that are not finite."
        if not self._is_on(self.manifold.projx(x)):
            return (
                "It has no nearest point there, as a row of zeros has none on a sphere. Give such rows other values "
                "first. An Embedding's padding_idx row is one: mask its outputs, as it cannot stay zero."
            )
        cause = "An initialiser or a checkpoint may have overwritten it."
        if hasattr(self.parameter, "manifold"):
            return f"{cause} Project it first: p.data.copy_(p.manifold.projx(p.data))."
        return f'{cause} Build the optimizer after that, with a "manifold" in the group, which projects it.'

    def _is_on(self, x: Tensor) -> bool:
        try:
            self._accepted(x)
        except ValueError:
            return False
        return True

    def _accepted(self, x: Tensor) -> Tensor:
        if self.parameter.dtype != working(self.parameter.dtype):
            nearest = self.manifold.projx(x)
            x = nearest if x.is_meta or torch.allclose(nearest, x, HALF_TOLERANCE, HALF_TOLERANCE) else x
        return self.manifold.accept(self.name, x)


def working(dtype: torch.dtype) -> torch.dtype:
    """Geometry and state are never in half precision."""
    return torch.promote_types(dtype, torch.float32)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a ``DTensor``, as under FSDP2. Their module is slow to import, and loaded if one exists."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def slots_of(group: dict[str, Any], index: int) -> list[Slot]:
    region, manifold = group.get("region"), group.get("manifold")
    if region is not None and not isinstance(region, Region):
        raise TypeError(f"A group's region must be a gw.Region such as gw.Ball, got {region!r}.")
    if manifold is not None and not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"A group's manifold must be one such as gw.Stiefel(64, 16), got {manifold!r}.")
    names = group.get("param_names", ())
    slots = []
    for position, parameter in enumerate(group["params"]):
        name = f"parameter {position} of group {index}"
        if len(names) == len(group["params"]):
            name = f"parameter {names[position]!r}"
        # A lazy parameter joins once it has a shape. Integer and empty ones cannot be trained.
        if torch.nn.parameter.is_lazy(parameter) or not parameter.numel():
            continue
        if parameter.is_floating_point() or parameter.is_complex():
            slots.append(_slot(parameter, name, index, manifold, region))
    return slots


def _slot(parameter: Tensor, name: str, index: int, given: Any, region: Region | None) -> Slot:
    own, shape, transposed = getattr(parameter, "manifold", None), tuple(parameter.shape), False
    if own is not None and type(own) is not geoopt.Euclidean:
        manifold = from_geoopt(own, shape, None if parameter.is_meta else parameter).current()
        if given is not None and repr(from_geoopt(given, shape).current()) != repr(manifold):
            raise ValueError(f"{name} is on {manifold}, but its group's manifold is {given}. Leave out one of them.")
    elif given is not None and type(given) is not geoopt.Euclidean:
        manifold, transposed = _fitted(given, shape, name)
        if manifold.is_complex != parameter.is_complex():
            kind = "complex" if manifold.is_complex else "real"
            raise TypeError(f"The points of {manifold} are {kind}, but {name} has dtype {parameter.dtype}.")
    else:
        manifold = Euclidean(*shape, *[2] * parameter.is_complex())
    flat = type(manifold) is Euclidean
    if region is None:
        return Slot(parameter, name, index, manifold, None, flat, transposed)
    shape = shape if flat else manifold.shape
    if shape[len(shape) - region.manifold.ndim :] != region.manifold.shape:
        raise ValueError(
            f"A group's region holds each of its parameters, but {name} has shape {shape}, and the points of {region} "
            f"have shape {region.manifold.shape}. Give that parameter a group of its own."
        )
    regions = from_geoopt(region.manifold, shape).current()
    if not flat and manifold.dim != regions.dim:
        raise ValueError(f"{name} is on {manifold}, but its region is {region}. Build the region on the same manifold.")
    return Slot(parameter, name, index, regions if flat else manifold, region, False, transposed)


def _fitted(given: Any, shape: tuple[int, ...], name: str) -> tuple[Manifold, bool]:
    """A group's manifold for a parameter: of its own shape, as a matrix with a row for each output, or transposed."""
    layouts = [(shape, False)]
    if len(shape) > 1:
        outputs, inputs = shape[0], math.prod(shape[1:])
        layouts += [((outputs, inputs), False), ((inputs, outputs), True)]
    if not isinstance(given, Manifold) and len(shape) > 2:  # geoopt's manifolds have no size to decide by
        if len(shape) == 3:
            raise ValueError(
                f"{name} has shape {shape}, which may be a stack of matrices or a convolution's weight. Give its "
                f"group a manifold with a size, such as gw.Stiefel(n, p), in place of {type(given).__name__}."
            )
        layouts = layouts[1:]
    for layout, transposed in layouts:
        if len(layout) >= given.ndim and given._check_shape(layout, name)[0]:
            return from_geoopt(given, layout).current(), transposed
    raise ValueError(
        f"{name} has shape {shape}, which does not suit its group's manifold, {given}, even when flattened to a "
        "matrix or transposed. Give that parameter a group of its own."
    )
