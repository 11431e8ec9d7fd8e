"""Tensors on several devices, torch's global settings, and what can fail only on a card."""

import math
import threading
import warnings

import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.runtime import compiler
from torchgeowalk.runtime.precision import exact_matmul
from torchgeowalk.sampling import chains

S2 = gw.Sphere(3)
MATMULS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def tilted(x):
    return 50 * x[..., 2]


def settings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "unreadable"

    old = lambda: MATMULS[0].allow_tf32, torch.get_float32_matmul_precision
    return [*map(read, old), *(backend.fp32_precision for backend in MATMULS)]


@pytest.fixture
def restored_precision():
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for backend in MATMULS:
        backend.fp32_precision = "none"


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: setattr(MATMULS[0], "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(MATMULS[0], "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_products_are_exact_and_the_users_setting_is_kept(choose, restored_precision):
    choose()
    before, seen = settings(), []

    def log_prob(x):
        seen.append(settings())
        return tilted(x)

    gw.sample(S2, log_prob, walkers=128, draws=8, seed=0)
    assert settings() == before
    assert all(old == [False, "highest"] and {*new} <= {"none", "ieee"} for old, new in ((s[:2], s[2:]) for s in seen))


def test_overlapping_threads_leave_the_setting_as_it_was(restored_precision):
    MATMULS[0].allow_tf32 = True
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with exact_matmul():
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    with exact_matmul():
        thread.start()
        entered.wait()
    assert not MATMULS[0].allow_tf32
    may_leave.set()
    thread.join()
    assert MATMULS[0].allow_tf32


def test_a_capture_that_fails_falls_back_to_the_compiled_step(monkeypatch):
    calls = []

    def compiled(function, graphs):
        def call(x):
            calls.append(graphs)
            if graphs and len(calls) > 1:  # the first call only warms up
                raise RuntimeError("operation not permitted when stream is capturing")
            return function(x)

        return call

    monkeypatch.setattr(compiler, "_compiled", compiled)
    jit = compiler.Compiler(True, graphs=True)
    with pytest.warns(UserWarning, match="CUDA graph.*not permitted"):
        assert [int(jit(torch.neg)(torch.tensor(k))) for k in range(4)] == [0, -1, -2, -3]
    assert calls == [True, True, False, False] and jit.active


def anneal_a_parameter(space, loss):
    gw.optim.GeodesicAnnealing([{"params": [torch.nn.Parameter(torch.eye(3)[0])], "manifold": space}]).step(loss)


@pytest.mark.parametrize("call", [gw.sample, gw.anneal, gw.log_normalizer, anneal_a_parameter])
def test_a_device_without_float64_is_refused_at_once(call, monkeypatch):
    empty = torch.empty

    def without_float64(*size, dtype=None, **more):
        if dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return empty(*size, dtype=dtype, **more)

    monkeypatch.setattr(torch, "empty", without_float64)
    with pytest.raises(ValueError, match='float64.*device="cpu"'):
        call(S2, lambda x: 1 / 0)


def test_a_default_device_stops_neither_compiling_nor_a_seeded_gibbs(monkeypatch):
    whole = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, mode, **more: whole(function, backend="eager", **more))
    monkeypatch.setattr(compiler, "_compiled", compiler._compiled.__wrapped__)
    with torch.device(torch.get_default_device()), warnings.catch_warnings(action="error"):
        gw.sample(gw.Power(gw.Stiefel(4, 2), 2), lambda x: x[:, 0, 0, 0], compile=True, walkers=128, draws=8, seed=0)
        assert gw.anneal(S2, tilted, compile=True, seed=0).value < -49.99
        assert gw.Gibbs(S2, tilted, seed=0).sample((3,)).shape == (3, 3)


@pytest.mark.cuda
def test_a_function_may_return_its_values_on_the_host():
    laws.assert_right(gw.sample(S2, lambda x: tilted(x).cpu(), seed=0).mean(lambda x: x[:, 2].cpu()), 0.98)
    best = gw.anneal(S2, lambda x: tilted(x).cpu(), seed=0)
    assert best.value.is_cuda and best.value < -49.99
    assert gw.log_volume(gw.Region(S2, lambda x: x[:, 0].cpu() > 0), seed=0).value.is_cuda


@pytest.mark.cuda
@pytest.mark.parametrize("call", [gw.sample, gw.anneal, gw.log_normalizer])
def test_a_function_on_another_device_is_named(call):
    pull = torch.ones(3)
    with pytest.raises(RuntimeError, match='device="cuda"'):
        call(S2, lambda x: (x * pull).sum(-1), device="cpu")


@pytest.mark.cuda
def test_a_batchs_verdict_is_beside_its_values():
    options = {"batch": 2, "seed": 0}
    results = [call(S2, tilted, **options) for call in (gw.anneal, gw.log_normalizer)]
    results += [gw.sample(S2, tilted, **options).mean(), gw.log_volume(S2, **options)]
    assert all(result.converged.is_cuda and len(result.value[result.converged]) == 2 for result in results)


@pytest.mark.cuda
def test_draws_that_are_kept_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "memory_of", lambda device: 0)
    first, resumed = (gw.sample(S2, tilted, seed=0, checkpoint=tmp_path / "run.pt") for _ in range(2))
    assert resumed.points.is_cpu and torch.equal(first.points, resumed.points)
    laws.assert_right(resumed.mean(lambda x: x[:, 2]), 0.98)
    kappa = torch.tensor(50.0, requires_grad=True)
    law = gw.Gibbs(gw.Ball(S2, [0, 0, 1], 1.5), lambda x: kappa * x[:, 2], seed=0)
    (density := law.log_prob(torch.eye(3)[2])).backward()
    assert abs(density - math.log(50 / (2 * math.pi))) < 0.1 and abs(kappa.grad - 1 / 50) < 2e-3
    assert law.sample((4,)).is_cuda
