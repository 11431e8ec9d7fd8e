"""Effective samples a second beside blackjax, geosss, mici and hopsy; mode weights; calibration; cost by dimension.

ESS is ArviZ's, at its worst over several statistics, or our own where ArviZ is missing. Every time includes warm-up.
"""

import importlib.util
import math
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy import ndarray

import torchgeowalk as gw
from benchmarks import samplers
from benchmarks.harness import Options, Row, timed
from problems import laws

HAS_ARVIZ = importlib.util.find_spec("arviz_stats") is not None


@dataclass(frozen=True)
class Problem:
    space: Any
    #: Written with operations that torch, JAX and NumPy share.
    density: Callable[[Any, Any], Any] | None
    parameters: ndarray
    #: ``(..., k)``. The first has the known mean ``truth``, to within ``slack``.
    statistics: Callable[[ndarray], ndarray]
    truth: float | None
    slack: float = 0.0

    def sample(self, device: str, **options: Any) -> gw.Samples:
        parameters, density = torch.tensor(self.parameters, dtype=torch.float32, device=device), self.density
        log_prob = None if density is None else lambda x: density(x, parameters)
        return gw.sample(self.space, log_prob, seed=0, device=device, **options)

    def judge(self, draws: ndarray) -> tuple[float, float, float]:
        """The worst ESS, and the first statistic's mean and standard error. Of many chains, 1024 are examined."""
        from arviz_stats.base import array_stats

        values = self.statistics(draws[:: max(1, len(draws) // 1024)].astype(float))
        sizes = array_stats.ess(numpy.moveaxis(values, -1, 0), method="bulk") * len(draws) / len(values)
        return (
            float(sizes.min()),
            float(self.statistics(draws)[..., 0].mean(dtype=float)),
            float(values[..., 0].std() / sizes[0] ** 0.5),
        )

    def judge_ours(self, draws: gw.Samples) -> tuple[float, float, float]:
        if HAS_ARVIZ:
            return self.judge(draws.points.cpu().numpy())
        mean = draws.mean(lambda x: torch.as_tensor(self.statistics(x.cpu().numpy())[..., 0], device=x.device))
        return draws.ess, float(mean), float(mean.stderr)


def bingham(n: int, top: float, truth: float, slack: float) -> Problem:
    scales = numpy.linspace(0, top, n)

    def statistics(x: ndarray) -> ndarray:
        return numpy.stack([x[..., -1] ** 2, x[..., -2] ** 2, x[..., 0] ** 2, x[..., n // 2], (x * x) @ scales], -1)

    return Problem(gw.Sphere(n), lambda x, scales: (x * x * scales).sum(-1), scales, statistics, truth, slack)


def fisher() -> Problem:
    weights = numpy.eye(20, 4) * numpy.geomspace(5, 100, 4)

    def statistics(x: ndarray) -> ndarray:
        return numpy.stack(
            [x[..., 0, 0], x[..., 3, 3], x[..., 9, 0] ** 2, x[..., 0, 3], (x * weights).sum((-1, -2))], -1
        )

    return Problem(gw.Stiefel(20, 4), lambda x, weights: (x * weights).sum((-1, -2)), weights, statistics, 0.257, 1e-3)


def cone(walls: ndarray, truth: float | None) -> Problem:
    def statistics(x: ndarray) -> ndarray:
        return numpy.stack([x[..., -1], x[..., 0], x[..., x.shape[-1] // 2], x[..., 1] ** 2, x @ walls[0]], -1)

    return Problem(gw.Polytope(gw.Sphere(walls.shape[1]), walls), None, walls, statistics, truth)


def random_cone() -> Problem:
    random = numpy.random.default_rng(0)
    walls = random.normal(size=(150, 50))
    return cone(-walls * numpy.sign(walls @ random.normal(size=(50, 1))), None)


def ordered_cone() -> Problem:
    region, _, _, truth = laws.ordered_cone(torch.float64, 20)
    return cone(region.A.numpy(), truth)


SMOOTH = {
    "Bingham on S^9": (lambda: bingham(10, 30, 0.53510, 1e-5), 2e6),
    "Bingham on S^49": (lambda: bingham(50, 300, 0.6100, 1e-4), 6e5),
    "matrix Fisher on Stiefel(20, 4)": (fisher, 5e5),
}


def compare(
    name: str, problem: Problem, ours: tuple[float, gw.Samples], peers: dict[str, tuple[float, ndarray]], target: float
) -> Row:
    size, mean, error = problem.judge_ours(ours[1])
    rates, truth = {}, mean if problem.truth is None else problem.truth
    correct = ours[1].converged and abs(mean - truth) < 4 * error + problem.slack
    for label, (seconds, draws) in peers.items():
        their_size, their_mean, their_error = problem.judge(draws)
        right = abs(their_mean - truth) < 4 * math.hypot(error, their_error) + problem.slack
        rates[label + ("" if right else " (wrong answer)")] = numpy.nan_to_num(their_size) / seconds
    note = f"our own ESS is {ours[1].ess / size:.2f} of ArviZ's" if HAS_ARVIZ else "by our own ESS"
    note += f"; {ours[1].kernel}"
    if not peers:
        return Row(name, "ESS/s", size / ours[0], {}, correct=correct, note=note)
    best = max(rates, key=lambda label: rates[label])
    correct &= problem.truth is not None or "wrong" not in best
    note += f"; the best of {len(peers)} settings"
    return Row(name, "ESS/s", size / ours[0], {best: rates[best]}, target, correct=correct, note=note)


def blackjax_run(problem: Problem, chains: int, warm_up: int, draws: int, scales: bool) -> Callable[[], ndarray]:
    density, parameters = problem.density, problem.parameters.astype("float32")
    assert density is not None
    return samplers.chees(lambda x: density(x, parameters), problem.space.shape, chains, warm_up, draws, scales)


def first_call(name: str, side: str, device: str) -> None:
    """Print the seconds from a first call to 10,000 effective samples. It runs in a new process, after the imports."""
    problem = SMOOTH[name][0]()
    if side == "ours":
        print(timed(lambda: problem.sample(device, ess=10_000))[0])
        return
    import blackjax
    import jax

    jax.block_until_ready([jax.numpy.zeros(1), blackjax.__name__])
    program = blackjax_run(problem, 128, 200, 400, side == "scaled")
    (cold, draws), warm = timed(program), timed(program)[0]
    print(cold + warm * (2 / 3) * (10_000 / problem.judge(draws)[0] - 1))  # had it drawn just as many as it needed


def smooth_rows(name: str, options: Options) -> Iterator[Row]:
    problem, scale, device = SMOOTH[name][0](), 20 if options.quick else 1, options.device
    ess = SMOOTH[name][1] / scale
    problem.sample(device, ess=ess, compile=True)
    ours = min((timed(lambda: problem.sample(device, ess=ess, compile=True)) for _ in range(2)), key=lambda run: run[0])
    peers = {}
    settings = [(128, False), (128, True), (512, True)] if device == "cpu" else [(4096, True), (32768, True)]
    for chains, scales in settings[: 1 if options.quick else None] if samplers.jax_runs(options, "blackjax") else []:
        program = blackjax_run(problem, chains, 300, max(2**20 // chains, 256) // scale, scales)
        program()
        peers[f"blackjax, {chains} chains" + ", learned scales" * scales] = timed(program)
    yield compare(f"{name}, compiled", problem, ours, peers, 2.0)

    if device != "cpu":
        return

    def cold(side: str) -> float:
        code = f"from benchmarks.sampling import first_call; first_call({name!r}, {side!r}, {device!r})"
        return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    theirs = {"blackjax": min(cold("plain"), cold("scaled"))} if samplers.jax_runs(options, "blackjax") else {}
    yield Row(f"{name}, first call to 10,000", "s", cold("ours"), theirs, 5.0, lower_is_better=True)
    if not options.cpu_peers:
        return
    if isinstance(problem.space, gw.Sphere):
        kinds = ("ShrinkageSphericalSliceSampler", "SphericalHMC")
        peers = {
            f"geosss {kind}": samplers.on_both_cores(samplers.geosss_chain, problem.parameters, kind, 20000 // scale)
            for kind in kinds
        }
    else:
        peers = {"mici": samplers.on_both_cores(samplers.mici_chain, problem.parameters.diagonal(), 20, 400 // scale)}
    yield compare(f"{name}, beside a specialist", problem, ours, peers, 300.0)


HOPSY = [
    ("TruncatedGaussianProposal", 0),
    ("UniformCoordinateHitAndRunProposal", 0),
    ("UniformHitAndRunProposal", 0),
    ("GaussianCoordinateHitAndRunProposal", 2),
    ("BilliardWalkProposal", 3),
    ("BilliardMALAProposal", 1),
]


def cone_row(name: str, problem: Problem, ess: float, options: Options) -> Row:
    eager = timed(lambda: problem.sample(options.device, ess=ess / 3))
    problem.sample(options.device, ess=ess, compile=True)
    ours = timed(lambda: problem.sample(options.device, ess=ess, compile=True))
    name += f", compiled (with defaults, {problem.judge_ours(eager[1])[0] / eager[0]:,.0f})"
    pilot = ours[1].points[:, -32:].flatten(0, 1).double().cpu().numpy()
    peers = {
        f"hopsy {kind}": samplers.on_both_cores(
            samplers.hopsy_chain, problem.parameters, pilot, kind, step, 0.2 if options.quick else 1.5
        )
        for kind, step in HOPSY
        if options.cpu_peers
    }
    return compare(name, problem, ours, peers, 5.0)


def mixture_row(name: str, kappas: tuple[float, ...], weights: tuple[float, ...], options: Options) -> Row:
    errors, times = [], []
    for seed in range(1 if options.quick else 10):
        space, log_prob, shares, truth = laws.mixture(torch.float32, kappas, weights, seed=seed)
        seconds, draws = timed(lambda: gw.sample(space, log_prob, ess=20000, seed=seed))  # noqa: B023
        errors.append(float((draws.mean(shares).value - truth).abs().max()))
        times.append(seconds)
    note = f"the worst weight in {len(errors)} random layouts is off by {max(errors):.4f}"
    return Row(name, "s", max(times), {}, correct=max(errors) < 0.01, note=note)


def calibration_row(name: str, scores: list[tuple[gw.Estimate, Any]]) -> Row:
    covered, worst = 0, 0.0
    for estimate, truth in scores:
        low, high = estimate.interval()
        covered += bool(((low < truth) & (truth < high)).flatten()[0])
        worst = max(worst, estimate.converged * float(laws.errors(estimate, truth).abs().flatten()[0]))
    note = f"{len(scores)} runs, {sum(not e.converged for e, _ in scores)} unconverged"
    note += f", the worst {worst:.1f} standard errors off"
    return Row(
        name,
        "% covered",
        100 * covered / len(scores),
        {},
        correct=0.92 <= covered / len(scores) <= 0.98 and worst < 5,
        note=note,
    )


def dimension_row(name: str, options: Options) -> Row:
    sizes, costs, times, correct = (10, 100) if options.quick else (10, 100, 1000), [], [], True
    for n in sizes:
        space, log_prob, statistic, truth = laws.von_mises_fisher(torch.float32, n, 5.0 * n)
        seconds, draws = timed(lambda: gw.sample(space, log_prob, ess=20000, seed=0))  # noqa: B023
        costs.append(draws.evaluations / draws.ess)
        times.append(1e6 * seconds / draws.ess)
        correct &= bool(laws.errors(draws.mean(statistic), truth).abs() < 4)
    powers = [numpy.polyfit(numpy.log(sizes), numpy.log(values), 1)[0] for values in (costs, times)]
    note = f"evaluations {numpy.round(costs)} and microseconds {numpy.round(times)}"
    note += f" for each effective sample; time grows as n^{powers[1]:.2f}"
    return Row(name, "is the power of n in evaluations", powers[0], {}, correct=correct, note=note)


def run(options: Options) -> Iterator[Row]:
    for name in filter(options.wants, SMOOTH):
        yield from smooth_rows(name, options)
    for name, build, ess in (
        ("ordered cone on S^19", ordered_cone, 3e5),
        ("cone of 150 facets on S^49", random_cone, 6e4),
    ):
        if options.wants(name):
            yield cone_row(name, build(), ess / (10 if options.quick else 1), options)
    with options.default_device():
        yield from known_law_rows(options)


def known_law_rows(options: Options) -> Iterator[Row]:
    uneven = (0.1, 0.3, 0.15, 0.25, 0.2)
    for label, kappas, weights in (
        ("equal", (100,) * 5, (0.2,) * 5),
        ("unequal", (100,) * 5, uneven),
        ("of unequal widths", (50, 100, 200, 350, 500), uneven),
    ):
        if options.wants(name := f"five modes, {label}"):
            yield mixture_row(name, kappas, weights, options)
    if options.wants(name := "calibration of means") and not options.quick:
        with warnings.catch_warnings(action="ignore"):
            problems = [law(torch.float32) for law in laws.LAWS]
            runs = [
                (gw.sample(space, lp, seed=seed).mean(f), truth)
                for seed in range(100, 125)
                for space, lp, f, truth in problems
            ]
        yield calibration_row(name, runs)
    if options.wants(name := "von Mises-Fisher by dimension"):
        yield dimension_row(name, options)
