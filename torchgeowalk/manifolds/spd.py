import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import FreeParametrization, Parametrization

_REACH = 2.5  # in each log eigenvalue; longer steps are too ill-conditioned to undo in float32


def _whiten(factor: Tensor, v: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, v, upper=False)
    return torch.linalg.solve_triangular(factor, half.mT, upper=False)


def _symmetric(a: Tensor) -> Tensor:
    return 0.5 * (a + a.mT)


def _limits(x: Tensor) -> tuple[float, float]:
    """The least eigenvalue of the correlation matrix that rounding cannot take to 0, and the largest log variance."""
    n, limits = x.shape[-1], torch.finfo(x.dtype)
    return 4 * min(n, 4 * math.sqrt(n)) * limits.eps, 0.5 * math.log(limits.max)  # many errors add as a random walk


def _log_size(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1).log().abs().amax(-1)


def _resolved(x: Tensor) -> Tensor:
    """``x``, and NaN where rounding could make it singular, so that no function is called there. Units cancel."""
    least, largest = _limits(x)
    definite = torch.linalg.cholesky_ex(x.detach() * (1 - least * linalg.eye(x)))[1] == 0
    return torch.where((definite & (_log_size(x.detach()) < largest))[..., None, None], x, math.nan)


class SPD(geoopt.SymmetricPositiveDefinite, Manifold):
    """Symmetric positive definite ``(n, n)`` with the affine-invariant metric tr(X⁻¹AX⁻¹B).

    Its volume is 2^(n(n - 1)/4) det(X)^(-(n + 1)/2) dX. From a log density against dX, such as the Wishart's, subtract
    ``log_density(x)``, the logarithm of that factor.

    Args:
        n: The number of rows.

    Example:
        >>> SPD(2).dist(torch.eye(2), torch.tensor([math.e**3, math.e**4]).diag()).round(decimals=3)
        tensor(5.)

    References:
        Pennec, Fillard and Ayache (2006), A Riemannian framework for tensor computing, Int. J. Computer Vision 66(1).
    """

    name = "SPD"
    has_distance = has_reference = True
    log_volume = injectivity_radius = math.inf
    expmap, _check_shape = Manifold.expmap, Manifold._check_shape
    random, origin = Manifold.random, Manifold.origin

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n = checks.count("n", n)
        self.shape, self.dim = (n, n), n * (n + 1) // 2
        self.curvature = (-0.5 if n > 1 else 0.0, 0.0)
        self.longest_step = 2 / math.sqrt(n)
        self.reach = _REACH * math.sqrt(n)

    def __repr__(self) -> str:
        return f"SPD({self.n})"

    @property
    def noise_size(self) -> int:
        return self.dim

    @property
    def free_size(self) -> int:
        return self.dim

    def _hat(self, c: Tensor) -> Tensor:
        lower = linalg.triangle(c, self.n, diagonal=True)
        return (lower + lower.mT) * self._weights(lower)

    def _weights(self, like: Tensor) -> Tensor:
        return math.sqrt(0.5) + (0.5 - math.sqrt(0.5)) * linalg.eye(like)

    def log_density(self, x: Tensor) -> Tensor:
        """Of the Riemannian volume against dX, the Lebesgue measure of the entries on and below the diagonal."""
        half_logdet = linalg.cholesky(x).diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return self.n * (self.n - 1) / 4 * math.log(2) - (self.n + 1) * half_logdet

    def projx(self, x: Tensor) -> Tensor:
        # Rebuilding a matrix that is definite already would cost its small eigenvalues their digits.
        x = _symmetric(x)
        indefinite = linalg.cholesky(x.detach()).isnan()
        distinct = linalg.eye(x).cumsum(-1).sum(-2).diag()  # eigenvalues whose gradient is finite
        return torch.where(indefinite, super().projx(torch.where(indefinite, x, distinct)), x).contiguous()

    def accept(self, name: str, x: Tensor) -> Tensor:
        accepted = super().accept(name, x)
        bad = torch.linalg.cholesky_ex(_symmetric(x.detach()))[1] != 0
        if not x.is_meta and bad.any():
            index = bad.nonzero()[0].tolist()
            raise ValueError(f"{name}{index or ''} is singular or indefinite, so not on {self}. Add to its diagonal.")
        return accepted

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        factor = linalg.cholesky(x)
        return _symmetric(factor @ self._hat(z) @ factor.mT)

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        factor = linalg.cholesky(x)
        pulled = factor.mT @ gradient @ factor
        return linalg.entries((pulled + pulled.mT) * self._weights(x), diagonal=True)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, keepdim: bool = False) -> Tensor:
        factor = linalg.cholesky(x)
        a = _whiten(factor, u)
        return (a * (a if v is None else _whiten(factor, v))).sum((-1, -2), keepdim=keepdim)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        factor = linalg.cholesky(x)
        a = _symmetric(_whiten(factor, v))
        root = factor + factor @ linalg.expm1(0.5 * a, bound / 2)
        return _symmetric(root @ root.mT), _symmetric(root @ a @ root.mT)

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        y, w, log_jacobian = super().flow(x, v)
        return _resolved(y), w, log_jacobian

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        factor = linalg.cholesky(x)
        a = self._hat(0.5 * linalg.shorten(c, self.reach))
        root = factor + linalg.matmul(factor, linalg.expm1(a, self.reach / 2))
        return _resolved(_symmetric(linalg.matmul(root, root.mT))), 0.0

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        """Also 1 within three of the walkers' standard deviations of the limits, beyond which their law is cut off."""
        least, largest = _limits(x)
        units = x.diagonal(dim1=-2, dim2=-1).rsqrt()
        lowest = torch.linalg.eigvalsh((x * units.unsqueeze(-1) * units.unsqueeze(-2)).nan_to_num(0, 0, 0))[..., 0]
        room = torch.stack([(lowest / least).clamp_min(1).log(), largest - _log_size(x)])
        return super().distortion(x, error) + (room < 3 * room.std(-1, correction=0, keepdim=True)).any(0)

    def dist(self, x: Tensor, y: Tensor, keepdim: bool = False) -> Tensor:
        # Its singular values are 2 sinh(log(λ) / 2) for the eigenvalues λ of x⁻¹y, which keeps digits near and far.
        half = torch.linalg.solve_triangular(linalg.cholesky(x), y - x, upper=False)
        change = torch.linalg.solve_triangular(linalg.cholesky(y), half.mT, upper=False)
        distance = 2 * linalg.norm((0.5 * torch.linalg.svdvals(change.nan_to_num(0, 0, 0))).asinh()).squeeze(-1)
        return self._kept(torch.where(change.isfinite().all((-1, -2)), distance, math.inf), keepdim)

    def _logarithm(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The factor L of ``x``, and the logarithm of ``L⁻¹ y L⁻ᵀ``."""
        factor = linalg.cholesky(x)
        root = torch.linalg.solve_triangular(factor, linalg.cholesky(_symmetric(y)), upper=False)
        vectors, values, _ = torch.linalg.svd(root.detach().nan_to_num(0, 0, 0))
        return factor, spectral.logarithm(root @ root.mT, 2 * values.log(), vectors)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, log = self._logarithm(x, y)
        return _symmetric(factor @ log @ factor.mT)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Parallel transport along the geodesic from ``x`` to ``y``."""
        factor, log = self._logarithm(x, y)
        root = factor @ torch.linalg.matrix_exp(0.5 * log)
        return _symmetric(root @ _whiten(factor, v) @ root.mT)

    def free_scales(self) -> list[float]:
        return [1.0] * self.n + [1 / math.sqrt(self.n)] * (self.dim - self.n)

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logarithms of the Cholesky factor's diagonal, then its other entries, each row over its diagonal."""
        factor = linalg.cholesky(x)
        diagonal = factor.diagonal(dim1=-2, dim2=-1)
        free = torch.cat([diagonal.log(), linalg.entries(factor / diagonal.unsqueeze(-1), diagonal=False)], -1)
        return free, (self.n + self.n * (self.n - 1) / 4) * math.log(2)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        lower = linalg.triangle(free[..., self.n :], self.n, diagonal=False)
        factor = (lower + linalg.eye(lower)) * free[..., : self.n].exp().unsqueeze(-1)
        return _resolved(_symmetric(factor @ factor.mT))

    def features(self, x: Tensor) -> Tensor:
        return self.free(x)[0]

    def parametrization(self) -> Parametrization:
        return FreeParametrization(self)
