"""Evaluating and moving walkers. This is where evaluations are counted, and so where a run can be stopped."""

import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import BadValue
from torchgeowalk.kernels import Info, Kernel
from torchgeowalk.kernels.base import Noise, Tuning, eager
from torchgeowalk.runtime.compiler import Compiler
from torchgeowalk.runtime.context import Context
from torchgeowalk.runtime.noise import CompiledNoise
from torchgeowalk.smc.population import Population
from torchgeowalk.target import Geodesics, Motion, Preconditioned, State, Target, fit_preconditioner

FUSED = 8  # frozen steps in one compiled call, to spread its overhead
STEP_EXPONENTS = {True: -0.25, False: -0.5}  # the best step scales as dim to this power, with and without gradients
FIRST_STAGE_DIMS = 50  # a walk's first stage has two steps for each dimension, up to so many; later ones adapt
COVARIANCE_SAMPLES = 1024  # walkers that a preconditioner is fitted to, at least
SAMPLES_PER_DIM = 16  # and for each dimension, which gives its eigenvalues to a factor of about 2
PLANNING_SAMPLES = 256  # walkers from which a kernel plans, which needs only medians
MOST_TUNING_STEPS = 60  # enough to cross float32's range of step sizes
SETTLED_STEP = math.log(1.15)  # a step size that changes by less is near enough for stages to take over


def evaluate(
    context: Context, target: Target, q: Tensor, fallback: Tensor | None = None, gradient: bool = False
) -> State:
    """``target.evaluate``, counted and checked."""
    context.count(_points(target, q))
    return checked(target, target.evaluate(q, fallback, gradient))


def values(context: Context, target: Target, x: Tensor) -> Tensor:
    """``target.values``, counted."""
    context.count(_points(target, x))
    return target.values(x)


def _points(target: Target, field: Tensor) -> int:
    """For each of the user's problems. Without a batch, all along that axis are the one problem's."""
    return math.prod(field.shape[:3]) // (target.batch or 1)


def checked(target: Target, state: State) -> State:
    if target.sampling and target.function is not None and (state.energy == -math.inf).any():
        point = state.point[state.energy == -math.inf][0]
        raise BadValue(
            f"log_prob is NaN or +inf at x = {checks.show(point)}. Return -inf where there is no mass, or "
            f"pass a region that leaves such points out. If log_prob only overflows, use dtype=torch.float64.",
            point,
        )
    return state


def populate(context: Context, target: Target, kernel: Kernel, x: Tensor, alone: bool = False) -> Population:
    """Walkers at points ``(problems, islands, walkers, *shape)`` inside. With ``alone``, islands tune apart."""
    kernel.check(target)
    manifold, parametrization = target.manifold, target.parametrization
    suits = parametrization is not None and (parametrization.preferred or not manifold.exact)
    motion: Motion = Geodesics(manifold)
    if parametrization is not None and (suits if kernel.shaped is None else kernel.shaped):
        motion = Preconditioned.round(parametrization, target.beta.new_ones(target.problems))
    target = target.but(motion=motion)
    state = evaluate(context, target, motion.lift(x, context.random), x, kernel.uses_gradient)
    population = adopt(target, kernel, state, alone)
    adapt_preconditioner(population)
    return population


def adopt(target: Target, kernel: Kernel, state: State, alone: bool = False) -> Population:
    """A population of walkers that are evaluated already, with a first guess at their tuning."""
    dim = target.manifold.dim
    guess = min(target.motion.longest_step, dim ** STEP_EXPONENTS[kernel.uses_gradient])
    step = target.beta.new_full((target.problems, state.energy.shape[1] if alone else 1, 1), guess)
    steps = 2 if kernel.uses_gradient else 2 * min(dim + 1, FIRST_STAGE_DIMS)
    return Population(target, kernel, state, kernel.start(target, step), steps)


