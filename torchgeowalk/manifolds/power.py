from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.composite import Composite, check_factors
from torchgeowalk.manifolds.momentum import Momentum
from torchgeowalk.manifolds.parametrization import Parametrization, Pull
from torchgeowalk.randomness import Randomness


def _total(values: Tensor | float, copies: int) -> Tensor | float:
    return values.sum(-1) if isinstance(values, Tensor) else values * copies


class Power(Composite):
    """``k`` points of one manifold, as ``(k, *manifold.shape)``. Squared distances add.

    Args:
        manifold: One of ours. Convert a geoopt one with ``from_geoopt``.
        k: The number of points.

    Example:
        >>> from torchgeowalk import Sphere
        >>> Power(Sphere(3), 100).dim
        200
    """

    def __init__(self, manifold: Manifold, k: int) -> None:
        super().__init__()
        self.k = self.factors = checks.count("k", k)
        check_factors(manifold)
        self._combine((manifold,), self.k)
        self.flat = manifold.flat
        self.base, self.shape, self.is_complex = manifold, (self.k, *manifold.shape), manifold.is_complex

    def __repr__(self) -> str:
        return f"Power({self.base}, {self.k})"

    def current(self) -> Manifold:
        base = self.base.current()
        return self if base is self.base else Power(base, self.k)

    def _split(self, z: Tensor) -> Tensor:
        return z.reshape(*z.shape[:-1], self.k, z.shape[-1] // self.k)

    def accept(self, name: str, x: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, name)
        return self.base.accept(name, x)

    def projx(self, x: Tensor) -> Tensor:
        return self.base.projx(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.proju(x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.egrad2rgrad(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.expmap(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.retr(x, u)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.base.retr_transp(x, u, v)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.logmap(x, y)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.base.transp(x, y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self._kept(self.base.inner(x, u, v).sum(-1), keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        return self.base.component_inner(x, u, v)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(linalg.norm(self.base.dist(x, y)).squeeze(-1), keepdim)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return self.base.gaussian(x, self._split(z))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self.base.components(x, gradient).flatten(-2)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return self.base.geodesic(x, v, bound)

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        y, w, log_jacobian = self.base.flow(x, v)
        return y, w, _total(log_jacobian, self.k)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        y, log_jacobian = self.base.walk(x, self._split(c))
        return y, _total(log_jacobian, self.k)

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        return self.base.retract(x, self._split(c))

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor | None:
        return self.base.interpolate(x, y, t.unsqueeze(-1))

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        return self.base.distortion(x.movedim(-self.ndim, 0), error.movedim(-self.ndim, 0)).amax(0)

    def uniform(self, z: Tensor) -> Tensor:
        return self.base.uniform(self._split(z))

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.base.base_point(dtype, device).expand(self.shape)

    def features(self, x: Tensor) -> Tensor:
        return self.base.features(x).flatten(-2)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return self.base.regauge(x, self._split(z))

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        free, log_density = self.base.free(x)
        return free.flatten(-2), _total(log_density, self.k)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        return self.base.assemble(self._split(free), self._split(z))

    def momentum(self) -> Momentum:
        return self.base.momentum()

    def parametrization(self) -> Parametrization | None:
        parametrization = self.base.parametrization()
        return parametrization and _PowerParametrization(self, parametrization)


class _PowerParametrization(Parametrization):
    def __init__(self, power: Power, base: Parametrization) -> None:
        super().__init__(power, power.k * base.size, power.k * base.dim)
        self.power, self.base, self.k, self.preferred, self.variant = power, base, power.k, base.preferred, base.variant

    @property
    def unbounded(self) -> list[bool]:
        return self.base.unbounded * self.k

    def _split(self, q: Tensor) -> Tensor:
        return torch.unflatten(q, -1, (self.k, -1))

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.base.lift(x, random).flatten(-2)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        x, energy = self.base.lower(self._split(q))
        return x, _total(energy, self.k)

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        x, energy, pull = self.base.linearize(self._split(q))
        return x, _total(energy, self.k), lambda slope: pull(slope).flatten(-2)

    def best_variant(self, x: Tensor, single: bool) -> Any:
        return self.base.best_variant(x.flatten(0, 1), single)

    def gaussian_variant(self, x: Tensor) -> Any:
        if self.power.quotient or self.power.base.ndim > 1:  # one chart, or one order of columns, must suit all
            return self.best_variant(x, True)
        widest = int(self._split(self.power.flatten(x)).var(0).sum(-1).argmax())
        return self.base.gaussian_variant(x[:, widest])

    def with_variant(self, variant: Any) -> Parametrization:
        return _PowerParametrization(self.power, self.base.with_variant(variant))

    def move(self, q: Tensor, c: Tensor) -> Tensor:
        return self.base.move(self._split(q), self._split(c)).flatten(-2)

    def glide(self, q: Tensor, c: Tensor) -> Tensor:
        return self.base.glide(self._split(q), self._split(c)).flatten(-2)

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        return self.base.offset(self._split(start), self._split(q)).flatten(-2)

    def log_jacobian(self, c: Tensor) -> Tensor | float:
        return _total(self.base.log_jacobian(self._split(c)), self.k)

    def components(self, q: Tensor, gradient: Tensor) -> Tensor:
        return self.base.components(self._split(q), self._split(gradient)).flatten(-2)

    def center(self, q: Tensor) -> Tensor:
        return self.base.center(self._split(q).transpose(-2, -3)).transpose(-2, -3).flatten(-2)
