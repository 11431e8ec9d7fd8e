"""Targets that have no right answer, or none in this precision, and limits of time."""

import math
import time

import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.target import mixture

S2, PLANE = gw.Sphere(3), gw.Euclidean(2)
POSE = gw.Product(S2, gw.Euclidean(2))


def bell(x):
    return -0.5 * x.square().sum(-1)


IMPROPER = {
    "floor": (PLANE, lambda x: (bell(x).exp() + 1e-8).log()),
    "floor along one axis": (PLANE, lambda x: bell(x[:, :1]) + bell(x[:, 1:]).clamp_min(-30)),
    "floor beside a sphere": (POSE, lambda x: x[:, 0] + bell(x[:, 3:]).clamp_min(-20)),
    "ridge": (PLANE, lambda x: -0.5 * x.sum(-1) ** 2),
    "oblique ridge": (gw.Euclidean(3), lambda x: bell(torch.stack([x[:, 0] - 30 * x[:, 1], x[:, 2] + x[:, 1]], -1))),
    "unused parameter": (gw.Euclidean(3), lambda x: bell(x[:, :2])),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_density_is_not_converged(name, dtype):
    with pytest.warns(gw.ConvergenceWarning, match="mass is infinite"):
        size = gw.log_normalizer(*IMPROPER[name], dtype=dtype, seed=0)
    assert not size.converged and size.stderr == math.inf


def test_an_estimate_that_failed_has_no_gradient():
    scale = torch.tensor(1.0, requires_grad=True)
    with pytest.warns(gw.ConvergenceWarning):
        size = gw.log_normalizer(PLANE, lambda x: scale * bell(x[:, :1]), seed=0)
    with pytest.raises(ValueError, match="no gradient"):
        torch.autograd.grad(size.value, scale)


def test_one_improper_problem_of_a_batch():
    floors = torch.tensor([[-math.inf], [-30.0]])
    with pytest.warns(gw.ConvergenceWarning, match="first being 1"):
        draws = gw.sample(PLANE, lambda x: bell(x).maximum(floors), batch=2, seed=0)
    assert draws.converged.tolist() == [True, False]


@pytest.mark.parametrize("scales", [(1e6, 1e6), (1e7, 1e-3)])
def test_a_wide_density_is_proper(scales):
    units = torch.tensor(scales)
    laws.assert_right(gw.sample(PLANE, lambda x: bell(x / units), seed=0).mean(lambda x: (x / units) ** 2), 1)


def test_a_floor_in_a_box_is_proper():
    box = gw.Polytope(PLANE, torch.cat([torch.eye(2), -torch.eye(2)]), 100.0)
    laws.assert_right(gw.log_normalizer(box, lambda x: bell(x).clamp_min(-30), seed=0), math.log(2 * math.pi))


@pytest.mark.parametrize(
    ("space", "log_prob", "dtype"),
    [
        (S2, lambda x: 5 * x[:, 2].float() + 1e7, torch.float64),
        (S2, lambda x: (5 * x[:, 2].float() + 1e7).double(), torch.float64),
        (gw.Euclidean(1), lambda x: bell((x.float().double() - 1e3) / 1e-4), torch.float64),
        (S2, lambda x: 5 * x[:, 2].bfloat16() + 100, torch.float32),
    ],
)
def test_a_function_that_is_coarser_than_its_run(space, log_prob, dtype):
    with pytest.warns(gw.ConvergenceWarning, match="precision"):
        gw.sample(space, log_prob, dtype=dtype, walkers=128, seed=0)


def test_a_tail_that_runs_into_the_limits_of_the_dtype():
    with pytest.warns(gw.ConvergenceWarning, match="precision"):
        gw.sample(gw.SPD(2), lambda x: 0.8 * x.logdet() - 0.5 * laws.trace(x), seed=0)


def test_a_single_precision_function_that_is_fine_enough():
    draws = gw.sample(S2, lambda x: 50 * x[:, 2].float(), dtype=torch.float64, seed=0)
    laws.assert_right(draws.mean(lambda x: x[:, 2]), 0.98)


def test_diagonal_gaussians_normalise_too(monkeypatch):
    monkeypatch.setattr(mixture, "MOST_DENSE_DIMS", 2)
    units = torch.tensor([0.1, 1, 10])
    size = gw.log_normalizer(gw.Euclidean(3), lambda x: bell(x / units), seed=0)
    laws.assert_right(size, 1.5 * math.log(2 * math.pi))


@pytest.mark.parametrize("call", [gw.sample, gw.log_normalizer])
@pytest.mark.parametrize("calls", [1, 4, 15, 60])
def test_the_function_is_hardly_called_after_the_deadline(call, calls, monkeypatch):
    seen = []
    monkeypatch.setattr(time, "monotonic", lambda: 100.0 * (len(seen) >= calls))

    def log_prob(x):
        seen.append(len(x))
        return 1e3 * x[:, 0]

    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        result = call(gw.Sphere(30), log_prob, max_seconds=1, seed=0, progress=False)
    assert not result.converged and len(seen) <= calls + 8  # the rest of one trajectory
