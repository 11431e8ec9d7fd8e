"""Gradients through a moving boundary, with default settings, against finite differences of exact values."""

import math

import pytest
import torch
from moving_regions import PLANE, REGIONS, faces, finite_differences

import torchgeowalk as gw
from torchgeowalk.gradients import boundary

TOLERANCE = 0.1  # over 3 standard deviations of the noisiest case, the box in 30 dimensions


def error(value, t, exact):
    truth = finite_differences(exact, t.tolist())
    return float((torch.autograd.grad(value, t)[0] - truth).norm() / truth.norm())


def volume_error(name):
    region, exact, at = REGIONS[name]()
    t = torch.tensor(at, requires_grad=True)
    return error(gw.log_volume(region(t), seed=0).value, t, exact)


@pytest.mark.parametrize("name", REGIONS)
def test_log_volume(name):
    assert volume_error(name) < TOLERANCE


def test_a_search_that_steps_over_holes_fails(monkeypatch):
    monkeypatch.setattr(boundary._Search, "fit_stride", lambda *_: None)
    assert volume_error("hidden slit") > TOLERANCE


def test_an_idle_wall_has_no_gradient_and_equal_walls_share_theirs():
    b = torch.tensor([1.0, 1, 0, 0, 1, 1.001], requires_grad=True)
    gw.log_volume(gw.Polytope(PLANE, torch.cat([faces(2), torch.eye(2)]), b), seed=0).value.backward()
    assert b.grad[5] == 0 and torch.isclose(b.grad[0], b.grad[4])  # the same terms, summed in another order
    assert b.grad.tolist() == pytest.approx([0.5, 1, 1, 1, 0.5, 0], rel=TOLERANCE)


def normal_mass(t):
    return torch.special.ndtr(t)


def half_space(n, t):
    return gw.Sublevel(gw.Euclidean(n), lambda x: x[..., 0], t)


def triangle(t):
    """The corner of the quadrant, cut at ``x + y = 1`` and at ``x = t``."""
    rows = torch.tensor([[-1.0, 0], [0, -1], [1, 1], [1, 0]])
    return gw.Polytope(PLANE, rows, torch.cat([torch.tensor([0.0, 0, 1]), t]))


DENSITIES = {
    "Gaussian in 20": (lambda t: half_space(20, t), lambda x: -x.square().sum(-1) / 2, lambda t: normal_mass(t).log()),
    "large constant": (
        lambda t: half_space(2, t),
        lambda x: 1e9 - x.double().square().sum(-1) / 2,
        lambda t: normal_mass(t).log(),
    ),
    "heavy tail": (
        lambda t: half_space(1, t),
        lambda x: -x[:, 0].square().log1p(),
        lambda t: (math.pi / 2 + t.atan()).log(),
    ),
    "steep": (
        lambda t: gw.Sublevel(gw.Sphere(3), lambda x: x[:, 2], t),
        lambda x: 20 * x[:, 2],
        lambda t: 20 * t,
    ),
    "zero at other walls": (
        triangle,
        lambda x: 2 * x[:, 1].log(),
        lambda t: (1 - (1 - t) ** 4).log(),
    ),
    "a gap in the support": (
        lambda t: gw.Polytope(gw.Euclidean(1), faces(1), torch.cat([t, torch.ones(1)])),
        lambda x: torch.where((x[:, 0] > -0.2) & (x[:, 0] < 0.4), -math.inf, 0.0),
        lambda t: (t + 0.4).log(),
    ),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_log_normalizer(name):
    region, log_prob, exact = DENSITIES[name]
    t = torch.tensor([0.5], requires_grad=True)
    assert error(gw.log_normalizer(region(t), log_prob, seed=0).value, t, exact) < TOLERANCE


def test_a_mean_through_the_wall_the_density_and_the_statistic():
    def exact(t):
        edge = t[0] - t[1]
        return t[2] * (t[1] - (-edge.square() / 2).exp() / math.sqrt(2 * math.pi) / normal_mass(edge))

    t = torch.tensor([0.5, 0.2, 2.0], requires_grad=True)
    draws = gw.sample(half_space(3, t[0]), lambda x: -(x - t[1]).square().sum(-1) / 2, seed=0)
    assert error(draws.mean(lambda x: t[2] * x[:, 0]).value, t, exact) < TOLERANCE


@pytest.mark.parametrize(("shift", "constant"), [(0, 0), (1e3, 1e5)])
def test_a_mean_in_a_balls_centre_and_radius(shift, constant):
    t = torch.tensor([0.5, 2.0], requires_grad=True)
    ball = gw.Ball(gw.Euclidean(10), shift + t[0] * torch.eye(10)[0], t[1])
    mean = gw.sample(ball, seed=0).mean(lambda x: constant + (x - shift).square().sum(-1))
    assert error(mean.value, t, lambda t: t[0] ** 2 + t[1] ** 2 * 10 / 12) < TOLERANCE


def test_a_batch_of_regions_in_different_units():
    radii = torch.tensor([[0.01], [1.0], [30.0]], requires_grad=True)
    discs = gw.Sublevel(PLANE, lambda x: x.norm(dim=-1) - radii)
    size = gw.log_volume(discs, batch=3, seed=0).value
    mean = gw.sample(discs, batch=3, seed=0).mean(lambda x: x.norm(dim=-1)).value
    assert (torch.autograd.grad(size.sum(), radii)[0] * radii).flatten().tolist() == pytest.approx([2] * 3, rel=0.1)
    assert torch.autograd.grad(mean[1], radii)[0].flatten().tolist() == pytest.approx([0, 2 / 3, 0], rel=0.1)
