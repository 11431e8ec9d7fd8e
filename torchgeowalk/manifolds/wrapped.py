"""A geoopt manifold of which nothing is known but its methods."""

import math

import torch
from torch import Tensor

from torchgeowalk._geoopt import geoopt
from torchgeowalk.functions import directional_derivative, value_and_gradient
from torchgeowalk.manifolds import defects, linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.user_functions import first_that_works
from torchgeowalk.randomness import Randomness

_PROBES = 32  # points at which expmap is tested
_LENGTHS = [0.25, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 1024.0]  # of the geodesics that test it
_SCATTER = 0.3  # the length of the four steps that spread the probes
_RANK_TOLERANCE = 1e-5  # above the rounding of float32
_START_SCALES = (0.03, 3.0)  # the sizes of the vectors that are projected in search of a point
_MEMBERSHIP = 1e-4  # geoopt's own tolerance, at its loosest
_GROWTH = 1.1  # a longer geodesic that ends less than this much further away is coming back


class Wrapped(Manifold):
    """The tangent Gaussian comes from ``inner`` and ``proju``, and the velocity from differentiating ``expmap``.

    ``expmap`` is tested on construction. If it is not the geodesic of the metric up to length 1, ``cannot_sample``
    says why and steps follow ``retr``. Otherwise ``reach`` is a length up to which it passed.
    """

    def __init__(self, source: geoopt.Manifold, shape: tuple[int, ...], point: Tensor | None = None) -> None:
        super().__init__()
        self.source, self.shape = source, shape
        siegel = isinstance(source, geoopt.manifolds.siegel.siegel.SiegelManifold)
        self.is_complex = siegel or (point is not None and point.is_complex())
        device = point.device if point is not None else source.device or torch.get_default_device()
        with torch.no_grad():  # the source may hold tensors of its own, of either precision and on any device
            first_that_works(lambda dtype, place: self._examine(Randomness(0, dtype, place), point), device)

    def __repr__(self) -> str:
        return f"from_geoopt({type(self.source).__name__}, {self.shape})"

    def _examine(self, random: Randomness, point: Tensor | None) -> None:
        self.whitens = False
        self.start = self._mildest_point(random) if point is None else self.cast(point, random.dtype, random.device)
        x = self.start.expand(_PROBES, *self.shape)
        for _ in range(4):
            x = self._retract(x, _SCATTER * defects.unit_vectors(self, x, random.normal(_PROBES, self.size)))
        spanning = self.flatten(self._spanning_vectors(x[:2])[1])
        self.dim = int(torch.linalg.matrix_rank(spanning, rtol=_RANK_TOLERANCE).max())
        z = random.normal(2, _PROBES, self.size)
        v, across = (defects.unit_vectors(self, x, part) for part in z)
        self.cannot_sample = self._test_expmap(x, v, across)
        if not self.cannot_sample and defects.gap(v, self.proju(x, v)) > defects.tolerance(random.dtype):
            self.cannot_sample = f"the proju of {self} moves tangent vectors, so a walk on it would be biased"
        self.exact = self.cannot_sample is None
        # With an induced metric, projecting is isotropic already. Minimising needs no isotropy.
        projected = self.gaussian(x, z[0])
        slack = defects.gap(self.inner(x, projected, across), (z[0] * self.flatten(across)).sum(-1))
        self.whitens = self.exact and slack > defects.tolerance(random.dtype)
        try:
            self.has_distance = bool(self.dist(x, x.roll(1, 0)).isfinite().all())
        except NotImplementedError:
            self.has_distance = False

    def _mildest_point(self, random: Randomness) -> Tensor:
        """Of some projected points, that at which the metric is most like the coordinates': one far from any edge."""
        low, high = _START_SCALES
        z = random.normal(2 * _PROBES, self.size) * low * (high / low) ** random.uniform(2 * _PROBES, 1)
        x = self.unflatten(torch.cat([z[:_PROBES], z[_PROBES:].abs()]))
        if self.is_complex and self.ndim == 2:
            x = torch.cat([x, x + 1j * torch.eye(*self.shape, dtype=x.dtype, device=x.device)])
        x = self.projx(x)
        v = self.gaussian(x, random.normal(self.size).expand(len(x), -1))
        stretch = (self.norm(x, v) / linalg.norm(self.flatten(v)).squeeze(-1)).log().abs().nan_to_num(math.inf)
        for point in x[stretch.argsort()]:
            if point.isfinite().all() and self.source.check_point_on_manifold(
                point, atol=_MEMBERSHIP, rtol=_MEMBERSHIP
            ):
                return point
        raise ValueError(f"projx found no point of {self}. Give one, as in gw.from_geoopt(manifold, shape, point).")

    def _test_expmap(self, x: Tensor, v: Tensor, across: Tensor) -> str | None:
        self.cannot_sample, self.exact = None, True
        reach = travelled = 0.0
        for length in _LENGTHS:
            try:
                errors = defects.geodesic_defects(self, x, v, across, length)
                failures = [f"{name} by {e:.1g}" for name, e in errors.items() if e > defects.tolerance(v.real.dtype)]
                problem = failures and f"is not a geodesic of its metric (it misses {', '.join(failures)})"
            except NotImplementedError:
                problem = "is not implemented"
            except RuntimeError as error:
                problem = f"cannot be differentiated ({error})"
            if problem:
                break
            reach, before = length, travelled
            travelled = float(linalg.norm(self.flatten(self.expmap(x, length * v) - x)).mean())
            if travelled < _GROWTH * before:  # longer ones would only lose digits
                break
        if reach < 1:
            return f"the expmap of {type(self.source).__name__} {problem}, so a walk on it would be biased"
        self.reach, self.longest_step = reach, reach / (2 * math.sqrt(self.dim))
        return None

    def _call(self, method: str, x: Tensor, *others: Tensor) -> Tensor:
        # Copies, since some of geoopt's methods write to their arguments.
        result = getattr(self.source, method)(*[part.clone() for part in torch.broadcast_tensors(x, *others)])
        return result.to(x.dtype)

    def projx(self, x: Tensor) -> Tensor:
        return self._call("projx", x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._call("proju", x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._call("egrad2rgrad", x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        # Many an expmap divides by the length of u, and so has no derivative at zero.
        still = self.per_point((self.flatten(u) == 0).all(-1))
        start, velocity = torch.where(still, x.detach(), x), torch.where(still, 0, u)
        return torch.where(still, x + u, self._call("retr" if self.cannot_sample else "expmap", start, velocity))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._call("retr", x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._call("logmap", x, y)

    def _scalars(self, values: Tensor, x: Tensor, keepdim: bool) -> Tensor:
        return self._kept(values.real.reshape(x.shape[: x.ndim - self.ndim]).to(x.real.dtype), keepdim)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        x, u, v = torch.broadcast_tensors(x, u, u if v is None else v)
        return self._scalars(self.source.inner(x, u, v, keepdim=True), x, keepdim)  # without it, some give (B, B)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        x, y = torch.broadcast_tensors(x, y)
        return self._scalars(self.source.dist(x, y), x, keepdim)

    def _spanning_vectors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of each point ``(..., size, *shape)``, and the projection of a coordinate axis at each."""
        flat = self.flatten(x)
        copies, axes = map(self.unflatten, torch.broadcast_tensors(flat.unsqueeze(-2), linalg.eye(flat)))
        return copies, self.proju(copies, axes)

    def _factor(self, x: Tensor) -> Tensor:
        """The Cholesky factor of a metric on all vectors: the manifold's on their tangent part, plus any on the rest.

        A Gaussian that is isotropic in that metric projects to an isotropic tangent vector.
        """
        copies, vectors = self._spanning_vectors(x.detach())
        flat = self.flatten(vectors)
        lowered = value_and_gradient(lambda u: 0.5 * self.inner(copies, self.unflatten(u)), flat)[1]
        gram = flat @ lowered.mT
        if self.dim < self.size:
            rest = linalg.eye(flat) - flat
            rest = rest @ rest.mT
            gram = gram + rest * (linalg.norm(gram.flatten(-2)) / linalg.norm(rest.flatten(-2))).unsqueeze(-1)
        return linalg.cholesky(gram)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        if self.whitens:
            z = torch.linalg.solve_triangular(self._factor(x).mT, z.unsqueeze(-1), upper=True).squeeze(-1)
        return self.proju(x, self.unflatten(z))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        flat = self.flatten(gradient)  # proju is linear, but need not be its own adjoint
        pulled = value_and_gradient(lambda z: self.flatten(self.proju(x, self.unflatten(z))) * flat, flat)[1]
        if self.whitens:
            return torch.linalg.solve_triangular(self._factor(x), pulled.unsqueeze(-1), upper=False).squeeze(-1)
        return pulled

    def _finite(self, values: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(self.per_point(self.flatten(values).isfinite().all(-1)), values, otherwise)

    def _retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self._finite(self.retr(x, self._finite(v, torch.zeros_like(v))), x)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        if self.cannot_sample:
            return self._retract(x, v), v
        flat = self.flatten(v)
        end = directional_derivative(lambda u: self.flatten(self.expmap(x, self.unflatten(u))), flat, flat)
        y, w = map(self.unflatten, end)
        return self.projx(y), w

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        v = self.gaussian(x, c)
        if self.cannot_sample:
            return self._retract(x, v), 0.0
        return self.projx(self.expmap(x, self.time_in_reach(x, v) * v)), 0.0

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        """The error in a geodesic's speed. An ``expmap`` that passed near the start may clip where the walkers are."""
        if self.cannot_sample:
            return super().distortion(x, error)
        y, w = self.geodesic(x, defects.unit_vectors(self, x, self.flatten(error).sign()), 1.0)
        return (self.norm(y, w) - 1).abs()

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        start = self.cast(self.start, dtype, device)
        return self.projx(start).detach() if self.learnable() else start
