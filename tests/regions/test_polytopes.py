"""Polytopes as users state them: equalities, bounds, sparse rows, hidden equalities and any units."""

import math

import numpy
import pytest
import scipy.sparse
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import billiard, hamiltonian

F64 = torch.float64


def agrees(estimate, truth):
    """Within 4.5 standard errors, which Student's law with 31 degrees exceeds once in 10,000."""
    truth = torch.as_tensor(truth, dtype=estimate.value.dtype)
    return bool(estimate.converged and ((estimate.value - truth).abs() <= 4.5 * estimate.stderr + 1e-6).all())


def simplex(n, total=1.0, **more):
    return gw.Polytope(gw.Euclidean(n), A_eq=torch.ones(1, n), b_eq=total, lower=0, **more)


def simplex_log_volume(n):
    return 0.5 * math.log(n) - math.lgamma(n)


def birkhoff(n):
    eye, ones = torch.eye(n), torch.ones(1, n)
    return gw.Polytope(
        gw.Euclidean(n, n), A_eq=torch.cat([torch.kron(eye, ones), torch.kron(ones, eye)]), b_eq=1, lower=0
    )


@pytest.mark.parametrize(
    "form",
    [
        numpy.ndarray.tolist,
        numpy.asarray,
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
        torch.tensor,
        pytest.param(lambda rows: torch.tensor(rows).to_sparse(), marks=pytest.mark.no_standin),
    ],
)
def test_any_form_of_matrix(form):
    """Half of a triangle."""
    A, A_eq = form(numpy.array([[1.0, -1, 0], [1, 0, 0]])), form(numpy.array([[1.0, 1, 1], [2, 2, 2]]))
    body = gw.Polytope(gw.Euclidean(3), A, [0, math.inf], A_eq=A_eq, b_eq=[1, 2], lower=0, upper=[None, math.inf, 5])
    assert body.dim == 2
    assert agrees(gw.sample(body, seed=0).mean(), [1 / 6, 1 / 2, 1 / 3])


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize(
    ("body", "truth"), [(lambda: simplex(12), simplex_log_volume(12)), (lambda: birkhoff(4), math.log(176 / 2835))]
)
def test_volumes_are_taken_in_the_hull(body, truth, dtype):
    assert agrees(gw.log_volume(body(), stderr=0.05, dtype=dtype, seed=0), truth)


def network(units):
    """A flux that splits three ways, a dead end that forces one branch to 0, a cycle, and a wall that is never met."""
    S = numpy.array([[1.0, -1, -1, -1, 0, 0], [0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, -1], [1, -1, -1, 0, 0, 0]])
    lower, upper = numpy.array([0, 0, 0, 0, -2, -1e30]), numpy.array([1, 1000, 1000, 1000, 2, 1e30])
    return gw.Polytope(gw.Euclidean(6), A_eq=S / units, lower=lower * units, upper=upper * units)


@pytest.mark.parametrize("units", [numpy.ones(6), numpy.array([1e-9, 1e6, 1, 1e3, 1e-4, 1e9])])
def test_a_network_in_any_units(units):
    body = network(units)
    draws = gw.sample(body, seed=0)
    scaled = draws.points / torch.tensor(units)
    assert body.dim == 3 and draws.points.dtype == F64 and (scaled[..., 3] == 0).all()
    assert (scaled[..., 0] - scaled[..., 1] - scaled[..., 2]).abs().max() < 1e-12
    assert agrees(draws.mean(lambda x: (x / torch.tensor(units)) ** 2), [1 / 2, 1 / 6, 1 / 6, 0, 4 / 3, 4 / 3])


def test_equalities_that_the_inequalities_hide():
    A = [[1, 1, 0, 0], [-1, -1, 0, 0]]
    body = gw.Polytope(gw.Euclidean(4), A, [1, -1], A_eq=[[0, 0, 1, -1]], lower=0, upper=1)
    assert body.dim == 2 and agrees(gw.log_volume(body, seed=0), math.log(2))


def test_equal_bounds_fix_a_coordinate():
    body = gw.Polytope(gw.Euclidean(3), lower=[0, 0.1, 0], upper=[1, 0.1, 2])
    assert body.dim == 2 and (gw.sample(body, seed=0).points[..., 1] == torch.tensor(0.1)).all()


def test_a_body_of_far_more_spread_than_its_ellipsoid():
    """A simplex beside a cube. The rounding alone must find the spread of both, so that the run is short."""
    n = 60
    body = gw.Polytope(gw.Euclidean(2 * n), A_eq=[[1.0] * n + [0.0] * n], b_eq=1, lower=0, upper=1)
    draws = gw.sample(body, ess=1000, seed=0)
    squares = draws.mean(lambda x: x.square().unflatten(1, (2, n)).mean(-1))
    assert agrees(squares, [2 / (n * (n + 1)), 1 / 3]) and draws.evaluations < 100_000


