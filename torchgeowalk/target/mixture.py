"""Gaussian mixtures fitted to walkers: a proposal between modes, and a reference for normalising."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.numerics import HUGE, TINY
from torchgeowalk.target.motion import tamed

SHRINKAGE, LEAST_SHRINKAGE = 0.8, 1e-9  # towards the diagonal: with too few positions for a full matrix, and otherwise
MOST_DENSE_DIMS = 2048  # beyond which one factorisation would take seconds, and no run has the draws to fit it


def _times(rows: Tensor, root: Tensor) -> Tensor:
    return rows * root if root.shape[-2] == 1 else rows @ root.mT


@dataclass(frozen=True, eq=False)
class Mixture:
    """For each problem, ``k`` Gaussians in the offsets from their centres."""

    parametrization: Parametrization
    #: ``(problems, k, size)``, lower triangular ``(problems, k, dim, dim)`` and its inverse, and ``(problems, k)``.
    #: A diagonal root is one row.
    centers: Tensor
    roots: Tensor
    inverse_roots: Tensor
    log_weights: Tensor

    @staticmethod
    def fit(parametrization: Parametrization, q: Tensor) -> "Mixture":
        """One Gaussian for each problem's positions ``(problems, n, size)``."""
        centers = parametrization.center(q)
        offsets = tamed(parametrization.offset(centers, q))
        n, dim = offsets.shape[-2:]
        if dim > MOST_DENSE_DIMS:
            scales = (offsets.square().mean(-2, keepdim=True).sqrt() + TINY).unsqueeze(1).to(q.dtype)
            return Mixture(parametrization, centers, scales, 1 / scales, q.new_zeros(len(q), 1))
        covariance = offsets.mT @ offsets / n
        variances = covariance.diagonal(dim1=-2, dim2=-1)
        lean = LEAST_SHRINKAGE if n > 4 * dim else SHRINKAGE
        covariance = (1 - lean) * covariance + torch.diag_embed(lean * variances + TINY**2)
        roots = torch.linalg.cholesky((1 + 1 / dim) * covariance).unsqueeze(1)
        inverse = torch.linalg.solve_triangular(roots, linalg.eye(roots), upper=False)
        return Mixture(parametrization, centers, roots.to(q.dtype), inverse.to(q.dtype), q.new_zeros(len(q), 1))

    @staticmethod
    def of_rows(parametrization: Parametrization, centers: Tensor, rows: Tensor, log_weights: Tensor) -> "Mixture":
        """One problem's, in the dtype of ``centers (k, size)``. ``rows`` holds a deviation in each row, or is one."""
        if rows.shape[1] == 1:
            roots, inverses = rows.abs(), 1 / rows.abs()
        else:
            upper = torch.linalg.qr(rows, mode="r")[1]
            roots = (upper * upper.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-1)).mT
            inverses = torch.linalg.solve_triangular(roots, linalg.eye(roots), upper=False)
        parts = (part.to(centers.dtype)[None] for part in (centers, roots, inverses, log_weights))
        return Mixture(parametrization, *parts)

    def merged(self, chosen: Tensor, log_weights: Tensor) -> "Mixture":
        """One problem's mixture, of the ``chosen`` problems' Gaussians."""
        parts = (part[chosen].transpose(0, 1) for part in (self.centers, self.roots, self.inverse_roots))
        return Mixture(self.parametrization, *parts, log_weights.unsqueeze(0))  # type: ignore[call-arg]

    def blended(self, other: "Mixture") -> "Mixture":
        """Half of each."""
        names = "centers", "roots", "inverse_roots", "log_weights"
        both = {name: torch.cat([getattr(self, name), getattr(other, name)], 1) for name in names}
        return Mixture(self.parametrization, **both | {"log_weights": both["log_weights"] - math.log(2)})

    def mirrored(self) -> "Mixture":
        """With each Gaussian at ``-center`` too."""
        return self.blended(replace(self, centers=-self.centers))

    def scaled(self, factor: Tensor) -> "Mixture":
        """``factor`` is ``(problems,)``."""
        factor = factor.view(-1, 1, 1, 1)
        return replace(self, roots=self.roots * factor, inverse_roots=self.inverse_roots / factor)

    def log_density(self, q: Tensor) -> Tensor:
        """Against ``dq``, at positions ``(problems, ..., size)``."""
        return self.log_parts(q).logsumexp(1).view(q.shape[:-1])

    def log_parts(self, q: Tensor) -> Tensor:
        """Each Gaussian's term of that, ``(problems, k, positions)``."""
        offsets = self.parametrization.offset(self.centers.unsqueeze(2), q.flatten(1, -2).unsqueeze(1))
        scales = self.roots[..., 0, :] if self.roots.shape[-2] == 1 else self.roots.diagonal(dim1=-2, dim2=-1)
        heights = self.log_weights - scales.log().sum(-1)
        squares = _times(offsets, self.inverse_roots).square().sum(-1) + self.parametrization.dim * math.log(
            2 * math.pi
        )
        parts = heights.unsqueeze(-1) - 0.5 * squares - self.parametrization.log_jacobian(offsets)
        return parts.nan_to_num(-HUGE, -HUGE, -HUGE)

    def draw(self, z: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Positions from noise ``(problems, ..., dim)``, and a mask without those that wrapped around."""
        pick = (uniform.flatten(1).unsqueeze(-1) > self.log_weights.exp().cumsum(-1)[:, None, :-1]).sum(-1)
        q, direct = self.around(pick, z.flatten(1, -2))
        return q.view(*uniform.shape, -1), direct.view(uniform.shape)

    def around(self, pick: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """``draw`` from the Gaussians ``pick (problems, n)``, with noise ``(problems, n, dim)``."""
        offsets = _times(z.unsqueeze(1), self.roots).take_along_dim(pick[:, None, :, None], 1)[:, 0]
        q = self.parametrization.move(self.centers.take_along_dim(pick.unsqueeze(-1), 1), offsets)
        return q, (torch.zeros_like(q[..., 0]) + self.parametrization.log_jacobian(offsets)) > -math.inf
