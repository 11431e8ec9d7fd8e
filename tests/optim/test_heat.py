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
