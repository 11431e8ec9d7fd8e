"""Inputs that have broken other samplers: each gives the right value, or a clear error."""

import math

import devices
import laws
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from laws import assert_right

import torchgeowalk as gw

S2 = gw.Sphere(3)


def height(x):
    return x[:, 2]


def tilted(x):
    return 50 * x[:, 2]


@pytest.mark.parametrize("mean", [(1.0, 0, 0), (-1.0, 0, 0), (1, 1e-8, 0)])
def test_a_mean_on_an_axis(mean):
    mean = torch.tensor(mean)
    assert_right(gw.sample(S2, lambda x: 50 * x @ mean, init=mean, seed=0).mean(lambda x: x @ mean), 0.98)
    assert_right(gw.sample(gw.Ball(S2, mean, 1), seed=0).mean(lambda x: x @ mean), (1 + math.cos(1)) / 2)


def test_extreme_concentration():
    draws = gw.sample(S2, lambda x: 1e8 * x[:, 2], dtype=torch.float64, seed=0)
    assert_right(draws.mean(lambda x: x[:, :2].square().sum(-1)), 2e-8)
    for log_prob in (lambda x: 1e8 * x[:, 2], lambda x: 1e8 * (x[:, 2] - 1)):
        with pytest.warns(gw.ConvergenceWarning, match="precision"):
            assert not gw.sample(S2, log_prob, seed=0).converged


@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk()])
@pytest.mark.parametrize("log_prob", [lambda x: 0 * x[:, 2], lambda x: 1e-4 * x[:, 2], lambda x: torch.ones(len(x))])
def test_a_flat_density(log_prob, kernel):
    assert_right(gw.sample(S2, log_prob, kernel=kernel, seed=0).mean(lambda x: x[:, 2] ** 2), 1 / 3)


def test_small_rotations_are_as_rare_as_they_should_be():
    assert_right(gw.sample(gw.SpecialOrthogonal(3), seed=0).mean(lambda x: laws.trace(x) > 1), 0.5 - 1 / math.pi)


def test_a_thin_lune_known_only_as_an_oracle():
    lune = gw.Region(S2, lambda x: (x[:, 1] > 0) & (x[:, 1] < 1e-3 * x[:, 0]))
    assert_right(gw.sample(lune, seed=0).mean(lambda x: x[:, 2] ** 2), 1 / 3)


@pytest.mark.parametrize("oracle", [False, True])
def test_a_start_next_to_a_vertex(oracle):
    start = torch.tensor([1] + [1e-6] * 49)
    orthant = gw.Polytope(gw.Sphere(50), -torch.eye(50))
    draws = gw.sample(
        gw.Region(orthant.manifold, lambda x: (x >= 0).all(-1)) if oracle else orthant, init=start, seed=0
    )
    assert_right(draws.mean(torch.square), 0.02, limit=5)  # the worst of 50
    assert len(draws.points[:, -1, 0].unique()) > 0.99 * len(draws.points)


@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk(), gw.kernels.HitAndRun(shaped=False)])
def test_tiny_and_huge_balls(kernel):
    center = laws.unit(3, torch.float32)
    tiny = gw.sample(gw.Ball(S2, center, 1e-3), kernel=kernel, seed=0)
    assert_right(tiny.mean(lambda x: (x - center).square().sum(-1)), 5e-7)
    assert_right(gw.sample(gw.Ball(S2, center, 4), kernel=kernel, seed=0).mean(lambda x: x @ center), 0)


@pytest.mark.parametrize(
    ("region", "init"),
    [
        (gw.Region(S2, lambda x: x[:, 0] == 0), None),
        (gw.Region(S2, lambda x: x[:, 0] == 0), [0, 0, 1]),
        (gw.Region(S2, lambda x: x[:, 0] > 2), None),
        (gw.Sublevel(S2, lambda x: x[:, 0].abs()), None),
        (gw.Sublevel(S2, lambda x: x[:, 0] + 2), None),
        (gw.Polytope(S2, [[1, 0, 0], [-1, 0, 0]]), None),
        (gw.Ball(S2, [1, 0, 0], 0.1) & gw.Ball(S2, [0, 1, 0], 0.1), None),
    ],
)
def test_no_interior(region, init):
    with pytest.raises(ValueError, match="No interior"):
        gw.sample(region, init=init, seed=0)


def test_a_tiny_oracle_is_found_or_asks_for_init():
    center = laws.unit(3, torch.float32, seed=7)  # not the run's own first draw

    def gap(x):
        return (x - center).square().sum(-1)

    assert_right(gw.sample(gw.Region(S2, lambda x: gap(x) < 1e-4), seed=0).mean(gap), 5e-5)
    with pytest.raises(ValueError, match="init"):
        gw.sample(gw.Region(S2, lambda x: gap(x) < 1e-8), seed=0)


