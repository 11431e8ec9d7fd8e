"""Gradients of the minimum, against closed forms."""

import math

import devices
import pytest
import torch

import torchgeowalk as gw

DOUBLE = torch.float64


def leaf(value, dtype=DOUBLE):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(("dtype", "error"), [(DOUBLE, 1e-6), (torch.float32, 5e-3)])
@pytest.mark.parametrize("gradient", ["auto", False])
def test_the_lowest_eigenvalue_and_its_vector(dtype, error, gradient):
    root = devices.randn(5, 5, seed=0, dtype=dtype).requires_grad_()
    weights = torch.arange(5, dtype=dtype)
    best = gw.anneal(gw.Sphere(5), lambda x: (x @ (root + root.mT) * x).sum(-1), gradient=gradient, dtype=dtype, seed=0)
    values, vectors = torch.linalg.eigh(root + root.mT)
    for ours, truth in [(best.value, values[0]), (best.point**2 @ weights, vectors[:, 0] ** 2 @ weights)]:
        expected = torch.autograd.grad(truth, root, retain_graph=True)[0]
        assert (torch.autograd.grad(ours, root)[0] - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(
    "space", [gw.SpecialOrthogonal(3), gw.Stiefel(4, 2), gw.Unitary(2), gw.Grassmann(4, 2), gw.SPD(2)], ids=repr
)
def test_the_point_follows_a_moving_target(space):
    origin = space.random(dtype=DOUBLE, seed=1).as_subclass(torch.Tensor)
    time, direction = leaf(0.3), torch.linspace(-1, 1, space.noise_size, dtype=DOUBLE)

    def goal():
        return space.features(space.walk(origin, time * direction)[0])

    best = gw.anneal(space, lambda x: (space.features(x) - goal()).square().sum(-1), dtype=DOUBLE, seed=0)
    ours, truth = (torch.autograd.grad(y.exp().sum(), time)[0] for y in (space.features(best.point), goal()))
    assert ours.item() == pytest.approx(truth.item(), rel=1e-6)


def test_walls_add_their_multipliers():
    radius, tilt = leaf(0.5), leaf(2.0)
    best = gw.anneal(gw.Ball(gw.Sphere(4), torch.eye(4, dtype=DOUBLE)[0], radius), lambda x: -tilt * x[:, 1], seed=0)
    best.value.backward()
    assert (radius.grad, tilt.grad) == pytest.approx((-2 * math.cos(0.5), -math.sin(0.5)), rel=1e-6)
    with pytest.raises(ValueError, match="boundary"):
        best.point.sum().backward()

    b = leaf([1.0, 2.0, 3.0, 4.0])
    box = gw.Polytope(gw.Euclidean(2), torch.tensor([[2.0, 0], [0, 1], [-1, 0], [0, -1]], dtype=DOUBLE), b)
    gw.anneal(box, lambda x: -3 * x[:, 0] + 5 * x[:, 1], seed=0).value.backward()
    assert b.grad.tolist() == pytest.approx([-1.5, 0, 0, -5], abs=1e-6)


def test_an_oracle_is_held_fixed():
    tilt = leaf(2.0)
    cap = gw.Region(gw.Sphere(3), lambda x: x[:, 0] > 0.8)
    gw.anneal(cap, lambda x: -tilt * x[:, 1], dtype=DOUBLE, seed=0).value.backward()
    assert tilt.grad == pytest.approx(-0.6)


@pytest.mark.parametrize(
    "objective",
    [
        lambda x, a: torch.maximum(a * x[:, 0], 1 - x[:, 0]) + x[:, 1] ** 2,
        lambda x, a: torch.where(x[:, 0] > a, x.square().sum(-1), math.nan),
        lambda x, a: (x.norm(dim=-1) > 3 * a).double(),
    ],
    ids=["kink", "edge", "step"],
)
@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_missing_term_is_an_error(objective):
    a = leaf(2.0)
    best = gw.anneal(gw.Euclidean(2), lambda x: objective(x, a), max_evaluations=5000, dtype=DOUBLE, seed=0)
    with pytest.raises(ValueError, match="no gradient here"):
        best.value.backward()


def test_a_flat_direction_refuses_only_what_depends_on_it():
    a = leaf(0.5)
    for coordinate in (0, 1):
        best = gw.anneal(gw.Sphere(3), lambda x: (x[:, 0] - a) ** 2, dtype=DOUBLE, seed=0)
        if coordinate == 0:
            assert torch.autograd.grad(best.point[0], a)[0] == pytest.approx(1)
        else:
            with pytest.raises(ValueError, match="flat or kinked"):
                best.point[1:].sum().backward()


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_gradients_are_counted_and_optional():
    a, sizes = leaf(2.0), []

    def objective(x):
        sizes.append(len(x))
        return -a * x[:, 0]

    best = gw.anneal(gw.Sphere(3), objective, max_evaluations=100, dtype=DOUBLE, seed=0)
    assert sum(sizes) == best.evaluations <= 100 and best.value.requires_grad
    with torch.no_grad():
        assert not gw.anneal(gw.Sphere(3), objective, dtype=DOUBLE, seed=0).value.requires_grad
    assert not gw.anneal(gw.Sphere(3), lambda x: x[:, 0], seed=0).point.requires_grad
