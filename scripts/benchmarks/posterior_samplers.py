"""Ours and the peers on one of ``problems.posteriors``, in float64. Each runs in a process that has compiled nothing.

A peer runs one chain on each of two cores, from Stan's random starts, with the mass matrix that suits the model.
"""

import contextlib
import gc
import math
import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy
import scipy.special
import torch
from numpy import ndarray

import torchgeowalk as gw
from benchmarks.harness import timed
from problems.posteriors import MODELS, Arrays, Model, data_of

WARM_UP, DRAWS, CHUNK = 500, 2500, 50  # for each chain: half of Stan's warm-up; and draws between looks at the clock
DRAWING_SECONDS, PYRO_SECONDS, NESTED_SECONDS = 3, 2, 30  # after which a peer's figure is extrapolated, or is a bound
WARMING_SECONDS = 20  # after which a chain is given up
START_RANGE, FIRST_WINDOW = 2, 25  # Stan's: of the starts, and the draws that give the first mass matrix
NUMPY = Arrays(numpy, numpy.asarray, scipy.special.log_expit)
#: These have little correlation, so a dense mass matrix would only add noise.
DIAGONAL = {"schools_noncentred", "schools_centred", "funnel", "many_rows"}


class Chain(NamedTuple):
    #: Each for compiling and warm-up, and then for the draws.
    seconds: tuple[float, float]
    gradients: tuple[float, float]
    #: ``None`` if warm-up took too long.
    draws: ndarray | None


