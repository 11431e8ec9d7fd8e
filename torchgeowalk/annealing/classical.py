"""Annealing with a given kernel or schedule, as stages of the engine."""

import itertools
import math

import torch
from torch import Tensor

from torchgeowalk.annealing import strategies
from torchgeowalk.annealing.portfolio import LIMIT
from torchgeowalk.annealing.run import Run
from torchgeowalk.engine import Population
from torchgeowalk.kernels import Kernel
from torchgeowalk.schedules import Fixed, GoyalShetty, Schedule
from torchgeowalk.search import Finished
from torchgeowalk.search.tempering import cooled
from torchgeowalk.target import Target

ISLANDS = 8
#: How often a stage of the paper's schedule may double in length.
DOUBLINGS = 5
#: A run whose schedule has no end stops after so many stages in which neither the best nor the mean has fallen.
IDLE = 50


def search(run: Run, kernel: Kernel, schedule: Schedule, limited: bool) -> str:
    """With ``GoyalShetty``, each walker is one independent trial of Algorithm 3. Otherwise islands resample."""
    engine, objective, dim = run.engine, run.objective, run.manifold.dim
    fixed = schedule if isinstance(schedule, Fixed) else None
    steps = (fixed.steps if fixed else None) or 10 + 4 * dim
    paper = isinstance(schedule, GoyalShetty)
    walkers = run.walkers or int(max(1, min(64 if paper else 128, objective.left / (40 * steps))))
    islands = (
        walkers if paper else max(k for k in range(1, ISLANDS + 1) if k == 1 or (walkers % k == 0 and walkers >= 8 * k))
    )
    x = run.draw(walkers)
    if run.call.init is not None:  # the paper starts from a given point; islands take the user's in turn
        given = run.call.init[0]
        x = given[torch.arange(walkers, device=x.device) * len(given) // walkers]
    if objective.left < walkers:
        objective(x)  # spends what there is, and ends the run
    population = engine.populate(run.call.target, kernel, x.view(1, islands, -1, *run.manifold.shape))
    _note(run, population)
    spread = max(run.range, float(population.state.energy.nan_to_num(posinf=-math.inf).max()) - objective.value)
    temperature, lowest, idle = math.inf, (math.inf, math.inf), 0

    def path(population: Population) -> tuple[Target, Tensor | None]:
        energy = population.state.energy
        target = population.target.but(beta=torch.full_like(population.target.beta, 1 / temperature))
        if paper:
            return target, None
        excess = energy - energy.amin(-1, keepdim=True)
        return target, torch.where(energy < math.inf, min(1 / previous - 1 / temperature, 0) * excess, -math.inf)

    for stage in itertools.count():
        energy, previous = population.state.energy, temperature
        if fixed is None:
            temperature = float(
                cooled(energy.new_full((1,), previous), energy[0] if walkers >= 8 else energy.flatten(), dim).median()
            )
        else:
            temperature = fixed.at(stage, dim, spread)
        temperature = min(max(temperature, 1e-30), 1e30)
        _afford(run, walkers * kernel.uses_gradient)
        engine.retarget(population, path)
        accepted = _move(run, population, steps)
        if paper and fixed and fixed.steps is None:
            _equilibrate(run, population, steps, temperature)
        energy = population.state.energy
        run.report("anneal", temperature, energy, acceptance=accepted, step=population.tuning.get("step"))
        levels = objective.value, float(energy.median())
        idle = 0 if levels[0] < lowest[0] or levels[1] < lowest[1] else idle + 1
        lowest = min(levels[0], lowest[0]), min(levels[1], lowest[1])
        final = fixed.final(dim) if fixed else None
        if final is not None:
            if temperature <= max(final, 1e-30):
                break
        elif (
            temperature <= run.eps * max(abs(objective.value), run.eps * spread)
            or objective.value == -math.inf
            or not limited
            and (engine.evaluations > LIMIT or (idle > IDLE and temperature == previous))
        ):
            break
    values, index = energy[0].min(-1)
    best = population.state.point[0, torch.arange(islands, device=x.device), index]
    numbers = run.tally.enrol(islands)
    if run.gradient and not paper:
        for _ in strategies.polish(run, best, numbers, 0.01 * run.step, temperature):
            pass
    else:
        run.tally.add(numbers, best, values, torch.zeros_like(values))
    run.calibrate()
    # One lucky trial says little. The paper promises success for most of them.
    run.quorum = max(run.quorum, islands // 2) if paper and islands > 2 else min(run.quorum, islands)
    if isinstance(schedule, GoyalShetty):
        run.tally.tolerance = max(run.tally.tolerance, schedule.epsilon)
    elif not run.gradient:  # at equilibrium, walkers lie about this far above their minimum
        run.tally.tolerance += dim * temperature
    return "schedule"


def _move(run: Run, population: Population, steps: int) -> Tensor:
    """Returns each walker's acceptance. The second half has a frozen step, and so is a true Markov chain."""
    accepted = torch.zeros_like(population.state.energy)
    for step in range(steps):
        _afford(run, accepted.numel() * population.kernel.cost(population.tuning))
        accepted += run.engine.move(population, 1, tune=2 * step < steps).acceptance / steps
        _note(run, population)
    return accepted


def _equilibrate(run: Run, population: Population, steps: int, temperature: float) -> None:
    """Double the stage while walkers lag, as they do along a wall, and while that helps.

    At equilibrium a convex objective is on average within ``dim * temperature`` of its minimum (Kalai and Vempala).
    """
    for doublings in range(DOUBLINGS):
        before = float(population.state.energy.nan_to_num(posinf=math.nan).nanmean())
        if before - run.objective.value <= run.manifold.dim * temperature:
            return
        _move(run, population, steps << doublings)
        if not population.state.energy.nan_to_num(posinf=math.nan).nanmean() < before:
            return


def _afford(run: Run, evaluations: int) -> None:
    if evaluations > run.objective.left:
        raise Finished("max_evaluations")


def _note(run: Run, population: Population) -> None:
    run.objective.note(population.state.point.flatten(0, 2), population.state.energy.flatten())
