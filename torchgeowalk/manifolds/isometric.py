"""Our manifolds in other coordinates, as geoopt's models lay them out."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds.base import Manifold, requiring_gradients
from torchgeowalk.manifolds.linalg import Constant
from torchgeowalk.manifolds.parametrization import Parametrization, Pull
from torchgeowalk.randomness import Randomness

#: A tensor where it must carry the gradient of a learnable curvature or scale.
Length = float | Tensor


class Coordinates:
    """A map ``up`` from the user's points to ours, its inverse ``down``, and their derivatives. Here: a rescaling."""

    def __init__(self, unit: Length = 1.0) -> None:
        self.unit = unit

    def up(self, x: Tensor) -> Tensor:
        return x / self.unit

    def down(self, y: Tensor) -> Tensor:
        return y * self.unit

    def push_up(self, x: Tensor, u: Tensor) -> Tensor:
        return self.up(u)

    def push_down(self, y: Tensor, w: Tensor) -> Tensor:
        return self.down(w)

    def pull(self, y: Tensor, gradient: Tensor) -> Tensor:
        """The adjoint of ``push_down``."""
        return gradient * self.unit


class Subspace(Coordinates):
    """Vectors in the span of an orthonormal ``basis``."""

    def __init__(self, basis: Tensor) -> None:
        self.basis = Constant(basis)

    def up(self, x: Tensor) -> Tensor:
        return x @ self.basis.like(x)

    def down(self, y: Tensor) -> Tensor:
        return y @ self.basis.like(y).mT

    def pull(self, y: Tensor, gradient: Tensor) -> Tensor:
        return self.up(gradient)


class Stereographic(Coordinates):
    """The projection of a sphere (``sign`` 1) or a hyperboloid (-1) of radius ``unit``."""

    def __init__(self, unit: Length, sign: float) -> None:
        self.unit, self.sign = unit, sign

    def _factor(self, p: Tensor) -> Tensor:
        denominator = 1 + self.sign * (p * p).sum(-1, keepdim=True)
        return 2 / torch.where(denominator > 0, denominator, math.nan)

    def up(self, x: Tensor) -> Tensor:
        p = x / self.unit
        factor = self._factor(p)
        return torch.cat([factor - 1, factor * p], -1)

    def _denominator(self, y: Tensor) -> Tensor:
        time = y[..., :1]  # near the sphere's far pole, 1 + time cancels
        return torch.where(time < 0, (y[..., 1:] ** 2).sum(-1, keepdim=True) / (1 + time.abs()), 1 + time)

    def down(self, y: Tensor) -> Tensor:
        denominator = self._denominator(y)
        if self.sign < 0:  # 1 - |x|² is 2 / denominator; beyond this, x would round onto the ball's rim
            denominator = torch.where(4 * denominator * torch.finfo(y.dtype).eps < 1, denominator, math.nan)
        return self.unit * y[..., 1:] / denominator

    def push_up(self, x: Tensor, u: Tensor) -> Tensor:
        p, u = x / self.unit, u / self.unit
        factor = self._factor(p)
        slope = -self.sign * factor**2 * (p * u).sum(-1, keepdim=True)
        return torch.cat([slope, slope * p + factor * u], -1)

    def push_down(self, y: Tensor, w: Tensor) -> Tensor:
        return (self.unit * w[..., 1:] - self.down(y) * w[..., :1]) / self._denominator(y)

    def pull(self, y: Tensor, gradient: Tensor) -> Tensor:
        time = -(self.down(y) * gradient).sum(-1, keepdim=True)
        return torch.cat([time, self.unit * gradient], -1) / self._denominator(y)


