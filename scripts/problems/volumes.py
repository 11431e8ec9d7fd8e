"""Normalising constants that are known. Each builder takes a dtype, and gives (space, log_prob, options, truth)."""

import math

import numpy as np
import scipy.special
import torch

import torchgeowalk as gw
from problems import laws


def log_cap(n, radius):
    return gw.Sphere(n).log_volume + math.log(
        scipy.special.betainc((n - 1) / 2, (n - 1) / 2, math.sin(radius / 2) ** 2)
    )


def oracle_cap(dtype, n=10, radius=0.3):
    center = laws.unit(n, dtype)
    return gw.Region(gw.Sphere(n), lambda x: x @ center >= math.cos(radius)), None, {"init": center}, log_cap(n, radius)


def ordered_cone(dtype, n=8):
    return laws.ordered_cone(dtype, n)[0], None, {}, gw.Sphere(n).log_volume - n * math.log(2) - math.lgamma(n + 1)


def orthant(dtype, n=8):
    """Of a Gaussian whose correlations are all one half."""
    root = torch.linalg.cholesky((torch.eye(n, dtype=dtype) + 1) / 2)
    return gw.Polytope(gw.Sphere(n), -root), None, {}, gw.Sphere(n).log_volume - math.log(n + 1)


def rotation_ball(dtype, angle=0.4):
    ball = gw.Ball(gw.SpecialOrthogonal(3), torch.eye(3, dtype=dtype), angle)
    return ball, None, {"kernel": gw.kernels.Hamiltonian()}, math.log(8 * math.pi * (angle - math.sin(angle)))


def hyperbolic_ball(dtype):
    ball = gw.Ball(gw.Hyperbolic(3), torch.tensor([math.sqrt(2), 1, 0], dtype=dtype), 2.0)
    return ball, None, {"kernel": gw.kernels.Slice()}, math.log(2 * math.pi * (math.cosh(2) - 1))


def simplex(dtype, n=6):
    return laws.simplex(dtype, n)[0], None, {}, -math.lgamma(n + 1)


def two_caps(dtype):
    return laws.two_caps(dtype)[0], None, {}, math.log(2 * math.pi * 5e-3)


def lune(dtype):
    return laws.lune(dtype)[0], None, {}, math.log(2e-3)


def von_mises_fisher(dtype, n=10, kappa=50.0):
    truth = n / 2 * math.log(2 * math.pi) + math.log(scipy.special.ive(n / 2 - 1, kappa)) + kappa
    return *laws.von_mises_fisher(dtype, n, kappa)[:2], {}, truth - (n / 2 - 1) * math.log(kappa)


def watson(dtype):
    return (
        gw.Sphere(6),
        lambda x: 40 * x[:, 0] ** 2,
        {},
        gw.Sphere(6).log_volume + math.log(scipy.special.hyp1f1(0.5, 3, 40)),
    )


def mixture(dtype):
    return *laws.uneven_mixture(dtype)[:2], {}, 5 * math.log(2 * math.pi)


def rotations(dtype, kappa=1.0):
    mean = math.exp(kappa) * (scipy.special.iv(0, 2 * kappa) - scipy.special.iv(1, 2 * kappa))
    return gw.SpecialOrthogonal(3), lambda x: kappa * laws.trace(x), {}, math.log(8 * math.pi**2 * mean)


def stiff_gaussian(dtype):
    return *laws.stiff_gaussian(dtype)[:2], {}, 4 * math.log(2 * math.pi) + np.log(np.logspace(-3, 0, 8)).sum()


def student(dtype):
    return gw.Euclidean(1), lambda x: -2 * torch.log1p(x[:, 0] ** 2 / 3), {}, math.log(math.pi * math.sqrt(3) / 2)


def wishart(dtype):
    truth = 5 * math.log(2) + scipy.special.multigammaln(2.5, 2) + 0.5 * math.log(2)
    return gw.SPD(2), lambda x: 2.5 * torch.logdet(x) - laws.trace(x) / 2, {}, truth


def subspaces(dtype):
    space = gw.Grassmann(5, 2)
    return (
        space,
        lambda x: 6 * x[:, 0].square().sum(-1),
        {},
        space.log_volume + math.log(scipy.special.hyp1f1(1, 2.5, 6)),
    )


def unitaries(dtype):
    space = gw.SpecialUnitary(2)
    return space, lambda x: 3 * x[:, 0, 0].real, {}, space.log_volume + math.log(2 * scipy.special.iv(1, 3) / 3)


def angles(dtype):
    return gw.Torus(3), lambda x: 2 * (x - 3).cos().sum(-1), {}, 3 * math.log(2 * math.pi * scipy.special.iv(0, 2))


def ring_chart(dtype):
    def metric(x):
        return torch.diag_embed(torch.stack([torch.ones_like(x[:, 0]), (2 + x[:, 0].cos()) ** 2], -1))

    return gw.Chart(metric, 2, periods=2 * math.pi), None, {}, math.log(8 * math.pi**2)


def ring_surface(dtype):
    return (
        gw.LevelSet(lambda x: (x[:, :2].norm(dim=-1) - 2) ** 2 + x[:, 2] ** 2 - 1, 3),
        None,
        {"stderr": 0.1},
        math.log(8 * math.pi**2),
    )


VOLUMES = [
    oracle_cap,
    ordered_cone,
    orthant,
    rotation_ball,
    hyperbolic_ball,
    simplex,
    two_caps,
    lune,
    von_mises_fisher,
    watson,
    mixture,
    rotations,
    stiff_gaussian,
    student,
    wishart,
    subspaces,
    unitaries,
    angles,
    ring_chart,
    ring_surface,
]


def estimate(case, dtype, **more):
    space, log_prob, options, truth = case(dtype)
    options = {"dtype": dtype, "seed": 0, **options, **more}
    return gw.log_normalizer(space, log_prob, **options) if log_prob else gw.log_volume(space, **options), truth
