"""Annealing with a given kernel or schedule, as stages of the engine."""

import math

import torch
from torch import Tensor

from torchgeowalk.annealing.run import LIMIT, Groundwork
from torchgeowalk.kernels import Kernel
from torchgeowalk.schedules import Fixed, GoyalShetty, Schedule
from torchgeowalk.search import Finished
from torchgeowalk.search.tempering import cooled

ISLANDS = 8
#: How often a stage of the paper's schedule may double in length.
DOUBLINGS = 5
#: A run at a steady temperature stops after so many stages without a record.
IDLE = 50


class Classical:
    """With ``GoyalShetty``, each walker is one independent trial of Algorithm 3. Otherwise islands resample.

    Each problem of a batch has its own temperature.
    """

    def __init__(self, run: Groundwork, kernel: Kernel, schedule: Schedule) -> None:
        objective, problems = run.objective, run.call.target.problems
        self.steps = getattr(schedule, "steps", None) or 10 + 4 * run.manifold.dim
        self.paper = isinstance(schedule, GoyalShetty)
        walkers = run.walkers or int(max(1, min(64 if self.paper else 128, objective.left / (40 * self.steps))))
        # Agreement needs several islands, even at the price of one walker in each.
        islands = max((k for k in range(3, ISLANDS + 1) if walkers % k == 0 and walkers >= 4 * k), default=walkers)
        x = run.draw(walkers).unflatten(0, (problems, walkers))
        if run.init is not None:  # the paper starts from a given point; islands take the user's in turn
            x = run.init[:, torch.arange(walkers, device=x.device) * run.init.shape[1] // walkers]
        if objective.left < walkers:
            objective(x.flatten(0, 1))  # spends what there is, and ends the run
        x = x.unflatten(1, (walkers if self.paper else islands, -1))
        self.population = run.engine.populate(run.call.target, kernel, x)
        self._note(run)
        highest = self._energy.nan_to_num(posinf=-math.inf).amax(-1)
        self.range = torch.maximum(run.ranges, highest - run.bests).nan_to_num(0, 0, 0).tolist()
        self.temperature = torch.full_like(run.bests, math.inf)
        self.stages = self.idle = 0

    @property
    def _energy(self) -> Tensor:
        return self.population.state.energy.flatten(1)

    def stage(self, run: Groundwork, schedule: Schedule) -> bool:
        """Cool and move. Returns whether that was the last stage."""
        population, dim, previous, before = self.population, run.manifold.dim, self.temperature, run.bests
        energy = population.state.energy
        if isinstance(schedule, Fixed):
            temperature = previous.new_tensor([schedule.at(self.stages, dim, spread) for spread in self.range])
        else:
            temperature = (
                cooled(previous[:, None, None], energy if energy.shape[2] > 1 else energy.mT, dim)
                .flatten(1)
                .median(-1)[0]
            )
        self.temperature = temperature = temperature.clamp(1e-30, 1e30)
        target = population.target.but(beta=(1 / temperature).to(population.target.beta)[:, None, None])
        change = (1 / previous - 1 / temperature).clamp_max(0)[:, None, None]
        weights = torch.where(energy < math.inf, change * (energy - energy.amin(-1, keepdim=True)), -math.inf)
        self._afford(run, population.kernel.uses_gradient)
        run.engine.retarget(population, lambda _: (target, None if self.paper else weights))
        accepted = self._move(run, self.steps)
        if isinstance(schedule, GoyalShetty) and schedule.steps is None:
            self._equilibrate(run)
        run.report("anneal", temperature, self._energy, acceptance=accepted, step=population.tuning.get("step"))
        self.stages += 1
        self.idle = 0 if (run.bests < before).any() or (temperature < previous).any() else self.idle + 1
        if isinstance(schedule, Fixed) and (final := schedule.final(dim)) is not None:
            return bool((temperature <= max(final, 1e-30)).all())
        resolved = run.eps * torch.maximum(run.bests.abs(), run.eps * temperature.new_tensor(self.range))
        tired = not run.limited and (run.engine.evaluations > LIMIT or self.idle > IDLE)
        return tired or bool((temperature <= resolved.clamp_min(1e-30)).all())

    def ends(self) -> tuple[Tensor, Tensor]:
        """The best walker of each island, ``(problems * islands, *shape)``, and its value."""
        state = self.population.state
        values, index = state.energy.flatten(0, 1).min(-1)
        return state.point.flatten(0, 1)[torch.arange(len(index), device=index.device), index], values

    def _move(self, run: Groundwork, steps: int) -> Tensor:
        """Returns each walker's acceptance. The second half has a frozen step, and so is a true Markov chain."""
        population = self.population
        accepted = torch.zeros_like(population.state.energy)
        for step in range(steps):
            self._afford(run, population.kernel.cost(population.tuning))
            accepted += run.engine.move(population, 1, tune=2 * step < steps).acceptance / steps
            self._note(run)
        return accepted

    def _equilibrate(self, run: Groundwork) -> None:
        """Double the stage while walkers lag, as they do along a wall, and while that helps.

        At equilibrium, a convex objective is on average within ``dim * temperature`` of its minimum.
        """
        before = torch.full_like(self.temperature, math.inf)
        for doublings in range(DOUBLINGS):
            mean = self._energy.nan_to_num(posinf=math.nan).nanmean(-1)
            if not ((mean - run.bests > run.manifold.dim * self.temperature) & (mean < before)).any():
                return
            before = mean
            self._move(run, self.steps << doublings)

    def _afford(self, run: Groundwork, each: int) -> None:
        if each * self._energy.shape[1] > run.objective.left:
            raise Finished("max_evaluations")

    def _note(self, run: Groundwork) -> None:
        run.objective.note(self.population.state.point.flatten(0, 2), self._energy.flatten())
