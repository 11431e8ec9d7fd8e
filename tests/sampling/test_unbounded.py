"""Bayesian models as users write them: in any units, far from the origin, and with no guards."""

import math

import pytest
import torch
from laws import assert_right
from torch.distributions import Normal, StudentT

import torchgeowalk as gw
from torchgeowalk.kernels.global_moves import FunnelScaling
from torchgeowalk.sampling import funnels, global_moves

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


def test_a_narrow_mode_among_heavy_tails():
    def parts(x):
        return (
            StudentT(4.0, torch.tensor([[0.0] * 4, [40, -30, 20, 45]]), torch.tensor([[1], [0.3]]))
            .log_prob(x[:, None])
            .sum(-1)
        )

    draws = gw.sample(gw.Euclidean(4), lambda x: parts(x).logsumexp(-1), **QUICK)
    assert_right(draws.mean(lambda x: parts(x).softmax(-1)), 0.5)


def test_distant_modes_beside_a_sphere():
    parts = gaussians(torch.tensor([[0.0, 0], [200, 50], [-20, 5]]), torch.tensor([1, 0.5, 0.2]))
    space = gw.Product(axis=gw.Sphere(3), place=gw.Euclidean(2))
    draws = gw.sample(space, lambda p: 20 * p["axis"][:, 0] + parts(p["place"]).logsumexp(-1), **QUICK)
    assert_right(draws.mean(lambda p: parts(p["place"]).softmax(-1)), 1 / 3)


def test_a_distant_mode_in_a_region():
    parts = gaussians(torch.tensor([[0.0, 0], [300, 100]]), torch.ones(2))
    draws = gw.sample(gw.Polytope(gw.Euclidean(2), [[-1.0, 0]], [0.0]), lambda x: parts(x).logsumexp(-1), **QUICK)
    assert_right(draws.mean(lambda x: x[:, 0] > 100), 2 / 3)


def test_a_distant_mode_in_a_batch_is_not_converged():
    def log_prob(x):
        return torch.logaddexp(bell(x), bell(x - 200) + torch.tensor([[0.0], [-100]]))

    with pytest.warns(gw.ConvergenceWarning, match="holds no walkers"):
        assert gw.sample(gw.Euclidean(2), log_prob, batch=2, **QUICK).converged.tolist() == [False, True]


def test_a_distant_piece_of_a_region():
    def level(x):
        return torch.minimum(x.norm(dim=-1) - 1, (x - torch.tensor([500.0, 200])).norm(dim=-1) - 2)

    assert_right(gw.sample(gw.Sublevel(gw.Euclidean(2), level), **QUICK).mean(lambda x: x[:, 0] > 100), 0.8)


def test_one_point_among_many_in_init_keeps_its_mode():
    centers = torch.stack([torch.zeros(30), 3 * noise(30)])
    parts, init = gaussians(centers, torch.tensor([1, 0.1])), noise(1000, 30)
    init[501] = centers[1]
    draws = gw.sample(gw.Euclidean(30), lambda x: parts(x).logsumexp(-1), init=init, **QUICK)
    assert_right(draws.mean(lambda x: parts(x).softmax(-1)), 0.5)


def test_a_given_mode_that_cannot_be_weighed_is_not_converged(monkeypatch):
    monkeypatch.setattr(global_moves, "MOST_FIT_NUMBERS", 0)

    def log_prob(x):
        return torch.logaddexp(300 * (x[:, 0] - 1), 30_000 * (x[:, 1] - 1) + 650)

    with pytest.warns(gw.ConvergenceWarning, match="holds no walkers"):
        gw.sample(gw.Sphere(260), log_prob, init=torch.eye(260)[:2], walkers=512, draws=8, seed=0)


def test_more_modes_than_the_search_can_find():
    parts = gaussians(5 * noise(24, 6), torch.logspace(-0.5, -1.5, 24))
    with pytest.warns(gw.ConvergenceWarning, match="still turning up"):
        gw.sample(gw.Euclidean(6), lambda x: parts(x).logsumexp(-1), walkers=256, **QUICK)


def test_a_ring_is_not_countless_modes():
    draws = gw.sample(gw.Euclidean(3), lambda x: bell((x.norm(dim=-1, keepdim=True) - 10) / 0.2), **QUICK)
    assert_right(draws.mean(lambda x: (x / x.norm(dim=-1, keepdim=True)).square()), 1 / 3)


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


def test_a_centred_hierarchy_whose_descents_run_down_the_neck():
    """The truth is by quadrature over the log spread, with the groups' means and theirs integrated out."""
    y, logs = 5 + 0.9 * noise(20), torch.linspace(-12, 3, 2000)

    def log_prob(x):
        means, mean, spread = x[:, 2:], x[:, :1], x[:, 1]
        return bell(2 * (y - means)) + bell((means - mean) / spread[:, None].exp()) - 19 * spread - spread.exp()

    variances = (2 * logs).exp() + 0.25
    weights = (bell(y - y.mean()) / variances - 9.5 * variances.log() + logs - logs.exp()).softmax(0)
    assert_right(gw.sample(gw.Euclidean(22), log_prob, **QUICK).mean(lambda x: x[:, 1]), weights @ logs)


def test_a_posterior_of_much_data_is_drawn_without_gradients():
    """A Poisson rate's log, whose law is skewed, so that the filter has work to do. The rate is Gamma(8, 1)."""
    exposures = torch.full((5000,), 1 / 5000)

    def log_prob(x):
        return 8 * x[:, 0] - (exposures * x.exp()).sum(-1)

    draws = gw.sample(gw.Euclidean(1), log_prob, ess=20_000, seed=0)
    assert draws.kernel == "Independence()"
    assert_right(draws.mean(lambda x: torch.cat([x, x.exp()], -1)), torch.tensor([2.01564, 8]))
    assert_right(gw.sample(gw.Euclidean(1), lambda x: log_prob(x) + x[:, 0], init=draws, **QUICK).mean(torch.exp), 9)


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


def test_validation_that_cuts_through_the_peak_is_reported_at_once():
    data, calls = torch.linspace(10, 730, 20), []

    def log_prob(x):
        calls.append(len(x))
        return torch.distributions.Uniform(0, x.exp(), validate_args=True).log_prob(data).sum(-1)

    with pytest.raises(ValueError, match="next to the draws.*validate_args=False"):
        gw.sample(gw.Euclidean(1), log_prob, seed=0)
    assert len(calls) < 5000
