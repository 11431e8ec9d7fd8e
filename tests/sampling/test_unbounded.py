"""Bayesian models as users write them: in any units, far from the origin, and with no guards."""

import math

import pytest
import torch
from laws import assert_right
from torch.distributions import Normal

import torchgeowalk as gw
from torchgeowalk.kernels.global_moves import FunnelScaling
from torchgeowalk.sampling import funnels

QUICK = {"ess": 1000, "seed": 0}


def noise(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").to(torch.get_default_device())


def bell(x):
    return -0.5 * x.square().sum(-1)


@pytest.mark.parametrize(("unit", "gradient"), [(1e-4, True), (1e5, True), (1e3, False)])
def test_a_regression_in_any_units(unit, gradient):
    """Under flat priors the coefficients' means are those of least squares, and the precision has a gamma law."""
    x = torch.stack([torch.ones(40), torch.linspace(1980, 2020, 40)], 1).double()
    y = unit * (0.3 * x[:, 1] - 500 + noise(40))
    best = torch.linalg.solve(x.T @ x, x.T @ y)

    def log_prob(p):
        p = p if gradient else p.detach()
        return Normal(p[:, :2] @ x.T, p[:, 2:].exp()).log_prob(y).sum(-1)

    draws = gw.sample(gw.Euclidean(3), log_prob, dtype=torch.float64, **QUICK)
    assert_right(draws.mean(lambda p: p[:, :2]), best)
    assert_right(draws.mean(lambda p: (-2 * p[:, 2]).exp() * (y - x @ best).square().sum()), 38)


def test_a_failure_far_from_the_mass_is_a_rejection():
    def log_prob(x):
        return bell(x - 30) + 0 * torch.linalg.cholesky(x[:, :, None])[:, 0, 0]

    assert_right(gw.sample(gw.Euclidean(1), log_prob, **QUICK).mean(), 30)


def test_nan_where_the_density_has_fallen_to_zero_is_a_rejection():
    assert_right(gw.sample(gw.Euclidean(1), lambda x: 2 * x.log() - x, **QUICK).mean(), 3)


@pytest.mark.parametrize(
    ("log_prob", "message"),
    [
        (lambda x: bell(x) + 0 * (x[:, 0] + 2).sqrt(), r"NaN or \+inf at x = \[-[23].*next to the draws"),
        (lambda x: bell(x) + 0 * torch.linalg.cholesky(x[:, :, None] + 2.5)[:, 0, 0], "raises at x = .*cholesky"),
        (lambda x: bell(x) * math.nan, "NaN.*any point tried"),
        (lambda x: bell(x) - math.inf, "-inf.*any point tried"),
        (lambda x: x @ torch.ones(3), "size"),
    ],
)
def test_a_failure_next_to_the_draws_or_everywhere_is_an_error(log_prob, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        gw.sample(gw.Euclidean(1), log_prob, **QUICK)


def gaussians(centers, widths):
    """The log density of each, normalised."""
    return lambda x: bell((x[:, None] - centers) / widths[:, None]) - x.shape[1] * (widths * math.tau**0.5).log()


@pytest.mark.parametrize(
    ("centers", "widths", "given"),
    [
        (lambda: torch.tensor([[0.0, 0], [300, -100]]), [1, 1.0], False),
        (lambda: 4 * noise(4, 8), [1, 0.8, 0.5, 0.4], False),
        (lambda: torch.arange(2.0)[:, None].expand(2, 60), [1, 0.05], True),
    ],
    ids=["far", "unequal", "given"],
)
def test_each_mode_gets_its_weight(centers, widths, given):
    centers = centers()
    parts, space = gaussians(centers, torch.tensor(widths)), gw.Euclidean(centers.shape[1])
    draws = gw.sample(space, lambda x: parts(x).logsumexp(-1), init=centers if given else None, **QUICK)
    assert_right(draws.mean(lambda x: parts(x).softmax(-1)), 1 / len(widths))


def test_more_modes_than_the_search_can_find():
    parts = gaussians(5 * noise(24, 6), torch.logspace(-0.5, -1.5, 24))
    with pytest.warns(gw.ConvergenceWarning, match="still turning up"):
        gw.sample(gw.Euclidean(6), lambda x: parts(x).logsumexp(-1), walkers=256, **QUICK)


def funnel(x, spread=1.5):
    """Neal's, about a mean that is itself a parameter."""
    return bell(x[:, :1] / spread) + bell(x[:, 1:2] - 20) + bell((x[:, 2:] - x[:, 1:2]) / x[:, :1].exp()) - 4 * x[:, 0]


def depth(x):
    return torch.stack([x[:, 0], (x[:, 0] < -3).to(x.dtype)], -1)


def test_a_funnel():
    assert_right(gw.sample(gw.Euclidean(6), funnel, seed=0).mean(depth), torch.tensor([0, 0.02275]))


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_funnel_move_with_a_wrong_jacobian_is_caught(monkeypatch):
    propose = FunnelScaling.propose

    def broken(self, target, state, shifts):
        proposal, log_ratio = propose(self, target, state, shifts)
        return proposal, log_ratio + 0.3 * shifts

    monkeypatch.setattr(FunnelScaling, "propose", broken)
    mean = gw.sample(gw.Euclidean(6), funnel, walkers=512, draws=8, seed=0).mean(lambda x: x[:, 0])
    assert mean.value > 5 * mean.stderr


def test_a_funnel_with_no_move_is_not_converged(monkeypatch):
    monkeypatch.setattr(funnels, "MOST_FUNNELS", 0)
    with pytest.warns(gw.ConvergenceWarning, match="funnel"):
        gw.sample(gw.Euclidean(6), lambda x: funnel(x, 3), walkers=256, draws=8, thin=1, seed=0)


def test_a_costly_function_gets_few_points_in_small_chunks():
    rows, sizes = noise(20_000), []

    def log_prob(x):
        sizes.append(len(x))
        return bell(x - rows)

    draws = gw.sample(gw.Euclidean(1), log_prob, **QUICK)
    assert draws.evaluations == sum(sizes)
    assert not rows.is_cpu or (max(sizes) < 64 and sum(sizes) < 20_000)
    assert_right(draws.mean(), rows.mean())


def test_a_distant_component_of_a_level_set_gets_its_weight():
    def circles(x):
        return (x.norm(dim=-1) - 1) * ((x - torch.tensor([0, 60.0])).norm(dim=-1) - 2)

    draws = gw.sample(gw.LevelSet(circles, 2), walkers=128, ess=500, seed=0)
    assert_right(draws.mean(lambda x: (x[:, 1] > 30).double()), 2 / 3)
