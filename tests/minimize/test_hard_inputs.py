"""Objectives and budgets that break other minimisers."""

import math
import time

import devices
import numpy
import pytest
import scipy.optimize
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, Slice
from torchgeowalk.schedules import Geometric, GoyalShetty

SPHERE = gw.Sphere(5)
POLE = torch.eye(5, dtype=torch.float64)[0]
#: Every way of running.
MODES = {
    "default": {},
    "values": {"gradient": False},
    "walk": {"kernel": GeodesicWalk()},
    "paper": {"schedule": GoyalShetty(1e-3, 0.1)},
}
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def height(x):
    return -x[:, 0]


def bumpy(x):
    """Least, -1.3, at the pole."""
    return -x[:, 0] - 0.3 * (9 * x[:, 1:]).cos().mean(-1)


class Watched:
    def __init__(self, function, fail_after=math.inf, error=None):
        self.function, self.fail_after, self.error = function, fail_after, error
        self.count, self.lowest, self.sizes = 0, math.inf, []

    def __call__(self, x):
        if self.count >= self.fail_after:
            raise self.error
        values = self.function(x)
        self.count += len(x)
        self.sizes.append(len(x))
        self.lowest = min(self.lowest, float(values.detach().min()))
        return values


@pytest.mark.parametrize("gradient", ["auto", False])
def test_scale_and_offset_change_neither_the_minimiser_nor_the_cost(gradient):
    costs = []
    for scale, offset in [(1, 0), (1e6, 0), (1e-6, 0), (1, 1e6)]:
        function = lambda x, scale=scale, offset=offset: scale * bumpy(x) + offset  # noqa: E731
        best = gw.anneal(SPHERE, function, gradient=gradient, dtype=torch.float64, seed=0)
        assert (best.point - POLE).norm() < (1e-4 if offset else 1e-6)  # an offset leaves ten digits, and so five
        costs.append(best.evaluations)
    assert max(costs) < 3 * min(costs)


@modes
def test_nan_is_never_the_best(mode):
    best = gw.anneal(SPHERE, lambda x: torch.where(x[:, 1] > 0.1, math.nan, -x[:, 0]), seed=0, **mode)
    assert best.value < -0.999


@modes
def test_nothing_but_nan_is_an_error(mode):
    with pytest.raises(ValueError, match="NaN or \\+inf at all"):
        gw.anneal(SPHERE, lambda x: x[:, 0] * math.nan, seed=0, **mode)


def test_a_small_patch_with_values_is_found():
    best = gw.anneal(SPHERE, lambda x: torch.where(x[:, 0] > 0.98, x[:, 1:].square().sum(-1), math.nan), seed=0)
    assert best.value < 1e-10


@modes
@pytest.mark.parametrize("kind", ["ball", "oracle"])
def test_a_minimum_beyond_the_wall_is_met_from_inside(mode, kind):
    region = gw.Ball(SPHERE, POLE, 0.9) if kind == "ball" else gw.Region(SPHERE, lambda x: x[:, 0] >= math.cos(0.9))

    def guarded(x):
        assert region.contains(x.detach()).all()
        return -x[:, 1]

    best = gw.anneal(region, guarded, dtype=torch.float64, seed=0, **mode)
    assert region.contains(best.point[None])
    assert best.value + math.sin(0.9) < (1e-3 if "schedule" in mode else 1e-9)


@modes
def test_a_constant_ends_and_says_so(mode):
    with pytest.warns(gw.ConvergenceWarning, match="same at every point"):
        best = gw.anneal(SPHERE, lambda x: x[:, 0] * 0 + 3, seed=0, **mode)
    assert (best.value, best.reason, best.converged) == (3, "flat", False)


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: (-20 * x[:, 0]).floor(), -20),
        (lambda x: (x[:, 0] < 0.99).float(), 0),
        (lambda x: x[:, 0] < 0.5, 0),
        (lambda x: -x[:, 0].detach() + 0 * x[:, 1], -1),
        (lambda x: -x[:, 0] + (0 * x[:, 1]).sqrt(), -1),
        (lambda x: -x[:, 0].detach() + (x[:, 0] - x[:, 0].detach()), -1),
    ],
    ids=["steps", "needle", "bool", "zero gradient", "nan gradient", "wrong gradient"],
)
def test_objectives_with_no_useful_gradient(function, least):
    assert gw.anneal(SPHERE, function, seed=0).value == pytest.approx(least, abs=1e-6)


