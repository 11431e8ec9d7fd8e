"""Every manifold at the width of a network's layer, in float32, and the linear algebra that cards use."""

import os

import pytest
import torch
from manifolds.table import both_dtypes

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.defects import gap, unit_vectors
from torchgeowalk.randomness import Randomness

WIDTH = int(os.environ.get("WIDTH", "512"))  # of matrices; 4096 takes half an hour
WIDE = {
    "Sphere": lambda: gw.Sphere(4096),
    "Torus": lambda: gw.Torus(4096),
    "Hyperbolic": lambda: gw.Hyperbolic(4096),
    "ComplexProjective": lambda: gw.ComplexProjective(4096),
    "Poincare": lambda: gw.from_geoopt(geoopt.PoincareBall(), 4096),
    "projected sphere": lambda: gw.from_geoopt(geoopt.SphereProjection(), 4096),
    "Lorentz": lambda: gw.from_geoopt(geoopt.Lorentz(2.0), 4096),
    "LevelSet": lambda: gw.LevelSet(lambda x: x.square().sum(-1) - 1, 4096),
    "Power": lambda: gw.Power(gw.Sphere(WIDTH), WIDTH),
    "Product": lambda: gw.Product(gw.Hyperbolic(4096), gw.Stiefel(4096, 16)),
    "SO": lambda: gw.SpecialOrthogonal(WIDTH),
    "O": lambda: gw.Stiefel(WIDTH, WIDTH),
    "U": lambda: gw.Unitary(WIDTH),
    "SU": lambda: gw.SpecialUnitary(WIDTH),
    "Stiefel": lambda: gw.Stiefel(WIDTH, WIDTH // 4),
    "Grassmann": lambda: gw.Grassmann(WIDTH, WIDTH // 4),
    "SPD": lambda: gw.SPD(WIDTH),
}


def randomness(dtype=torch.float32):
    return Randomness(1, dtype, torch.get_default_device())


@pytest.mark.parametrize("name", WIDE)
def test_in_float32(name):
    manifold = WIDE[name]()
    x = manifold.random(seed=0).as_subclass(torch.Tensor)
    assert gap(manifold.accept("x", x), x) < 1e-5 and manifold.features(x).isfinite().all()
    v = 0.5 * unit_vectors(manifold, x, randomness().normal(manifold.noise_size))
    y = manifold.expmap(x, v)
    assert manifold.check_point_on_manifold(y, atol=2e-5)
    ends = manifold.features(torch.stack([x, y, manifold.retr(x, v)]))
    assert (ends[2] - ends[1]).norm() < 0.1 * (ends[1] - ends[0]).norm()
    if manifold.has_distance:
        assert manifold.dist(x, y).item() == pytest.approx(0.5, abs=1e-3)
    if name in ("SO", "SU"):
        assert abs(manifold.cast(x.cpu(), torch.float64, "cpu").slogdet()[0] - 1) < 1e-3


def test_a_wide_reflection_is_told_from_a_rotation():
    rotations, both = gw.SpecialOrthogonal(512), gw.Stiefel(512, 512)
    x = rotations.random(seed=0).as_subclass(torch.Tensor)
    mirrored = x - 2 * x.mean(-1, keepdim=True)
    assert both.features(torch.stack([x, mirrored]))[:, 0].tolist() == [1, -1]
    assert both.dist(x, mirrored) == torch.inf
    with pytest.raises(ValueError, match="not on"):
        rotations.accept("x", mirrored)


def test_a_wide_doubly_stochastic_matrix():
    manifold = gw.from_geoopt(geoopt.BirkhoffPolytope(), (WIDTH, WIDTH))
    x = manifold.accept("x", manifold.random(seed=0).as_subclass(torch.Tensor))
    assert gap(x.sum(-1), 1) < 1e-5 and gap(x.sum(-2), 1) < 1e-5 and x.std() > 0


def normal(random, *size, is_complex):
    z = random.normal(*size, 2)
    return torch.view_as_complex(z) if is_complex else z[..., 0].contiguous()


@both_dtypes
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("n", [2, 17, 100])
def test_orthonormal_columns_from_nearly_dependent_ones(n, is_complex, dtype):
    z, eps = normal(randomness(dtype), 2000 // n, n, n, is_complex=is_complex), torch.finfo(dtype).eps
    z[..., -1] = z[..., 0] + z[..., -1] * torch.logspace(0, -6.5, len(z), dtype=dtype)[:, None]
    q, diagonal = linalg.cholesky_qr(z)
    r = q.mH @ z
    assert gap(q.mH @ q, linalg.eye(z)) < 20 * eps
    assert gap(r, r.triu(1) + diagonal.diag_embed()) < 50 * eps
    q, determinant = linalg.haar(z)
    assert gap(q.mH @ q, linalg.eye(z)) < 20 * eps and gap(determinant, q.slogdet()[0]) < 100 * eps


@both_dtypes
@pytest.mark.parametrize("is_complex", [False, True])
def test_what_a_card_uses_in_place_of_lu(is_complex, dtype, monkeypatch):
    monkeypatch.setattr(linalg, "_has_lu", lambda a: a.shape[-1] <= 2)
    random, eps = randomness(dtype), torch.finfo(dtype).eps
    z, b = normal(random, 2, 50, 21, 21, is_complex=is_complex)
    units = torch.logspace(-4, 4, 21, dtype=dtype)[:, None]
    a = linalg.eye(z) + 10 * (z - z.mH)  # as in the Cayley map of a very long step
    assert gap(linalg.solve(units * a, units * (a @ b)), b) < 300 * eps
    assert gap(linalg.log_abs_det(units * a), a.slogdet()[1]) < 20 * eps
    q = torch.cat([linalg.haar(z)[0], linalg.eye(z).roll(1, 0)[None], linalg.eye(z)[[1, 0, *range(2, 21)]][None]])
    assert gap(linalg.unitary_det(q), q.slogdet()[0]) < 100 * eps


@pytest.mark.parametrize(("is_complex", "fourth"), [(False, 3), (True, 2)])
def test_haar_moments(is_complex, fourth):
    """The trace has a Gaussian's first moments (Diaconis and Shahshahani), and each entry has the variance 1 / n."""
    n, draws = 5, 40000
    q = linalg.haar(normal(randomness(), draws, n, n, is_complex=is_complex))[0]
    trace = q.diagonal(dim1=-2, dim2=-1).sum(-1).abs()
    for values, truth in [(q.real, 0), (q.abs() ** 2, 1 / n), (trace**2, 1), (trace**4, fourth)]:
        assert ((values.mean(0) - truth).abs() < 4.5 * values.std(0) / draws**0.5).all()
