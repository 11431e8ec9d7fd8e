import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.grassmann import MIXING_STEP, projector_entries
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.manifolds.sphere import great_circle, heading
from torchgeowalk.manifolds.subspace_parametrization import SubspaceParametrization


class ComplexProjective(Manifold):
    """Lines in Cⁿ, as complex unit vectors ``(n,)`` of any phase, with the Fubini-Study distance arccos |⟨x, y⟩|.

    A function or a region must not depend on the phase.

    Args:
        n: The length of a vector, at least 2.

    Example:
        >>> round(ComplexProjective(2).volume, 4)
        3.1416

    References:
        Bengtsson and Życzkowski (2006), Geometry of Quantum States, Cambridge University Press.
    """

    is_complex = quotient = has_distance = True
    injectivity_radius = math.pi / 2

    def __init__(self, n: int) -> None:
        super().__init__()
        n = checks.count("n", n, 2)
        self.shape, self.dim = (n,), 2 * n - 2
        self.log_volume = (n - 1) * math.log(math.pi) - math.lgamma(n)
        self.curvature = (1.0 if n > 2 else 4.0, 4.0)
        self.longest_step = MIXING_STEP / math.sqrt(self.dim)

    def _length(self, v: Tensor) -> Tensor:
        return linalg.norm(self.flatten(v))

    def projx(self, x: Tensor) -> Tensor:
        return x / self._length(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x * (x.conj() * u).sum(-1, keepdim=True)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        y, w = great_circle(self.flatten(x), self.flatten(v))
        return self.unflatten(y), self.unflatten(w)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        sin = self._length(self.proju(x, y - x)).squeeze(-1)
        return self._kept(torch.atan2(sin, (x.conj() * y).sum(-1).abs()), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        aligned = y * linalg.sign(linalg.dot(y.conj(), x))
        return self.proju(x, self.unflatten(heading(self.flatten(x), self.flatten(aligned))))

    def uniform(self, z: Tensor) -> Tensor:
        return self.projx(self.unflatten(z))

    def features(self, x: Tensor) -> Tensor:
        entries = projector_entries(x.unsqueeze(-1))
        return torch.cat([entries.real, entries.imag[..., self.shape[0] :]], -1)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        return x * self.unflatten(z)[..., :1].sgn()

    def parametrization(self) -> Parametrization:
        return SubspaceParametrization(self, self.shape[0], 1)
