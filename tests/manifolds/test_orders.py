"""A parametrization that is rearranged to suit a law must still lie over the same volume."""

import math

import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.parametrization import check_parametrization
from torchgeowalk.testing.verdicts import Judge

DOUBLE = torch.float64
FRAMES = gw.Stiefel(6, 3)
NARROW = [
    gw.Grassmann(5, 2),
    gw.ComplexProjective(3),
    gw.SpecialUnitary(3),
    gw.Product(gw.Grassmann(4, 2), gw.Sphere(3)),
    gw.Power(gw.Grassmann(4, 2), 2),
]


def randomness():
    return Randomness(0, DOUBLE, torch.get_default_device())


@pytest.mark.parametrize("manifold", NARROW, ids=repr)
def test_around_a_narrow_law(manifold):
    random, parametrization = randomness(), manifold.parametrization()
    home = manifold.base_point(DOUBLE, random.device).expand(200, *manifold.shape)
    x = manifold.walk(home, 0.15 * random.normal(200, manifold.noise_size))[0]
    suited = parametrization.with_variant(parametrization.best_variant(x, single=True))
    assert (
        suited.variant != parametrization.variant
        and parametrization.best_variant(x, single=False) == parametrization.variant
    )
    check_parametrization(suited, x[:8], random, Judge(manifold, 1e-6), 4000)
    assert torch.equal(parametrization.with_variant(suited.variant).lift(x, randomness()), suited.lift(x, randomness()))


@pytest.mark.parametrize("manifold", NARROW, ids=repr)
def test_a_broad_law_keeps_the_whole_cover(manifold):
    parametrization = manifold.parametrization()
    assert (
        parametrization.best_variant(manifold.uniform(randomness().normal(500, manifold.uniform_size)), single=True)
        == parametrization.variant
    )


def test_the_tightest_column_comes_first():
    weights = torch.eye(6, 3) * torch.tensor([3.0, 200.0, 20.0])
    draws = gw.sample(FRAMES, lambda x: (x * weights).sum((-1, -2)), seed=0)
    parametrization = draws.warm.population.target.parametrization
    assert parametrization.variant == (1, 2, 0)
    check_parametrization(parametrization, draws.points[:8, 0].double(), randomness(), Judge(FRAMES, 1e-5), 4000)


def test_a_narrow_law_on_complex_lines():
    n, kappa = 12, 400.0  # |x₀|² is Beta(1, n - 1) under the uniform law
    space = gw.ComplexProjective(n)
    truth = space.log_volume + math.lgamma(n) - (n - 1) * math.log(kappa)
    laws.assert_right(gw.log_normalizer(space, lambda x: kappa * (x[:, 0].abs().square() - 1), seed=0), truth)


def test_a_narrow_law_on_subspaces():
    """det(X₁ᵀX₁), for the first p rows, is a product of Beta((p - i) / 2, (n - p) / 2) variables."""
    n, p, power = 12, 3, 150
    space = gw.Grassmann(n, p)
    truth = space.log_volume
    for a, whole in (((p - i) / 2, (n - i) / 2) for i in range(p)):
        truth += math.lgamma(a + power) - math.lgamma(a) + math.lgamma(whole) - math.lgamma(whole + power)
    laws.assert_right(gw.log_normalizer(space, lambda x: 2 * power * x[:, :p].slogdet()[1], seed=0), truth)


def test_a_narrow_law_on_special_unitaries():
    """SU(2) is the unit 3-sphere."""
    kappa = 300.0
    truth = math.log(4 * math.pi**2 * float(torch.special.i1e(torch.tensor(kappa, dtype=DOUBLE))) / kappa)
    laws.assert_right(gw.log_normalizer(gw.SpecialUnitary(2), lambda x: kappa * (x[:, 0, 0].real - 1), seed=0), truth)


def test_a_stiff_law_on_subspaces():
    scales = torch.logspace(2, 6, 6, dtype=DOUBLE)

    def energy(x):
        return (x[:, 2:].square().sum(-1) * scales).sum(-1)

    draws = gw.sample(gw.Grassmann(8, 2), lambda x: -energy(x), dtype=DOUBLE, seed=0)
    laws.assert_right(draws.mean(lambda x: scales[-1] * x[:, -1].square().sum(-1)), 1.0)
    assert "shaped" in draws.kernel and draws.thin <= 2


def test_two_narrow_modes_on_subspaces():
    def log_prob(x):
        first, second = (300 * (x[:, rows].square().sum((-1, -2)) - 2) for rows in (slice(2), slice(2, 4)))
        return torch.logaddexp(first + math.log(0.8), second + math.log(0.2))

    draws = gw.sample(gw.Grassmann(5, 2), log_prob, seed=0)
    laws.assert_right(draws.mean(lambda x: x[:, :2].square().sum((-1, -2)) > 1), 0.8)


def test_warm_starts_follow_a_law_out_of_its_first_chart():
    space, draws = gw.ComplexProjective(3), None
    for angle in torch.linspace(0, math.pi / 2, 40):
        axis = torch.stack([angle.cos(), angle.sin(), 0 * angle]).cfloat()
        draws = gw.sample(space, lambda x, axis=axis: 100 * (x @ axis).abs().square(), init=draws, seed=0)
    laws.assert_right(draws.mean(lambda x: x[:, 1].abs().square()), 0.98)
    search = 32 * 1024  # every start screens these points for new modes
    assert draws.evaluations - search < 60_000  # a cold start takes several times that