def test_bad_starts_are_named():
    cap, starts = gw.Ball(S2, [0, 0, 1], 1), torch.tensor([0.0, 0.0, 1.0]).repeat(1000, 1)
    for bad, message in (([0, 0, -1.0], r"init\[417\].*outside"), ([0, 0, 1.5], r"init\[417\].*not on")):
        starts[417] = torch.tensor(bad)
        with pytest.raises(ValueError, match=message):
            gw.sample(cap, init=starts)
    assert gw.sample(cap, tilted, init=[0.5774, 0.5774, 0.5774], seed=0).converged


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk(), gw.kernels.Slice()])
def test_a_bad_value_in_a_small_part_is_shown(bad, kernel):
    with pytest.raises(ValueError, match=r"NaN or \+inf at x = \[.*(9\.9999|0\.99999)"):
        gw.sample(S2, lambda x: torch.where(x[:, 2] > 0.99999, bad, 200 * x[:, 2]), kernel=kernel, seed=0)


def test_shapes_that_log_prob_returns():
    assert_right(gw.sample(S2, lambda x: 50 * x[:, 2:], seed=0).mean(height), 0.98)
    for wrong in (lambda x: x.sum(), lambda x: x, lambda x: x[2]):
        with pytest.raises(ValueError, match=r"returned shape.*gw\.pointwise"):
            gw.sample(S2, wrong)


def test_a_function_of_one_point():
    draws = gw.sample(S2, gw.pointwise(lambda x: 50 * np.asarray(x)[2], numpy=True), walkers=128, ess=1000, seed=0)
    assert_right(draws.mean(height), 0.98)


def test_a_function_that_edits_its_argument():
    draws = gw.sample(S2, lambda x: x.mul_(50)[:, 2], seed=0)
    assert_right(draws.mean(lambda x: x.mul_(2)[:, 2]), 1.96)
    assert torch.allclose(draws.points.norm(dim=-1), torch.ones(()))


@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk(), gw.kernels.Slice(), gw.kernels.HitAndRun()])
@pytest.mark.parametrize(
    "region", [gw.Ball(S2, [0, 0, 1], 0.3), gw.Polytope(S2, -torch.eye(3)), gw.Region(S2, lambda x: x[:, 2] > 0.9)]
)
def test_log_prob_is_never_called_outside(region, kernel):
    def log_prob(x):
        assert region.contains(x.detach()).all()
        return 5 * x[:, 0]

    assert region.contains(gw.sample(region, log_prob, kernel=kernel, seed=0).points).all()


@pytest.mark.parametrize("manifold", [gw.Grassmann(4, 2), gw.ComplexProjective(3)])
def test_dependence_on_the_representative(manifold):
    def entry(x):
        return x.flatten(1)[:, 0].real

    for space, log_prob in ((manifold, entry), (gw.Region(manifold, lambda x: entry(x) > 0), None)):
        with pytest.raises(ValueError, match="basis or phase"):
            gw.sample(space, log_prob, seed=0)


@pytest.mark.parametrize(
    "space",
    [
        gw.Euclidean(2),
        gw.Hyperbolic(3),
        gw.Polytope(gw.Euclidean(3), [[1, 0, 0]]),
        gw.Region(gw.Euclidean(3), lambda x: x[:, 0] > 0),
    ],
)
def test_infinite_volume(space):
    with pytest.raises(ValueError, match="infinite"):
        gw.sample(space, seed=0)


def test_an_unused_parameter():
    with pytest.warns(gw.ConvergenceWarning, match="mass is infinite"):
        assert not gw.sample(gw.Euclidean(3), lambda x: -(x[:, 0] ** 2), seed=0).converged


def test_an_oracle_too_wide_for_tempering_to_reach():
    draws = gw.sample(gw.Region(gw.Euclidean(2), lambda x: x.abs().amax(-1) < 1e7), seed=0)
    square = draws.mean(lambda x: (x[:, 0] / 1e7) ** 2)
    assert draws.converged and abs(square.value - 1 / 3) < 4 * square.stderr and draws.evaluations < 1e7


def test_a_step_that_is_never_accepted():
    with pytest.warns(gw.ConvergenceWarning, match="stuck"):
        draws = gw.sample(
            gw.Sphere(10), lambda x: 1e4 * x[:, 2], kernel=gw.kernels.GeodesicWalk(0.5), walkers=256, seed=0
        )
    assert not draws.converged and draws.ess < 100