def adapt_preconditioner(population: Population) -> None:
    """Learn the target's covariance from the walkers, and let the kernel plan for it."""
    target, state = population.target, population.state
    if isinstance(target.motion, Preconditioned):
        parametrization, modes = target.motion.parametrization, population.centers
        stride = max(1, population.walkers // max(COVARIANCE_SAMPLES, SAMPLES_PER_DIM * parametrization.dim))
        q = state.position.flatten(1, 2)[:, ::stride]
        centers = parametrization.center(q) if modes is None else modes[0, torch.cdist(q, modes).argmin(-1)]
        forces = None if state.force is None else state.force.flatten(1, 2)[:, ::stride]
        motion = fit_preconditioner(target.motion, parametrization.offset(centers, q), forces)
        population.target = target.but(motion=motion)
    few = state.map(lambda field: field[:, :, : math.ceil(PLANNING_SAMPLES / field.shape[1])])
    population.tuning = population.kernel.plan(population.target, few, population.tuning)


def move(context: Context, population: Population, steps: int, tune: bool = False, compile: bool = True) -> Info:
    """Take steps, and return each walker's mean acceptance and count of divergences.

    Steps that tune are never compiled, since their shapes and lengths keep changing.
    """
    kernel, target, size = population.kernel, population.target, population.size
    work = Compiler.estimate(steps * kernel.effort(population.tuning), population.state.position.numel())
    context.compiler.spend(work)
    compile = compile and not tune and context.compiler.active and not target.manifold.is_complex
    jit = context.compiler if compile else eager
    random = CompiledNoise(context.random, jit) if compile and target.beta.is_cpu else context.random
    whole = compile and not kernel.compiles_in_pieces(population.tuning)
    fused = FUSED if whole and not kernel.uses_gradient else 1
    global_interval = 1 if kernel.uses_gradient else max(FUSED, target.manifold.dim)
    points = _points(target, population.state.energy)
    accepted = torch.zeros_like(population.state.energy)
    divergent = None
    taken = last_global = 0
    while taken < steps:
        count = fused if steps - taken >= fused else 1
        state, tuning = population.state, population.tuning
        context.count(count * kernel.cost(tuning) * points)
        noise = kernel.noise(target, tuning, random, count, *size)
        if whole:
            population.state, info = jit(_steps)(kernel, target, _vectorisable(kernel, state), tuning, noise)
        else:
            population.state, info = kernel.step(target, state, tuning, tuple(part[0] for part in noise), jit)
        taken += count
        accepted += info.acceptance
        if info.divergent is not None:
            divergent = info.divergent.int() if divergent is None else divergent + info.divergent
        if tune:
            population.tuning = kernel.tune(target, tuning, info)
        if taken == steps or taken - last_global >= global_interval:
            last_global = taken
            for global_move in population.global_moves:
                if taken == steps or not global_move.suffices_once:
                    context.count(global_move.cost({}) * points)
                    noise = global_move.noise(target, {}, random, 1, *size)
                    population.state = jit(_steps)(global_move, target, population.state, {}, noise)[0]
    return Info(accepted / max(taken, 1), divergent)


def _vectorisable(kernel: Kernel, state: State) -> State:
    """Points too short to fill a vector register are stored by coordinate, so that it can span walkers instead."""
    if state.position.ndim != 4 or state.position.shape[-1] > 4 or kernel.uses_gradient:
        return state
    return state._replace(position=state.position.mT.contiguous().mT)


def _steps(kernel: Kernel, target: Target, state: State, tuning: Tuning, noise: Noise) -> tuple[State, Info]:
    accepted = torch.zeros_like(state.energy, dtype=target.beta.dtype)
    for index in range(len(noise[0])):
        state, info = kernel.step(target, state, tuning, tuple(part[index] for part in noise))
        accepted = accepted + info.acceptance
    return state, Info(accepted, info.divergent)  # only dynamics diverge, and their steps are not fused


def tune_step(context: Context, population: Population) -> None:
    """Take steps until the step size stops changing fast."""
    for _ in range(MOST_TUNING_STEPS):
        before = population.tuning["step"]
        move(context, population, 1, tune=True)
        if torch.log(population.tuning["step"] / before).abs().mean() < SETTLED_STEP:
            break
