"""Volumes and normalisers: error against time, beside hopsy and SciPy; calibration; batches."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

import torchgeowalk as gw
from benchmarks.harness import Options, Row, timed
from benchmarks.sampling import calibration_row
from problems import laws, volumes

#: A case, the standard error to reach, and the seconds allowed for it.
TIMED: dict[str, tuple[Callable[..., Any], float, float | None]] = {
    "ordered cone, d = 20": (functools.partial(volumes.ordered_cone, n=20), 0.05, 10),
    "ordered cone, d = 50": (functools.partial(volumes.ordered_cone, n=50), 0.3, 30),
    "ordered cone, d = 100": (functools.partial(volumes.ordered_cone, n=100), 1, 120),
    "oracle cap on S^99": (functools.partial(volumes.oracle_cap, n=100), 0.1, None),
    "correlated orthant, d = 20": (functools.partial(volumes.orthant, n=20), 0.02, None),
    "correlated orthant, d = 100": (functools.partial(volumes.orthant, n=100), 0.1, None),
    "ball in SO(3)": (volumes.rotation_ball, 0.01, None),
    "von Mises-Fisher on S^99": (functools.partial(volumes.von_mises_fisher, n=100, kappa=500.0), 0.02, None),
}
#: For the cube and the simplex, when hopsy is not there to set the standard error.
STDERR_ALONE = 0.05


def timed_row(name: str) -> Row:
    case, stderr, limit = TIMED[name]
    seconds, (estimate, truth) = timed(lambda: volumes.estimate(case, torch.float32, stderr=stderr))
    off = float(laws.errors(estimate, truth))
    peers = {} if limit is None else {"limit": limit}
    return Row(name, "s", seconds, peers, 1.0, True, abs(off) < 3, f"{estimate}, {off:+.1f} standard errors off")


def polytope_row(name: str, walls: numpy.ndarray, bounds: numpy.ndarray, truth: float, options: Options) -> Row:
    """We get the error that hopsy states for itself. It starts a pool at each stage, so one process is best."""
    region = gw.Polytope(gw.Euclidean(walls.shape[1]), walls, bounds)
    if not options.cpu_peers:
        seconds, estimate = timed(lambda: gw.log_volume(region, stderr=STDERR_ALONE, seed=0, device=options.device))
        return Row(name, "s", seconds, {}, correct=abs(float(laws.errors(estimate, truth))) < 3, note=str(estimate))
    import hopsy

    theirs, (value, error) = timed(lambda: hopsy.estimate_polytope_log_volume(hopsy.Problem(walls, bounds), n_procs=1))
    seconds, estimate = timed(lambda: gw.log_volume(region, stderr=float(error), seed=0))
    note = f"errors: ours {float(estimate) - truth:+.3f} ± {estimate.stderr:.3f}"
    note += f", hopsy's {value - truth:+.3f} ± {error:.3f}"
    return Row(name, "s", seconds, {"hopsy": theirs}, 2.0, True, abs(float(laws.errors(estimate, truth))) < 3, note)


def batch_row(name: str, count: int) -> Row:
    """Every twentieth problem is also run alone: with its own defaults, and with the batch's walkers and ESS."""
    space = gw.SpecialOrthogonal(3)
    modes = 10 * space.random(count, 3, 3, seed=0).as_subclass(torch.Tensor)
    seconds, draws = timed(lambda: gw.sample(space, lambda x: (x * modes[:, None]).sum((-1, -2)), batch=count, seed=0))
    errors = laws.errors(draws.mean(lambda x: (x * modes[:, None]).sum((-1, -2)) / 10), 2.84797)

    def alone(**settings: Any) -> float:
        def call(mode: torch.Tensor) -> gw.Samples:
            return gw.sample(space, lambda x: (x * mode).sum((-1, -2)), seed=0, **settings)

        return 20 * timed(lambda: [call(mode) for mode in modes[::20]])[0]

    peers = {"separate calls": alone(), "with the same settings": alone(walkers=draws.points.shape[1], ess=400)}
    correct = bool(draws.converged.all()) and abs(float(errors.mean())) < 0.2 and float(errors.std()) < 1.2
    return Row(name, "s", seconds, peers, 30.0, True, correct, f"least ESS {draws.ess.min():.0f}")


def run(options: Options) -> Iterator[Row]:
    yield from map(timed_row, filter(options.wants, list(TIMED)[: 1 if options.quick else None]))
    n = 5 if options.quick else 20
    if options.wants(name := f"cube, d = {n}"):
        yield polytope_row(
            name, numpy.vstack([numpy.eye(n), -numpy.eye(n)]), numpy.ones(2 * n), n * math.log(2), options
        )
    if options.wants(name := f"simplex, d = {n}"):
        yield polytope_row(
            name, numpy.vstack([-numpy.eye(n), numpy.ones(n)]), numpy.eye(n + 1)[-1], -math.lgamma(n + 1), options
        )
    if options.wants(name := "a batch of problems on SO(3)"):
        yield batch_row(name, 100 if options.quick else 1000)
    if options.wants(name := "calibration of normalisers") and not options.quick:
        with warnings.catch_warnings(action="ignore"):
            runs = [
                volumes.estimate(case, torch.float32, seed=seed) for seed in range(100, 115) for case in volumes.VOLUMES
            ]
        yield calibration_row(name, runs)
