"""Converted manifolds that follow a curvature or a scale, which an optimizer or ``load_state_dict`` may change."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import _compat, checks
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.euclidean import Euclidean
from torchgeowalk.manifolds.hyperbolic import Hyperbolic
from torchgeowalk.manifolds.isometric import Coordinates, Isometric, Length, Stereographic
from torchgeowalk.manifolds.momentum import Momentum
from torchgeowalk.manifolds.sphere import Sphere


class Conversion:
    """How one number of a geoopt manifold decides ours. ``latest`` is ours at the last reading of that number."""

    attribute = "k"
    #: Whether the source's own maps are right for an optimizer's steps.
    steps_well = False

    def __init__(self, source: Any, shape: tuple[int, ...]) -> None:
        self.source, self.shape = source, shape
        self.versions, self.value = self._versions(), self.checked(self.number())
        self.latest = Fixed(self)

    def number(self) -> Tensor:
        return getattr(self.source, self.attribute)

    def checked(self, number: Tensor) -> float:
        return checks.positive(self.attribute, number)

    def base(self) -> Manifold:
        raise NotImplementedError

    def label(self, base: Manifold) -> str:
        raise NotImplementedError

    def isometry(self, number: Length) -> tuple[Coordinates, Length]:
        """The coordinates and the scale."""
        raise NotImplementedError

    def _versions(self) -> list[tuple[int, int]] | None:
        """What tells, without waiting for a device, that the number has not changed. ``None`` says to read it."""
        tensors = [*self.source.parameters(recurse=False), *self.source.buffers(recurse=False)]
        if any(tensor.is_cpu or tensor.requires_grad or tensor.is_inference() for tensor in tensors):
            return None
        return [(id(tensor), _compat.version(tensor)) for tensor in tensors]

    def outdated(self) -> bool:
        versions = self._versions()
        if versions is None or versions != self.versions:
            self.value, self.versions = self.checked(self.number()), versions
        return self.value != self.latest.value

    def current(self) -> "Fixed":
        if not torch.compiler.is_compiling() and self.outdated():
            self.latest = Fixed(self)
        return self.latest


class FromStereographic(Conversion):
    steps_well = True

    def checked(self, number: Tensor) -> float:
        return checks.number("the curvature k", number)

    def base(self) -> Manifold:
        if self.value == 0:
            return Euclidean(*self.shape)
        return (Sphere if self.value > 0 else Hyperbolic)(self.shape[0] + 1)

    def label(self, base: Manifold) -> str:
        return f"from_geoopt({type(self.source).__name__}(k={self.value:g}), {self.shape})"

    def isometry(self, number: Length) -> tuple[Coordinates, Length]:
        if self.value == 0:
            return Coordinates(), 2.0  # geoopt's conformal factor at k = 0
        radius = (number * math.copysign(1, self.value)) ** -0.5
        return Stereographic(radius, math.copysign(1, self.value)), radius


class FromLorentz(Conversion):
    def base(self) -> Manifold:
        return Hyperbolic(*self.shape)

    def label(self, base: Manifold) -> str:
        return repr(base) if self.value == 1 else f"from_geoopt(Lorentz(k={self.value:g}), {self.shape})"

    def isometry(self, number: Length) -> tuple[Coordinates, Length]:
        radius = number**0.5
        return Coordinates(radius), radius


class FromScaled(Conversion):
    """geoopt's ``Scaled`` multiplies ``dist`` but not ``inner``. The metric here is the one that gives its ``dist``."""

    attribute = "scale"

    def __init__(self, source: Any, unscaled: Manifold) -> None:
        self.unscaled = unscaled
        super().__init__(source, unscaled.shape)

    def base(self) -> Manifold:
        return self.unscaled.current()

    def label(self, base: Manifold) -> str:
        return f"from_geoopt(Scaled({base}, {self.value:g}), {self.shape})"

    def isometry(self, number: Length) -> tuple[Coordinates, Length]:
        return Coordinates(), number

    def outdated(self) -> bool:
        return super().outdated() or self.latest.base.current() is not self.latest.base


class Fixed(Isometric):
    """The manifold at one value of the number. Runs and optimizers step on this."""

    def __init__(self, conversion: Conversion) -> None:
        base = conversion.base()
        coordinates, scale = conversion.isometry(conversion.value)
        super().__init__(conversion.label(base), base, conversion.shape, coordinates, float(scale), conversion.source)
        self.conversion, self.value = conversion, conversion.value

    def current(self) -> Manifold:
        return self.conversion.current()

    def momentum(self) -> Momentum:
        return Momentum(self, self.conversion.source) if self.conversion.steps_well else super().momentum()


def _of_current(name: str) -> Any:
    return property(lambda self: getattr(self.conversion.current(), name))


def _through_zero(name: str) -> Any:
    """Our method, but geoopt's where a learnable curvature is 0: flat space has no derivative in it, and that has."""

    def method(self: "Following", *arguments: Any, **options: Any) -> Tensor:
        if self.conversion.current().value != 0 or not self.conversion.number().requires_grad:
            return getattr(Isometric, name)(self, *arguments, **options)
        theirs = getattr(self.conversion.source, name)
        if name != "inner":
            return theirs(*arguments, **options)
        return self._kept(theirs(*arguments, keepdim=True).squeeze(-1), options.get("keepdim", False))

    return method


class Following(Isometric):
    """The manifold at whatever value the number has now. Its methods are differentiable in that number."""

    label, coordinates, scale, log_scale = map(_of_current, ("label", "coordinates", "scale", "log_scale"))
    log_volume, curvature, antipodal = map(_of_current, ("log_volume", "curvature", "antipodal"))
    longest_step, reach, injectivity_radius = map(_of_current, ("longest_step", "reach", "injectivity_radius"))
    dist, inner, expmap, logmap, transp = map(_through_zero, ("dist", "inner", "expmap", "logmap", "transp"))

    def __init__(self, conversion: Conversion) -> None:
        Manifold.__init__(self)
        self.conversion, self.sources = conversion, (conversion.source,)
        for fact in ("shape", "dim", "is_complex", "exact", "cannot_sample", "quotient", "has_distance", "factors"):
            setattr(self, fact, getattr(conversion.latest, fact))

    @property
    def base(self) -> Manifold:  # type: ignore[override]
        return getattr(self.conversion, "unscaled", None) or self.conversion.current().base

    def current(self) -> Manifold:
        return self.conversion.current()

    def _isometry(self, like: Tensor) -> tuple[Coordinates, Length]:
        fixed, number = self.conversion.current(), self.conversion.number()
        if torch.compiler.is_compiling() or number.requires_grad:
            return self.conversion.isometry(number.reshape(()).to(like.real.dtype).to(like.device))
        return fixed.coordinates, fixed.scale
