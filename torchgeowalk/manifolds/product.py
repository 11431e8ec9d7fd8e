from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.composite import Composite, check_factors
from torchgeowalk.manifolds.isometric import Coordinates, Isometric
from torchgeowalk.manifolds.parametrization import Parametrization, Pull
from torchgeowalk.randomness import Randomness


class _RealPairs(Coordinates):
    """A complex manifold's points as real vectors, which is all that geoopt's product can hold."""

    def __init__(self, manifold: Manifold) -> None:
        self.up, self.down = manifold.unflatten, manifold.flatten  # type: ignore[method-assign, assignment]

    def pull(self, y: Tensor, gradient: Tensor) -> Tensor:
        return self.up(gradient)


def _real(part: Manifold) -> Manifold:
    if not part.is_complex:
        return part
    view = Isometric(repr(part), part, (part.size,), _RealPairs(part), 1.0, part)
    view.is_complex = False
    return view


class Product(geoopt.ProductManifold, Composite):
    """One point of each factor, in one flat real tensor laid out as in ``geoopt.ProductManifold``.

    ``pack`` and ``unpack`` convert between ``(..., size)`` and a tensor for each factor. A complex factor is stored as
    pairs of real and imaginary parts; ``unpack`` gives it back as complex. Squared distances add.

    With named factors, functions and regions get a dict of batched tensors, and ``init``, ``points`` and a minimum's
    ``point`` are dicts too.

    Args:
        manifolds: The factors. Convert a geoopt one with ``from_geoopt``.
        named: Or the factors by name, as in ``Product(axis=Sphere(3), shift=Euclidean(3))``.

    Example:
        >>> from torchgeowalk import Euclidean, SpecialOrthogonal
        >>> pose = Product(SpecialOrthogonal(3), Euclidean(3))
        >>> rotation, shift = pose.unpack(pose.pack(torch.eye(3), torch.zeros(3)))
        >>> rotation.shape, shift.shape
        (torch.Size([3, 3]), torch.Size([3]))
    """

    name = "Product"
    random, origin, _check_shape = Manifold.random, Manifold.origin, Manifold._check_shape
    dist2 = geoopt.Manifold.dist2

    def __init__(self, /, *manifolds: Manifold, **named: Manifold) -> None:
        if manifolds and named:
            raise ValueError(f"Name all of a Product's factors or none; got {len(manifolds)} beside {list(named)}.")
        manifolds = manifolds or tuple(named.values())
        if not manifolds:
            raise ValueError("Product needs at least one manifold.")
        check_factors(*manifolds)
        super().__init__(*[(view, view.shape) for view in map(_real, manifolds)])
        self.name, self.names = type(self).__name__, tuple(named)
        self._combine(manifolds, 1)
        self.flat = all(part.flat for part in manifolds)
        self.sizes = [part.size for part in manifolds]
        self.shape = (sum(self.sizes),)

    def __repr__(self) -> str:
        labels = [f"{name}=" for name in self.names] or [""] * len(self.parts)
        return f"Product({', '.join(label + repr(part) for label, part in zip(labels, self.parts, strict=True))})"

    def current(self) -> Manifold:
        parts = tuple(part.current() for part in self.parts)
        if parts == self.parts:
            return self
        return Product(**dict(zip(self.names, parts, strict=True))) if self.names else Product(*parts)

    @property
    def noise_sizes(self) -> list[int]:
        return [part.noise_size for part in self.parts]

    @property
    def uniform_sizes(self) -> list[int]:
        return [part.uniform_size for part in self.parts]

    def unpack(self, x: Tensor) -> tuple[Tensor, ...]:
        """The factors of points ``(..., size)``, each with its own shape."""
        return tuple(part.unflatten(flat) for part, flat in zip(self.parts, x.split(self.sizes, -1), strict=True))

    def pack(self, *points: Any) -> Tensor:
        """One point, or a batch of them, from each factor's. Batch axes broadcast."""
        if len(points) != len(self.parts):
            raise ValueError(f"pack needs one tensor for each of the {len(self.parts)} factors, got {len(points)}.")
        like = next((point for point in points if checks.stated(point) is not None), torch.zeros(()))
        flats = []
        for index, (part, point) in enumerate(zip(self.parts, points, strict=True)):
            point = point if isinstance(point, Tensor) else checks.tensor(f"factor {index}", point)
            part._assert_check_shape(point.shape, f"factor {index}")
            flats.append(part.flatten(part.cast(point, like.dtype.to_real(), like.device)))
        leading = torch.broadcast_shapes(*(flat.shape[:-1] for flat in flats))
        return torch.cat([flat.expand(*leading, -1) for flat in flats], -1)

    unpack_tensor, pack_point = unpack, pack

    def _join(self, points: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.flatten(point) for part, point in zip(self.parts, points, strict=True)], -1)

    def _each(self, method: str, *points: Tensor, extra: Sequence[Any] | None = None) -> list[Any]:
        """Call a method of every factor on its share of the points, and its item of ``extra``."""
        columns = [self.unpack(point) for point in points] + ([] if extra is None else [extra])
        return [getattr(part, method)(*row) for part, *row in zip(self.parts, *columns, strict=True)]

    def accept(self, name: str, x: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, name)
        return self._join([part.accept(name, point) for part, point in zip(self.parts, self.unpack(x), strict=True)])

    def projx(self, x: Tensor) -> Tensor:
        return self._join(self._each("projx", x))  # geoopt's takes a view, which fails on a transposed factor

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self._kept(torch.stack(self._each("inner", x, u, u if v is None else v)).sum(0), keepdim)

    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        """Each factor's own product, so that Adam scales the factors separately."""
        values = zip(
            self.parts, self._each("component_inner", x, u, u if v is None else v), self.unpack(u), strict=True
        )
        return self._join([(value * (1 + 1j) if p.is_complex else value).expand_as(like) for p, value, like in values])

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(linalg.norm(torch.stack(self._each("dist", x, y), -1)).squeeze(-1), keepdim)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return self._join(self._each("gaussian", x, extra=z.split(self.noise_sizes, -1)))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        return torch.cat(self._each("components", x, gradient), -1)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        points, velocities = zip(*self._each("geodesic", x, v, extra=[bound] * len(self.parts)), strict=True)
        return self._join(points), self._join(velocities)

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        points, velocities, log_jacobians = zip(*self._each("flow", x, v), strict=True)
        return self._join(points), self._join(velocities), sum(log_jacobians)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.unrestricted:
            return super().walk(x, c)
        points, log_jacobians = zip(*self._each("walk", x, extra=c.split(self.noise_sizes, -1)), strict=True)
        return self._join(points), sum(log_jacobians)

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        if self.unrestricted:
            return super().retract(x, c)
        return self._join(self._each("retract", x, extra=c.split(self.noise_sizes, -1)))

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor | None:
        points = self._each("interpolate", x, y, extra=[t] * len(self.parts))
        return None if any(point is None for point in points) else self._join(points)

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        return torch.stack(self._each("distortion", x, error)).amax(0)

    def uniform(self, z: Tensor) -> Tensor:
        return self._join(self._each("uniform", extra=z.split(self.uniform_sizes, -1)))

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._join([part.base_point(dtype, device) for part in self.parts])

    def features(self, x: Tensor) -> Tensor:
        return torch.cat(self._each("features", x), -1)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return self._join(self._each("regauge", x, extra=z.split(self.uniform_sizes, -1)))

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        coordinates, log_densities = zip(*self._each("free", x), strict=True)
        return torch.cat(coordinates, -1), sum(log_densities)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        shares = zip(
            self.parts, free.split([p.free_size for p in self.parts], -1), z.split(self.uniform_sizes, -1), strict=True
        )
        return self._join([part.assemble(coordinates, noise) for part, coordinates, noise in shares])

    def parametrization(self) -> Parametrization | None:
        found = [own for own in [part.parametrization() for part in self.parts] if own is not None]
        return _ProductParametrization(self, found) if len(found) == len(self.parts) else None


