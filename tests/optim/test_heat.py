"""The default temperature of ``AnnealedLangevin``."""

import devices
import pytest
import torch
from networks import descend
from torch import nn

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

Langevin = gw.optim.AnnealedLangevin


def glass(copies, side=5, dtype=torch.float32):
    """Copies of an XY spin glass on a periodic cube, and their energies."""
    couplings = devices.randn(3, side, side, side, seed=0, dtype=dtype)
    start = nn.functional.normalize(devices.randn(copies, side, side, side, 2, seed=1, dtype=dtype), dim=-1)
    spins = geoopt.ManifoldParameter(start, manifold=geoopt.Sphere())
    return (
        spins,
        lambda: -sum(j * (spins * spins.roll(1, a + 1)).sum(-1) for a, j in enumerate(couplings)).sum((1, 2, 3)),
    )


def test_heat_finds_lower_minima_than_descent():
    ends = []
    for heat in (0.0, 1.0):
        spins, energies = glass(24)
        optimizer = Langevin([spins], 0.1, heat=heat, total_steps=600, seed=0)
        descend(optimizer, lambda: energies().sum(), 600)  # noqa: B023
        ends.append(energies().detach())
    gains = ends[0] - ends[1]
    assert gains.mean() > 4 * gains.std() / len(gains) ** 0.5


def temperatures(factor=1.0, heat=1.0):
    spins, energies = glass(1, dtype=torch.float64)
    optimizer, values = Langevin([spins], 0.2, heat=heat, eps=0, total_steps=200, seed=0), []
    for _ in range(110):
        descend(optimizer, lambda: factor * energies().sum(), 1)
        values.append(optimizer.temperature / factor)
    return torch.tensor(values)


def test_the_temperature_follows_heat_and_the_scale_of_the_loss_and_ends():
    usual = temperatures()
    assert not usual[:40].any() and usual[40:100].all() and not usual[100:].any()
    torch.testing.assert_close(temperatures(factor=2.0**-30), usual)
    assert temperatures(heat=0.25).sum() < 0.75 * usual.sum() and not temperatures(heat=0).any()


@pytest.mark.parametrize("steps", [10, 30, 50], ids=["descending", "kicked", "hot"])
def test_a_heated_run_resumes_bit_for_bit(steps):
    (first, one), (second, other) = glass(1), glass(1)
    optimizer, resumed = (Langevin([x], 0.2, total_steps=300, seed=seed) for seed, x in enumerate((first, second)))
    descend(optimizer, lambda: one().sum(), steps)
    second.data.copy_(first)
    resumed.load_state_dict(optimizer.state_dict())
    descend(optimizer, lambda: one().sum(), 70 - steps)
    descend(resumed, lambda: other().sum(), 70 - steps)
    assert torch.equal(first, second) and resumed.temperature == optimizer.temperature > 0


def test_a_rate_that_restarts_from_nearly_zero_is_safe():
    spins, energies = glass(1)
    optimizer = Langevin([spins], 0.2, total_steps=300, seed=0)
    descend(optimizer, lambda: energies().sum(), 45)
    optimizer.param_groups[0]["lr"] = 1e-12
    descend(optimizer, lambda: energies().sum(), 4)
    optimizer.param_groups[0]["lr"] = 0.2
    before = spins.detach().clone()
    descend(optimizer, lambda: energies().sum(), 1)
    assert optimizer.temperature > 0 and (spins - before).norm(dim=-1).mean() < 0.5


@pytest.mark.parametrize("lr", [1e-3, 1e-2])
def test_a_network_is_not_heated_unless_asked(lr):
    x = devices.randn(512, 16, seed=0)
    labels, losses, heated = (x[:, :4] * x[:, 4:8]).argmax(1), [], []
    for heat in (0.0, 1.0, 2.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        optimizer = Langevin(model.parameters(), lr, heat=heat, total_steps=200, seed=0)
        for step in range(200):
            rows = slice(64 * (step % 8), 64 * (step % 8 + 1))
            descend(optimizer, lambda: nn.functional.cross_entropy(model(x[rows]), labels[rows]), 1)  # noqa: B023
            if step == 50:
                heated.append(optimizer.temperature > 0)
        losses.append(nn.functional.cross_entropy(model(x), labels).item())
    assert heated == [False, False, True]
    assert losses[1] < losses[0] + 0.01


@pytest.mark.parametrize("total_steps", [None, 300])
@pytest.mark.parametrize("manifold", [geoopt.Euclidean(), geoopt.PoincareBall()], ids=str)
def test_a_convex_problem_is_left_to_adam_unless_asked(manifold, total_steps):
    goal = 0.1 * devices.randn(10, 4, seed=0)

    def end(kind, **options):
        x = geoopt.ManifoldParameter(torch.zeros(10, 4), manifold=manifold)
        descend(kind([x], 0.05, **options), lambda: (x - goal).square().sum(), 50)
        return x.data

    adam = end(geoopt.optim.RiemannianAdam)
    torch.testing.assert_close(end(Langevin, total_steps=total_steps, seed=0), adam)
    assert (end(Langevin, total_steps=total_steps, heat=2.0, seed=0) - goal).norm() > 2 * (adam - goal).norm()


@pytest.mark.parametrize(("total_steps", "plain"), [(None, 1), (140, 1), (300, 1000)], ids=["endless", "short", "flat"])
def test_there_is_no_kick_where_no_heat_could_follow(total_steps, plain):
    ends = []
    for heat in (0.0, 1.0):
        (spins, energies), x = glass(1), nn.Parameter(torch.ones(plain))
        optimizer = Langevin([spins, x], 0.2, heat=heat, total_steps=total_steps, seed=0)
        descend(optimizer, lambda: energies().sum() + x.square().sum(), 50)  # noqa: B023
        ends.append(spins.data)
    assert torch.equal(*ends)


def test_a_plain_parameter_stays_cold_beside_heated_points():
    (spins, energies), ours, theirs = glass(1), nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = Langevin([spins, ours], 0.2, total_steps=300, seed=0)
    descend(optimizer, lambda: energies().sum() + ours.square().sum(), 60)
    descend(torch.optim.Adam([theirs], 0.2), lambda: theirs.square().sum(), 60)
    assert optimizer.temperature > 0
    torch.testing.assert_close(ours, theirs)
