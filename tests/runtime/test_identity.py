"""State from one problem is never taken for another's: in a checkpoint, a warm start or a Gibbs law."""

import math

import devices
import laws
import numpy
import pytest
import torch

import torchgeowalk as gw

S2 = gw.Sphere(3)
QUICK = {"walkers": 128, "draws": 8, "seed": 0}


def well(x, width=0.01):
    return (-(x - torch.tensor([0, 1.0, 0]).to(x)).square().sum(-1) / width).exp()


def height(x):
    return x[:, 2]


def in_numpy(function):
    return lambda x: numpy.asarray(devices.host(function(x)))


def sampling(space, log_prob=None, **options):
    return lambda path: gw.sample(space, log_prob, checkpoint=path, **QUICK, **options).points


def minimising(objective):
    return lambda path: gw.anneal(S2, objective, checkpoint=path, seed=0).point


def ellipse(stretch):
    return gw.LevelSet(lambda x: stretch * x[:, 0] ** 2 + x[:, 1] ** 2 - 1, 2)


#: Each gives a run from a number, and changes with it only away from the walkers, or in what its ``repr`` leaves out.
FAMILIES = {
    "offset": lambda t: sampling(gw.Polytope(S2, [[0, 0, -1]], 0.2 * t)),
    "idle wall": lambda t: sampling(gw.Polytope(S2, [[0, 0, -1], [1, 0, 0]], [0, 1 + t]), lambda x: x[:, 2]),
    "centre": lambda t: sampling(gw.Ball(S2, torch.eye(3)[t], 0.5)),
    "level": lambda t: sampling(gw.Sublevel(S2, lambda x: x[:, 0], 0.1 * t)),
    "oracle": lambda t: sampling(gw.Region(S2, lambda x: (x[:, 0] > 0) | (well(x.roll(1, -1)) * t > 1.5)), height),
    "NumPy oracle": lambda t: sampling(gw.Region(S2, lambda x: devices.host(x)[:, 0] > 0.2 * t), height),
    "needle": lambda t: sampling(S2, lambda x: 50 * x[:, 2] + t * well(x, 1e-6)),
    "NumPy density": lambda t: sampling(S2, lambda x: 50 * devices.host(x)[:, 2] + t * (devices.host(x)[:, 2] < -0.8)),
    "large constant": lambda t: sampling(S2, lambda x: (5 + 0.1 * t) * devices.host(x)[:, 0] - 1e4),
    "init": lambda t: sampling(S2, lambda x: x[:, 2], init=torch.eye(3)[t]),
    "equation": lambda t: sampling(ellipse(t)),
    "batch": lambda t: sampling(S2, lambda x: torch.tensor([[1.0], [t]]) * x[..., 2], batch=2),
    "objective": lambda t: minimising(lambda x: -x[:, 0] - t * well(x, 1e-4)),
}


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_knows_its_problem(name, tmp_path):
    path, family = tmp_path / "run.pt", FAMILIES[name]
    assert torch.equal(family(1)(path), family(1)(path))
    with pytest.raises(ValueError, match="another problem"):
        family(2)(path)


def test_noise_and_the_size_of_a_batch_are_no_part_of_a_problem(tmp_path):
    def noisy(x):
        return x.reshape(len(x), -1)[:, 0] * torch.ones(len(x)) + 0.01 * torch.randn(len(x))

    torch.manual_seed(0)
    first, again = (gw.anneal(S2, noisy, seed=0, checkpoint=tmp_path / "run.pt") for _ in range(2))
    assert first.stderr > 0 and torch.equal(first.point, again.point)


@pytest.mark.parametrize("wrap", [lambda function: function, in_numpy], ids=["torch", "NumPy"])
def test_a_warm_start_meets_a_mode_that_rose(wrap):
    weight = torch.tensor(-200.0)
    log_prob = wrap(lambda x: torch.logaddexp(30 * (x[:, 0] - 1), weight + 30 * (-x[:, 1] - 1)))
    earlier = gw.sample(gw.Sphere(4), log_prob, seed=0)
    weight.zero_()
    draws = gw.sample(gw.Sphere(4), log_prob, init=earlier, seed=1)
    laws.assert_right(draws.mean(lambda x: -x[:, 1] > x[:, 0]), 0.5)


def test_a_warm_start_meets_a_spike_that_no_probe_sees():
    n, kappa, shift = 8, 300.0, torch.tensor(-1e4)
    height = math.log(0.3 / 0.7) - math.lgamma(n) + (n - 1) * math.log(kappa)

    def log_prob(x):
        return torch.nn.functional.softplus(kappa * (x[:, 0].abs().square() - 1) + height + shift)

    earlier = gw.sample(gw.ComplexProjective(n), log_prob, seed=0)
    shift.zero_()
    draws = gw.sample(gw.ComplexProjective(n), log_prob, init=earlier, seed=1)
    laws.assert_right(draws.mean(lambda x: x[:, 0].abs() > 0.95), 0.3)


@pytest.mark.parametrize("kind", ["oracle", "sublevel"])
def test_a_warm_start_finds_a_new_piece(kind):
    lift = torch.tensor(9.0)

    def level(x):
        return torch.minimum(0.95 - x[:, 2], 0.95 + x[:, 2] + lift)

    region = gw.Sublevel(S2, level) if kind == "sublevel" else gw.Region(S2, lambda x: level(x) < 0)
    earlier = gw.sample(region, lambda x: x[:, 0], seed=0)
    lift.zero_()
    laws.assert_right(gw.sample(region, lambda x: x[:, 0], init=earlier, seed=1).mean(lambda x: x[:, 2] > 0), 0.5)


def test_a_warm_start_follows_a_surface_that_moved():
    radius = torch.tensor(1.0)
    circle = gw.LevelSet(lambda x: x.norm(dim=-1) - radius, 2)
    earlier = gw.sample(circle, seed=0)
    radius.fill_(1.2)
    assert torch.allclose(gw.sample(circle, init=earlier, seed=1).points.norm(dim=-1), radius, atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda function: function, in_numpy], ids=["torch", "NumPy"])
def test_gibbs_follows_a_region_that_grew_and_a_mode_that_rose(wrap):
    floor, weight, pole = torch.tensor(0.5), torch.tensor(-200.0), torch.eye(3)[2:]
    region = gw.Region(S2, wrap(lambda x: x[:, 2] > floor))
    law = gw.Gibbs(region, wrap(lambda x: torch.logaddexp(40 * (x[:, 2] - 1), weight - 40 * (x[:, 2] + 1))), seed=0)
    one_mode = math.log(40 / (2 * math.pi))
    assert abs(law.log_prob(pole) - one_mode) < 0.1
    floor.fill_(-2)
    assert abs(law.log_prob(pole) - one_mode) < 0.1
    weight.zero_()
    assert abs(law.log_prob(pole) - (one_mode - math.log(2))) < 0.1


def test_gibbs_does_not_run_again_if_nothing_changed():
    law = gw.Gibbs(gw.Ball(S2, [0, 0, 1], 1.0), lambda x: 5 * x[:, 2], seed=0)
    assert torch.equal(law.log_normalizer(), law.log_normalizer())
