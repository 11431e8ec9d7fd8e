import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.momentum import FrameMomentum, Momentum
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.manifolds.stiefel import frame_geodesic, frame_step, frame_walk
from torchgeowalk.manifolds.subspace_parametrization import SubspaceParametrization

MIXING_STEP = 1.3  # in each principal angle: a step that leaves a subspace near uniform


def projector_entries(x: Tensor) -> Tensor:
    """Some entries of ``x @ xᴴ``, in O(np): its diagonal, two bands and its row sums."""
    bands = [x, x.roll(1, -2), x.roll(2, -2), x.sum(-2, keepdim=True)]
    return torch.cat([(x * band.conj()).sum(-1) for band in bands], -1)


class Grassmann(Manifold):
    """Subspaces of Rⁿ, as orthonormal bases ``(n, p)``. Distance is the 2-norm of the principal angles.

    A function or a region must not depend on the basis: write it with the projector ``x @ x.mT``.

    Args:
        n: The dimension of the whole space.
        p: That of a subspace, less than ``n``.

    Example:
        >>> Grassmann(3, 2).dist(torch.eye(3)[:, :2], torch.eye(3)[:, 1:])
        tensor(1.5708)

    References:
        Edelman, Arias and Smith (1998), The geometry of algorithms with orthogonality constraints, SIAM J. Matrix Anal.
        Appl. 20(2).
    """

    quotient = has_distance = True
    injectivity_radius = math.pi / 2

    def __init__(self, n: int, p: int) -> None:
        super().__init__()
        p = checks.count("p", p)
        n = checks.count("n, which must exceed p,", n, p + 1)
        self.shape, self.dim = (n, p), p * (n - p)
        rank = min(p, n - p)
        self.log_volume = sum(linalg.log_sphere_area(n - i) - linalg.log_sphere_area(i + 1) for i in range(p))
        self.curvature = (0.0, 2.0) if rank > 1 else (float(n > 2), float(n > 2))
        self.longest_step = MIXING_STEP * math.sqrt(rank / self.dim)
        self.reach = math.pi * math.sqrt(rank)

    def projx(self, x: Tensor) -> Tensor:
        return spectral.polar(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x @ (x.mT @ u)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        y, w = frame_geodesic(x, v, bound, turns=False)
        return y, self.proju(y, w)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        return frame_walk(self, x, c, turns=False), 0.0

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        return linalg.orthonormalize(x + frame_step(self, x, c))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        sines, cosines = torch.linalg.svdvals(self.proju(x, y - x)), torch.linalg.svdvals(x.mT @ y)
        return self._kept(linalg.norm(torch.atan2(sines, cosines.flip(-1))).squeeze(-1), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        aligned = y @ spectral.polar(y.mT @ x)
        # The eigenvalues of this symmetric matrix are sin²(θ / 2) <= 1 / 2, and θ / sin θ is a power series in those.
        square = (aligned - x).mT @ (aligned - x) / 4
        ratio = linalg.eye(square)
        for k in range(math.ceil(-math.log2(torch.finfo(x.dtype).eps)), 0, -1):
            ratio = linalg.eye(square) + square @ ratio * (k / (k + 0.5))
        return self.proju(x, aligned - x) @ ratio

    def uniform(self, z: Tensor) -> Tensor:
        return linalg.haar(self.unflatten(z))[0]

    def features(self, x: Tensor) -> Tensor:
        return projector_entries(x)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return x @ linalg.haar(self.unflatten(z)[..., : self.shape[1], :])[0]

    def momentum(self) -> Momentum:
        return FrameMomentum(self)

    def parametrization(self) -> Parametrization:
        return SubspaceParametrization(self, *self.shape)