class _ProductParametrization(Parametrization):
    """Preferred even where a factor's is not, since units differ from factor to factor."""

    def __init__(self, product: Product, parts: list[Parametrization]) -> None:
        self.product, self.parts = product, parts
        self.sizes = [part.size for part in parts]
        self.dims = [part.dim for part in parts]
        self.variant = tuple(part.variant for part in parts)
        super().__init__(product, sum(self.sizes), sum(self.dims))

    @property
    def unbounded(self) -> list[bool]:
        return [flag for part in self.parts for flag in part.unbounded]

    def _each(self, method: str, *shares: Sequence[Any]) -> list[Any]:
        return [getattr(part, method)(*row) for part, *row in zip(self.parts, *shares, strict=True)]

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return torch.cat(self._each("lift", self.product.unpack(x), [random] * len(self.parts)), -1)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        points, energies = zip(*self._each("lower", q.split(self.sizes, -1)), strict=True)
        return self.product._join(points), sum(energies)

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        points, energies, pulls = zip(*self._each("linearize", q.split(self.sizes, -1)), strict=True)

        def pull(slope: Tensor) -> Tensor:
            return torch.cat([own(part) for own, part in zip(pulls, self.product.unpack(slope), strict=True)], -1)

        return self.product._join(points), sum(energies), pull

    def best_variant(self, x: Tensor, single: bool) -> Any:
        return tuple(self._each("best_variant", self.product.unpack(x), [single] * len(self.parts)))

    def with_variant(self, variant: Any) -> Parametrization:
        return _ProductParametrization(self.product, self._each("with_variant", variant))

    def move(self, q: Tensor, c: Tensor) -> Tensor:
        return torch.cat(self._each("move", q.split(self.sizes, -1), c.split(self.dims, -1)), -1)

    def glide(self, q: Tensor, c: Tensor) -> Tensor:
        return torch.cat(self._each("glide", q.split(self.sizes, -1), c.split(self.dims, -1)), -1)

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        return torch.cat(self._each("offset", start.split(self.sizes, -1), q.split(self.sizes, -1)), -1)

    def log_jacobian(self, c: Tensor) -> Tensor | float:
        return sum(self._each("log_jacobian", c.split(self.dims, -1)))

    def components(self, q: Tensor, gradient: Tensor) -> Tensor:
        return torch.cat(self._each("components", q.split(self.sizes, -1), gradient.split(self.sizes, -1)), -1)

    def center(self, q: Tensor) -> Tensor:
        return torch.cat(self._each("center", q.split(self.sizes, -1)), -1)
