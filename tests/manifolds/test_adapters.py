"""``from_geoopt`` keeps geoopt's coordinates and distances, and never samples from a biased walk."""

import inspect

import pytest
import torch
from manifolds.table import SPAN, Orthant, both_dtypes
from scipy.optimize import linear_sum_assignment

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.manifold import some_points

EXACT = [
    (geoopt.Euclidean(2), (2, 3)),
    (geoopt.Sphere(), (2, 3)),
    (geoopt.Sphere(complement=SPAN), (5,)),
    (geoopt.SphereExact(intersection=SPAN), (5,)),
    (geoopt.CanonicalStiefel(), (4, 2)),
    (geoopt.EuclideanStiefel(), (3, 3)),
    (geoopt.EuclideanStiefelExact(), (4, 2)),
    (geoopt.Stereographic(0.0), (3,)),
    (geoopt.StereographicExact(-2.0), (3,)),
    (geoopt.PoincareBall(0.5), (4, 2)),
    (geoopt.PoincareBallExact(learnable=True), (2,)),
    (geoopt.SphereProjection(3.0), (2,)),
    (geoopt.SphereProjectionExact(), (1,)),
    (geoopt.Lorentz(), (3,)),
    (geoopt.Lorentz(3.0), (3,)),
    (geoopt.SymmetricPositiveDefinite(), (2, 2)),
    (geoopt.Scaled(geoopt.Scaled(geoopt.PoincareBall(), 2.0), 0.25), (3, 2)),
    (geoopt.Scaled(geoopt.ProductManifold((geoopt.Sphere(), (2, 3)), (geoopt.Euclidean(), ())), 2.0), (7,)),
    (geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(), 2)), (2, 5)),
    (geoopt.StereographicProductManifold((geoopt.PoincareBall(), 2), (geoopt.SphereProjection(), 2)), (4,)),
]
RETRACTING = [(geoopt.BirkhoffPolytope(), (4, 4)), (geoopt.UpperHalf(), (2, 2)), (geoopt.BoundedDomain(), (2, 2))]


def label(value):
    return str(value) if isinstance(value, tuple) else type(value).__name__


def randomness(dtype=torch.float64):
    return Randomness(0, dtype, torch.get_default_device())


def test_every_class_of_geoopt_has_a_case():
    exported = {c for _, c in inspect.getmembers(geoopt, inspect.isclass) if issubclass(c, geoopt.Manifold)}
    assert exported - {type(source) for source, _ in EXACT + RETRACTING} == {geoopt.Manifold, geoopt.Stiefel}


@pytest.mark.parametrize(("source", "shape"), EXACT, ids=label)
def test_keeps_coordinates_and_distances(source, shape):
    manifold = gw.from_geoopt(source.double(), shape)
    x, y = some_points(manifold, randomness(), 10).split(5)
    assert manifold.shape == shape and manifold.cannot_sample is None
    assert source.check_point_on_manifold(x)
    if not isinstance(source, geoopt.Stiefel):
        expected = source.dist(x, y).reshape(5, -1).norm(dim=-1)
        torch.testing.assert_close(manifold.dist(x, y), expected, atol=1e-6, rtol=1e-6)


@both_dtypes
@pytest.mark.parametrize(("source", "shape"), RETRACTING, ids=label)
def test_a_retraction_descends_but_does_not_sample(source, shape, dtype):
    manifold, random = gw.from_geoopt(source, shape), randomness(dtype)
    assert "biased" in manifold.cannot_sample
    x, goal = some_points(manifold, random, 8).split(4)
    before = (x - goal).abs().square().sum()
    for _ in range(60):
        x = manifold.walk(x, -0.1 * manifold.components(x, x - goal))[0]
    assert (x - goal).abs().square().sum() < 0.7 * before
    assert source.check_point_on_manifold(x, atol=1e-4, rtol=1e-4)


@both_dtypes
def test_birkhoff_stays_on_the_polytope_at_its_vertices(dtype):
    manifold, random = gw.from_geoopt(geoopt.BirkhoffPolytope(), (5, 5)), randomness(dtype)
    x = manifold.accept("init", torch.eye(5, dtype=dtype).expand(16, 5, 5))
    for _ in range(30):
        x = manifold.walk(x, 3 * random.normal(16, 25))[0]
        assert x.min() >= 0 and max((x.sum(axis) - 1).abs().max() for axis in (-1, -2)) < 1e-5
    assert (x - torch.eye(5)).abs().max() > 0.5


