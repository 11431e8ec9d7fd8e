"""Every public call, made as a user makes it: torch's default device stays the CPU, and the call names another.

The other tests set the default device, which hides a tensor that the library makes without naming one.
"""

import inspect
import math
from pathlib import Path

import laws
import pytest
import torch
from manifolds.table import TABLE
from matplotlib.figure import Figure

import torchgeowalk as gw
from torchgeowalk import theory
from torchgeowalk._geoopt import geoopt

S2 = gw.Sphere(3)
CAP = gw.Ball(S2, [0, 0, 1], 1.0)
CAP_AREA = 2 * math.pi * (1 - math.cos(1))

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_default_device():
    device = torch.get_default_device()
    torch.set_default_device(None)
    yield
    torch.set_default_device(device)


def height(x):
    assert x.is_cuda
    return x[..., 2]


def tilted(x):
    return 50 * height(x)


def depth(x):
    return -height(x)


def assert_right(estimate, truth):
    assert estimate.value.is_cuda
    laws.assert_right(estimate, truth)


@pytest.mark.parametrize("kernel", [None, "GeodesicWalk", "Hamiltonian", "HitAndRun", "Slice"])
def test_sample(kernel):
    kernel = kernel and getattr(gw.kernels, kernel)()
    assert_right(gw.sample(CAP, tilted, kernel=kernel, device="cuda", seed=0).mean(height), 0.98)


def test_sample_compiled_with_a_checkpoint_and_a_log(tmp_path):
    options = {"compile": True, "thin": 1, "checkpoint": tmp_path / "run.pt", "writer": tmp_path / "log"}
    first, again = (gw.sample(S2, tilted, device="cuda", seed=0, **options) for _ in range(2))
    assert_right(first.mean(height), 0.98)
    assert torch.equal(first.points, again.points)


def test_a_batch_and_a_warm_start():
    kappa = torch.tensor([[20.0], [50.0]], device="cuda")
    first = gw.sample(S2, lambda x: kappa * height(x), batch=2, device="cuda", seed=0)
    second = gw.sample(S2, lambda x: 1.1 * kappa * height(x), batch=2, init=first, seed=1)
    assert_right(second.mean(height), 1 - 1 / (1.1 * kappa[:, 0]))


def test_pointwise():
    log_prob = gw.pointwise(lambda x: 50 * x[2], numpy=True)
    assert_right(gw.sample(S2, log_prob, walkers=128, ess=1000, device="cuda", seed=0).mean(height), 0.98)


@pytest.mark.parametrize(
    "region",
    [
        lambda: CAP & gw.Ball(S2, [0, 0.6, 0.8], 2.0),
        lambda: gw.Region(S2, lambda x: height(x) > math.cos(1)),
        lambda: gw.Sublevel(S2, depth, -math.cos(1)),
        lambda: gw.Polytope(S2, [[0, 0, -1]], -math.cos(1)),
    ],
    ids=["Ball", "Region", "Sublevel", "Polytope"],
)
def test_log_volume(region):
    assert_right(gw.log_volume(region(), device="cuda", seed=0), math.log(CAP_AREA))


def test_log_normalizer():
    kappa = torch.tensor(50.0, device="cuda", requires_grad=True)
    estimate = gw.log_normalizer(S2, lambda x: kappa * height(x), device="cuda", seed=0)
    assert_right(estimate, 50 + math.log(2 * math.pi / 50))
    assert float(torch.autograd.grad(estimate.value, kappa)[0]) == pytest.approx(0.98, abs=4 * 0.02 / 1000**0.5)


def test_gibbs():
    law = gw.Gibbs(S2, tilted, stderr=0.02, device="cuda", seed=0)
    at_the_pole = law.log_prob(torch.tensor([0.0, 0, 1], device="cuda"))
    assert float(at_the_pole) == pytest.approx(math.log(50 / (2 * math.pi)), abs=4 * 0.02)
    assert float(height(law.sample((1000,))).mean()) == pytest.approx(0.98, abs=4 * 0.02 / 1000**0.5)


