"""Flux polytopes and Netlib bodies, from their own matrices, beside hopsy with PolyRound and PolytopeWalk.

A peer's time is that of its presolve, plus what two chains on two cores would need at the rate that one showed.
"""

import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import scipy.sparse
import torch
from numpy import ndarray

import torchgeowalk as gw
from benchmarks.harness import Options, Row, timed
from problems.objectives import PROTEIN

BODIES = "e_coli_core", "afiro", "blend", "beaconfd", "iJO1366"
GOAL = 1000  # effective draws of the worst coordinate
PEER_SECONDS, PEER_FACTOR = 30, 6  # a peer is stopped after the first, or so many times our time if that is more
CHAIN_SECONDS, CHAIN_DRAWS = 2.0, 2000  # for a peer's chain, from which its rate is taken
#: Logs of the volumes of the doubly stochastic matrices, within their affine hull (Beck and Pixton 2003).
BIRKHOFF = {4: math.log(176 / 2835), 10: -103.74621}


class Body(NamedTuple):
    """``S x = b`` and ``low <= x <= high``."""

    S: Any
    b: ndarray
    low: ndarray
    high: ndarray


def _least_ess(chain: ndarray) -> float:
    from arviz_stats.base import array_stats

    chain = chain[len(chain) // 10 :, chain.std(0) > 1e-9]
    return float(array_stats.ess(chain[None], chain_axis=0, draw_axis=1).min())


def _hopsy(body: Body) -> float:
    import hopsy

    start, eye = time.perf_counter(), numpy.eye(len(body.low))
    problem = hopsy.Problem(numpy.vstack([eye, -eye]), numpy.r_[body.high, -body.low])
    problem = hopsy.round(hopsy.add_equality_constraints(problem, body.S.toarray(), body.b), simplify=False)
    center = hopsy.compute_chebyshev_center(problem)
    presolve, rates = time.perf_counter() - start, []
    for proposal in (hopsy.UniformCoordinateHitAndRunProposal, hopsy.BilliardWalkProposal):
        chain, random = hopsy.MarkovChain(problem, proposal, center), hopsy.RandomNumberGenerator(0)
        trial = timed(lambda: hopsy.sample(chain, random, n_samples=20, thinning=100))[0]  # noqa: B023
        thinning = max(1, round(CHAIN_SECONDS / trial * 2000 / CHAIN_DRAWS))
        seconds, (_, draws) = timed(lambda: hopsy.sample(chain, random, n_samples=CHAIN_DRAWS, thinning=thinning))  # noqa: B023
        rates.append(_least_ess(draws[0]) / seconds)
    return presolve + GOAL / (2 * max(rates))


def _polytopewalk(body: Body) -> float:
    import polytopewalk
    from polytopewalk import sparse

    n, eye = len(body.low), scipy.sparse.eye_array(len(body.low))
    A = scipy.sparse.csc_matrix(scipy.sparse.block_array([[body.S, None], [eye, eye]]))
    b = numpy.r_[body.b - body.S @ body.low, body.high - body.low]

    def walk(draws: int) -> ndarray:
        parts = sparse.SparseDikinWalk(r=0.9), polytopewalk.FacialReduction(), sparse.SparseCenter()
        return polytopewalk.sparseFullWalkRun(draws, A, b, 2 * n, *parts, burnin=0, thin=10, seed=0)[:, :n]

    presolve, (seconds, draws) = timed(lambda: walk(1))[0], timed(lambda: walk(CHAIN_DRAWS))
    return presolve + GOAL * (seconds - presolve) / (2 * _least_ess(draws))


def _within(limit: float, name: str, peer: Callable[[Body], float], body: Body) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return {name: pool.apply_async(peer, (body,)).get(limit)}
        except multiprocessing.TimeoutError:
            return {f"{name} (stopped)": limit}
        except (ValueError, RuntimeError) as error:
            return {f"{name} (raised {type(error).__name__})": math.inf}


def _fluxes(name: str, body: Body, options: Options) -> Row:
    def ours() -> gw.Samples:
        space = gw.Polytope(gw.Euclidean(len(body.low)), A_eq=body.S, b_eq=body.b, lower=body.low, upper=body.high)
        return gw.sample(space, ess=GOAL, seed=0)

    seconds, draws = timed(ours)
    x = draws.points.cpu().numpy()
    free = x.std((0, 1)) > 1e-9
    ess = (len(x) * x[..., free].var((0, 1)) / x[..., free].mean(1).var(0)).min()
    # Under the uniform law, the gauge about an inner point, to the power of the dimension, is uniform on [0, 1].
    center, rest = x[: len(x) // 2].mean((0, 1))[free], x[len(x) // 2 :, :, free]
    gauges = numpy.maximum((rest - center) / (body.high[free] - center), (center - rest) / (center - body.low[free]))
    uniform = abs((gauges.max(-1) ** draws.manifold.dim).mean() - 0.5) < 0.05
    peers, limit = {}, max(PEER_SECONDS, PEER_FACTOR * seconds)
    if options.cpu_peers:
        peers = _within(limit, "hopsy", _hopsy, body) | _within(limit, "PolytopeWalk", _polytopewalk, body)
    note = f"{draws.manifold.dim} dimensions, worst ESS {ess:,.0f}"
    return Row(name, "s", seconds, peers, 5.0, True, bool(draws.converged and uniform and ess >= GOAL), note)


def birkhoff(n: int) -> gw.Polytope:
    eye, ones = torch.eye(n), torch.ones(1, n)
    sums = torch.cat([torch.kron(eye, ones), torch.kron(ones, eye)])
    return gw.Polytope(gw.Euclidean(n, n), A_eq=sums, b_eq=1, lower=0)


def _birkhoff(name: str, n: int) -> Row:
    seconds, size = timed(lambda: gw.log_volume(birkhoff(n), stderr=0.1, seed=0))
    if n in BIRKHOFF:
        truth, slack, source = BIRKHOFF[n], 0.0, "exact"
    else:  # Canfield and McKay (2009), which is 0.2 too high at order 10, and less beyond
        truth = n * n + 1 / 3 - (n - 0.5) * math.log(2 * math.pi) - (n - 1) ** 2 * math.log(n)
        slack, source = 2 / n, "asymptotic"
    correct = size.converged and abs(float(size) - truth) < 4 * float(size.stderr) + slack
    return Row(name, "s", seconds, {}, correct=bool(correct), note=f"{size}, {source} {truth:.2f}")


def run(options: Options) -> Iterator[Row]:
    for name in BODIES[: 1 if options.quick else None]:
        if options.wants(name) and (path := PROTEIN.with_name(f"polytope_{name}.npz")).exists():
            data = numpy.load(path)
            shape = len(data["b"]), len(data["low"])
            S = scipy.sparse.csr_array((data["entries"], (data["rows"], data["columns"])), shape)
            yield _fluxes(name, Body(S, data["b"], data["low"], data["high"]), options)
    for n in [4] if options.quick else [10, 15]:
        if options.wants(name := f"Birkhoff {n}, volume to 0.1"):
            yield _birkhoff(name, n)
