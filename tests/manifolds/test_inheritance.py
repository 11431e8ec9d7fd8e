"""Steps call geoopt's maps, and each map that is overridden has a fault, shown here.

If a release of geoopt mends one, its test fails, and the override can go.
"""

import math
from unittest import mock

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds.birkhoff import Birkhoff
from torchgeowalk.manifolds.defects import gap
from torchgeowalk.randomness import Randomness

MIXED = gw.Product(gw.Sphere(3), gw.Euclidean(2))


def normal(*size):
    return Randomness(0, torch.float32, torch.get_default_device()).normal(*size)


def watch(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def well(manifold):
    return lambda x: (manifold.flatten(x) - 0.5).square().sum(-1)


def test_ours_subclass_geoopts():
    for ours, theirs in [
        (gw.Euclidean, geoopt.Euclidean),
        (gw.Sphere, geoopt.Sphere),
        (gw.Stiefel, geoopt.EuclideanStiefel),
        (gw.SPD, geoopt.SymmetricPositiveDefinite),
        (gw.Hyperbolic, geoopt.Lorentz),
        (gw.Product, geoopt.ProductManifold),
        (Birkhoff, geoopt.BirkhoffPolytope),
    ]:
        assert issubclass(ours, theirs)


STEPPED = [
    (gw.Sphere(3), geoopt.Sphere),
    (gw.Euclidean(2), geoopt.Euclidean),
    (gw.Power(gw.Sphere(3), 2), geoopt.Sphere),
    (MIXED, geoopt.ProductManifold),
]


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
@pytest.mark.parametrize(("manifold", "parent"), STEPPED, ids=str)
def test_the_papers_walk_calls_geoopts_expmap(manifold, parent):
    kernel, energy = gw.kernels.GeodesicWalk(shaped=False), well(manifold)
    with watch(parent, "expmap") as expmap:
        gw.sample(manifold, lambda x: -energy(x), kernel=kernel, walkers=64, draws=50, compile=False, seed=0)
    assert expmap.call_count > 50


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
@pytest.mark.parametrize(
    ("manifold", "parent"),
    [*STEPPED, pytest.param(gw.Stiefel(4, 2), geoopt.EuclideanStiefel, marks=pytest.mark.cpu)],
    ids=str,
)
def test_minimisers_call_geoopts_retr(manifold, parent):
    with watch(parent, "retr") as retr:
        gw.anneal(manifold, well(manifold), max_evaluations=2000, compile=False, seed=0)
    assert retr.call_count > 2


def test_inherited_methods_work():
    hyperbolic, x = gw.Hyperbolic(3), torch.tensor([math.cosh(1), math.sinh(1), 0])
    torch.testing.assert_close(hyperbolic.expmap0(torch.tensor([0.0, 1, 0])), x)
    assert hyperbolic.dist0(x).item() == pytest.approx(1) and not hyperbolic.state_dict()
    torch.testing.assert_close(hyperbolic.transp_follow_expmap(x, 0 * x, x[[1, 0, 2]]), x[[1, 0, 2]])
    assert MIXED.take_submanifold_value(MIXED.random(7, 5), 0).shape == (7, 3)


def slope_is_finite(function, at):
    at = at.clone().requires_grad_()
    return bool(torch.autograd.grad(function(at).sum(), at)[0].isfinite().all())


def test_the_spheres_guard():
    ours, theirs, x = gw.Sphere(3), geoopt.Sphere(), torch.eye(3)[0]
    assert slope_is_finite(lambda u: ours.expmap(x, u), 0 * x)
    assert not slope_is_finite(lambda u: theirs.expmap(x, u), 0 * x)
    off, v = 1.001 * x, torch.eye(3)[1] / 10
    assert gap(ours.expmap(off, v).norm(), 1) < 1e-6 < 9e-4 < gap(theirs.expmap(off, v).norm(), 1)
    assert theirs.dist(x, x) > 0.01 and not theirs.logmap(x, -x).any()


def test_geoopts_stiefel_drifts_and_has_no_gradients():
    ours, theirs = gw.Stiefel(4, 3), geoopt.EuclideanStiefel()

    def drift(manifold):
        x = torch.eye(4, 3).expand(8, 4, 3)
        for z in normal(300, 8, 4, 3):
            x = manifold.expmap(x, ours.proju(x, z))
        return gap(x.mT @ x, torch.eye(3))

    assert drift(ours) < 1e-6 and drift(theirs) > 1e-4
    x = torch.eye(4, 3)
    assert slope_is_finite(ours.projx, x) and not slope_is_finite(theirs.projx, x)
    assert slope_is_finite(lambda u: ours.retr(x, u), 0 * x)
    with pytest.raises(RuntimeError, match="inplace"):
        slope_is_finite(lambda u: theirs.retr(x, u), 0 * x)
    v = ours.proju(x, normal(4, 3))
    torch.testing.assert_close(ours.retr(x, v.clone().requires_grad_()), theirs.retr(x, v))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("method", ["expmap", "logmap", "transp", "projx", "dist"])
def test_geoopts_spd_has_no_gradient_at_the_identity(method):
    eye = torch.eye(3)
    rest = [eye] * {"projx": 0, "transp": 2}.get(method, 1)
    assert slope_is_finite(lambda x: getattr(gw.SPD(3), method)(x, *rest), eye)
    assert not slope_is_finite(lambda x: getattr(geoopt.SymmetricPositiveDefinite(), method)(x, *rest), eye)


@pytest.mark.parametrize("theirs", [geoopt.Lorentz, geoopt.PoincareBall])
def test_geoopts_hyperbolic_maps_fail_at_radius_nine(theirs):
    theirs = theirs()
    ours, direction = gw.from_geoopt(theirs, 3), normal(100, 3)
    x = ours.assemble(9 * torch.nn.functional.normalize(direction[:, : ours.dim]), direction)
    v = ours.gaussian(x, 0.5 * torch.nn.functional.normalize(normal(200, 3)[100:, : ours.dim]))
    assert gap(ours.dist(x, ours.expmap(x, v)), 0.5) < 0.01 < 0.3 < gap(ours.dist(x, theirs.expmap(x, v)), 0.5)


def test_geoopts_birkhoff_leaves_the_polytope_near_a_vertex():
    x = 0.999 * torch.eye(5) + 0.001 / 5
    v = Birkhoff(5).gaussian(x.expand(50, 5, 5), 5 * normal(50, 25))
    errors = [gap(manifold.retr(x, v).sum(-2), 1) for manifold in (Birkhoff(5), geoopt.BirkhoffPolytope())]
    assert errors[0] < 1e-6 and errors[1] > 1e-3