def test_a_billiard_that_does_not_reflect_exactly_is_caught(monkeypatch):
    def sticky(*arguments):
        table = billiard.billiard_table(*arguments)
        return table | {"pushes": 0.9 * table["pushes"], "rebounds": 0.9 * table["rebounds"]}

    def squares():
        return gw.sample(simplex(6), draws=20, seed=0).points.square().mean()

    assert abs(squares() * 21 - 1) < 0.01
    monkeypatch.setattr(hamiltonian, "billiard_table", sticky)
    assert abs(squares() * 21 - 1) > 0.03


def test_an_unbounded_hull_with_a_density():
    plane = gw.Polytope(gw.Euclidean(3), A_eq=[[1, 2, 2]], b_eq=3)
    size = gw.log_normalizer(plane, lambda x: -0.5 * x.square().sum(-1), seed=0)
    assert agrees(size, math.log(2 * math.pi) - 0.5)


@pytest.mark.parametrize(
    ("height", "lower", "area"),
    [(0, None, 4 * math.pi), (0.6, None, 4 * math.pi * 0.64), (0, 0, math.pi / 2), (0.6, 0, math.pi / 2 * 0.64)],
)
def test_sections_of_a_sphere(height, lower, area):
    body = gw.Polytope(gw.Sphere(4), A_eq=[[0, 0, 0, 1]], b_eq=height, lower=lower)
    draws = gw.sample(body, seed=0)
    assert body.dim == 2 and (draws.points.norm(dim=-1) - 1).abs().max() < 1e-5
    assert agrees(draws.mean(lambda x: x[:, 0].abs()), math.sqrt(1 - height**2) / 2)
    assert agrees(gw.log_volume(body, seed=0), math.log(area))


