"""``gw.anneal`` with its defaults, against other global minimisers.

A figure is the total spent over all seeds, divided by the successes. Ours gets ten seeds, or up to a hundred where they
are quick. A peer gets the same seeds in turn until its allowance of time is spent; with no success, its figure is what
it spent, a lower bound, marked ">". ``--only`` gives the peers twice as long.
"""

import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import torchgeowalk as gw
from benchmarks.harness import Options, Row, timed
from problems import objectives
from problems.objectives import Problem

#: Seeds beyond the fewest are run until this many seconds are spent.
FEWEST, MOST, SECONDS = 10, 100, 3
#: Seconds for one run of ours: on a problem with a target, and on the others.
OUR_LIMIT, UNTUNED_LIMIT = 60, 8
#: For all of a peer's runs on a problem: so many seconds, or three times what a success takes us, if that is more.
ALLOWANCE = 6


@dataclass
class Spent:
    seconds: float = 0.0
    evaluations: int = 0
    successes: int = 0

    def add(self, seconds: float, evaluations: int, success: bool) -> None:
        self.seconds += seconds
        self.evaluations += evaluations
        self.successes += success

    def each(self, what: str) -> float:
        return getattr(self, what) / max(self.successes, 1)


def _anneal(problem: Problem, seed: int, **options: Any) -> tuple[float, int, bool]:
    """Seconds, evaluations, and whether the point that came back is in the space and meets the goal."""
    options = {"dtype": torch.float64, "gradient": "auto" if problem.gradient else False, **options}
    seconds, best = timed(partial(gw.anneal, problem.space, problem.objective, seed=seed, progress=False, **options))
    x = problem.manifold.accept("point", best.point[None])
    x = problem.manifold.projx(problem.manifold.cast(x, torch.float64, x.device))
    inside = not isinstance(problem.space, gw.Region) or bool(problem.space.contains(x))
    return seconds, best.evaluations, inside and float(problem.objective(x)) <= problem.goal + 1e-12 * abs(problem.goal)


def _peers(problem: Problem, seeds: int, allowance: float) -> dict[str, Spent]:
    from benchmarks.minimisers import PEERS, Judge, attempt  # which imports the other libraries

    peers = {}
    for name, (_, uses_gradient) in PEERS.items():
        if name == "pymanopt CG" and not problem.gradient:
            continue
        # In many dimensions, the peers that are worth the time are those that suit the problem.
        suits = uses_gradient == problem.gradient or problem.manifold.dim < 20
        seconds, spent = allowance if suits else allowance / 5, Spent()
        attempt(name, Judge(problem, 0.02), 0)  # untimed, for imports and caches
        for seed in range(seeds):
            if spent.seconds < seconds:
                judge = Judge(problem, seconds - spent.seconds)
                spent.add(timed(partial(attempt, name, judge, seed))[0], judge.evaluations, judge.reached)
        peers[name + (f" ({spent.successes} reached)" if spent.successes else " >")] = spent
    return peers


def _race(problem: Problem, options: Options, target: float | None) -> Iterator[Row]:
    quick = options.quick
    ours, seeds, limit = Spent(), 0, 0.2 if quick else OUR_LIMIT if target else UNTUNED_LIMIT
    _anneal(problem, 0, max_evaluations=500)
    while seeds < (1 if quick else MOST if ours.seconds < SECONDS else FEWEST):
        ours.add(*_anneal(problem, seeds, stop_below=problem.goal, max_seconds=limit))
        seeds += 1
    allowance = max(ALLOWANCE, 3 * ours.each("seconds") if target else 0) * (2 if options.only else 1)
    allowance = 0.02 if quick else allowance
    peers = _peers(problem, seeds, allowance) if options.cpu_peers else {}
    # A lower bound says nothing against a peer that did arrive.
    arrived = {name: spent for name, spent in peers.items() if spent.successes}
    longest = max((spent.seconds for spent in peers.values()), default=0)
    rivals = arrived or {name: spent for name, spent in peers.items() if spent.seconds > longest / 2}
    failed = ", ".join(f"{name} {spent.seconds:.2g} s" for name, spent in peers.items() if name not in rivals)
    note, correct = f"{ours.successes} of {seeds} reached", quick or target is None or ours.successes > 0
    if not ours.successes:  # our own figure is then only a lower bound
        rivals = arrived = {}
    times = {name: spent.each("seconds") for name, spent in rivals.items()}
    yield Row(problem.name, "s", ours.each("seconds"), times, target, True, correct, f"{note}; {failed}")
    counts = {name: spent.each("evaluations") for name, spent in arrived.items()}
    frugal = 0.5 if target and (not problem.gradient or problem.manifold.dim <= 3) else None
    yield Row(problem.name, "evaluations", ours.each("evaluations"), counts, frugal, True, correct)


def _reliability(problem: Problem, quick: bool, compile: bool | str) -> Row:
    """With no goal to stop at, and in torch's default dtype."""
    spent, seeds = Spent(), 1 if quick else 20
    for seed in range(seeds):
        spent.add(*_anneal(problem, seed, dtype=None, compile=compile, max_evaluations=500 if quick else None))
    note = f"{spent.seconds / seeds:.2g} s and {spent.evaluations // seeds:,} evaluations a run"
    name = f"{problem.name}, left to stop by itself, compile={compile}"
    return Row(name, f"of {seeds} seeds", spent.successes, {}, correct=quick or spent.successes >= 19, note=note)


def run(options: Options) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        ratios = []
        for problems, target in ((objectives.problems(), 2.0), (objectives.untuned(), None)):
            for problem in filter(lambda problem: options.wants(problem.name), problems):
                for row in _race(problem, options, target):
                    ratios += [row.ratio] if target and row.unit == "s" and row.ratio else []
                    yield row
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios)
            yield Row("Time against the best peer's, geometric mean", "", 1 / mean, {"best peer": 1}, 5, True)
        for problem in filter(lambda problem: options.wants(problem.name), objectives.real_data()):
            for compile in ("auto",) if options.quick else ("auto", True):
                yield _reliability(problem, options.quick, compile)
