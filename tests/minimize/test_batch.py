import math

import devices
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.schedules import GoyalShetty

DOUBLE = torch.float64
ROTATIONS = gw.SpecialOrthogonal(3)
#: Twelve orders of magnitude, so that no one temperature or tolerance could serve them all.
SCALES = torch.logspace(-6, 6, 7, dtype=DOUBLE)
POSES = ROTATIONS.random(7, 3, 3, dtype=DOUBLE, seed=0).as_subclass(torch.Tensor)


def misfit(r):
    """Least at each problem's pose, with a shell of local minima around it."""
    cosine = ((r * POSES[:, None]).sum((-1, -2)) - 1) / 2
    return SCALES[:, None] * (-cosine - 0.5 * (8 * (1 - cosine)).cos())


@pytest.mark.parametrize(
    "mode", [{}, {"gradient": False}, {"kernel": GeodesicWalk()}], ids=["default", "values", "walk"]
)
def test_each_problem_finds_its_own_minimum(mode):
    best = gw.anneal(ROTATIONS, misfit, batch=7, dtype=DOUBLE, seed=0, **mode)
    assert ROTATIONS.dist(best.point, POSES).max() < 1e-6 and best.converged.all()
    assert torch.allclose(best.value / SCALES, torch.tensor(-1.5, dtype=DOUBLE), rtol=1e-12)
    assert best.history.best.shape == best.history.temperature.shape == (7, len(best.history.evaluations))
    assert 1e10 < best.history.temperature[-1, 0] / best.history.temperature[0, 0] < 1e14


@pytest.mark.parametrize("mode", [{}, {"gradient": False}, {"schedule": GoyalShetty(1e-2, 0.1)}])
def test_each_problem_has_its_own_region(mode):
    heights = torch.tensor([[0.2], [0.6], [0.8]], dtype=DOUBLE)
    caps = gw.Sublevel(gw.Sphere(3), lambda x: heights - x[..., 0])

    def objective(x):
        assert (x[..., 0] >= heights).all()
        return -x[..., 1]

    best = gw.anneal(caps, objective, batch=3, dtype=DOUBLE, seed=0, **mode)
    assert (best.value + (1 - heights[:, 0] ** 2).sqrt()).max() < (1e-2 if "schedule" in mode else 1e-9)


def test_each_problem_has_its_own_verdict():
    with pytest.warns(gw.ConvergenceWarning, match="In 1 of 2 problems, the first being 1"):
        best = gw.anneal(gw.Sphere(3), lambda x: x[..., 0] * torch.tensor([[1.0], [0.0]]), batch=2, seed=0)
    assert best.converged.tolist() == [True, False]


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
@pytest.mark.parametrize("budget", [1, 9, 200])
def test_the_budget_is_for_each_problem(budget):
    counts = []
    best = gw.anneal(ROTATIONS, lambda r: counts.append(r.shape[1]) or misfit(r), batch=7, max_evaluations=budget)
    assert sum(counts) == best.evaluations <= budget


def test_gradients_of_a_batch():
    pulls = devices.randn(4, 3, seed=0, dtype=DOUBLE).requires_grad_()
    best = gw.anneal(gw.Sphere(3), lambda x: -(x * pulls[:, None]).sum(-1), batch=4, dtype=DOUBLE, seed=0)
    lengths = pulls.norm(dim=-1)
    ours, truth = best.value.sum() + best.point[:, 0].sum(), (pulls[:, 0] / lengths - lengths).sum()
    assert torch.allclose(*(torch.autograd.grad(y, pulls)[0] for y in (ours, truth)), atol=1e-6)


@pytest.mark.parametrize("batch", [None, 7])
def test_an_earlier_result_is_a_warm_start(batch):
    objective = misfit if batch else lambda r: misfit(r[None])[0]
    earlier = gw.anneal(ROTATIONS, objective, batch=batch, dtype=DOUBLE, seed=0)
    with pytest.warns(gw.ConvergenceWarning):
        again = gw.anneal(ROTATIONS, objective, batch=batch, init=earlier, max_evaluations=2)
    assert torch.allclose(again.value, earlier.value, rtol=1e-12, atol=0)


def test_a_batch_has_runners_up():
    depths = torch.tensor([[4.0, 3.5, 3.0], [1.0, 2.0, 2.0]], dtype=DOUBLE)
    best = gw.anneal(gw.Sphere(3), lambda x: -(x**4 * depths[:, None]).sum(-1), batch=2, dtype=DOUBLE, seed=0)
    values = torch.stack([best.value] + [other.value for other in best.runners_up], 1)
    assert torch.allclose(values, -values.new_tensor([[4, 3.5, 3], [2, 1, -math.inf]]))
    assert best.runners_up[0].point.abs().argmax(-1).tolist() == [1, 0] and best.runners_up[1].islands[1] == 0
    assert best.converged.device == best.agreeing.device == best.value.device


def test_a_batch_hops():
    """Each of 8 angles has five wells, so that a descent from a fresh start all but never finds the lowest."""
    shifts = devices.randn(3, 1, 8, seed=0, dtype=DOUBLE)

    def wells(x):
        return (2 - 0.5 * (x - shifts).cos() - 1.5 * (5 * (x - shifts)).cos()).sum(-1)

    best = gw.anneal(gw.Torus(8), wells, batch=3, stop_below=1e-9, max_evaluations=60_000, dtype=DOUBLE, seed=0)
    assert best.reason == "stop_below"


def test_a_batch_averages_each_problems_own_noise():
    generator, noise = devices.generator(0), torch.tensor([[0.1], [0.01], [0.0]])

    def objective(x):
        return -x[..., 0] + noise * torch.randn(x.shape[:2], generator=generator)

    best = gw.anneal(gw.Sphere(3), objective, batch=3, seed=0)
    truth = -best.point[:, 0]
    assert best.converged.all() and (truth + 1 <= 0.3 * noise[:, 0] + 1e-6).all()
    assert ((best.value - truth).abs() <= 5 * best.stderr + 1e-7).all()
    assert torch.allclose(best.stderr.float(), noise[:, 0] / 16, rtol=0.5, atol=1e-7)  # a mean of 256
