"""Exact laws on every manifold, through ``gw.sample``."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import pytest
import torch
from manifolds.table import SPAN, Orthant, both_dtypes, build
from scipy import integrate, special

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt


class Law(NamedTuple):
    space: Any
    log_prob: Callable | None
    statistic: Callable
    truth: Any
    init: Any = None
    ess: int | None = None


def average(f, density, low, high):
    return integrate.quad(lambda t: f(t) * density(t), low, high)[0] / integrate.quad(density, low, high)[0]


def trace(x):
    return x.diagonal(dim1=-2, dim2=-1).sum(-1)


def tilted_beta(a, b, kappa):
    """The mean of Beta(a, b) tilted by exp(kappa t)."""
    return a / (a + b) * special.hyp1f1(a + 1, a + b + 1, kappa) / special.hyp1f1(a, a + b, kappa)


def langevin(n, kappa):
    """E x₁ on the unit sphere of Rⁿ under exp(kappa x₁)."""
    return special.iv(n / 2, kappa) / special.iv(n / 2 - 1, kappa)


def gross_witten(n, beta):
    """E Re tr U on U(n) under exp(beta Re tr U), whose normaliser is a Toeplitz determinant of Bessel functions."""
    orders = numpy.subtract.outer(range(n), range(n))
    return numpy.trace(numpy.linalg.solve(special.iv(orders, beta), special.ivp(orders, beta)))


def hyperboloid_radius(x):
    return x[:, 1:].norm(dim=-1).asinh()


def poincare_radius(x):
    return 2 * x.norm(dim=-1).atanh()


def gaussian_on_h2(space, radius, init=None):
    return Law(space, lambda x: -0.5 * radius(x) ** 2, lambda x: radius(x) ** 2, 2.70887, init)


def shell_at_nine(space, radius):
    truth = average(lambda r: r, lambda r: math.exp(-2 * (r - 8.75) ** 2) * math.sinh(r), 0, 20)
    return Law(space, lambda x: -2 * (radius(x) - 8.75) ** 2, radius, truth, ess=500)  # the walk is slow to go round


def wishart(x):
    """Seven degrees of freedom. Against the invariant volume, the power of the determinant is half of that."""
    return 3.5 * x.logdet() - 0.5 * trace(torch.linalg.solve(SCALE.to(x), x))


def first_row(x):
    return x[:, :1].abs().square().flatten(1).sum(-1)


def pose_statistics(x):
    rotation, shift = build("pose").unpack(x)
    return torch.stack([trace(rotation), (shift * rotation[..., 0]).sum(-1)], -1)


def pose_density(x):
    """The shift is Gaussian about the rotation's first column."""
    rotation, shift = build("pose").unpack(x)
    return 10 * trace(rotation) - 0.5 * (shift - rotation[..., 0]).square().sum(-1)


SCALE = torch.tensor([[2.0, 0.5, 0.0], [0.5, 1.0, 0.2], [0.0, 0.2, 0.5]])
LAWS = {
    "U(3)": Law(gw.Unitary(3), None, lambda x: trace(x).abs() ** 2, 1.0),
    "tilted U(3)": Law(gw.Unitary(3), lambda x: 4 * trace(x).real, lambda x: trace(x).real, gross_witten(3, 4)),
    "SU(3)": Law(gw.SpecialUnitary(3), None, lambda x: (trace(x) ** 3).real, 1.0),
    "tilted SU(2)": Law(gw.SpecialUnitary(2), lambda x: 3 * trace(x).real, lambda x: x[:, 0, 0].real, langevin(4, 6)),
    "Grassmann": Law(gw.Grassmann(4, 2), None, lambda x: x @ x.mT, torch.eye(4) / 2),
    "tilted Grassmann": Law(gw.Grassmann(5, 2), lambda x: 8 * first_row(x), first_row, tilted_beta(1, 1.5, 8)),
    "tilted CP3": Law(gw.ComplexProjective(4), lambda x: 8 * first_row(x), first_row, tilted_beta(1, 3, 8)),
    "tilted Stiefel": Law(gw.Stiefel(5, 2), lambda x: 6 * x[:, 0, 1], lambda x: x[:, 0, 1], langevin(5, 6)),
    "tilted O(3)": Law(
        gw.Stiefel(3, 3),
        lambda x: 4 * x[:, 0, 0],
        lambda x: torch.stack([x[:, 0, 0], x.det()], -1),
        [langevin(3, 4), 0],
        ess=300,  # walkers keep their component, so each draw of the determinant takes a walker
    ),
    "torus across the seam": Law(gw.Torus(3), lambda x: -3 * x.cos().sum(-1), torch.cos, -langevin(2, 3)),
    "power": Law(build("power"), lambda x: 5 * x[..., 0].sum(-1), lambda x: x[..., 0], langevin(3, 5)),
    "pose": Law(build("pose"), pose_density, pose_statistics, [2.84797, 1]),
    "H2": gaussian_on_h2(gw.Hyperbolic(3), hyperboloid_radius),
    "H2 at radius 9": shell_at_nine(gw.Hyperbolic(3), hyperboloid_radius),
    "ball of H2": Law(
        gw.Ball(gw.Hyperbolic(3), [1, 0, 0], 2), None, hyperboloid_radius, average(lambda r: r, math.sinh, 0, 2)
    ),
    "ball of CP2": Law(gw.Ball(build("CP2"), [1, 0, 0], 0.3), None, first_row, 1 - 2 / 3 * math.sin(0.3) ** 2),
    "Wishart": Law(gw.SPD(3), wishart, lambda x: x, 7 * SCALE),
    "ring chart": Law(build("ring chart"), None, lambda x: x[:, 0].cos(), 0.25),
    "ring surface": Law(build("ring surface"), None, lambda x: x[:, :2].norm(dim=-1) - 2, 0.25),
    "Poincare": gaussian_on_h2(geoopt.PoincareBall(), poincare_radius, [0.0, 0.0]),
    "Poincare at radius 9": shell_at_nine(gw.from_geoopt(geoopt.PoincareBall(), 2), poincare_radius),
    "projected sphere": Law(geoopt.SphereProjection(), None, lambda x: (x.norm(dim=-1) < 0.5).float(), 0.2, [0, 0]),
    "subspace": Law(
        build("subspace"),
        lambda x: 2 * x.sum(-1),
        lambda x: x.sum(-1) / 5**0.5,
        langevin(3, 2 * 5**0.5),
        SPAN[:, 0] / 5**0.5,
    ),
    "subclass": Law(Orthant(), lambda x: (3 * x.log() - x).sum(-1), lambda x: x, 3.0, [1.0, 1.0]),
}