@pytest.mark.parametrize("alpha", [0.5, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_density_is_never_called_outside(alpha, dtype):
    def log_prob(x):
        assert (x > 0).all()
        return (alpha - 1) * x.log().sum(-1)

    draws = gw.sample(simplex(4), log_prob, dtype=dtype, seed=0)
    truth = torch.tensor(alpha).digamma() - torch.tensor(4 * alpha).digamma()
    assert agrees(draws.mean(lambda x: x.log().mean(-1)), truth)


def test_poles_on_a_box_and_an_orthant():
    body = gw.Polytope(gw.Euclidean(4), lower=0, upper=[1, 1, None, None])

    def log_prob(x):
        return -0.5 * (x.log().sum(-1) + (1 - x[:, :2]).log().sum(-1)) - x[:, 2:].sum(-1)

    size = gw.log_normalizer(body, log_prob, dtype=F64, seed=0)
    draws = gw.sample(body, log_prob, init=size, seed=0)
    assert agrees(size, 3 * math.log(math.pi))
    assert agrees(draws.mean(torch.log), [-math.log(4)] * 2 + [torch.tensor(0.5).digamma()] * 2)


@pytest.mark.parametrize(("n", "order"), [(3, 0.8), (5, 0.9)])
def test_a_pole_too_deep_for_the_precision_is_not_converged(n, order):
    with pytest.warns(gw.ConvergenceWarning, match="float64"):
        assert not gw.sample(simplex(n), lambda x: -order * x.log().sum(-1), seed=0).converged


def test_a_warm_start_follows_the_hull():
    draws = gw.sample(simplex(3), seed=0)
    moved = gw.sample(simplex(3, 1.1), init=draws, seed=1)
    assert (moved.points.sum(-1) - 1.1).abs().max() < 1e-5 and agrees(moved.mean(torch.square), 1.21 / 6)


def test_an_intersection():
    body = simplex(3) & gw.Ball(gw.Euclidean(3), torch.full((3,), 1 / 3), 0.2)
    assert agrees(gw.log_volume(body, seed=0), math.log(math.pi * 0.04))


@pytest.mark.parametrize("gradient", [True, False])
def test_a_minimum_on_a_face(gradient):
    goal = torch.tensor([0.8, 0.6, -1, -2], dtype=F64)
    best = gw.anneal(simplex(4), lambda x: (x - goal).square().sum(-1), gradient=gradient, dtype=F64, seed=0)
    assert best.converged and best.point.tolist() == pytest.approx([0.6, 0.4, 0, 0], abs=1e-4)


def test_gradients_in_bounds_and_equalities():
    """The volume is |w| (total - w @ lower)^3 / (3! prod w)."""
    w, total, lower = torch.tensor([[1.0, 2, 3, 1]]), torch.tensor(2.0), torch.full((4,), 0.1)
    leaves = [tensor.requires_grad_() for tensor in (w, total, lower)]
    size = gw.log_volume(gw.Polytope(gw.Euclidean(4), A_eq=w, b_eq=total, lower=lower), seed=0)
    truth = w.norm().log() + 3 * (total - w[0] @ lower).log() - w.log().sum() - math.log(6)
    assert agrees(size, truth.detach())
    for ours, exact in zip(torch.autograd.grad(size.value, leaves), torch.autograd.grad(truth, leaves), strict=True):
        assert (ours - exact).norm() < 0.05 * exact.norm()


def test_gradients_of_means_normalisers_and_minima_in_an_equality():
    total = torch.tensor(2.0, dtype=F64, requires_grad=True)
    body, options = simplex(3, total), {"dtype": F64, "seed": 0}
    best = gw.anneal(body, lambda x: x.square().sum(-1), **options)
    results = [
        (gw.sample(body, ess=20_000, **options).mean(lambda x: x[:, 0] ** 2).value, 2 / 3),
        (gw.log_normalizer(body, lambda x: -0.3 * x.sum(-1) ** 2, **options).value, 1 - 1.2),
        (best.value, 4 / 3),
        (best.point[0], 1 / 3),
    ]
    for value, slope in results:
        assert torch.autograd.grad(value, total, retain_graph=True)[0].item() == pytest.approx(slope, abs=0.04)


def test_only_what_has_no_derivative_is_refused():
    lower, upper = torch.zeros(3, requires_grad=True), torch.ones(3, requires_grad=True)

    def size(lower):
        return gw.log_volume(gw.Polytope(gw.Euclidean(3), A_eq=[[1, 1, 0]], lower=lower, upper=upper), seed=0).value

    assert torch.autograd.grad(size(0), upper)[0].tolist() == pytest.approx([0, 0, 1], abs=0.05)
    with pytest.raises(ValueError, match="equality at every point"):
        size(lower).backward()


def test_a_gradient_in_one_bound_beside_blocked_ones():
    floor, lower = torch.tensor(0.5, requires_grad=True), torch.zeros(3)
    lower[2] = floor
    body = gw.Polytope(gw.Euclidean(3), A_eq=[[1, 1, 0]], lower=lower, upper=[1, 1, 2 * floor + 0.5])
    assert torch.autograd.grad(gw.log_volume(body, seed=0).value, floor)[0].item() == pytest.approx(1, abs=0.05)


def test_a_short_range_far_from_the_origin():
    body = gw.Polytope(gw.Euclidean(2), lower=[2460000.3, 0], upper=[2460002.4, 1])
    assert agrees(gw.log_volume(body, seed=0), math.log(2.1))
    for call in (gw.sample, gw.log_volume):
        with pytest.warns(gw.ConvergenceWarning, match="float64"):
            assert not call(body, dtype=torch.float32, seed=0).converged


def test_a_tensor_that_changes_is_followed():
    total = torch.tensor(1.0)
    body = simplex(3, total)
    total.fill_(2)
    assert agrees(gw.log_volume(body, seed=0), simplex_log_volume(3) + 2 * math.log(2))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda groups: gw.optim.AnnealedLangevin(groups, lr=0.02, total_steps=300),
        lambda groups: gw.optim.GeodesicAnnealing(groups, seed=0),
    ],
)
def test_an_optimizer_stays_in_the_hull(optimizer):
    weights, goal = torch.nn.Parameter(torch.full((4,), 0.25)), torch.tensor([0.8, 0.6, -1, -2])
    optimizer = optimizer([{"params": [weights], "region": simplex(4)}])

    def closure():
        optimizer.zero_grad()
        loss = (weights - goal).square().sum()
        if loss.requires_grad:
            loss.backward()
        return loss

    for _ in range(300 if isinstance(optimizer, gw.optim.AnnealedLangevin) else 60):
        optimizer.step(closure)
        assert weights.min() >= 0 and abs(weights.sum() - 1) < 1e-5
    assert weights.tolist() == pytest.approx([0.6, 0.4, 0, 0], abs=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A_eq": [[1, 1, 1]], "b_eq": -1, "lower": 0}, "infeasible"),
        ({"A_eq": [[1, 1, 1], [2, 2, 2]], "b_eq": [1, 3]}, "infeasible: row"),
        ({"A": [[1, 0, 0]], "b": -1, "lower": 0}, "infeasible"),
        ({"A_eq": [[1, -1, 0]], "lower": 0}, "infinite"),
        ({"A": [[1, 1, 1], [-1, -1, -1]], "b": [1, -1], "lower": 0}, "rows 0, 1 hold with equality.*A_eq"),
        ({"A_eq": numpy.eye(3), "lower": -1}, "single point"),
        ({"lower": [0, 2, 0], "upper": 1}, r"lower\[1\] = 2 exceeds"),
        ({"b": 1, "lower": 0}, "without A"),
        ({"upper": [1, math.nan, 1]}, "NaN.*None or inf"),
        ({"A_eq": [[1, 1]]}, "3 columns"),
        ({"A_eq": [[1, 1, 1]], "b_eq": math.inf}, "b_eq"),
        ({"lower": [0, 0]}, "lower must"),
        ({}, "needs A"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        gw.sample(gw.Polytope(gw.Euclidean(3), **arguments), seed=0)


def test_equalities_need_a_flat_space_or_a_sphere():
    with pytest.raises(ValueError, match="LevelSet"):
        gw.Polytope(gw.SpecialOrthogonal(2), A_eq=[[1, 0, 0, 0]])


def test_the_checker_accepts_a_section():
    gw.testing.check_region(birkhoff(3))
    gw.testing.check_manifold(birkhoff(3).manifold)
