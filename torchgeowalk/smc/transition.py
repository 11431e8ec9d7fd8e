"""One step of sequential Monte Carlo (Del Moral, Doucet and Jasra 2006)."""

import math

from torchgeowalk.kernels import Info
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.moves import adapt_preconditioner, evaluate, move
from torchgeowalk.smc.paths import Path
from torchgeowalk.smc.population import Population, resample
from torchgeowalk.target import FittedReference


def step(context: Context, population: Population, path: Path, steps: int | None = None, tune: bool = True) -> Info:
    """Follow the path to its next target, reweight, resample, and take ``steps``, by default the population's own.

    With ``tune`` the preconditioner and the step size adapt, which biases estimates slightly.
    """
    reweight(context, population, path)
    _refresh(context, population)
    if tune:
        adapt_preconditioner(population)
    return move(context, population, population.steps if steps is None else steps, tune)


def reweight(context: Context, population: Population, path: Path) -> None:
    """Take the walkers to the path's next target by their weights, and resample within each island."""
    target, log_weights = path(population)
    state = population.state
    if log_weights is not None:
        population.log_mass = population.log_mass + log_weights.logsumexp(-1) - math.log(population.size[2])
        state = resample(state, log_weights, context.random.uniform(*population.size[:2], 1))
    population.target = target
    population.state = state if target.reference else state._replace(reference=None)


def _refresh(context: Context, population: Population) -> None:
    """Bring the forces up to date, and redraw the parametrization's auxiliary coordinates.

    That is an exact Gibbs move. Without it, walkers far from equilibrium can sink towards the origin over a sphere,
    where their points seem to mix and do not. A fitted reference gives those coordinates another law.
    """
    target, state = population.target, population.state
    redraws = state.base is not None and not isinstance(target.reference, FittedReference)
    if redraws or population.kernel.uses_gradient:
        position = target.motion.lift(state.point, context.random) if redraws else state.position
        population.state = evaluate(context, target, position, state.point, population.kernel.uses_gradient)