def test_modes_that_the_plain_walk_cannot_weigh():
    with pytest.warns(gw.ConvergenceWarning, match="disagree"):
        gw.sample(*laws.mixture(torch.float32)[:2], kernel=gw.kernels.GeodesicWalk(), walkers=512, seed=0)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_lists_arrays_and_integers(convert):
    def points(make):
        region = gw.Ball(S2, make([0, 0, 1]), 1) & gw.Polytope(S2, make([[-1, 0, 0]]), make([0]))
        return gw.sample(region, tilted, init=make([0, 0, 1]), draws=4, seed=0).points

    assert torch.equal(points(convert), points(lambda value: torch.tensor(value, dtype=torch.float32)))


@pytest.mark.parametrize("request_", [{"walkers": 10**12}, {"draws": 10**12}, {"ess": 1e14}, {"batch": 10**12}])
def test_too_much_memory(request_):
    with pytest.raises(ValueError, match="GiB"):
        gw.sample(S2, tilted, **request_)


@pytest.mark.parametrize(
    "options",
    [
        {"walkers": 0},
        {"draws": 1.5},
        {"ess": -1},
        {"ess": 10, "draws": 10},
        {"compile": "yes"},
        {"kernel": "hmc"},
        {"dtype": torch.int64},
        {"seed": -1},
        {"max_seconds": 0},
        {"init": [1, 0]},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        gw.sample(S2, tilted, **options)


def test_seeds():
    state = devices.rng_state()
    assert torch.equal(gw.sample(S2, tilted, seed=3).points, gw.sample(S2, tilted, seed=3).points)
    assert torch.equal(state, devices.rng_state())
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(gw.sample(S2, tilted).points)
    assert torch.equal(*runs) and not torch.equal(runs[0][:, 0], gw.sample(S2, tilted).points[:, 0])


def test_a_spike_inside_a_broad_mode():
    def log_prob(x):
        square = x.square().sum(-1)
        return torch.logaddexp(-square / 2, -square / 0.02 - 10 * math.log(0.1))

    inner = scipy.stats.chi.cdf([0.6, 6], 10).mean()
    assert_right(gw.sample(gw.Euclidean(10), log_prob, seed=0).mean(lambda x: x.norm(dim=-1) < 0.6), inner)


def test_a_ring_of_maxima_on_the_boundary():
    truth = laws.expectation(lambda t: t, lambda t: -3 * t, math.cos(2), 1)
    assert_right(gw.sample(gw.Ball(S2, [0, 0, 1], 2), lambda x: -3 * x[:, 2], seed=0).mean(height), truth)


def test_a_region_far_from_the_origin():
    center = torch.tensor([500.0, 200, 30])
    draws = gw.sample(gw.Sublevel(gw.Euclidean(3), lambda x: (x - center).norm(dim=-1), 5), seed=0)
    assert_right(draws.mean(lambda x: (x - center).square().sum(-1)), 15)
    assert draws.evaluations < 2e6


@pytest.mark.parametrize("call", [gw.sample, gw.anneal, gw.log_normalizer])
def test_a_function_that_mixes_its_points(call):
    with pytest.raises(ValueError, match="other points in the batch"):
        call(S2, lambda x: x[:, 0] + (x - 1).norm(), seed=0)


def test_a_random_log_prob():
    with pytest.raises(ValueError, match="two values"):
        gw.sample(S2, lambda x: x[:, 0] + torch.randn(len(x)), seed=0)


def test_an_event_that_is_never_seen_has_an_error_bar():
    rare = gw.sample(S2, tilted, seed=0).mean(lambda x: x[:, 2] < 0.75)
    assert rare.value == 0 and rare.interval()[1] > math.exp(-12.5)


def test_a_minute_sublevel_set_in_many_dimensions_keeps_its_pieces():
    """Two caps of S⁴⁹, each some 1e-27 of the sphere."""
    radii = 0.3, 0.3 * 0.97
    areas = [scipy.special.betainc(24.5, 0.5, math.sin(radius) ** 2) for radius in radii]

    def level(x):
        return torch.minimum(math.cos(radii[0]) - x[:, 0], math.cos(radii[1]) + x[:, 0])

    draws = gw.sample(gw.Sublevel(gw.Sphere(50), level), seed=0)
    laws.assert_right(draws.mean(lambda x: x[:, 0] > 0), areas[0] / sum(areas))


def test_an_empty_sublevel_set_in_many_dimensions():
    with pytest.raises(ValueError, match="No interior"):
        gw.sample(gw.Sublevel(gw.Sphere(16), lambda x: 1.01 - x[:, 0]), seed=0)