def score(law, **options):
    """The worst error, in standard errors."""
    estimate = gw.sample(law.space, law.log_prob, init=law.init, ess=law.ess, seed=0, **options).mean(law.statistic)
    return ((estimate.value - torch.as_tensor(law.truth)).abs() / estimate.stderr).max()


@both_dtypes
@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk()], ids=["default", "walk"])
@pytest.mark.parametrize("name", LAWS)
def test_exact_law(name, kernel, dtype):
    # Student's t on 32 islands passes 5 once in 46,000 times, and there are some 250 comparisons here.
    assert score(LAWS[name], kernel=kernel, dtype=dtype) < 5


@pytest.mark.parametrize(
    "law",
    [
        LAWS["Wishart"]._replace(log_prob=lambda x: wishart(x) - 0.5 * x.logdet()),
        LAWS["ring chart"]._replace(space=gw.Torus(2)),
        LAWS["Poincare"]._replace(space=gw.Ball(gw.Euclidean(2), [0, 0], 0.9999)),
    ],
    ids=["Wishart", "ring", "Poincare"],
)
def test_the_wrong_volume_fails(law):
    assert score(law) > 10


@pytest.mark.parametrize(
    ("source", "init"),
    [(geoopt.BirkhoffPolytope(), torch.full((3, 3), 1 / 3)), (geoopt.UpperHalf(), 1j * torch.eye(2))],
)
def test_no_law_from_a_retraction(source, init):
    with pytest.raises(ValueError, match="biased"):
        gw.sample(source, lambda x: -x.abs().square().sum((-1, -2)), init=init)


@pytest.mark.parametrize("n", [2, 3])
def test_a_wishart_density_integrates_to_one(n):
    law = torch.distributions.Wishart(torch.tensor(7.0), SCALE[:n, :n], validate_args=False)
    spd = gw.SPD(n)
    size = gw.log_normalizer(spd, lambda x: law.log_prob(x) - spd.log_density(x), stderr=0.03, seed=0)
    assert abs(size.value) < 4 * size.stderr < n * (n - 1) / 4 * math.log(2)


@pytest.mark.parametrize(("shape", "volume"), [((3, 2), 8 * math.pi**2), ((3, 3), 16 * math.pi**2)])
def test_geoopts_canonical_stiefel_has_its_own_volume(shape, volume):
    frames = gw.from_geoopt(geoopt.Stiefel(), shape)
    size = gw.log_normalizer(frames, lambda x: 2 * x[:, 0, 0], stderr=0.03, seed=0)
    assert abs(size.value - math.log(volume * math.sinh(2) / 2)) < 4 * size.stderr < 0.3
    assert frames.volume == pytest.approx(volume)


def test_a_law_that_float32_cuts_off_is_not_called_converged():
    """A Wishart law of 1.3 degrees of freedom has an eighth of its mass on matrices that round to singular."""
    with pytest.warns(gw.ConvergenceWarning, match="float64"):
        assert not gw.sample(gw.SPD(2), lambda x: 0.65 * x.logdet() - 0.5 * trace(x), seed=0).converged
