"""The peers' samplers. Their draws are ``(chains, draws, *shape)``, without those of warm-up."""

import functools
import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy
from numpy import ndarray

from benchmarks.harness import Options, timed


@functools.cache
def jax_runs(options: Options, peer: str = "jax") -> bool:
    """Whether a peer on JAX is wanted, and would run on the same kind of device as ours. If it cannot, this says so."""
    if not options.peers:
        return False
    if not (importlib.util.find_spec("jax") and importlib.util.find_spec(peer)):
        print(f"{peer} is left out: it is not installed.", flush=True)
        return False
    import jax

    if (backend := jax.default_backend()) != {"cpu": "cpu", "cuda": "gpu"}[options.device]:
        print(f"{peer} is left out: it would run on the {backend}. Install a JAX for {options.device}.", flush=True)
        return False
    return True


def on_both_cores(chain: Callable[..., tuple[float, ndarray]], *arguments: Any) -> tuple[float, ndarray]:
    """One chain in each of two processes. Starting them is not counted."""
    import threadpoolctl

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), threadpoolctl.threadpool_limits, (1,)) as pool:
        results = [future.result() for future in [pool.submit(chain, seed, *arguments) for seed in range(2)]]
    return max(seconds for seconds, _ in results), numpy.stack([draws for _, draws in results])


def chees(
    log_prob: Callable[[Any], Any], shape: tuple[int, ...], chains: int, warm_up: int, draws: int, scales: bool
) -> Callable[[], ndarray]:
    """blackjax's ChEES-HMC as one jitted program, on a Gaussian that is normalised or, for frames, orthonormalised."""
    import blackjax
    import jax
    import jax.numpy as jnp
    import optax

    def lower(z: Any) -> Any:
        columns: list[Any] = []
        for column in z.reshape(-1, shape[0]):  # Gram-Schmidt is several times faster than jnp.linalg.qr here
            for unit in columns:
                column = column - (column @ unit) * unit
            columns.append(column / jnp.linalg.norm(column))
        return jnp.stack(columns, -1).reshape(shape)

    def density(z: Any) -> Any:
        return log_prob(lower(z)) - 0.5 * z @ z

    @jax.jit
    def program(key: Any) -> Any:
        first, second, third = jax.random.split(key, 3)
        adaptation = blackjax.chees_adaptation(density, chains, mass_matrix_estimation="diagonal" if scales else None)
        start = jax.random.normal(first, (chains, int(numpy.prod(shape))))
        states, tuning = adaptation.run(second, start, 0.1, optax.adam(0.05), warm_up, max_sampling_steps=draws)[0]
        step = jax.vmap(blackjax.dhmc(density, **tuning).step)

        def advance(states: Any, key: Any) -> tuple[Any, Any]:
            states = step(jax.random.split(key, chains), states)[0]
            return states, jax.vmap(lower)(states.position)

        return jax.lax.scan(advance, states, jax.random.split(third, draws))[1]

    return lambda: numpy.asarray(program(jax.random.key(0))).swapaxes(0, 1)


def geosss_chain(seed: int, scales: ndarray, kind: str, draws: int) -> tuple[float, ndarray]:
    import geosss

    law, start = geosss.Bingham(numpy.diag(scales)), numpy.eye(len(scales))[-1]
    sampler = getattr(geosss, kind)(law, start, seed, **({"stepsize": 0.02} if "HMC" in kind else {}))
    return timed(lambda: numpy.asarray(sampler.sample(draws, burnin=draws // 10)))


def mici_chain(seed: int, weights: ndarray, n: int, draws: int) -> tuple[float, ndarray]:
    """Constrained HMC on frames ``(n, p)`` with the density exp(Σ weights[i] x[i, i]), derivatives written out."""
    import mici

    p = len(weights)
    rows, columns = numpy.triu_indices(p)
    slope = -(numpy.eye(n, p) * weights).ravel()

    def constraint(q: ndarray) -> ndarray:
        return (q.reshape(n, p).T @ q.reshape(n, p) - numpy.eye(p))[rows, columns]

    def jacobian(q: ndarray) -> ndarray:
        x, result = q.reshape(n, p), numpy.zeros((len(rows), n, p))
        result[numpy.arange(len(rows)), :, rows] += x[:, columns].T
        result[numpy.arange(len(rows)), :, columns] += x[:, rows].T
        return result.reshape(len(rows), -1)

    settings = {"grad_neg_log_dens": lambda q: slope, "jacob_constr": jacobian, "seed": seed, "display_progress": False}
    start, starts = time.perf_counter(), [numpy.eye(n, p).ravel()]
    output = mici.sample_constrained_hmc_chains(draws // 5, draws, starts, lambda q: slope @ q, constraint, **settings)
    return time.perf_counter() - start, output.traces["pos"][0].reshape(-1, n, p)


def hopsy_chain(
    seed: int, walls: ndarray, pilot: ndarray, kind: str, step: float, seconds: float
) -> tuple[float, ndarray]:
    """A Gaussian in the cone, normalised. The rounding is a gift: it comes from ``pilot``, good draws, at no cost."""
    import hopsy

    n = walls.shape[1]
    lifted = pilot * numpy.sqrt(numpy.random.default_rng(0).chisquare(n, (len(pilot), 1)))
    center, root = lifted.mean(0), numpy.linalg.cholesky(numpy.cov(lifted.T))
    inverse, box = numpy.linalg.inv(root), numpy.vstack([numpy.eye(n), -numpy.eye(n)])
    model = hopsy.Gaussian(-inverse @ center, inverse @ inverse.T)
    problem = hopsy.Problem(numpy.vstack([walls @ root, box]), numpy.r_[-walls @ center, [30] * 2 * n], model)
    chain, random = hopsy.MarkovChain(problem, getattr(hopsy, kind), numpy.zeros(n)), hopsy.RandomNumberGenerator(seed)
    if step:
        chain.proposal.stepsize = step
    trial = timed(lambda: hopsy.sample(chain, random, n_samples=500, thinning=100))[0]
    # So many draws that their count does not limit the ESS.
    elapsed, (_, draws) = timed(
        lambda: hopsy.sample(chain, random, n_samples=50_000, thinning=max(1, round(seconds / trial)))
    )
    y = draws[0] @ root.T + center
    return elapsed, y / numpy.linalg.norm(y, axis=-1, keepdims=True)
