import math

import pytest
import torch

import torchgeowalk as gw

F64 = torch.float64


def residuals(degree, scale=1.0):
    """Of the best approximation of t ** degree by lower powers, whose error is 2 ** (1 - degree) (Chebyshev)."""
    t = torch.linspace(0, math.pi, 20 * degree + 1, dtype=F64).cos()
    powers = t ** torch.arange(degree)[:, None]

    def terms(c):
        error = scale * (t**degree - c @ powers)
        return torch.cat([error, -error], -1)

    return terms


@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_a_chebyshev_fit_to_the_last_digits(scale):
    best = gw.anneal(gw.Euclidean(5), gw.Max(residuals(5, scale)), dtype=F64, seed=0)
    assert best.converged and float(best.value) == pytest.approx(scale / 16, rel=1e-8)


def test_its_terms_find_a_packing_that_the_plain_maximum_does_not():
    i, j = torch.triu_indices(47, 47, 1)
    coherence, space = gw.Max(lambda x: (x @ x.mH)[:, i, j].abs()), gw.Power(gw.ComplexProjective(3), 47)
    options = {"dtype": F64, "stop_below": 1.015 * 0.79684252, "max_evaluations": 1500, "seed": 0}  # Game of Sloanes
    assert gw.anneal(space, coherence, **options).reason == "stop_below"
    with pytest.warns(gw.ConvergenceWarning):
        gw.anneal(space, lambda x: coherence(x), **options)


def test_in_a_region_and_a_batch():
    floors = torch.tensor([0.7, 0.9], dtype=F64)
    region = gw.Sublevel(gw.Sphere(3), lambda x: floors[:, None] - x[..., 2])
    best = gw.anneal(region, gw.Max(lambda x: -x[..., :2]), batch=2, dtype=F64, seed=0)
    assert best.converged.all() and torch.allclose(best.value, -((1 - floors**2) / 2).sqrt(), atol=1e-7)


def test_it_is_an_ordinary_function():
    highest = gw.Max(lambda x: x.abs())
    assert torch.equal(highest(torch.tensor([[1.0, -2.0]])), torch.tensor([2.0]))
    best = gw.anneal(gw.Sphere(3), highest, gradient=False, seed=0)
    assert float(best.value) == pytest.approx(3**-0.5, abs=1e-4)


def test_terms_need_an_axis():
    with pytest.raises(ValueError, match="row for each point"):
        gw.anneal(gw.Sphere(3), gw.Max(lambda x: x[:, 0]), seed=0)