@modes
@pytest.mark.parametrize("space", [gw.Sphere(2), gw.SpecialOrthogonal(2)], ids=repr)
def test_dimension_one(mode, space):
    assert gw.anneal(space, lambda x: x.flatten(1)[:, 0], seed=0, **mode).value < -0.999


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
@pytest.mark.parametrize(
    "mode", [*MODES.values(), {"kernel": Hamiltonian()}, {"kernel": Slice()}], ids=[*MODES, "hamiltonian", "slice"]
)
@pytest.mark.parametrize("budget", [1, 7, 30, 101, 350, 1000])
def test_a_budget_is_never_exceeded(mode, budget):
    watched = Watched(bumpy)
    best = gw.anneal(SPHERE, watched, max_evaluations=budget, seed=0, **mode)
    assert watched.count <= best.evaluations <= budget
    assert best.value == pytest.approx(float(bumpy(best.point[None])), abs=1e-6)
    if "kernel" not in mode:
        assert (best.evaluations, best.value) == (watched.count, watched.lowest)


def test_a_small_budget_is_spent_frugally():
    with pytest.warns(gw.ConvergenceWarning, match="max_evaluations"):
        runs = [gw.anneal(SPHERE, height, gradient=False, max_evaluations=300, seed=seed) for seed in range(9)]
    assert torch.stack([best.value for best in runs]).median() < -0.9999  # 300 blind draws reach about -0.95


@modes
def test_ctrl_c_returns_the_best_so_far(mode):
    watched = Watched(bumpy, 500, KeyboardInterrupt)
    with pytest.warns(gw.ConvergenceWarning, match="interrupted"):
        best = gw.anneal(SPHERE, watched, seed=0, **mode)
    assert (best.value, best.reason, best.converged) == (watched.lowest, "interrupted", False)


@modes
def test_an_exception_carries_the_best_so_far(mode):
    watched = Watched(bumpy, 500, ZeroDivisionError("the simulator failed"))
    with pytest.raises(ZeroDivisionError) as caught:
        gw.anneal(SPHERE, watched, seed=0, **mode)
    assert caught.value.best.value == watched.lowest
    assert ".best" in caught.value.__notes__[0]


@modes
def test_stop_below_ends_at_once(mode):
    calls_after = []

    def function(x):
        calls_after.append(watched.lowest <= -0.999)
        return height(x)

    watched = Watched(function)
    best = gw.anneal(SPHERE, watched, stop_below=-0.999, seed=0, **mode)
    assert best.value <= -0.999 and best.converged and best.reason == "stop_below"
    assert not any(calls_after)


def test_max_seconds():
    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        assert gw.anneal(SPHERE, bumpy, max_seconds=1e-9, seed=0).evaluations < 10


@pytest.mark.parametrize("gradient", ["auto", False])
def test_no_lower_bound_is_not_called_converged(gradient):
    with pytest.warns(gw.ConvergenceWarning, match="no lower bound"):
        assert not gw.anneal(gw.Euclidean(3), height, gradient=gradient, seed=0).converged


@pytest.mark.parametrize("array", [pytest.param(False, marks=pytest.mark.cpu), True])
def test_numpy_and_edits_in_place(array):
    def simulator(x):
        value = -numpy.asarray(x)[0]
        x[:] = 0
        return value

    best = gw.anneal(gw.Sphere(3), gw.pointwise(simulator, numpy=array), stop_below=-0.9999, seed=0)
    assert best.point[0] >= 0.9999