def in_new_processes(calls: list[Callable[[], Any]], imports: list[str]) -> list[Any]:
    """All at once. They are forked from a process that has done the imports, which no figure includes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *imports])
    # A collection of the imports' garbage would copy every page that the fork shares.
    with ProcessPoolExecutor(len(calls), context, gc.freeze) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def torch_model(name: str, device: str = "cpu") -> Model:
    array = partial(torch.tensor, dtype=torch.float64, device=device)
    return MODELS[name](Arrays(torch, array, torch.nn.functional.logsigmoid), data_of(name))


def _jax_model(name: str) -> Model:
    import jax

    jax.config.update("jax_enable_x64", True)
    array = partial(jax.numpy.asarray, dtype=float)
    return MODELS[name](Arrays(jax.numpy, array, jax.nn.log_sigmoid, jax.lax.scan), data_of(name))


def _start(model: Model, seed: int) -> ndarray:
    return numpy.random.default_rng(seed).uniform(-START_RANGE, START_RANGE, model.dim)


class Ours(NamedTuple):
    seconds: float
    #: The parameters, ``(walkers, draws, k)``.
    values: ndarray
    ess: float
    converged: bool
    #: Points at which the function was called, and those of them that gave a gradient too.
    evaluations: int
    gradients: int


def our_draws(name: str, device: str, **options: Any) -> Ours:
    model, gradients = torch_model(name, device), []

    def log_prob(u: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            gradients.append(len(u) * u.requires_grad)
        return model.log_prob(u)

    options |= {"dtype": torch.float64, "device": device, "seed": 0, "progress": False}
    with warnings.catch_warnings(action="ignore"):
        seconds, draws = timed(lambda: gw.sample(gw.Euclidean(model.dim), log_prob, **options))
    values = model.parameters(draws.points.to(device)).cpu().numpy()
    return Ours(seconds, values, draws.ess, draws.converged, draws.evaluations, sum(gradients))


def our_evidence(name: str, device: str, stderr: float) -> tuple[float, float, float, bool]:
    """Seconds, the log evidence, its standard error, and the verdict."""
    model = torch_model(name, device)
    options: dict[str, Any] = {"dtype": torch.float64, "device": device, "seed": 0, "progress": False}
    seconds, size = timed(lambda: gw.log_normalizer(gw.Euclidean(model.dim), model.log_prob, stderr=stderr, **options))
    return seconds, float(size), float(size.stderr), size.converged


def numpyro_chain(name: str, seed: int) -> Chain:
    """One compiled loop serves warm-up and draws, which is quicker than ``numpyro.infer.MCMC``."""
    import jax
    from numpyro.infer.hmc import hmc

    model, began = _jax_model(name), time.perf_counter()
    initialise, step = hmc(lambda u: -model.log_prob(u), algo="NUTS")
    # Shrinking towards the identity ruins a badly scaled model, and is needed only where the first window is too short.
    settings = {"dense_mass": name not in DIAGONAL, "regularize_mass_matrix": 2 * model.dim > FIRST_WINDOW}
    begin = jax.jit(lambda u, key: initialise(u, WARM_UP, rng_key=key, **settings))
    state = begin(_start(model, seed), jax.random.PRNGKey(seed))

    def recorded(state: Any, _: None) -> Any:
        state = step(state)
        return state, (state.z, state.num_steps)

    advance = jax.jit(lambda state: jax.lax.scan(recorded, state, length=CHUNK))
    seconds, gradients = [], []
    for count, limit in ((WARM_UP, WARMING_SECONDS), (DRAWS, DRAWING_SECONDS)):
        draws: list[ndarray] = []
        steps = 0
        while CHUNK * len(draws) < count and time.perf_counter() - began < limit:
            state, (z, num_steps) = advance(state)
            draws.append(numpy.asarray(z))
            steps += int(numpy.asarray(num_steps).sum())
        seconds.append(time.perf_counter() - began)
        gradients.append(steps)
        if len(seconds) == 1 and CHUNK * len(draws) < count:
            return Chain((seconds[0], 0), (steps, 0), None)
        began = time.perf_counter()
    return Chain((seconds[0], seconds[1]), (gradients[0], gradients[1]), numpy.concatenate(draws))


def nutpie_chain(name: str, seed: int) -> Chain:
    """On the gradient that JAX compiles, which takes less time to build than Stan's or PyMC's."""
    import jax
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    model, began, times = _jax_model(name), time.perf_counter(), []
    compiled = jax.jit(jax.value_and_grad(model.log_prob))

    def with_gradient(u: ndarray) -> tuple[float, ndarray]:
        value, gradient = compiled(u)
        return float(numpy.asarray(value)), numpy.asarray(gradient)

    def keep(u: ndarray) -> dict[str, ndarray]:
        times.append(time.perf_counter())
        return {"u": u.copy()}

    target = from_pyfunc(model.dim, lambda: with_gradient, lambda *_: keep, [numpy.dtype(float)], [(model.dim,)], ["u"])
    settings = {"chains": 1, "seed": seed + 1, "progress_bar": False, "blocking": False}
    sampler = nutpie.sample(
        target, tune=WARM_UP, draws=DRAWS, low_rank_modified_mass_matrix=name not in DIAGONAL, **settings
    )
    trace = None
    while trace is None:
        warm = len(times) > WARM_UP + CHUNK
        if time.perf_counter() > (times[WARM_UP] + DRAWING_SECONDS if warm else began + WARMING_SECONDS):
            trace = sampler.abort()
            if not warm:
                return Chain((WARMING_SECONDS, 0), (0, 0), None)
        else:
            with contextlib.suppress(TimeoutError):
                trace = sampler.wait(timeout=DRAWING_SECONDS / 10)
    warming, drawing = (int(stats.n_steps.sum()) for stats in (trace.warmup_sample_stats, trace.sample_stats))
    return Chain((times[WARM_UP] - began, times[-1] - times[WARM_UP]), (warming, drawing), trace.posterior.u.values[0])


def pyro_seconds_per_gradient(name: str) -> float:
    """Of Pyro's NUTS on our own torch function, over its first seconds."""
    from pyro.infer import MCMC, NUTS

    torch.set_num_threads(1)
    model, times = torch_model(name), []

    def potential(values: dict[str, torch.Tensor]) -> torch.Tensor:
        times.append(time.perf_counter())
        if times[-1] > times[0] + PYRO_SECONDS:
            raise TimeoutError
        return -model.log_prob(values["u"])

    kernel = NUTS(potential_fn=potential, full_mass=name not in DIAGONAL)
    start = {"u": torch.tensor(_start(model, 0))}
    with contextlib.suppress(TimeoutError):
        MCMC(kernel, DRAWS, WARM_UP, initial_params=start, disable_progbar=True).run()
    return float(numpy.median(numpy.diff(times)))


def nautilus_evidence(name: str, stderr: float) -> tuple[float, float | None]:
    """Seconds, and the log evidence if it finished. It has half its default live points and networks, for speed."""
    from nautilus import Sampler

    model = MODELS[name](NUMPY, data_of(name))

    def log_likelihood(u: ndarray) -> ndarray:
        return numpy.nan_to_num(model.log_likelihood(u), nan=-math.inf, neginf=-math.inf)

    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        sampler = Sampler(
            model.from_cube, log_likelihood, model.dim, 1000, n_networks=2, vectorized=True, pool=(None, 2), seed=0
        )
        finished = sampler.run(n_eff=stderr**-2, timeout=NESTED_SECONDS)
    seconds = time.perf_counter() - began
    sampler.pool_s.pool.terminate()
    return seconds, float(sampler.log_z) if finished else None
