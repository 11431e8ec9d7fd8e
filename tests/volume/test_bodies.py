"""Volumes in many dimensions, which are measured without their walls, and the charts that shorten a path."""

import math

import pytest
import scipy.special
import torch
from laws import assert_right

import torchgeowalk as gw
from problems.volumes import log_cap

QUICK = {"stderr": 0.05, "seed": 0}


def log_ball(n, p=2):
    return n * (math.log(2) + math.lgamma(1 + 1 / p)) - math.lgamma(1 + n / p)


def squares(x):
    return x.square().sum(-1)


def cap():
    return gw.Sublevel(gw.Sphere(60), lambda x: -x[:, 0], -math.cos(0.5)), log_cap(60, 0.5)


def small_and_far():
    return gw.Sublevel(gw.Euclidean(30), lambda x: (x - 500).norm(p=3, dim=-1), 0.1), log_ball(30, 3) - 30 * math.log(
        10
    )


def wild_axes():
    axes = torch.logspace(-3, 4, 30)
    return gw.Sublevel(gw.Euclidean(30), lambda x: squares(x.cumsum(-1) / axes), 1), log_ball(30) + 15 * math.log(10)


def not_star_shaped():
    """A ball, sheared along a parabola."""

    def level(x):
        return squares(x[:, 1:]) + (x[:, 0] - 2 * x[:, 1] ** 2) ** 2

    return gw.Sublevel(gw.Euclidean(25), level, 1), log_ball(25)


def cap_of_a_surface():
    return gw.Sublevel(gw.LevelSet(lambda x: squares(x) - 1, 26), lambda x: -x[:, 0], -math.cos(0.4)), log_cap(26, 0.4)


@pytest.mark.parametrize("body", [cap, small_and_far, wild_axes, not_star_shaped, cap_of_a_surface])
def test_one_basin_takes_few_evaluations(body):
    region, truth = body()
    estimate = gw.log_volume(region, dtype=torch.float64, **QUICK)
    assert_right(estimate, truth)
    assert estimate.evaluations < 600_000


@pytest.mark.parametrize(("other", "steeper"), [([0, 3.0], 1.2), ([-3.0, 0], 5)])
def test_pieces_of_different_depths_both_count(other, steeper):
    first, second = (torch.tensor(start + [0] * 22) for start in ([3.0, 0], other))
    balls = gw.Sublevel(
        gw.Euclidean(24), lambda x: (squares(x - first) - 1).minimum(steeper * (squares(x - second) - 1))
    )
    assert_right(gw.log_volume(balls, stderr=0.1, seed=0), log_ball(24) + math.log(2))


def test_a_level_that_stops_rising_keeps_its_wall():
    ball = gw.Sublevel(gw.Euclidean(24), lambda x: -(-squares(x)).exp(), -math.exp(-1))
    assert_right(gw.log_volume(ball, stderr=0.1, seed=0), log_ball(24))


def test_a_gradient_keeps_the_wall():
    level = torch.tensor(1.0, requires_grad=True)
    gw.log_volume(gw.Sublevel(gw.Euclidean(24), squares, level), stderr=0.1, seed=0).value.backward()
    assert level.grad.item() == pytest.approx(12, rel=0.1)


def test_a_run_without_the_wall_resumes_bit_for_bit(tmp_path):
    region, calls = cap()[0], []

    def interrupted(x):
        calls.append(len(x))
        if len(x) == 1024 and calls.count(1024) == 20:  # in the islands' first round
            raise KeyboardInterrupt
        return region.function(x)

    watched, options = gw.Sublevel(region.manifold, interrupted, region.level), {"checkpoint": tmp_path / "run.pt"}
    with pytest.raises(KeyboardInterrupt):
        gw.log_volume(watched, **options, **QUICK)
    assert gw.log_volume(watched, **options, **QUICK).value == gw.log_volume(region, **QUICK).value


def test_a_level_that_depends_on_the_phase_is_refused():
    with pytest.raises(ValueError, match="basis or phase"):
        gw.log_volume(gw.Sublevel(gw.ComplexProjective(14), lambda x: -x[:, 0].real, -0.9), **QUICK)


def test_narrow_laws_of_many_directions():
    estimate = gw.log_normalizer(gw.Power(gw.Sphere(3), 8), lambda x: 200 * (x[..., 2] - 1).sum(-1), **QUICK)
    assert_right(estimate, 8 * math.log(2 * math.pi / 200))


def test_a_law_of_complex_lines():
    lines = gw.ComplexProjective(10)
    estimate = gw.log_normalizer(lines, lambda x: 30 * x[:, 0].abs().square(), **QUICK)
    assert_right(estimate, lines.log_volume + math.log(scipy.special.hyp1f1(1, 10, 30)))
