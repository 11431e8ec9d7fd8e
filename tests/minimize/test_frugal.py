"""Without gradients and within a budget, a search spends few evaluations."""

import math

import pytest
import torch

import torchgeowalk as gw

F64 = torch.float64
N = 8


def rotation():
    z = torch.randn(N, N, generator=torch.Generator().manual_seed(0), dtype=F64, device="cpu")
    return torch.linalg.qr(z)[0].to(torch.get_default_device())


def search(space, objective, goal, budget, dtype=F64):
    runs = [
        gw.anneal(space, objective, gradient=False, stop_below=goal, max_evaluations=budget, dtype=dtype, seed=seed)
        for seed in range(3)
    ]
    assert all(best.value <= goal for best in runs)
    return sorted(best.evaluations for best in runs)[1]


@pytest.mark.parametrize(("dtype", "decades", "goal"), [(F64, 3, 1e-8), (torch.float32, 1.5, 1e-4)])
@pytest.mark.parametrize("boxed", [False, True])
def test_a_narrow_valley_costs_less_than_cmaes_needs(boxed, dtype, decades, goal):
    """CMA-ES takes some 40 N² evaluations to learn the shape."""
    axes = (rotation() * torch.logspace(0, decades, N, dtype=F64)).to(dtype)
    space = gw.Polytope(gw.Euclidean(N), lower=-5, upper=5) if boxed else gw.Euclidean(N)
    assert search(space, lambda x: ((x - 1) @ axes).square().sum(-1), goal, 50_000, dtype) < 20 * N * N


def test_differences_on_a_manifold():
    matrix = rotation() * torch.arange(1.0, N + 1)
    assert search(gw.Sphere(N), lambda x: (x @ matrix).square().sum(-1), 1 + 1e-9, 50_000) < 10 * N * N


def test_a_slope_that_ends_in_a_corner():
    box = gw.Polytope(gw.Euclidean(N), lower=0, upper=1)
    assert search(box, lambda x: x @ torch.linspace(1, 10, N, dtype=F64), 1e-6, 50_000) < 20 * N * N


def test_a_sum_of_rugged_terms():
    """It has 10 ** N minima, and no trend leads to the best."""

    def schwefel(x):
        return (418.9828872724338 - x * x.abs().sqrt().sin()).sum(-1)

    assert search(gw.Polytope(gw.Euclidean(N), lower=-500, upper=500), schwefel, 1e-4, 50_000) < 1000 * N


def test_a_run_that_ends_by_itself_is_right():
    def rastrigin(x):
        z = (x - 0.7) @ rotation()[:3, :3]
        return (z * z + 3 * (1 - (2 * math.pi * z).cos())).sum(-1)

    best = gw.anneal(gw.Euclidean(3), rastrigin, gradient=False, max_evaluations=10**6, dtype=F64, seed=0)
    assert best.converged and best.value < 1e-8 and best.evaluations < 10**6
