"""A geoopt manifold of which nothing is known but its methods."""

import math

import torch
from torch import Tensor

from torchgeowalk._geoopt import geoopt
from torchgeowalk.functions import directional_derivative, value_and_gradient
from torchgeowalk.manifolds import defects, linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.randomness import Randomness

_PROBES = 32
_LENGTHS = [0.25, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 1024.0]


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
        self.whitens = False
        device = point.device if point is not None else source.device or torch.device("cpu")
        with torch.no_grad():
            try:
                self._examine(Randomness(0, torch.float64, device), point)
            except RuntimeError:  # it multiplies by float32 matrices of its own
                self._examine(Randomness(0, torch.float32, device), point)

    def __repr__(self) -> str:
        return f"from_geoopt({type(self.source).__name__}, {self.shape})"

    def _examine(self, random: Randomness, point: Tensor | None) -> None:
        self.start = self._mildest_point(random) if point is None else self.cast(point, random.dtype, random.device)
        x = self.start.expand(_PROBES, *self.shape)
        for _ in range(4):
            x = self._retract(x, 0.3 * defects.unit_vectors(self, x, random.normal(_PROBES, self.size)))
        spanning = self.flatten(self._spanning_vectors(x[:2])[1])
        self.dim = int(torch.linalg.matrix_rank(spanning, rtol=1e-5).max())
        z = random.normal(2, _PROBES, self.size)
        v, across = (defects.unit_vectors(self, x, part) for part in z)
        self.cannot_sample = self._test_expmap(x, v, across)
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
        z = random.normal(2 * _PROBES, self.size) * 10 ** (2 * random.uniform(2 * _PROBES, 1) - 1.5)
        x = self.unflatten(torch.cat([z[:_PROBES], z[_PROBES:].abs()]))
        if self.is_complex and self.ndim == 2:
            x = torch.cat([x, x + 1j * torch.eye(*self.shape, dtype=x.dtype, device=x.device)])
        x = self.projx(x)
        v = self.gaussian(x, random.normal(self.size).expand(len(x), -1))
        stretch = (self.norm(x, v) / linalg.norm(self.flatten(v)).squeeze(-1)).log().abs().nan_to_num(math.inf)
        for point in x[stretch.argsort()]:
            if point.isfinite().all() and self.source.check_point_on_manifold(point, atol=1e-4, rtol=1e-4):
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
            if travelled < 1.1 * before:  # geodesics are coming back, so longer ones would only lose digits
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

    def _whiten(self, x: Tensor, z: Tensor) -> Tensor:
        """``z`` times the inverse root of the spanning vectors' Gram matrix, on its range."""
        if not self.whitens:
            return z
        copies, vectors = self._spanning_vectors(x.detach())
        flat = self.flatten(vectors)
        lowered = value_and_gradient(lambda u: 0.5 * self.inner(copies, self.unflatten(u)), flat)[1]
        values, axes = torch.linalg.eigh((flat @ lowered.mT).nan_to_num(0, 0, 0))
        values, axes = values[..., None, -self.dim :], axes[..., -self.dim :]
        return ((z.unsqueeze(-2) @ axes * values.rsqrt()) @ axes.mT).squeeze(-2)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return self.proju(x, self.unflatten(self._whiten(x, z)))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        flat = self.flatten(gradient)  # proju is linear, but need not be its own adjoint
        pulled = value_and_gradient(lambda z: self.flatten(self.proju(x, self.unflatten(z))) * flat, flat)[1]
        return self._whiten(x, pulled)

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

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.cast(self.start, dtype, device)
