"""Each check passes on a right example, and fails by name on one that is broken in just that way."""

import math

import pytest
import torch
from manifolds.table import Orthant, both_dtypes

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.kernels.base import Info, eager, metropolis
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.frame_parametrization import FrameParametrization
from torchgeowalk.manifolds.group import GroupParametrization
from torchgeowalk.manifolds.sphere import great_circle
from torchgeowalk.testing import check_kernel, check_manifold, check_region

PLAIN_WALK = {"walk": gw.Manifold.walk}
POLE = [0.0, 0.0, 1.0]


def broken(parent, *arguments, **changes):
    return type(f"Broken{parent.__name__}", (parent,), changes)(*arguments)


def altered(manifold, **facts):
    vars(manifold).update(facts)
    return manifold


def retraction(self, x, v, bound):
    """Reversible, and with the right speed, but short of the geodesic's end."""
    speed = linalg.norm(v)
    y, w = great_circle(x, v * (speed.atan() / speed))
    return y, w * (speed / speed.atan())


def projected_velocity(self, x, v, bound):
    y = great_circle(x, v)[0]
    return y, self.proju(y, v)


def turned_velocity(self, x, v, bound):
    y, w = great_circle(x, v)
    return y, torch.linalg.cross(y, w)


def double_time(self, x, v, bound):
    y, w = great_circle(x, 2 * v)
    return y, w / 2


def unguarded(self, x, v, bound):
    speed = (v * v).sum(-1, keepdim=True).sqrt()
    y = x * speed.cos() + v * torch.sinc(speed / math.pi)
    return self.projx(y), v * speed.cos() - x * speed * speed.sin()


def creeping(self, x, a, bound):
    return (1 + 1e-10) * x @ torch.linalg.matrix_exp(a)


def without_sign_fix(self, z):
    return torch.linalg.qr(self.unflatten(z))[0]


def wrong_free(self, x):
    return gw.Hyperbolic.free(self, x)[0], 0.0


BROKEN_MANIFOLDS = {
    "membership": broken(gw.Sphere, 3, uniform=lambda self, z: z),
    "tangency": broken(gw.Sphere, 3, gaussian=lambda self, x, z: z),
    "isotropy": broken(gw.Hyperbolic, 3, noise_size=3, gaussian=gw.Manifold.gaussian, **PLAIN_WALK),
    "components": broken(gw.SpecialOrthogonal, 3, components=lambda self, x, gradient: self.vee(gradient)),
    "egrad2rgrad": broken(gw.SPD, 2, egrad2rgrad=gw.Manifold.egrad2rgrad),
    "unit speed": broken(gw.Sphere, 3, geodesic=projected_velocity),
    "reversal": broken(gw.Sphere, 3, geodesic=turned_velocity),
    "composition": broken(gw.Sphere, 3, geodesic=retraction),
    "velocity": broken(gw.Sphere, 3, geodesic=double_time),
    "distance": broken(gw.Sphere, 3, dist=lambda self, x, y: (x - y).norm(dim=-1)),
    "walk agreeing with flow": broken(gw.Sphere, 3, walk=lambda self, x, c: (self.retr(x, self.proju(x, c)), 0.0)),
    "reversal of flow": broken(gw.Sphere, 3, flow=lambda self, x, v: (*great_circle(x, v), 0.1), unrestricted=False),
    "finite gradients": broken(gw.Sphere, 3, geodesic=unguarded, expmap=gw.Manifold.expmap),
    "drift": broken(gw.SpecialOrthogonal, 3, translate=creeping),
    "invariance of features": broken(gw.Grassmann, 3, 1, features=gw.Manifold.features),
    "uniformity": broken(gw.Stiefel, 4, 2, uniform=without_sign_fix),
    "volume": altered(gw.SpecialOrthogonal(3), log_volume=math.log(2**0.5 * 8 * math.pi**2)),
    "density of free": broken(gw.Hyperbolic, 3, free=wrong_free),
    "parametrization: energy and log_jacobian": broken(
        gw.SpecialOrthogonal,
        3,
        parametrization=lambda self: broken(GroupParametrization, self, log_jacobian=lambda self, c: 0.0),
    ),
    "parametrization: glide": broken(
        gw.SpecialOrthogonal,
        3,
        parametrization=lambda self: broken(GroupParametrization, self, glide=GroupParametrization.move),
    ),
    "parametrization: offset": broken(
        gw.SpecialOrthogonal,
        3,
        parametrization=lambda self: broken(GroupParametrization, self, offset=lambda self, a, b: (b - a)[:, :3]),
    ),
    "parametrization: lift draws": broken(
        gw.Sphere,
        3,
        parametrization=lambda self: broken(FrameParametrization, self, 3, 1, lift=lambda self, x, random: 4 * x),
    ),
}


@pytest.mark.parametrize("fault", BROKEN_MANIFOLDS)
def test_check_manifold_names_the_fault(fault):
    with pytest.raises(AssertionError, match=f"fails {fault}"):
        check_manifold(BROKEN_MANIFOLDS[fault], steps=1000 if fault == "drift" else 2)


