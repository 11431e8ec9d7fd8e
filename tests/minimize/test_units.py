"""Neither the units of the coordinates nor the spacing of a cluster are assumed."""

import math
import warnings

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.minimize import hops, units
from torchgeowalk.minimize.layout import Layout

F32, F64 = torch.float32, torch.float64


def bowl(unit):
    return lambda x: (x / unit - 3).square().sum(-1)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "gradient"),
    [(-4, 4, F32, "auto"), (-8, 8, F64, "auto"), (-3, 5, F32, False), (-12, -9, F32, "auto"), (7, 9, F32, "auto")],
)
def test_a_bowl_in_mixed_units(low, high, dtype, gradient):
    unit = torch.logspace(low, high, 7, dtype=dtype)
    best = gw.anneal(gw.Euclidean(7), bowl(unit), dtype=dtype, gradient=gradient, seed=0)
    assert best.converged and best.value < 1e-6 and torch.allclose(best.point, 3 * unit, rtol=1e-3, atol=0)


def test_without_units_that_bowl_is_missed(monkeypatch):
    monkeypatch.setattr(units, "units_at_best", lambda problem: None)
    with warnings.catch_warnings(action="ignore"):
        assert gw.anneal(gw.Euclidean(7), bowl(torch.logspace(-4, 4, 7)), max_evaluations=20_000, seed=0).value > 1e-3


def test_each_problem_of_a_batch_has_its_own_units():
    unit = torch.stack([torch.logspace(-4, 4, 4), torch.ones(4), torch.logspace(4, -4, 4)])[:, None]
    best = gw.anneal(gw.Euclidean(4), bowl(unit), batch=3, seed=0)
    assert best.converged.all() and (best.value < 1e-6).all()


def test_units_beside_a_sphere():
    space, unit = gw.Product(gw.Sphere(3), gw.Euclidean(3)), torch.tensor([1e-4, 1, 1e5])
    best = gw.anneal(space, lambda x: x[:, 0] + bowl(unit)(x[:, 3:]), seed=0)
    assert best.converged and best.value < -1 + 1e-5


def test_a_box_in_mixed_units():
    unit, eye = torch.tensor([1e-3, 1, 1e4], dtype=F64), torch.eye(3, dtype=F64)
    box = gw.Polytope(gw.Euclidean(3), torch.cat([eye, -eye]), torch.cat([2 * unit, 5 * unit]))
    best = gw.anneal(box, bowl(unit), seed=0)
    assert best.converged and abs(best.value - 3) < 1e-6


def test_wells_a_nanometre_apart():
    def rastrigin(x):
        z = x / 1e-9 - 2.3
        return (z * z - 10 * (2 * math.pi * z).cos() + 10).sum(-1)

    best = gw.anneal(gw.Euclidean(2), rastrigin, dtype=F64, seed=0)
    assert best.converged and best.value < 1e-6


def test_a_rescaled_run_resumes(tmp_path):
    unit, calls = torch.logspace(-4, 4, 5), []

    def run(fails_after=math.inf, **options):
        def objective(x):
            calls.append(len(x))
            if len(calls) > fails_after:
                raise OSError
            return bowl(unit)(x)

        calls.clear()
        return gw.anneal(gw.Euclidean(5), objective, seed=0, **options)

    whole = run()
    with pytest.raises(OSError):
        run(0.9 * len(calls), checkpoint=tmp_path / "run.pt")
    resumed = run(checkpoint=tmp_path / "run.pt")
    assert torch.equal(resumed.point, whole.point) and resumed.evaluations == whole.evaluations


@pytest.mark.parametrize("sigma", [0.3, 3.4])
def test_thirteen_lennard_jones_atoms(sigma):
    i, j = torch.triu_indices(13, 13, 1)

    def energy(x):
        sixth = ((x[:, i] - x[:, j]) / sigma).square().sum(-1) ** -3
        return 4 * (sixth * sixth - sixth).sum(-1)

    best = gw.anneal(gw.Euclidean(13, 3), energy, dtype=F64, stop_below=-44.3268, max_evaluations=30_000, seed=0)
    assert best.reason == "stop_below"  # the icosahedron, at -44.326801 (Wales and Doye 1997)


@pytest.mark.parametrize(
    ("manifold", "factors", "translations"),
    [
        (gw.Sphere(3), 3, 0),
        (gw.Euclidean(5, 2), 5, 10),
        (gw.Power(gw.Euclidean(3), 4), 4, 12),
        (gw.Product(gw.Power(gw.SpecialOrthogonal(3), 2), gw.Euclidean(2, 3)), 4, 6),
        (gw.Power(gw.Product(gw.ComplexProjective(2), gw.Euclidean(2)), 3), 6, 6),
    ],
)
def test_a_layouts_translations_add_to_its_entries(manifold, factors, translations):
    x = manifold.random(seed=0).data
    layout = Layout(manifold, x.device)
    assert (layout.factors, len(layout.axes)) == (factors, translations)
    shift = torch.arange(1.0, translations + 1)
    y = manifold.retract(x, torch.zeros(manifold.noise_size).index_copy(0, layout.axes, shift))
    assert torch.allclose(y, layout.with_translated(x, layout.translated(x) + shift), atol=1e-5)


def test_a_vacancy_is_found():
    """In a centred icosahedron that lacks a vertex, that place has six neighbours, and any other hollow three."""
    corners = torch.cartesian_prod(torch.zeros(1), torch.tensor([-1.0, 1]), torch.tensor([-1.0, 1]) * (1 + 5**0.5) / 2)
    missing, *rest = torch.cat([corners.roll(turn, 1) for turn in range(3)]) / corners[0].norm()
    rows = torch.stack([*rest, 0 * missing]).expand(1, 20, -1, -1)
    torch.manual_seed(0)
    best = hops._hollows(rows, 0.7 * torch.randn(1, 20, hops.SOUNDINGS, 3))[0, :, 0]
    assert (best - missing).norm(dim=-1).median() < 0.25


@pytest.mark.parametrize("gradient", [True, False])
@pytest.mark.parametrize(
    "box",
    [
        lambda: gw.Polytope(gw.Euclidean(3), lower=[-500, -500, 0], upper=[500, 500, None]),
        lambda: gw.Region(gw.Euclidean(3), lambda x: (x[:, :2].abs() < 500).all(-1) & (x[:, 2] > -1)),
    ],
)
def test_starts_fill_a_wide_region(box, gradient):
    """Schwefel's function is least near a corner, and has false minima all the way there."""

    def schwefel(x):
        return (418.9828872724338 - x[:, :2] * x[:, :2].abs().sqrt().sin()).sum(-1) + (x[:, 2] - 3) ** 2

    best = gw.anneal(box(), schwefel, gradient=gradient, dtype=torch.float64, seed=0)
    assert best.converged and best.value < 1e-6