@pytest.mark.parametrize(
    "options", [{}, {"gradient": False}, {"batch": 2}, {"schedule": gw.schedules.GoyalShetty(0.01, 0.1)}], ids=str
)
@pytest.mark.parametrize("space", [S2, CAP], ids=str)
def test_anneal(space, options):
    best = gw.anneal(space, depth, device="cuda", seed=0, **options)
    assert best.point.is_cuda and best.value.max() < -1 + (0.01 if "schedule" in options else 1e-5)


def test_a_minimum_is_differentiable():
    pull = torch.tensor([0.0, 3, 4], device="cuda", requires_grad=True)
    best = gw.anneal(S2, lambda x: -x @ pull, device="cuda", seed=0)
    assert torch.autograd.grad(best.value, pull)[0].tolist() == pytest.approx([0, -0.6, -0.8], abs=1e-3)


@pytest.mark.parametrize("name", TABLE)
def test_each_manifold(name):
    manifold = TABLE[name]()
    home = manifold.features(manifold.base_point(torch.float32, torch.device("cuda")))

    def gap(x):
        return (manifold.features(x) - home).square().sum(-1)

    assert gw.anneal(manifold, gap, stop_below=1e-3, device="cuda", seed=0).value <= 1e-3


@pytest.mark.parametrize("kind", [gw.optim.GeodesicAnnealing, gw.optim.AnnealedLangevin])
def test_optimizers(kind):
    x = geoopt.ManifoldParameter(torch.tensor([1.0, 0, 0], device="cuda"), manifold=geoopt.Sphere())
    options = {"lr": 0.1} if kind is gw.optim.AnnealedLangevin else {}
    optimizer = kind([x], total_steps=150, seed=0, **options)

    def closure():
        optimizer.zero_grad()
        loss = depth(x)
        loss.backward()
        return loss

    for step in range(150):
        optimizer.step(closure)
        if step == 5:
            optimizer.load_state_dict(optimizer.state_dict())
    assert x[2] > 0.99


def test_theory():
    assert theory.applicability(CAP, depth, device="cuda", seed=0).applies
    gap = theory.equilibrium_gap(CAP, depth, 0.02, convex=True, device="cuda", seed=0)
    assert_right(gap.mean, -0.98)
    octant = gw.Polytope(S2, -torch.eye(3, device="cuda"))
    assert_right(theory.local_conductance(octant, [0, 0, 1], 0.01, seed=0), 0.25)
    assert theory.geometry(octant).inner_radius == pytest.approx(math.asin(3**-0.5))


def test_the_checkers_pass_the_librarys_own_and_fail_a_random_region():
    gw.testing.check_manifold(S2, device="cuda", steps=20)
    gw.testing.check_region(CAP, device="cuda")
    gw.testing.check_kernel(gw.kernels.GeodesicWalk(), CAP, device="cuda")
    with pytest.raises(AssertionError):
        gw.testing.check_region(gw.Region(S2, lambda x: torch.rand_like(height(x)) < 0.5), device="cuda")


def test_plots():
    draws, best = gw.sample(S2, tilted, device="cuda", seed=0), gw.anneal(S2, depth, device="cuda", seed=0)
    turns = gw.sample(gw.SpecialOrthogonal(3), device="cuda", seed=0)
    for plot, result in (("sphere", draws), ("rotations", turns), ("traces", draws), ("history", best)):
        ax = Figure().add_subplot(projection="3d" if plot in ("sphere", "rotations") else None)
        assert getattr(gw.plot, plot)(result, ax).has_data()


def test_no_call_that_takes_a_device_is_left_out():
    source = Path(__file__).read_text()
    for module in (gw, theory, gw.testing):
        for name in module.__all__:
            if inspect.isfunction(call := getattr(module, name)) and "device" in inspect.signature(call).parameters:
                assert f".{name}(" in source, name