def test_check_manifold_takes_geoopts():
    check_manifold(Orthant(), 3, steps=10)
    with pytest.raises(AssertionError, match="only a retraction"):
        check_manifold(geoopt.BirkhoffPolytope(), (3, 3))
    with pytest.raises(TypeError, match="give shape"):
        check_manifold(geoopt.Sphere())


@both_dtypes
@pytest.mark.parametrize(
    "region",
    [
        gw.Ball(gw.Sphere(3), POLE, 0.5),
        gw.Ball(gw.Sphere(3), POLE, 2.5),
        gw.Ball(gw.Euclidean(3), POLE, 2.0),
        gw.Ball(gw.Grassmann(4, 2), torch.eye(4, 2), 0.5),
        gw.Ball(gw.SPD(2), torch.eye(2), 0.1),
        gw.Polytope(gw.Sphere(4), -torch.eye(4)),
        gw.Polytope(gw.Sphere(3), torch.eye(3), 0.7),
        gw.Polytope(gw.Euclidean(2), torch.eye(2), 1.0),
        gw.Sublevel(gw.Torus(2), lambda x: x.cos().sum(-1)),
        gw.Ball(gw.Sphere(3), POLE, 1.0) & gw.Region(gw.Sphere(3), lambda x: x[:, 0] > 0),
    ],
    ids=str,
)
def test_check_region_passes(region, dtype):
    check_region(region, dtype=dtype)


def crowded(self, random, *size):
    x, kept = gw.Ball.propose(self, random, *size)
    return self.manifold.projx(x + 0.3 * self.center), kept


BROKEN_REGIONS = {
    "interior": gw.Region(gw.Sphere(3), lambda x: x[:, 0] == 0),
    "determinism": gw.Region(gw.Sphere(3), lambda x: x[:, 0] > torch.rand(len(x))),
    "independence of the batch": gw.Region(gw.Sphere(3), lambda x: x[:, 0] > x.mean()),
    "invariance under a change of basis": gw.Region(gw.Grassmann(3, 2), lambda x: x[:, 0, 0] > 0),
    "levels": broken(gw.Ball, gw.Sphere(3), POLE, 1.0, contains=lambda self, x: x[..., 2] > 0),
    "walls": broken(gw.Polytope, gw.Sphere(3), -torch.eye(3), walls=lambda self: (self.A[:2], self.b[:2])),
    "chords": broken(
        gw.Ball, gw.Sphere(3), POLE, 1.0, chord=lambda self, x, v: tuple(t / 2 for t in gw.Ball.chord(self, x, v))
    ),
    "uniformity of proposals": broken(gw.Ball, gw.Sphere(3), POLE, 1.0, propose=crowded),
}


@pytest.mark.parametrize("fault", BROKEN_REGIONS)
def test_check_region_names_the_fault(fault):
    with pytest.raises(AssertionError, match=f"fails {fault}"):
        check_region(BROKEN_REGIONS[fault])


def test_check_region_starts_from_init():
    tiny = gw.Region(gw.Sphere(3), lambda x: x[:, 2] > math.cos(1e-3))
    check_region(tiny, POLE)
    with pytest.raises(AssertionError, match="as init"):
        check_region(tiny)


@both_dtypes
@pytest.mark.parametrize("name", ["GeodesicWalk", "Slice", "HitAndRun", "Hamiltonian"])
def test_check_kernel_passes(name, dtype):
    check_kernel(getattr(gw.kernels, name)(), dtype=dtype, steps=10, draws=16000)


class Flawed(gw.kernels.Kernel):
    def __init__(self, flaw):
        self.flaw = flaw

    def step(self, target, state, tuning, noise, jit=eager):
        step = tuning["step"] * (1e-9 if self.flaw == "movement" else 1)
        q = target.motion.walk(state.position, noise[0], step)[0]
        proposal = target.evaluate(q, None if self.flaw == "staying inside" else state.point)
        log_ratio = -target.rise(state, proposal) * (1.2 if self.flaw == "invariance of the law" else 1)
        moved, accepted = metropolis(state, proposal, log_ratio, noise[1].log())
        return moved._replace(energy=state.energy) if self.flaw == "bookkeeping" else moved, Info(accepted)

    def tune(self, target, tuning, info):
        return tuning


@pytest.mark.parametrize("fault", ["invariance of the law", "movement", "staying inside", "bookkeeping"])
def test_check_kernel_names_the_fault(fault):
    with pytest.raises(AssertionError, match=f"fails {fault}"):
        check_kernel(Flawed(fault))


def test_check_kernel_on_a_law_of_ones_own():
    check_kernel(Flawed(None), gw.ComplexProjective(3), lambda x: 3 * x[:, 0].abs() ** 2)
    with pytest.raises(ValueError, match="compact"):
        check_kernel(Flawed(None), gw.Euclidean(2))
    with pytest.raises(ValueError, match="broader"):
        check_kernel(Flawed(None), gw.Sphere(3), lambda x: 1e4 * x[:, 0], draws=400)
