import math

import laws
import pytest
import torch
from laws import assert_right

import torchgeowalk as gw
from problems import volumes
from torchgeowalk.target import Mixture


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", volumes.VOLUMES)
def test_known_constants(case, dtype):
    estimate, truth = volumes.estimate(case, dtype)
    assert_right(estimate, truth)
    assert estimate.stderr <= 0.1


def test_a_cone_that_is_a_minute_part_of_its_sphere():
    estimate, truth = volumes.estimate(lambda dtype: volumes.ordered_cone(dtype, 20), torch.float32, stderr=0.05)
    assert_right(estimate, truth)
    assert estimate.stderr <= 0.05


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_wrong_jacobian_fails(monkeypatch):
    log_density = Mixture.log_density
    monkeypatch.setattr(
        Mixture,
        "log_density",
        lambda self, q: (
            log_density(self, q) + self.parametrization.log_jacobian(self.parametrization.offset(self.centers, q))
        ),
    )
    assert laws.errors(*volumes.estimate(volumes.rotations, torch.float32)).abs() > 4


@pytest.mark.parametrize(
    ("space", "truth"),
    [
        (gw.Sphere(3), math.log(4 * math.pi)),
        (gw.Ball(gw.Sphere(3), [0, 0, 1], 4), math.log(4 * math.pi)),
        (gw.Ball(gw.Sphere(100), torch.eye(100)[0], 0.3), volumes.log_cap(100, 0.3)),
        (gw.Ball(gw.Euclidean(3), [1, 2, 3], 2), math.log(32 * math.pi / 3)),
        volumes.rotation_ball(torch.float32)[::3],
        volumes.hyperbolic_ball(torch.float32)[::3],
    ],
)
def test_closed_forms_and_the_estimator_agree(space, truth):
    exact = gw.log_volume(space, dtype=torch.float64)
    assert exact.stderr == 0 and float(exact) == pytest.approx(truth, abs=1e-9)
    assert_right(gw.log_volume(space, kernel=gw.kernels.Hamiltonian(), stderr=0.05, seed=0), truth)


def test_a_batch():
    kappa = torch.logspace(-1, 3, 20).unsqueeze(-1)
    estimate = gw.log_normalizer(gw.Sphere(3), lambda x: kappa * (x[..., 2] - 1), batch=20, seed=0)
    assert_right(estimate, (2 * math.pi * -torch.expm1(-2 * kappa) / kappa).log()[:, 0], limit=4.5)
    heights = torch.tensor([[0.0], [0.999]])
    caps = gw.log_volume(gw.Sublevel(gw.Sphere(3), lambda x: heights - x[..., 2]), batch=2, seed=0)
    assert_right(caps, (2 * math.pi * (1 - heights[:, 0])).log())


def test_infinite_volume_and_bad_options():
    with pytest.raises(ValueError, match="infinite"):
        gw.log_volume(gw.Euclidean(2))
    with pytest.raises(ValueError, match="stderr"):
        gw.log_volume(gw.Sphere(3), stderr=0)
    with pytest.raises(TypeError, match="draws"):
        gw.log_volume(gw.Sphere(3), draws=5)


def test_an_error_that_is_not_reached_is_reported():
    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        assert not volumes.estimate(volumes.simplex, torch.float32, stderr=1e-5, max_seconds=0.5)[0].converged


def test_a_thin_shell():
    shell = gw.Sublevel(gw.Euclidean(3), lambda x: (x.norm(dim=-1) - 1).abs(), 0.03)
    assert_right(gw.log_volume(shell, stderr=0.1, seed=0), math.log(4 / 3 * math.pi * (1.03**3 - 0.97**3)))


def test_a_run_that_is_cut_short_states_an_honest_error():
    space, log_prob = laws.von_mises_fisher(torch.float32)[:2]
    for seconds in (0.05, 0.5, 2):
        with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
            estimate = gw.log_normalizer(space, log_prob, stderr=1e-4, max_seconds=seconds, seed=0)
        assert abs(estimate.value - 280.9506) < 5 * estimate.stderr


def test_an_unknown_option():
    with pytest.raises(TypeError, match="log_volume.*std_err"):
        gw.log_volume(gw.Sphere(3), std_err=0.1)
