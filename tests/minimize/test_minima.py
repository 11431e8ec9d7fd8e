"""Known global minima, with default settings."""

import math
from pathlib import Path

import devices
import numpy
import pytest
import torch
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchgeowalk as gw

DOUBLE = torch.float64
PROTEIN = Path(__file__).resolve().parents[3] / "shared/data/protein_registration.npz"
SPACES = [
    gw.Sphere(6),
    gw.SpecialOrthogonal(4),
    gw.Stiefel(4, 2),
    gw.Stiefel(3, 3),
    gw.Grassmann(5, 2),
    gw.Unitary(2),
    gw.SpecialUnitary(2),
    gw.ComplexProjective(3),
    gw.Torus(4),
    gw.Euclidean(2, 3),
    gw.Hyperbolic(4),
    gw.SPD(2),
    gw.Power(gw.Sphere(3), 3),
    gw.Product(gw.SpecialOrthogonal(3), gw.Euclidean(2)),
]


def pairs(x):
    rows, columns = torch.triu_indices(x.shape[1], x.shape[1], 1)
    return (x @ x.mH)[:, rows, columns]


@pytest.mark.parametrize("gradient", ["auto", False])
@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_a_planted_point_on_every_manifold(space, gradient):
    planted = space.features(space.random(dtype=DOUBLE, seed=1).as_subclass(torch.Tensor))
    misfit = lambda x: (space.features(x) - planted).square().sum(-1)  # noqa: E731
    best = gw.anneal(space, misfit, gradient=gradient, stop_below=1e-20, dtype=DOUBLE, seed=0)
    assert best.reason == "stop_below" and best.point.shape == space.shape
    assert space.check_point_on_manifold(best.point, atol=1e-9)


def test_a_level_set_and_a_chart():
    ring = gw.LevelSet(lambda x: (x[..., :2].norm(dim=-1) - 2) ** 2 + x[..., 2] ** 2 - 1, 3)
    assert gw.anneal(ring, lambda x: x[:, 0], stop_below=-3 + 1e-9, dtype=DOUBLE, seed=0).value > -3 - 1e-9
    plane = gw.Chart(lambda x: (1 + x * x).diag_embed(), 2)
    best = gw.anneal(plane, lambda x: (x - 1).square().sum(-1), stop_below=1e-16, dtype=DOUBLE, seed=0)
    assert best.reason == "stop_below"


@pytest.mark.parametrize("gradient", ["auto", False])
@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_the_value_is_accurate_to_the_dtype(dtype, gradient):
    eigenvalues = torch.linspace(1, 30, 12, dtype=dtype)
    best = gw.anneal(gw.Sphere(12), lambda x: x.square() @ eigenvalues, gradient=gradient, dtype=dtype, seed=0)
    assert best.value.dtype == best.point.dtype == dtype
    assert abs(best.value - 1) < 16 * torch.finfo(dtype).eps


@pytest.mark.parametrize("seed", range(2))
def test_ica_on_digits(seed):
    digits = torch.as_tensor(load_digits().data)
    z = (torch.linalg.svd(digits - digits.mean(0), full_matrices=False)[0][:, :8] * math.sqrt(len(digits))).float()
    contrast = lambda w: -1000 * ((z @ w).cosh().log().mean(-2) - 0.374567).square().sum(-1)  # noqa: E731
    best = gw.anneal(gw.SpecialOrthogonal(8), contrast, seed=seed)
    assert best.value < -5.132 and best.agreeing >= 3
    assert best.runners_up[0].value > -5.1


@pytest.mark.skipif(not PROTEIN.exists(), reason="the protein data is not beside the checkout")
def test_protein_registration():
    with numpy.load(PROTEIN) as data:
        source, target = torch.tensor(data["source"]).float(), torch.tensor(data["target"]).float()
    outlier = 0.4 / (target.amax(0) - target.amin(0)).prod()

    def misfit(r):
        near = (-0.5 * torch.cdist(target, source @ r.mT).square().clamp_max(120)).exp().mean(-1)
        return -(outlier + 0.6 * near / (2 * math.pi) ** 1.5).log().sum(-1)

    assert gw.anneal(gw.SpecialOrthogonal(3), misfit, seed=0).value == pytest.approx(2192.648, abs=0.01)


@pytest.mark.parametrize(
    ("space", "objective", "least"),
    [
        (gw.Power(gw.Sphere(3), 100), lambda x: (2 - 2 * pairs(x)).rsqrt().sum(-1), 4448.350634),
        (gw.Power(gw.Sphere(3), 24), lambda x: pairs(x).amax(-1), math.cos(math.radians(43.69077))),
        (gw.Power(gw.ComplexProjective(3), 9), lambda x: pairs(x).abs().amax(-1), 0.5),
    ],
    ids=["Thomson", "Tammes", "lines"],
)
def test_packings(space, objective, least):
    best = gw.anneal(space, objective, stop_below=least * (1 + 1e-6), max_evaluations=20_000, dtype=DOUBLE, seed=0)
    assert best.value == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("gradient", ["auto", False])
