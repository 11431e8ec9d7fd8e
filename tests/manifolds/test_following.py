"""A converted manifold follows the curvature or the scale of geoopt's."""

import copy
import math

import pytest
import torch
from manifolds.table import TABLE, Orthant, build, ring_metric

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

DOUBLE = torch.float64
SOURCES = {
    "ball": (lambda t, learn: geoopt.PoincareBall(t, learn), 2),
    "sphere": (lambda t, learn: geoopt.SphereProjection(t, learn), 2),
    "through zero": (lambda t, learn: geoopt.Stereographic(t - 0.75, learn), 2),
    "Lorentz": (lambda t, learn: geoopt.Lorentz(t, learn), 3),
    "scaled": (lambda t, learn: geoopt.Scaled(geoopt.Sphere(), t, learn), 3),
    "scaled ball": (lambda t, learn: geoopt.Scaled(geoopt.PoincareBall(t, learn), 2.0), 2),
    "power": (lambda t, learn: geoopt.SphereProjection(t, learn), (3, 2)),
    "product": (
        lambda t, learn: geoopt.Scaled(
            geoopt.ProductManifold((geoopt.Stereographic(t - 0.75, learn), 2), (geoopt.Sphere(), 3)), t, learn
        ),
        5,
    ),
}


def two_points(manifold):
    return manifold.random(2, *manifold.shape, seed=0, dtype=DOUBLE).as_subclass(torch.Tensor)


@pytest.mark.parametrize("learn", [True, False])
@pytest.mark.parametrize("name", SOURCES)
def test_a_change_is_followed(name, learn):
    make, shape = SOURCES[name]
    source = make(1.0, learn)
    manifold = gw.from_geoopt(source, shape)
    fixed = manifold.current()
    assert fixed.current() is fixed
    assert {id(tensor) for tensor in fixed.learnable()} == {id(p) for p in source.parameters() if p.requires_grad}
    source.load_state_dict(make(0.5, learn).state_dict())
    fresh = gw.from_geoopt(make(0.5, False), shape)
    x, y = two_points(fresh)
    for follower in (manifold, manifold.current(), fixed.current(), copy.deepcopy(manifold)):
        for fact in ("log_volume", "curvature", "injectivity_radius", "reach", "noise_size"):
            assert getattr(follower, fact) == getattr(fresh, fact)
        assert repr(follower) == repr(fresh) != repr(fixed)
        torch.testing.assert_close(follower.dist(x, y), fresh.dist(x, y))
        torch.testing.assert_close(follower.expmap(x, fresh.logmap(x, y)), y)
        torch.testing.assert_close(two_points(follower)[0], x)


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "Lorentz"])  # whose points move with k
def test_distance_has_geoopts_gradient(name):
    make, shape = SOURCES[name]
    source = make(0.5, True).double()
    manifold = gw.from_geoopt(source, shape)
    x, y = two_points(manifold)
    ours = torch.autograd.grad(manifold.dist(x, y), manifold.learnable())
    torch.testing.assert_close(ours, torch.autograd.grad(source.dist(x, y).norm(), manifold.learnable()))


def test_compiled_code_follows_too():
    ball = geoopt.PoincareBall(learnable=True)
    disk, x = gw.from_geoopt(ball, 2), torch.tensor([0.3, 0.4])
    distance = torch.compile(lambda x: disk.dist(0 * x, x), fullgraph=True, backend="eager")
    assert distance(x).item() == pytest.approx(2 * math.atanh(0.5))
    ball.load_state_dict(geoopt.PoincareBall(0.25).state_dict())
    assert distance(x).item() == pytest.approx(4 * math.atanh(0.25))


def test_regions_follow():
    ball = geoopt.PoincareBall(learnable=True)
    disk, x = gw.from_geoopt(ball, 2), torch.tensor([[0.5, 0.0]])
    region = gw.Ball(disk, [0, 0], 1.06) & gw.Region(disk, lambda x: x[:, 0] > 0)
    before = region.prepared(x.dtype, x.device, None)
    ball.load_state_dict(geoopt.PoincareBall(0.25).state_dict())
    assert region.contains(x) and before.renewed(None).contains(x) and not before.contains(x)
    assert before.renewed(None).parts[1].manifold is disk.current()


def test_learnable_sees_into_functions_and_subclasses():
    t, own = torch.tensor(2.0, requires_grad=True), Orthant()
    own.weight = torch.nn.Parameter(torch.ones(()))
    chart = gw.Chart(lambda x: t.exp() * ring_metric(x), 2)
    surface = gw.LevelSet(lambda x: x.square().sum(-1) - t, 3)
    with torch.no_grad():
        for manifold in (chart, surface, gw.Product(gw.Power(chart, 2), surface)):
            assert [id(tensor) for tensor in manifold.learnable()] == [id(t)]
    assert [id(tensor) for tensor in gw.from_geoopt(own, (3, 2)).learnable()] == [id(own.weight)]
    assert not any(build(name).learnable() for name in TABLE)


@pytest.mark.parametrize("method", ["dist", "inner", "expmap", "logmap"])
def test_gradients_at_zero_curvature(method):
    def total(source):
        return getattr(gw.from_geoopt(source, 2), method)(*points).sum()

    points = torch.tensor([[[0.3, 0.1], [0.0, 0.5]], [[-0.2, 0.4], [0.6, 0.1]]], dtype=DOUBLE)
    source = geoopt.Stereographic(torch.zeros((), dtype=DOUBLE), learnable=True)
    low, high = (total(geoopt.Stereographic(torch.tensor(k, dtype=DOUBLE))) for k in (-1e-4, 1e-4))
    torch.testing.assert_close(torch.autograd.grad(total(source), source.k)[0], (high - low) / 2e-4, atol=1e-6, rtol=0)
