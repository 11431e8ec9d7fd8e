"""Targets with known expectations. Each builder takes a dtype, and gives (space, log_prob, statistic, truth)."""

import math

import numpy as np
import scipy.integrate
import scipy.special
import scipy.stats
import torch

import torchgeowalk as gw


def unit(n, dtype, seed=0):
    x = torch.randn(n, dtype=torch.float64, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (x / x.norm()).to(torch.get_default_device(), dtype)


def rotation(n, dtype, seed=0):
    turn = gw.SpecialOrthogonal(n).random(dtype=torch.float64, device="cpu", seed=seed)
    return turn.as_subclass(torch.Tensor).to(torch.get_default_device(), dtype)


def trace(x):
    return x.diagonal(dim1=-2, dim2=-1).sum(-1)


def expectation(f, log_density, low, high):
    t = np.linspace(low, high, 200_001)[1:-1]
    weights = scipy.special.softmax(log_density(t))
    return float((f(t) * weights).sum())


def cap(dtype, n=10, radius=0.5):
    center = unit(n, dtype)
    truth = expectation(np.cos, lambda t: (n - 2) * np.log(np.sin(t)), 0, radius)
    return gw.Ball(gw.Sphere(n), center, radius), None, lambda x: x @ center, truth


def oracle_cap(dtype):
    ball, _, statistic, truth = cap(dtype, 6, 0.6)
    return gw.Region(ball.manifold, ball.contains), None, statistic, truth


def von_mises_fisher(dtype, n=100, kappa=500.0):
    mean = unit(n, dtype)
    truth = scipy.special.ive(n / 2, kappa) / scipy.special.ive(n / 2 - 1, kappa)
    return gw.Sphere(n), gw.distributions.VonMisesFisher(mean, kappa).unnormalized_log_prob, lambda x: x @ mean, truth


def tilted_cap(dtype):
    ball, _, statistic, _ = cap(dtype, 5, 0.7)
    truth = expectation(np.cos, lambda t: 3 * np.log(np.sin(t)) + 12 * np.cos(t), 0, 0.7)
    return ball, lambda x: 12 * statistic(x), statistic, truth


def bingham(dtype):
    law = gw.distributions.Bingham(torch.linspace(0, 30, 10, dtype=dtype).diag())
    return law.manifold, law.unnormalized_log_prob, lambda x: x[:, -1] ** 2, 0.53510


def uniform_rotations(dtype):
    return gw.SpecialOrthogonal(3), None, lambda x: ((trace(x) - 1) / 2).clamp(-1, 1).acos(), math.pi / 2 + 2 / math.pi


def tilted_rotations(dtype):
    law = gw.distributions.MatrixFisher(torch.eye(3, dtype=dtype))
    return law.manifold, lambda x: 10 * law.unnormalized_log_prob(x), trace, 2.84797


def lune(dtype):
    walls = torch.tensor([[0, -1, 0], [-math.sin(1e-3), math.cos(1e-3), 0]], dtype=dtype)
    return gw.Polytope(gw.Sphere(3), walls), None, lambda x: x[:, 2] ** 2, 1 / 3


def ordered_cone(dtype, n=8):
    walls = torch.eye(n, dtype=dtype).roll(-1, 1).tril() - torch.eye(n, dtype=dtype)
    largest = scipy.integrate.quad(lambda t: 1 - scipy.special.erf(t / math.sqrt(2)) ** n, 0, 12)[0]
    return gw.Polytope(gw.Sphere(n), walls), None, lambda x: x[:, -1], largest / scipy.stats.chi.mean(n)


def simplex(dtype, n=6):
    walls = torch.cat([-torch.eye(n), torch.ones(1, n)]).to(dtype)
    return gw.Polytope(gw.Euclidean(n), walls, [0] * n + [1]), None, lambda x: x[:, 0], 1 / (n + 1)


def two_caps(dtype):
    """Two small pieces, with areas in the ratio 4 : 1."""
    region = gw.Sublevel(gw.Sphere(3), lambda x: torch.minimum((1 - x[:, 2]) / 4, 1 + x[:, 2]), 1e-3)
    return region, None, lambda x: (x[:, 2] > 0).to(dtype), 0.8


def stiff_gaussian(dtype, n=8):
    """Condition number 1e6, turned and shifted."""
    scales, turn = torch.logspace(-3, 0, n, dtype=dtype), rotation(n, dtype)
    return (
        gw.Euclidean(n),
        lambda x: -0.5 * ((x - 1) @ turn / scales).square().sum(-1),
        lambda x: ((x - 1) @ turn[:, -1]) ** 2,
        1.0,
    )


def half_normal(dtype):
    """With no region: the density is -inf on half the space."""

    def log_prob(x):
        return torch.where(x[:, 0] > 0, -0.5 * x.square().sum(-1), -math.inf)

    return gw.Euclidean(3), log_prob, lambda x: x[:, 0], math.sqrt(2 / math.pi)


def no_gradient(dtype):
    space, log_prob, statistic, truth = von_mises_fisher(dtype, 5, 30.0)
    return space, lambda x: log_prob(x).cpu().numpy(), statistic, truth


def mixture(dtype, kappas=(100,) * 5, weights=(0.2,) * 5, n=10, seed=0):
    means = torch.stack([unit(n, dtype, 10 * seed + i) for i in range(len(kappas))])
    k = np.array(kappas, dtype=float)
    heights = np.log(weights) + (n / 2 - 1) * np.log(k) - np.log(scipy.special.ive(n / 2 - 1, k))
    heights, k = torch.tensor(heights, dtype=dtype), torch.tensor(k, dtype=dtype)

    def parts(x):
        return heights + k * (x @ means.T - 1)

    return gw.Sphere(n), lambda x: parts(x).logsumexp(-1), lambda x: parts(x).softmax(-1), torch.tensor(weights)


def uneven_mixture(dtype, seed=0):
    return mixture(dtype, (50, 100, 200, 350, 500), (0.1, 0.3, 0.15, 0.25, 0.2), seed=seed)


def far_modes(dtype):
    def log_prob(x):
        wide, narrow = -0.5 * (x + 12).square().sum(-1), -0.5 * ((x - 9) / 0.1).square().sum(-1) - 2 * math.log(0.1)
        return torch.logaddexp(wide + math.log(0.7), narrow + math.log(0.3))

    return gw.Euclidean(2), log_prob, lambda x: (x[:, 0] > 0).to(dtype), 0.3


def hyperbolic(dtype):
    def radius(x):
        return x[:, 1:].norm(dim=-1).asinh()

    return gw.Hyperbolic(3), lambda x: -0.5 * radius(x) ** 2, lambda x: radius(x) ** 2, 2.70887


LAWS = [
    cap,
    oracle_cap,
    tilted_cap,
    von_mises_fisher,
    bingham,
    uniform_rotations,
    tilted_rotations,
    lune,
    ordered_cone,
    simplex,
    two_caps,
    stiff_gaussian,
    half_normal,
    no_gradient,
    mixture,
    uneven_mixture,
    far_modes,
    hyperbolic,
]


def wide_bingham(dtype):
    scales = torch.linspace(0, 300, 50, dtype=dtype)
    return gw.Sphere(50), lambda x: (x * x) @ scales, lambda x: x[:, -1] ** 2, 0.6100


def errors(estimate, truth):
    """In standard errors."""
    return (estimate.value.detach() - truth) / estimate.stderr