@pytest.mark.parametrize("metric", ["LEM", "SM"])
@pytest.mark.filterwarnings("ignore:.*not fully implemented")
def test_spd_options_that_change_only_dist(metric):
    manifold = gw.from_geoopt(geoopt.SymmetricPositiveDefinite(metric), (3, 2, 2))
    assert metric in manifold.cannot_sample and not manifold.has_distance


@pytest.mark.parametrize(
    ("parent", "shape"),
    [
        (geoopt.Sphere, (3,)),
        (geoopt.PoincareBall, (2,)),
        (geoopt.Lorentz, (3,)),
        (geoopt.EuclideanStiefel, (3, 2)),
        (geoopt.SymmetricPositiveDefinite, (2, 2)),
    ],
)
def test_a_subclass_with_true_geodesics_samples(parent, shape):
    state = torch.get_rng_state()
    manifold = gw.from_geoopt(type("Mine", (parent,), {})(), shape)
    assert "Mine" in repr(manifold) and torch.equal(state, torch.get_rng_state())
    gw.testing.check_manifold(manifold, steps=20)


class Retracting(Orthant):
    expmap = Orthant.retr


class Subgroups(Orthant):
    """The group of maps t -> a + bt with its left-invariant metric, whose geodesics are not its subgroups."""

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v) / x[..., 1:] ** 2).sum(-1, keepdim=keepdim)

    def expmap(self, x, u):
        rate = u[..., 1:] / x[..., 1:]
        return x + u * rate.expm1() / rate

    retr = expmap

    def projx(self, x):
        return torch.cat([x[..., :1], x[..., 1:].abs()], -1)


@pytest.mark.parametrize(("source", "reason"), [(Retracting(), "unit speed"), (Subgroups(), "misses Gauss's lemma")])
def test_a_subclass_without_them_refuses(source, reason):
    assert reason in gw.from_geoopt(source, 2, [1.0, 2.0]).cannot_sample
    assert reason in gw.from_geoopt(source, (3, 2)).cannot_sample


def test_our_own_pass_through():
    sphere = gw.Sphere(3)
    assert gw.from_geoopt(sphere, 3) is sphere
    assert repr(gw.from_geoopt(sphere, torch.Size([2, 4, 3]))) == "Power(Power(Sphere(3), 4), 2)"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((geoopt.Sphere, 3), TypeError, "geoopt.Manifold"),
        ((geoopt.Stiefel(), 3), ValueError, "too few axes"),
        ((geoopt.Stiefel(), (2, 3)), ValueError, "does not suit"),
        ((geoopt.SymmetricPositiveDefinite(), (2, 3)), ValueError, "square"),
        ((gw.Sphere(3), 4), ValueError, "does not suit"),
        ((geoopt.PoincareBall(torch.ones(2, 1)), (2, 3)), TypeError, "curvature"),
        ((geoopt.Sphere(intersection=SPAN.expand(2, 5, 3)), (2, 5)), ValueError, "batch of subspaces"),
        ((Orthant(), 2, [1.0]), ValueError, "point must have shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        gw.from_geoopt(*arguments)


def test_anneal_finds_an_assignment_on_birkhoff():
    costs = randomness().uniform(5, 5)
    start = torch.full_like(costs, 0.2)
    best = gw.anneal(geoopt.BirkhoffPolytope(), lambda x: (x * costs).sum((-1, -2)), init=start, seed=0)
    assert float(best.value) == pytest.approx(costs.cpu()[linear_sum_assignment(costs.cpu())].sum().item(), abs=1e-4)


def test_anneal_on_siegels_half_space():
    goal = torch.tensor([[0.3 + 0.5j, 0.1], [0.1, 0.4j]])
    best = gw.anneal(
        geoopt.UpperHalf(), lambda x: (x - goal).abs().square().sum((-1, -2)), init=1j * torch.eye(2), seed=0
    )
    torch.testing.assert_close(best.point, goal, atol=1e-3, rtol=0)