@pytest.mark.parametrize("budget", [None, 4000])
def test_noise_is_averaged_away(budget):
    generator = devices.generator(0)
    watched = Watched(lambda x: height(x) + 0.1 * torch.randn(len(x), generator=generator))
    with pytest.warns(gw.ConvergenceWarning) if budget else torch.no_grad():
        best = gw.anneal(SPHERE, watched, max_evaluations=budget, seed=0)
    truth = float(height(best.point[None]))
    assert truth < -0.95 and watched.count == best.evaluations <= (budget or math.inf)
    assert abs(best.value - truth) < 4 * best.stderr < 0.05
    assert watched.lowest < truth - 0.2  # what the lucky draw would have claimed


@pytest.mark.cpu  # whose cache sets the size
def test_a_large_objective_is_called_in_small_batches():
    weights = torch.full((2**17,), 2.0**-17)
    watched = Watched(lambda x: (x[:, :1] * weights).sum(-1))
    gw.anneal(gw.Sphere(3), watched, walkers=200, gradient=False, stop_below=-0.9999, seed=0)
    assert max(watched.sizes) < 10


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_evaluations": 0}, ValueError, "max_evaluations must be at least 1"),
        ({"stop_below": math.nan}, ValueError, "stop_below"),
        ({"gradient": "yes"}, ValueError, "gradient must be"),
        ({"gradient": False, "kernel": Hamiltonian()}, ValueError, "needs gradients"),
        ({"schedule": Geometric}, TypeError, "schedule must be an instance"),
        ({"walkers": 10**12}, ValueError, "GiB"),
        ({"gradient": True, "objective": lambda x: x[:, 0].detach()}, ValueError, "no gradient"),
        ({"objective": lambda x: x.sum()}, ValueError, "gw.pointwise"),
        ({"objective": lambda x: torch.rand(len(x)), "kernel": GeodesicWalk()}, ValueError, "two values"),
        ({"space": gw.Grassmann(4, 2), "objective": lambda x: x[:, 0, 0]}, ValueError, "basis or phase"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        gw.anneal(**{"space": SPHERE, "objective": height, **options})


@pytest.mark.parametrize("penalty", [1e3, 1e6])
def test_limits_written_as_a_penalty(penalty):
    def hand(angles):
        return torch.stack([angles.cumsum(-1).cos().sum(-1), angles.cumsum(-1).sin().sum(-1)], -1)

    for goal in hand(2 * torch.rand(6, 6, generator=torch.Generator().manual_seed(0), device="cpu") - 1).to(
        torch.get_default_device()
    ):
        best = gw.anneal(
            gw.Torus(6), lambda q, goal=goal: (hand(q) - goal).norm(dim=-1) + penalty * (q.abs() > 1.2).any(-1), seed=0
        )
        assert best.value < 1e-5


def test_a_few_islands_on_a_small_budget_vouch_for_nothing():
    with pytest.warns(gw.ConvergenceWarning, match="max_evaluations"):
        assert not gw.anneal(gw.Sphere(5), lambda x: (9 * x).cos().sum(-1), max_evaluations=200, seed=0).converged


def wide_and_deep(x):
    return -(5 * (x[..., 0] - 1)).exp() - 1.3 * (30 * (x[..., 1] - 1)).exp()


def test_a_wide_basin_does_not_hide_a_deeper_one():
    assert all(gw.anneal(gw.Sphere(4), wide_and_deep, seed=seed).value < -1.3 for seed in range(25))
    assert (gw.anneal(gw.Sphere(4), wide_and_deep, batch=50, seed=0).value < -1.3).all()


@pytest.mark.parametrize("noise", [0.001, 0.1])
def test_nor_does_noise(noise):
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    for seed in range(4):
        best = gw.anneal(
            gw.Sphere(4), lambda x: wide_and_deep(x) + noise * torch.randn(len(x), generator=generator), seed=seed
        )
        assert wide_and_deep(best.point) < -1.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_at_a_vertex_is_not_noise(dtype):
    rows = torch.randn(41, 12, generator=torch.Generator().manual_seed(1), device="cpu", dtype=dtype)
    walls = torch.cat([rows[1:], torch.eye(12, device="cpu"), -torch.eye(12, device="cpu")])
    truth = scipy.optimize.linprog(rows[0].numpy(), walls.numpy(), [1] * len(walls), bounds=(None, None)).fun
    region = gw.Polytope(gw.Euclidean(12), walls.to(torch.get_default_device()), 1.0)
    for seed in range(4):
        best = gw.anneal(region, lambda x: x @ rows[0].to(x), seed=seed)
        assert best.stderr == 0 and abs(best.value - truth) < 1e-5 and region.contains(best.point)


def test_the_minimum_is_in_a_small_piece():
    centers, radii = torch.tensor([[0.0, 0, 0], [3, 2, 1]]), torch.tensor([1.0, 0.02])
    region = gw.Sublevel(gw.Euclidean(3), lambda x: ((x[:, None] - centers).norm(dim=-1) - radii).amin(-1))
    for seed in range(4):
        assert gw.anneal(region, lambda x: -x[:, 0], seed=seed).value == pytest.approx(-3.02, abs=1e-5)


def test_rare_wells_in_a_plateau_are_not_vouched_for():
    wells = gw.Sphere(4).random(30, 4, seed=0).as_subclass(torch.Tensor)
    with pytest.warns(gw.ConvergenceWarning, match="flat over most"):
        gw.anneal(gw.Sphere(4), lambda x: (x[:, None] - wells).square().sum(-1).clamp_max(0.002).sum(-1), seed=0)


@pytest.mark.parametrize("mode", [*MODES.values(), {"batch": 2}], ids=[*MODES, "batch"])
@pytest.mark.parametrize("kind", ["sphere", "cap"])
def test_max_seconds_holds_in_many_dimensions(mode, kind):
    sphere, weights = gw.Sphere(20_000), torch.linspace(0, 1, 20_000)
    space = sphere if kind == "sphere" else gw.Sublevel(sphere, lambda x: 0.1 - x[..., 0])
    start, init = time.process_time(), None if kind == "sphere" else torch.eye(1, 20_000)[0]
    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        best = gw.anneal(space, lambda x: x.square() @ weights, init=init, max_seconds=0.3, seed=0, **mode)
    assert time.process_time() - start < 3 * torch.get_num_threads() and best.value.isfinite().all()


@pytest.mark.parametrize("gradient", ["auto", False])
def test_minus_infinity_is_no_minimum(gradient):
    with pytest.warns(gw.ConvergenceWarning, match="no lower bound"):
        best = gw.anneal(SPHERE, lambda x: (0.9 - x[:, 0]).clamp_min(0).log(), gradient=gradient, seed=0)
    assert best.value == -math.inf and best.evaluations < 20_000


def test_one_walker_still_finds_agreement():
    assert gw.anneal(SPHERE, bumpy, walkers=1, seed=0).value == pytest.approx(-1.3)


def test_islands_that_share_a_wrong_coordinate_are_not_believed():
    """On Rastrigin's function, three islands often agree on a minimum that is one coordinate away from the lowest."""
    for seed in (9, 15):  # on which they do
        best = gw.anneal(gw.Euclidean(5), lambda x: (x * x - 10 * (2 * math.pi * x).cos() + 10).sum(-1), seed=seed)
        assert best.value < 1e-3


def test_descents_that_jam_at_a_kink_of_the_wall():
    cube = gw.Sublevel(gw.Euclidean(6), lambda x: x.abs().amax(-1) - 1)
    slopes = torch.arange(1, 7, dtype=torch.float64)
    best = gw.anneal(cube, lambda x: x @ slopes, dtype=torch.float64, seed=0)
    assert abs(best.value + 21) < 1e-6 and best.agreeing <= best.islands
