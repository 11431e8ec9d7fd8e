"""Bayesian models beside NUTS and nested sampling: from a first call to 4,000 effective draws, and to the evidence.

ESS is ArviZ's bulk ESS of the worst parameter. Short chains flatter that, so ours is also held to our own estimate.
A peer's draws are scaled to the goal, so it pays for none too many. Ours is the whole of a default call.
"""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy
from numpy import ndarray

from benchmarks import posterior_samplers as samplers
from benchmarks.harness import Options, Row
from benchmarks.posterior_samplers import Chain
from problems.posteriors import MODELS, data_of

GOAL, STDERR = 4000, 0.05
MEAN_ERROR, SPREAD_ERROR = 0.1, 0.15  # that a right answer may have, in reference deviations
ATTEMPTS = 3  # of a peer whose answer is wrong
COUNTED = "diamonds", "many_rows"  # where the function is most of the cost
#: Log evidences, to 0.01: by quadrature for the schools, and by importance sampling from Student's law for the others.
EVIDENCE = {"schools_noncentred": -31.311, "low_dim_gauss_mix": -2114.997, "arma11": 57.253}
CHAINS = {"numpyro": samplers.numpyro_chain, "nutpie": samplers.nutpie_chain}


class Cost(NamedTuple):
    """Of reaching the goal."""

    seconds: float
    gradients: float
    #: Why the figures do not count, if they do not.
    fault: str = ""


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _bulk_ess(values: ndarray) -> float:
    from arviz_stats.base import array_stats

    return float(array_stats.ess(numpy.moveaxis(values, -1, 0), method="bulk").min())


def _is_right(name: str, values: ndarray, ess: float) -> bool:
    """Fewer effective draws than the goal are allowed their larger errors."""
    data, slack = data_of(name), max(1, GOAL / ess) ** 0.5
    assert data is not None
    scores = (values - data["ref_mean"]) / data["ref_sd"]
    means, spreads = abs(scores.mean((0, 1))), abs(scores.std((0, 1)) - 1)
    return bool(means.max() < slack * MEAN_ERROR and spreads.max() < slack * SPREAD_ERROR)


def _peer_cost(name: str, chains: list[Chain]) -> Cost:
    seconds, gradients = numpy.array([c.seconds for c in chains]), numpy.array([c.gradients for c in chains])
    draws = [chain.draws for chain in chains if chain.draws is not None]
    if len(draws) < len(chains):
        return Cost(seconds[:, 0].max(), gradients[:, 0].sum(), "still warming up")
    lengths = numpy.array([len(own) for own in draws])
    kept = numpy.stack([own[: lengths.min()] for own in draws])
    values = MODELS[name](samplers.NUMPY, data_of(name)).parameters(kept)
    ess = _bulk_ess(values)
    shares = numpy.stack([numpy.ones(len(chains)), GOAL / ess * lengths.min() / lengths], -1)
    fault = "" if _is_right(name, values, ess) else "wrong"
    return Cost((shares * seconds).sum(-1).max(), (shares * gradients).sum(), fault)


def _peer_run(name: str, peer: str, launch: Callable[..., list[Any]]) -> Cost:
    """A chain that sticks in a minor mode is started again, for free."""
    for attempt in range(ATTEMPTS):
        cost = _peer_cost(name, launch([partial(CHAINS[peer], name, 2 * attempt + chain) for chain in range(2)]))
        if cost.fault != "wrong":
            break
    return cost


def _draws(name: str, options: Options, launch: Callable[..., list[Any]], peers: list[str]) -> Iterator[Row]:
    settings = {"walkers": 64, "draws": 8, "max_seconds": 1} if options.quick else {}
    [ours] = launch([partial(samplers.our_draws, name, options.device, **settings)])
    ess = min(ours.ess, _bulk_ess(ours.values)) if _installed("arviz_stats") and not options.quick else ours.ess
    correct = options.quick or (ours.converged and _is_right(name, ours.values, ess))
    shortfall = 1 if options.quick else max(1, GOAL / ess)
    seconds, tried = shortfall * ours.seconds, {peer: _peer_run(name, peer, launch) for peer in CHAINS if peer in peers}
    costs = {peer: cost for peer, cost in tried.items() if not cost.fault}
    faults = [f"{peer} is {cost.fault}" for peer, cost in tried.items() if cost.fault]
    times, note = {peer: cost.seconds for peer, cost in costs.items()}, "; ".join([f"ESS {ess:,.0f}", *faults])
    yield Row(f"{name}, to {GOAL:,} effective draws", "s", seconds, times, 1, True, correct, note)
    if name in COUNTED:
        counts = {peer: cost.gradients for peer, cost in costs.items()}
        note = f"and {shortfall * (ours.evaluations - ours.gradients):,.0f} values without a gradient"
        yield Row(f"{name}, gradients", "gradients", shortfall * ours.gradients, counts, 1, True, correct, note)
    if "pyro" in peers and "numpyro" in costs:
        [each] = launch([partial(samplers.pyro_seconds_per_gradient, name)])
        pyro = {"pyro": each * costs["numpyro"].gradients / 2}
        note = f"extrapolated from {samplers.PYRO_SECONDS} s: {1e3 * each:.2g} ms for each gradient that NumPyro needs"
        yield Row(f"{name}, on the same torch function", "s", seconds, pyro, 20, True, correct, note)


def _evidence(name: str, options: Options, launch: Callable[..., list[Any]], peers: list[str]) -> Row:
    [(seconds, value, stderr, converged)] = launch([partial(samplers.our_evidence, name, options.device, STDERR)])
    correct, note = converged and abs(value - EVIDENCE[name]) < 4 * stderr + 0.01, f"{value:.3f} ± {stderr:.3f}"
    times = {}
    if "nautilus" in peers:
        [(spent, theirs)] = launch([partial(samplers.nautilus_evidence, name, STDERR)])
        times = {"nautilus >" if theirs is None else "nautilus": spent}
        note += "" if theirs is None else f"; nautilus {theirs:.3f}"
    return Row(f"{name}, evidence to {STDERR}", "s", seconds, times, 5, True, correct, note)


def run(options: Options) -> Iterator[Row]:
    wanted = [*CHAINS, "pyro", "nautilus"] if options.cpu_peers and not options.quick else []
    peers = list(filter(_installed, wanted))
    for peer in sorted(set(wanted) - set(peers)):
        print(f"{peer} is left out: it is not installed.", flush=True)

    def launch(calls: list[Callable[[], Any]]) -> list[Any]:
        return [call() for call in calls] if options.quick else samplers.in_new_processes(calls, peers)

    names = [name for name in MODELS if data_of(name) is not None]
    ratios: dict[float | None, list[float]] = {1: [], 20: []}
    for name in names:
        if options.wants(f"{name}, to {GOAL:,} effective draws, gradients, on the same torch function"):
            for row in _draws(name, options, launch, peers):
                ratios[row.target] += [row.ratio] if row.ratio and row.unit == "s" else []
                yield row
    for peer, own, target in (("the best NUTS", ratios[1], 2), ("Pyro", ratios[20], 20)):
        if len(own) > 1:
            mean = statistics.geometric_mean(own)
            yield Row(f"Time against that of {peer}, geometric mean", "", 1 / mean, {peer: 1}, target, True)
    for name in names:
        if name in EVIDENCE and options.wants(f"{name}, evidence to {STDERR}") and not options.quick:
            yield _evidence(name, options, launch, peers)
