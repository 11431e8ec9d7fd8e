import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import FreeParametrization, Parametrization

_ROUNDING = 8  # times eps, of the terms of a Minkowski product


def _complete(space: Tensor) -> Tensor:
    return torch.cat([(1 + (space * space).sum(-1, keepdim=True)).sqrt(), space], -1)


def _tangent(x: Tensor, u: Tensor) -> Tensor:
    """The tangent vector with the space components of ``u``."""
    return torch.cat([(x[..., 1:] * u[..., 1:]).sum(-1, keepdim=True) / x[..., :1], u[..., 1:]], -1)


def _half_chord(x: Tensor, y: Tensor) -> Tensor:
    """A vector of length sinh(distance / 2), from the points' places in the Poincaré ball."""
    a, b = 1 + x[..., :1], 1 + y[..., :1]
    return (x[..., 1:] / a - y[..., 1:] / b) * (0.5 * (a * b).sqrt())


class Hyperbolic(Manifold, geoopt.Lorentz):
    """The hyperboloid ``(n,)`` of curvature -1, time first, so that ``Hyperbolic(3)`` is H².

    Points are those of ``geoopt.Lorentz()``. Its formulas subtract terms of size exp(2r) at radius r, and fail near r =
    8 in float32. These work in an orthonormal frame instead, and lose only a factor exp(r).

    Args:
        n: The length of a point, at least 2.

    Example:
        >>> Hyperbolic(2).dist(torch.tensor([1.0, 0]), torch.tensor([math.cosh(2), math.sinh(2)]))
        tensor(2.)

    References:
        Nickel and Kiela (2018), Learning continuous hierarchies in the Lorentz model of hyperbolic geometry, ICML.
    """

    has_distance = has_reference = True
    log_volume = injectivity_radius = math.inf
    reach = 4.0  # going out and coming back magnifies rounding by exp(2 * length)
    norm, dist2 = geoopt.Manifold.norm, geoopt.Manifold.dist2  # not Lorentz's, which cancel far out
    transp_follow_expmap, __scaling__ = geoopt.Manifold.transp_follow_expmap, geoopt.Manifold.__scaling__

    def __init__(self, n: int) -> None:
        geoopt.Manifold.__init__(self)  # Lorentz would make k a parameter, which would tie runs to its dtype and device
        n = checks.count("n, the length of a point,", n, 2)
        self.shape, self.dim = (n,), n - 1
        self.curvature = (-1.0, -1.0) if n > 2 else (0.0, 0.0)
        self.longest_step = 3 / math.sqrt(self.dim)

    @property
    def k(self) -> Tensor:
        """For the methods that are inherited, such as ``expmap0``."""
        return torch.ones((), device="cpu")

    @property
    def noise_size(self) -> int:
        return self.dim

    @property
    def free_size(self) -> int:
        return self.dim

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        along = (x[..., 1:] * z).sum(-1, keepdim=True)
        return torch.cat([along, torch.addcmul(z, x[..., 1:], along / (1 + x[..., :1]))], -1)

    def _coordinates(self, x: Tensor, v: Tensor) -> Tensor:
        """The inverse of ``gaussian``."""
        time, space = x[..., :1], x[..., 1:]
        c = v[..., 1:] - space * (v[..., :1] / (1 + time))
        # That cancels along the radius, where v's time component has the digits that were lost.
        return c + space * ((v[..., :1] - (space * c).sum(-1, keepdim=True)) / (time * time))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        along = gradient[..., :1] + (x[..., 1:] * gradient[..., 1:]).sum(-1, keepdim=True) / (1 + x[..., :1])
        return gradient[..., 1:] + along * x[..., 1:]

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        c = self._coordinates(x, u)
        return (c * (c if v is None else self._coordinates(x, v))).sum(-1, keepdim=keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.gaussian(x, self.components(x, u))

    def projx(self, x: Tensor) -> Tensor:
        return _complete(x[..., 1:])

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The projection that is orthogonal in the Minkowski product."""
        terms = x * u
        normal = terms[..., 1:].sum(-1, keepdim=True) - terms[..., :1]
        # Far out, rounding alone makes a tangent vector's normal part large. Taking that away would ruin the vector.
        rounding = normal.abs() <= _ROUNDING * torch.finfo(terms.dtype).eps * terms.abs().sum(-1, keepdim=True)
        return _tangent(x, u + x * (normal - torch.where(rounding, normal.detach(), 0)))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        c = self._coordinates(x, v)
        speed, square = linalg.norm(c), linalg.dot(c, c)
        sinhc = speed.sinh() / speed
        cosh = 1 + 2 * square * ((0.5 * speed).sinh() / speed) ** 2  # in this form it has a second derivative at 0
        y = _complete(x[..., 1:] * cosh + v[..., 1:] * sinhc)
        return y, _tangent(y, v * cosh + x * (sinhc * square))

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        speed = linalg.norm(c)
        length, space = speed.clamp_max(self.reach), x[..., 1:]
        scale = length.sinh() / speed
        along = (space * c).sum(-1, keepdim=True) / (1 + x[..., :1])
        return _complete(torch.addcmul(c * scale, space, length.cosh() + along * scale)), 0.0

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(2 * linalg.norm(_half_chord(x, y)).asinh().squeeze(-1), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        chord = _half_chord(x, y)
        distance, square = 2 * linalg.norm(chord).asinh(), linalg.dot(chord, chord)
        return _tangent(x, (y - x - 2 * square * x) * linalg.arc_ratio(-square, distance / distance.sinh()))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the geodesic from ``x`` to ``y``."""
        distance = self.dist(x, y, keepdim=True)
        along = self.inner(x, self.logmap(x, y), v, keepdim=True) * ((distance / 2).tanh() / distance)
        return _tangent(y, v + along * (x + y))

    def free_scales(self) -> list[float]:
        return [3 / math.sqrt(self.dim)] * self.dim

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        sinh = linalg.norm(x[..., 1:])
        ratio = sinh.asinh() / sinh
        return x[..., 1:] * ratio, (1 - self.dim) * ratio.log().squeeze(-1)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        radius = linalg.norm(free)
        return _complete(free * (radius.sinh() / radius))

    def features(self, x: Tensor) -> Tensor:
        return self.free(x)[0]

    def parametrization(self) -> Parametrization:
        return FreeParametrization(self)