class Isometric(Manifold):
    """``base``, in the given coordinates and with every distance multiplied by ``scale``.

    ``label`` is the ``repr``, and ``source`` the geoopt manifold that this stands for.
    """

    def __init__(
        self, label: str, base: Manifold, shape: tuple[int, ...], coordinates: Coordinates, scale: float, source: Any
    ) -> None:
        super().__init__()
        self.label, self.base, self.coordinates, self.scale = label, base, coordinates, scale
        self.sources: tuple[Any, ...] = (source,)  # a submodule would decide the dtype and the device of runs
        self.shape, self.dim, self.log_scale = shape, base.dim, base.dim * math.log(scale)
        for fact in ("is_complex", "exact", "cannot_sample", "quotient", "has_distance", "factors"):
            setattr(self, fact, getattr(base, fact))
        self.antipodal = base.antipodal and not isinstance(coordinates, Stereographic)
        self.longest_step, self.reach = base.longest_step * scale, base.reach * scale
        self.log_volume = None if base.log_volume is None else base.log_volume + self.log_scale
        self.curvature = base.curvature and (base.curvature[0] / scale**2, base.curvature[1] / scale**2)
        self.injectivity_radius = base.injectivity_radius and base.injectivity_radius * scale

    def __repr__(self) -> str:
        return self.label

    def learnable(self) -> list[Tensor]:
        source = self.sources[0]
        own = [*source.parameters(recurse=False), *source.buffers(recurse=False)]
        return requiring_gradients(*own, *self.base.learnable())

    def coordinate_periods(self) -> dict[int, float]:
        return self.base.coordinate_periods()

    def _isometry(self, like: Tensor) -> tuple[Coordinates, Length]:
        """The coordinates and the scale, for points of this dtype and device."""
        return self.coordinates, self.scale

    @property
    def noise_size(self) -> int:
        return self.base.noise_size

    @property
    def uniform_size(self) -> int:
        return self.base.uniform_size

    @property
    def free_size(self) -> int:
        return self.base.free_size

    @property
    def has_reference(self) -> bool:
        return self.base.has_reference

    def _up(self, x: Tensor) -> Tensor:
        return self._isometry(x)[0].up(x)

    def _down(self, y: Tensor) -> Tensor:
        return self._isometry(y)[0].down(y)

    def projx(self, x: Tensor) -> Tensor:
        return self._down(self.base.projx(self._up(x)))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        if self.dim == self.size:
            return torch.broadcast_tensors(x, u)[1]
        chart = self._isometry(x)[0]
        y = chart.up(x)
        return chart.push_down(y, self.base.proju(y, chart.push_up(x, u)))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        chart, scale = self._isometry(x)
        other = None if v is None else chart.push_up(x, v)
        return self._kept(scale**2 * self.base.inner(chart.up(x), chart.push_up(x, u), other), keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.gaussian(x, self.components(x, u))

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        chart, scale = self._isometry(x)
        y = chart.up(x)
        return chart.push_down(y, self.base.gaussian(y, z / scale))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        chart, scale = self._isometry(x)
        y = chart.up(x)
        return self.base.components(y, chart.pull(y, gradient)) / scale

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        chart = self._isometry(x)[0]
        y, w = self.base.geodesic(chart.up(x), chart.push_up(x, v), bound / self.scale)
        return chart.down(y), chart.push_down(y, w)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        chart = self._isometry(x)[0]
        return chart.down(self.base.expmap(chart.up(x), chart.push_up(x, u)))

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        chart = self._isometry(x)[0]
        y, w, log_jacobian = self.base.flow(chart.up(x), chart.push_up(x, v))
        return chart.down(y), chart.push_down(y, w), log_jacobian

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        chart, scale = self._isometry(x)
        y, log_jacobian = self.base.walk(chart.up(x), c / scale)
        return chart.down(y), log_jacobian

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        chart, scale = self._isometry(x)
        return chart.down(self.base.retract(chart.up(x), c / scale))

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor | None:
        path = self.base.interpolate(self._up(x), self._up(y), t)
        return None if path is None else self._down(path)

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        y = self._up(x)
        return self.base.distortion(y, self._up(x + error) - y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        chart, scale = self._isometry(x)
        return self._kept(scale * self.base.dist(chart.up(x), chart.up(y)), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        chart = self._isometry(x)[0]
        start = chart.up(x)
        return chart.push_down(start, self.base.logmap(start, chart.up(y)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        chart = self._isometry(x)[0]
        end = chart.up(y)
        return chart.push_down(end, self.base.transp(chart.up(x), end, chart.push_up(x, v)))

    def uniform(self, z: Tensor) -> Tensor:
        return self._down(self.base.uniform(z))

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._down(self.base.base_point(dtype, device)).detach()

    def features(self, x: Tensor) -> Tensor:
        return self.base.features(self._up(x))

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return self._down(self.base.regauge(self._up(x), z))

    def free_scales(self) -> list[float]:
        return self.base.free_scales()

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        chart, scale = self._isometry(x)
        free, log_density = self.base.free(chart.up(x))
        log_scale = self.dim * scale.log().expand(free.shape[:-1]) if isinstance(scale, Tensor) else self.log_scale
        return free, log_density + log_scale

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        return self._down(self.base.assemble(free, z))

    def parametrization(self) -> Parametrization | None:
        parametrization = self.base.parametrization()
        return parametrization and _IsometricParametrization(self, parametrization)


class _IsometricParametrization(Parametrization):
    def __init__(self, manifold: Isometric, base: Parametrization) -> None:
        super().__init__(manifold, base.size, base.dim)
        self.base, self.preferred = base, base.preferred
        for method in ("move", "glide", "offset", "log_jacobian", "components", "center"):
            setattr(self, method, getattr(base, method))

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.base.lift(self.manifold.coordinates.up(x), random)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        y, energy = self.base.lower(q)
        return self.manifold.coordinates.down(y), energy - self.manifold.log_scale

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        chart, (y, energy, pull) = self.manifold.coordinates, self.base.linearize(q)
        return chart.down(y), energy - self.manifold.log_scale, lambda slope: pull(chart.pull(y, slope))
