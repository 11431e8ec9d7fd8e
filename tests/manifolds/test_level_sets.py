"""Level sets with bounds, in pieces, and with dependent or linear equations."""

import math

import pytest
import torch
from laws import assert_right

import torchgeowalk as gw
from torchgeowalk.kernels.surface_jump import SurfaceJump
from torchgeowalk.manifolds.level_set import Flat

QUICK = {"walkers": 256, "ess": 1000, "seed": 0}


def rank_one(x):
    """Symmetric 3 x 3 matrices v vᵀ with |v| = 1, by their upper halves. Off the surface the Jacobian has rank 6."""
    matrix = x[:, [0, 1, 2, 1, 3, 4, 2, 4, 5]].view(-1, 3, 3)
    return torch.cat([(matrix @ matrix - matrix).flatten(1), x[:, [0, 3, 5]].sum(-1, keepdim=True) - 1], -1)


def circle_three_times(x):
    sphere, plane = x.square().sum(-1) - 1, x[:, 2] - 0.6
    return torch.stack([1e4 * sphere, sphere * x[:, 0] + plane * x[:, 1], 1e-3 * plane], -1)


def test_the_dimension_follows_the_rank_on_the_surface():
    assert gw.LevelSet(rank_one, 6).dim == 2
    assert gw.LevelSet(circle_three_times, 3).dim == 1


def test_dependent_equations_give_the_uniform_law():
    draws = gw.sample(gw.LevelSet(circle_three_times, 3), **QUICK)
    assert circle_three_times(draws.points.flatten(0, 1))[:, 1].abs().max() < 1e-4
    assert_right(draws.mean(lambda x: x[:, :2] ** 4), 0.8**4 * 3 / 8)


@pytest.mark.parametrize(("center", "unit"), [(0, 1), (3000, 20)])
def test_pieces_that_bounds_cut_apart_get_their_lengths(center, unit):
    circle = gw.LevelSet(lambda x: ((x - center) / unit).square().sum(-1) - 1, 2)
    low, high = center + unit * torch.tensor([[-0.95, -0.5], [2, 0.9]], dtype=torch.float64)
    draws = gw.sample(gw.Polytope(circle, lower=low, upper=high), **QUICK)
    right = math.asin(0.5) + math.asin(0.9)
    assert_right(draws.mean(lambda x: (x[:, 0] > center).double()), right / (2 * right - 2 * math.acos(0.95)))


def test_jumps_keep_the_law_whatever_the_anchors():
    sphere, random = gw.LevelSet(lambda x: x.square().sum(-1) - 1, 3), torch.Generator().manual_seed(0)
    anchors = sphere.projx(torch.randn(12, 3, generator=random, device="cpu") + 0.7).to(torch.get_default_device())
    jump = SurfaceJump(anchors, torch.linspace(0.3, 0.8, 12))
    draws = gw.sample(sphere, lambda x: 3 * x[:, 2], kernel=jump, **QUICK)
    assert_right(draws.mean(lambda x: x[:, 2]), 1 / math.tanh(3) - 1 / 3)


def test_linear_equations_are_flat_and_follow_their_tensors():
    total = torch.tensor(1.0)
    plane = gw.LevelSet(lambda x: (x.sum(-1, keepdim=True) - total) * x.new_tensor([1, -2]), 3)
    assert plane.dim == 2 and plane.current() is plane.current()
    total += 2
    disk = gw.Sublevel(plane, lambda x: x.square().sum(-1), 4) & gw.Sublevel(plane, lambda x: x[:, 0] - x[:, 1])
    assert_right(gw.log_volume(disk, stderr=0.05, seed=0), math.log(math.pi / 2))


def test_a_polytope_of_linear_equations_is_presolved():
    simplex = gw.Polytope(gw.LevelSet(lambda x: x.sum(-1) - 1, 6), -torch.eye(6), torch.zeros(6))
    assert_right(gw.log_volume(simplex, stderr=0.05, seed=0), 0.5 * math.log(6) - math.lgamma(6))


@pytest.mark.parametrize(
    "constraint",
    [
        lambda x: x.abs().sum(-1) - 1,
        lambda x: x[:, 0] - x[:, 1].clamp_max(1e6),
        lambda x: x[:, 0] - (-(x[:, 1] - 500).square()).exp(),
    ],
)
def test_what_is_nearly_linear_is_not_flat(constraint):
    assert not isinstance(gw.LevelSet(constraint, 2).current(), Flat)


def test_contradictory_equations():
    with pytest.raises(ValueError, match="contradict"):
        gw.sample(gw.LevelSet(lambda x: x[:, :1] - x.new_tensor([1, 2]), 3), lambda x: -x.square().sum(-1))


def test_a_step_that_leaves_the_domain_is_refused():
    curve, x = gw.LevelSet(lambda x: x[:, 0].sqrt() - x[:, 1], 2), torch.ones(1, 2)
    y, _, log_jacobian = curve.flow(x, torch.tensor([[-4.0, -2]]))
    assert torch.equal(y, x) and log_jacobian == -math.inf
