import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import Parametrization, Pull
from torchgeowalk.randomness import Randomness


def combine_facts(whole: Manifold, parts: list[Manifold], copies: int = 1) -> None:
    """Give a product what follows from its factors, each of which it holds ``copies`` times."""
    for part in parts:
        if not isinstance(part, Manifold):
            raise TypeError(f"A factor must be a torchgeowalk manifold, got {part!r}. See gw.from_geoopt.")
    whole.dim = copies * sum(part.dim for part in parts)
    volumes = [part.log_volume for part in parts if part.log_volume is not None]
    if len(volumes) == len(parts) or math.inf in volumes:
        whole.log_volume = copies * sum(volumes)
    bounds = [bound for part in parts for bound in part.curvature or ()]
    if len(bounds) == 2 * len(parts):
        bounds += [0.0] * (copies * len(parts) > 1)  # planes across two factors are flat
        whole.curvature = (min(bounds), max(bounds))
    radii = [part.injectivity_radius for part in parts if part.injectivity_radius is not None]
    whole.injectivity_radius = min(radii) if len(radii) == len(parts) else None
    whole.longest_step = max(part.longest_step for part in parts)
    whole.reach = min(part.reach for part in parts)
    whole.cannot_sample = next((part.cannot_sample for part in parts if part.cannot_sample), None)
    whole.quotient = any(part.quotient for part in parts)
    for fact in ("exact", "antipodal", "has_distance"):
        setattr(whole, fact, all(getattr(part, fact) for part in parts))


def _total(values: Tensor | float, copies: int) -> Tensor | float:
    return values.sum(-1) if isinstance(values, Tensor) else values * copies


class Power(Manifold):
    """``k`` points of one manifold, as ``(k, *manifold.shape)``.

    >>> from torchgeowalk import Sphere
    >>> Power(Sphere(3), 100).dim
    200
    """

    def __init__(self, manifold: Manifold, k: int) -> None:
        super().__init__()
        self.k = self.factors = checks.count("k", k)
        combine_facts(self, [manifold], self.k)
        self.base, self.shape, self.is_complex = manifold, (self.k, *manifold.shape), manifold.is_complex

    def __repr__(self) -> str:
        return f"Power({self.base}, {self.k})"

    @property
    def noise_size(self) -> int:
        return self.k * self.base.noise_size

    @property
    def uniform_size(self) -> int:
        return self.k * self.base.uniform_size

    @property
    def free_size(self) -> int:
        return self.k * self.base.free_size

    @property
    def has_reference(self) -> bool:
        return self.base.has_reference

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

    def uniform(self, z: Tensor) -> Tensor:
        return self.base.uniform(self._split(z))

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.base.base_point(dtype, device).expand(self.shape)

    def features(self, x: Tensor) -> Tensor:
        return self.base.features(x).flatten(-2)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return self.base.regauge(x, self._split(z))

    def free_scales(self) -> list[float]:
        return self.base.free_scales() * self.k

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        free, log_density = self.base.free(x)
        return free.flatten(-2), _total(log_density, self.k)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        return self.base.assemble(self._split(free), self._split(z))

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
        return q.unflatten(-1, (self.k, -1))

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