def test_a_rugged_objective(gradient):
    v = torch.nn.functional.normalize(torch.linspace(-1, 2, 10), dim=0)
    rastrigin = lambda x: ((5.12 * (x - v)) ** 2 + 10 - 10 * (2 * math.pi * 5.12 * (x - v)).cos()).sum(-1)  # noqa: E731
    assert (gw.anneal(gw.Sphere(10), rastrigin, gradient=gradient, stop_below=1e-3, seed=0).point - v).norm() < 1e-3


@pytest.mark.parametrize("gradient", ["auto", False])
def test_a_vertex_of_a_polytope(gradient):
    cube, slopes = gw.Polytope(gw.Euclidean(6), torch.cat([torch.eye(6), -torch.eye(6)]), 1), torch.arange(6.0) - 2.5
    best = gw.anneal(cube, lambda x: x @ slopes, gradient=gradient, seed=0)
    assert torch.allclose(best.point, -slopes.sign(), atol=1e-4)
    assert not best.runners_up  # a convex problem has none, however islands stall at its walls


@pytest.mark.parametrize("seed", range(5))
def test_runners_up_are_the_other_minima(seed):
    # Each signed axis is a minimum of this quartic, and opposite ones have the same value.
    depths = torch.tensor([4.0, 3.5, 3.0], dtype=DOUBLE)
    best = gw.anneal(gw.Sphere(3), lambda x: -(x**4) @ depths, dtype=DOUBLE, seed=seed)
    assert best.value == pytest.approx(-4)
    assert [float(other.value) for other in best.runners_up] == pytest.approx([-3.5, -3])
    assert best.runners_up[0].point.abs().argmax() == 1
    assert 3 <= best.agreeing < best.islands


@pytest.mark.parametrize("gradient", ["auto", False])
def test_init_leads_to_a_needle(gradient):
    needle = torch.nn.functional.normalize(torch.ones(8), dim=0)
    start = torch.nn.functional.normalize(needle + 0.01 * torch.eye(8)[0], dim=0)
    objective = lambda x: x[:, 0] - 5 * (-(x - needle).square().sum(-1) / 1e-3).exp()  # noqa: E731
    best = gw.anneal(gw.Sphere(8), objective, init=start, gradient=gradient, stop_below=-4.64, seed=0)
    assert best.reason == "stop_below"


def test_a_seed_reproduces_a_run_and_spares_the_global_generator():
    state = devices.rng_state()
    first, second = (
        gw.anneal(gw.Torus(3), lambda x: (3 * x).cos().sum(-1) + x.sin().sum(-1), seed=5) for _ in range(2)
    )
    assert torch.equal(first.point, second.point) and torch.equal(first.history.best, second.history.best)
    assert torch.equal(state, devices.rng_state())


def test_history_and_tensorboard(tmp_path):
    best = gw.anneal(gw.Sphere(8), lambda x: -x[:, 0], gradient=False, writer=tmp_path, seed=0)
    temperature, values, evaluations = best.history
    assert (values.diff() <= 0).all() and (evaluations.diff() >= 0).all()
    assert (values[-1], evaluations[-1]) == (best.value, best.evaluations)
    assert 0 < temperature[3] < temperature[0] / 10
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("objective/best")[-1].value == best.value
    assert events.Scalars("temperature")[0].value == pytest.approx(float(temperature[0]))


@pytest.mark.filterwarnings("error:The step could not be compiled")
def test_compiling_once_serves_every_batch_size():
    eigenvalues = torch.linspace(1, 3, 6)
    stats = torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    best = gw.anneal(gw.Sphere(6), lambda x: x.square() @ eigenvalues, compile=True, seed=0)
    assert best.value == pytest.approx(1, abs=1e-6)
    assert 1 <= stats["unique_graphs"] - before <= 4  # with and without a step, with and without a gradient


def test_many_walls_cost_few_steps():
    n = 30
    slopes = torch.linspace(-1, 2, n, dtype=DOUBLE)
    orthant, least = gw.Polytope(gw.Sphere(n), -torch.eye(n, dtype=DOUBLE)), -float(slopes.clamp_min(0).norm())
    best = gw.anneal(orthant, lambda x: -x @ slopes, stop_below=least + 1e-12, max_evaluations=1000, seed=0)
    assert best.reason == "stop_below"


def test_every_corner_is_a_runner_up():
    square = gw.Polytope(gw.Euclidean(2), torch.cat([torch.eye(2), -torch.eye(2)]), 1.0)
    for seed in range(3):
        best = gw.anneal(square, lambda x: -(x - torch.tensor([0.1, 0.25])).square().sum(-1), seed=seed)
        assert [float(other.value) for other in best.runners_up] == pytest.approx([-2.3725, -1.7725, -1.3725])
