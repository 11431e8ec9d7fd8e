"""The paper's walk through ``gw.sample``: steps a second beside JAX and geoopt, its scaling, and ``compile="auto"``."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import geoopt
import scipy.special
import torch
from torch import Tensor

import torchgeowalk as gw
from benchmarks.harness import Options, Row, fastest, timed
from benchmarks.samplers import jax_runs

KAPPA = 10.0


def tilt(x: Tensor) -> Tensor:
    return KAPPA * x.flatten(1)[:, 0]


def ours(manifold: gw.Manifold, step: float, walkers: int, steps: int, **options: Any) -> tuple[float, gw.Estimate]:
    """Steps a second over a whole call, with its warm-up and diagnostics, and the mean of the first coordinate."""

    def run() -> gw.Samples:
        with warnings.catch_warnings(action="ignore", category=gw.ConvergenceWarning):
            kernel = gw.kernels.GeodesicWalk(step)
            return gw.sample(
                manifold, tilt, kernel=kernel, walkers=walkers, draws=8, thin=steps // 8, seed=0, **options
            )

    draws = run()
    return draws.evaluations / fastest(run, 2), draws.mean(lambda x: x.flatten(1)[:, 0])


def agrees(estimate: gw.Estimate, values: Any) -> bool:
    """With the peer's last walkers, which are independent."""
    error = math.hypot(float(estimate.stderr), float(values.std()) / math.sqrt(len(values)))
    return abs(float(estimate) - float(values.mean())) < 4 * error


def is_exact(estimate: gw.Estimate, n: int) -> bool:
    """On the sphere in Rⁿ the law is von Mises and Fisher's."""
    truth = scipy.special.ive(n / 2, KAPPA) / scipy.special.ive(n / 2 - 1, KAPPA)
    return abs(float(estimate) - truth) < 4 * float(estimate.stderr)


def jax_walk(n: int, step: float, walkers: int, steps: int, generator: str) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    def move(x: Any, key: Any) -> tuple[Any, None]:
        first, second = jax.random.split(key)
        z = jax.random.normal(first, x.shape)
        u = step * (z - (z * x).sum(-1, keepdims=True) * x)
        length = jnp.linalg.norm(u, axis=-1, keepdims=True)
        y = x * jnp.cos(length) + u * (jnp.sin(length) / length)
        y = y / jnp.linalg.norm(y, axis=-1, keepdims=True)
        accepted = jnp.log(jax.random.uniform(second, (walkers,))) < KAPPA * (y[:, 0] - x[:, 0])
        return jnp.where(accepted[:, None], y, x), None

    run = jax.jit(
        lambda key: jax.lax.scan(move, jnp.zeros((walkers, n)).at[:, 0].set(1), jax.random.split(key, steps))[0]
    )
    return lambda: run(jax.random.key(0, impl=generator)).block_until_ready()


def sphere_row(name: str, n: int, walkers: int, steps: int, options: Options) -> Row:
    step, device = 1 / math.sqrt(n * KAPPA / 3), options.device
    rate, mean = ours(gw.Sphere(n), step, walkers, steps, compile=True, device=device)
    peers, correct = {}, is_exact(mean, n)
    if jax_runs(options):
        walks = {f"JAX scan ({kind})": jax_walk(n, step, walkers, steps // 8, kind) for kind in ("threefry2x32", "rbg")}
        peers = {label: walkers * (steps // 8) / fastest(walk, 2) / 1e6 for label, walk in walks.items()}
        correct &= agrees(mean, next(iter(walks.values()))()[:, 0])
    # A step reads a point and its noise, writes that noise, and writes the point.
    source = torch.ones(2**26, device=device)
    bandwidth = 2 * source.nbytes / fastest(lambda: source.clone()[0].item())
    note = f"{rate * 4 * 4 * (n + 1) / bandwidth:.0%} of the bandwidth of a copy"
    return Row(name, "M steps/s", rate / 1e6, peers, 2.0, correct=correct, note=note)


def rotation_row(name: str, walkers: int, steps: int, options: Options) -> Row:
    device = options.device
    rate, mean = ours(gw.SpecialOrthogonal(10), 0.25, walkers, steps, compile=True, device=device)
    if not options.peers:
        return Row(name, "M steps/s", rate / 1e6, {}, note="its answer is checked only beside geoopt's")
    manifold = geoopt.EuclideanStiefelExact()
    start = gw.sample(gw.SpecialOrthogonal(10), tilt, walkers=walkers, draws=8, seed=1, device=device).points[:, 0]

    def walk() -> Tensor:
        x = start
        for _ in range(10):  # it drifts off the manifold in a few more
            y = manifold.expmap(x, manifold.proju(x, torch.randn_like(x)) * (0.25 * math.sqrt(2)))
            x = torch.where((torch.rand_like(tilt(x)).log() < tilt(y) - tilt(x))[:, None, None], y, x)
        return x[:, 0, 0].cpu()

    peers = {"geoopt": 10 * walkers / fastest(walk, 2) / 1e6}
    return Row(name, "M steps/s", rate / 1e6, peers, 10.0, correct=agrees(mean, walk()))


def run(options: Options) -> Iterator[Row]:
    scale, device = 16 if options.quick else 1, options.device
    for walkers in (4096,) if device == "cpu" else (65536, 2**20):
        for n in (3, 10):
            if options.wants(name := f"walk on S^{n - 1}, {walkers} walkers"):
                yield sphere_row(name, n, walkers // scale, 16384 // scale, options)
    if options.wants(name := "walk on SO(10), 4096 walkers"):
        yield rotation_row(name, 4096 // scale, 1024 // scale, options)
    if options.wants(name := "ten times the walkers, on S^9"):
        small, large = (
            ours(gw.Sphere(10), 0.2, n // scale, 256, compile=False, device=device)[0] for n in (4096, 40960)
        )
        yield Row(name, "times the time", 10 * small / large, {"limit": 12}, 1.0, lower_is_better=True)
    for label, steps in (("short", 2048), ("long", 2**19)) if device == "cpu" else ():
        if options.wants(name := f'compile="auto" on a {label} walk'):

            def seconds(compile: bool | str, steps: int = steps // scale**2) -> float:
                torch.compiler.reset()
                settings: Any = {"kernel": gw.kernels.GeodesicWalk(), "walkers": 4096, "draws": 8, "thin": steps // 8}
                return timed(
                    lambda: gw.sample(gw.Sphere(10), tilt, compile=compile, seed=0, device=device, **settings)
                )[0]

            with torch.compiler.config.patch(force_disable_caches=True):  # type: ignore[attr-defined]
                repeats = 5 if label == "short" else 1
                auto, eager = (min(seconds(mode) for _ in range(repeats)) for mode in ("auto", False))
            yield Row(name, "s", auto, {"eager": eager}, 1 / 1.1, lower_is_better=True, note="a cold compile included")
