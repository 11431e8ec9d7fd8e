import math

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, HitAndRun, Slice
from torchgeowalk.schedules import Geometric, GoyalShetty


def test_the_papers_temperatures_and_guarantee():
    cap = gw.Ball(gw.Sphere(10), torch.eye(10, dtype=torch.float64)[0], 0.5)
    best = gw.anneal(cap, lambda x: -x[:, 1], schedule=GoyalShetty(0.01, 0.1, start=2), kernel=GeodesicWalk(), seed=0)
    temperatures = best.history.temperature.unique_consecutive()
    assert temperatures[0] == 2 and temperatures[-1] == pytest.approx(0.01 * 0.1 / 10)
    assert torch.allclose(temperatures[1:-1] / temperatures[:-2], torch.tensor(2 / 3, dtype=torch.float64))
    assert 0 < best.value + math.sin(0.5) < 0.01 and best.reason == "schedule"
    assert best.agreeing >= 0.9 * best.islands  # Theorem 4, for each independent trial


def test_each_stage_draws_from_the_gibbs_law():
    """At temperature T, the height on S² is exponential with mean 1 - T, less a term of exp(-2/T)."""
    seen = []

    class Keeper(GeodesicWalk):
        def step(self, *arguments):
            state, info = super().step(*arguments)
            seen.append(state.point)
            return state, info

    schedule = GoyalShetty(0.6, 0.5, steps=40)  # ends at 0.1
    gw.anneal(gw.Sphere(3), lambda x: -x[:, 2], schedule=schedule, kernel=Keeper(), walkers=4096, seed=0)
    heights = seen[-1][..., 2]
    assert abs(heights.mean() - 0.9) < 4 * 0.1 / math.sqrt(4096)  # a temperature 10% off is 6 errors away


@pytest.mark.parametrize(
    "kernel", [GeodesicWalk(), Slice(), HitAndRun(), Hamiltonian()], ids=lambda k: type(k).__name__
)
def test_every_kernel_anneals(kernel):
    cap = gw.Ball(gw.Sphere(4), torch.eye(4)[0], 1.0)
    best = gw.anneal(cap, lambda x: -x[:, 0], kernel=kernel, schedule=Geometric(1, 0.3), walkers=32, seed=0)
    assert best.value == pytest.approx(-1, abs=1e-6)
    assert best.history.temperature[:3].tolist() == pytest.approx([1, 0.3, 0.09])


def test_a_held_temperature_ends():
    best = gw.anneal(gw.Sphere(3), lambda x: -x[:, 0], schedule=Geometric(0.1, 1), seed=0)
    assert best.value == pytest.approx(-1) and best.history.temperature.unique().tolist() == [pytest.approx(0.1)]


def test_a_stuck_walk_is_not_trusted():
    with pytest.warns(gw.ConvergenceWarning, match="schedule ended"):
        gw.anneal(gw.Sphere(10), lambda x: -x[:, 0], schedule=GoyalShetty(1e-3, 0.1), kernel=GeodesicWalk(1e-5), seed=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Geometric(0, 0.5),
        lambda: Geometric(1, 1.5),
        lambda: GoyalShetty(-1, 0.1),
        lambda: GoyalShetty(0.1, 1),
        lambda: GoyalShetty(0.1, 0.1, steps=0),
    ],
)
def test_bad_schedules(build):
    with pytest.raises(ValueError, match="must be"):
        build()
