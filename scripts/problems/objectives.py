"""Problems of minimising with known answers. Each objective is batched torch code in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from torch import Tensor

import torchgeowalk as gw

#: From geosss, and kept beside the checkout. Without it, the protein's rows are left out.
PROTEIN = Path(__file__).resolve().parents[3] / "shared" / "data" / "protein_registration.npz"


@dataclass(frozen=True)
class Problem:
    name: str
    space: gw.Manifold | gw.Region
    objective: Callable[[Tensor], Tensor]
    #: A run succeeds when it sees a value as low as this.
    goal: float
    gradient: bool = True

    @property
    def manifold(self) -> gw.Manifold:
        return self.space.manifold if isinstance(self.space, gw.Region) else self.space


def _normal(seed: int, *size: int) -> Tensor:
    """The same numbers on every device."""
    z = torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    return z.to(torch.get_default_device())


def _unit(seed: int, n: int) -> Tensor:
    return torch.nn.functional.normalize(_normal(seed, n), dim=0)


def ica() -> Problem:
    from sklearn.datasets import load_digits

    digits = torch.as_tensor(load_digits().data)
    z = torch.linalg.svd(digits - digits.mean(0), full_matrices=False)[0][:, :8] * math.sqrt(len(digits))

    def contrast(w: Tensor) -> Tensor:
        return -1000 * ((w.mT @ z.mT.to(w)).cosh().log().mean(-1) - 0.374567).square().sum(-1)

    return Problem("ICA", gw.SpecialOrthogonal(8), contrast, -5.132)


def protein() -> Problem:
    with numpy.load(PROTEIN) as data:
        source, target = torch.as_tensor(data["source"]), torch.as_tensor(data["target"])
    outlier = 0.4 / float((target.amax(0) - target.amin(0)).prod())
    weight = 0.6 / len(source) / (2 * math.pi) ** 1.5
    lengths = -0.5 * (target.square().sum(-1, keepdim=True) + source.square().sum(-1))

    def misfit(r: Tensor) -> Tensor:
        # The floor changes no digit of the sum, and keeps exp away from its slow, subnormal range.
        near = (target.to(r) @ r @ source.mT.to(r) + lengths.to(r)).clamp_min(-60).exp().sum(-1)
        return -(outlier + weight * near).log().sum(-1)

    return Problem("protein", gw.SpecialOrthogonal(3), misfit, 2192.7)


def ackley() -> Problem:
    v = _unit(1, 20)

    def value(x: Tensor) -> Tensor:
        z = 32 * (x - v.to(x))
        return 20 + math.e - 20 * (-0.2 * z.square().mean(-1).sqrt()).exp() - (2 * math.pi * z).cos().mean(-1).exp()

    return Problem("Ackley", gw.Sphere(20), value, 0.05, gradient=False)


def rastrigin() -> Problem:
    v = _unit(2, 20)

    def value(x: Tensor) -> Tensor:
        z = 5.12 * (x - v.to(x))
        return (z * z + 10 - 10 * (2 * math.pi * z).cos()).mean(-1)

    return Problem("Rastrigin", gw.Sphere(20), value, 0.02, gradient=False)


def sparse_vector() -> Problem:
    columns = _normal(3, 300, 30)
    columns[60:, 0] = 0
    basis = torch.linalg.qr(columns)[0] @ torch.linalg.qr(_normal(4, 30, 30))[0]
    planted = float(columns[:, 0].abs().sum() / columns[:, 0].norm())
    return Problem("sparse vector", gw.Sphere(30), lambda x: (x @ basis.mT.to(x)).abs().sum(-1), planted + 0.01, False)


def _pairs(x: Tensor) -> Tensor:
    """The inner products of distinct points among ``(n, k, d)``."""
    rows, columns = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    return (x @ x.mH).flatten(1).index_select(1, rows * x.shape[1] + columns)


def thomson(n: int) -> Problem:
    least = {100: 4448.350634, 200: 18438.842718}[n]
    space = gw.Power(gw.Sphere(3), n)
    return Problem(f"Thomson {n}", space, lambda x: (2 - 2 * _pairs(x)).rsqrt().sum(-1), least * (1 + 1e-6))


def tammes(n: int) -> Problem:
    widest = math.radians({13: 57.13670, 24: 43.69077}[n])
    space = gw.Power(gw.Sphere(3), n)
    return Problem(f"Tammes {n}", space, lambda x: -_pairs(x).amax(-1).clamp_max(1).acos(), -widest * (1 - 1e-6))


def lines(n: int) -> Problem:
    least = {9: 0.5, 16: 0.647754}[n]
    space = gw.Power(gw.ComplexProjective(3), n)
    return Problem(f"lines {n}", space, lambda x: _pairs(x).abs().amax(-1), least * (1 + 1e-6))


# The defaults were not tuned to these three. The clique showed the need for the interior-point descent.


def robust_subspace() -> Problem:
    """The sum of distances to a subspace, when two points in five are outliers."""
    basis = torch.linalg.qr(_normal(5, 12, 3))[0]
    points = torch.nn.functional.normalize(torch.cat([_normal(6, 90, 3) @ basis.mT, _normal(7, 60, 12)]), dim=-1)

    def distances(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(points.to(x) - points.to(x) @ x @ x.mT, dim=-1).sum(-1)

    return Problem("robust subspace", gw.Grassmann(12, 3), distances, float(distances(basis[None])) + 1e-3, False)


def spin_glass() -> Problem:
    """Angles on a ring, each pulled towards a planted difference from its next two neighbours."""
    planted = _normal(8, 40)

    def frustration(x: Tensor) -> Tensor:
        z = x - planted.to(x)
        return (2 - (z - z.roll(1, -1)).cos() - (3 * (z - z.roll(2, -1))).cos()).sum(-1)

    return Problem("spin glass", gw.Torus(40), frustration, 1e-6)


def clique() -> Problem:
    """Bomze's form of Motzkin and Straus: the least value on the simplex is 1/(2k) - 1, for a largest clique k."""
    n, k = 40, 10
    edges = (_normal(9, n, n) > 0).triu(1).double()
    edges = edges + edges.mT
    edges[:k, :k] = 1
    edges.fill_diagonal_(0.5)
    simplex = gw.Polytope(
        gw.Euclidean(n - 1), torch.cat([-torch.eye(n - 1), torch.ones(1, n - 1)]).double(), [0] * (n - 1) + [1]
    )

    def value(x: Tensor) -> Tensor:
        p = torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1)
        return -(p @ edges.to(x) * p).sum(-1)

    return Problem("clique", simplex, value, 1 / (2 * k) - 1 + 1e-4)


def real_data() -> list[Problem]:
    return [ica(), protein()] if PROTEIN.exists() else [ica()]


def problems() -> list[Problem]:
    packings = [thomson(100), thomson(200), tammes(13), tammes(24), lines(9), lines(16)]
    return [*real_data(), ackley(), rastrigin(), sparse_vector(), *packings]


def untuned() -> list[Problem]:
    return [robust_subspace(), spin_glass(), clique()]
