"""Population annealing (Hukushima and Iba 2003), and Algorithm 3 of Goyal and Shetty (2019), as steps of SMC."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.kernels import Kernel
from torchgeowalk.minimize.archive import Minima
from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, Solver, State
from torchgeowalk.numerics import HUGE, TINY
from torchgeowalk.schedules import Fixed, GoyalShetty, Schedule
from torchgeowalk.smc.paths import ESS_FRACTION, next_beta, to_beta
from torchgeowalk.target import Geodesics

STAGE_STEPS = 10  # of the kernel, and 4 more for each dimension
WALKERS = {True: 64, False: 128}  # for the paper's independent trials, and for islands that resample
FEWEST_STAGES = 40  # that the budget must allow
MOST_ISLANDS = 8
DOUBLINGS = 5  # of a stage of the paper's schedule whose walkers lag
# Bounds on the adaptive rise of log(beta) in a stage, times √(dim / 2). In a quadratic well the weights ask for 0.7.
# Islands in different wells would ask for far less, and walkers that have collapsed onto a few values for far more.
SLOWEST, FASTEST = 0.35, 1.0
IDLE_STAGES = 50  # at a steady temperature without a new best, after which a run with no limit ends
MOST_EVALUATIONS = 3_000_000  # in a run with no limit


@dataclass(frozen=True)
class _Scaled(Geodesics):
    """The walk of a product whose factors have their own step sizes."""

    scale: Tensor | float
    #: Caps the step. Where the loss levels off, every move is accepted, and tuning would send the weights to infinity.
    extent: float

    @property
    def longest_step(self) -> float:
        return min(self.extent, self.manifold.longest_step)

    def walk(self, q: Tensor, z: Tensor, step: Tensor) -> tuple[Tensor, Tensor | float]:
        return super().walk(q, z * self.scale, step)


@dataclass(frozen=True)
class PopulationAnnealing(Solver):
    """Each step is one temperature, which each problem of a batch has for itself. Islands resample their walkers.

    With ``GoyalShetty`` nothing is resampled: each walker is an island, and one independent trial of Algorithm 3.
    """

    phase = "anneal"
    kernel: Kernel
    schedule: Schedule
    #: Points ``(problems, k, *shape)`` that the walkers take in turn, in place of draws.
    starts: Tensor | None = None
    #: Of the kernel in a stage, if the schedule leaves that open.
    steps: int | None = None
    #: For an optimizer, whose objective may change: walkers are scored afresh in each stage, and it never ends.
    online: bool = False
    first_stage: int = 0
    rough: bool = False

    @property
    def paper(self) -> bool:
        return isinstance(self.schedule, GoyalShetty)

    def _steps(self, problem: Problem) -> int:
        return getattr(self.schedule, "steps", None) or self.steps or STAGE_STEPS + 4 * problem.manifold.dim

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        affordable = problem.remaining / (FEWEST_STAGES * self._steps(problem))
        walkers = problem.walkers or int(max(1, min(WALKERS[self.paper], affordable)))
        if self.starts is None:
            return self.init(problem, problem.draw(walkers), problem.extent)
        index = torch.arange(walkers, device=self.starts.device) * self.starts.shape[1] // walkers
        return self.init(problem, self.starts[:, index].flatten(0, 1), problem.extent)

    def init(self, problem: Problem, x: Tensor, step: float | Tensor) -> State:
        """Here each point is a walker."""
        return {"walkers": problem.objective.by_problem(x), "step": step, "stage": self.first_stage, "idle": 0}

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        objective, dim, state = problem.objective, problem.manifold.dim, dict(state)
        population, resumed = self._population(problem, state), "temperature" in state
        before, previous = objective.best, state.get("temperature", torch.full_like(objective.best, HUGE))
        temperature = self._temperature(problem, state, population).clamp(TINY, HUGE)
        beta = (1 / temperature).to(population.target.beta)[:, None, None]
        steps = self._steps(problem)
        acceptance = smc.step(objective.context, population, to_beta(beta, resumed and not self.paper), 1).acceptance
        _note(problem, population)
        acceptance = (acceptance + _move(problem, population, steps - 1)) / steps
        if isinstance(self.schedule, GoyalShetty) and self.schedule.steps is None:
            _equilibrate(problem, population, steps, temperature)

        progressed = ((objective.best < before) | (temperature < previous)).any()
        state.update(temperature=temperature, stage=state["stage"] + 1, idle=0 if progressed else state["idle"] + 1)
        if isinstance(population.target.motion, _Scaled):  # the rates may be others in the next step
            population.target = population.target.plain()
        state["population"] = smc.save_population(population)
        energy = population.state.energy
        values, index = energy.flatten(0, 1).min(-1)
        # At equilibrium, walkers lie up to this far above their minimum.
        margin = torch.full_like(temperature, self.schedule.epsilon) if self.paper else dim * temperature  # type: ignore[attr-defined]
        slack = margin.repeat_interleave(energy.shape[1])
        done = torch.full_like(values, not self.online and self._done(problem, state), dtype=torch.bool)
        details = {"values": energy, "acceptance": acceptance, "step": population.tuning.get("step")}
        points = pick(population.state.point.flatten(0, 1), index)
        return state, Progress(points, values, slack, done, temperature, details)

    def conclude(self, problem: Problem, state: State, minima: Minima) -> tuple[State, Minima]:
        return state, minima._replace(islands=0 * minima.islands) if self.rough else minima  # the polish counts them

    def _population(self, problem: Problem, state: State) -> smc.Population:
        """Its walkers have been scored, and noted."""
        objective, context = problem.objective, problem.objective.context
        if "population" in state:
            population = smc.load_population(state["population"], objective.target, self.kernel)
            if self.online:
                old = population.state
                population.state = smc.evaluate(context, population.target, old.position, old.point)
        else:
            x = state.pop("walkers")
            walkers = x.shape[1]
            # Agreement needs several islands, even at the price of one walker in each.
            fitting = [k for k in range(3, MOST_ISLANDS + 1) if walkers % k == 0 and walkers >= 4 * k]
            x = torch.unflatten(x, 1, (walkers if self.paper else max(fitting, default=walkers), -1))
            target = objective.target
            if "temperature" in state:
                target = target.but(beta=(1 / state["temperature"]).to(target.beta)[:, None, None])
            population = smc.populate(context, target, self.kernel, x)
            if isinstance(population.target.motion, Geodesics):
                step = torch.full_like(target.beta, state["step"] / math.sqrt(problem.manifold.dim))
                population.tuning = self.kernel.start(population.target, step)
                smc.adapt_preconditioner(population)
        if self.online and isinstance(population.target.motion, Geodesics):
            scale = 1.0 if objective.scale is None else objective.scale
            population.target = population.target.but(motion=_Scaled(problem.manifold, scale, problem.extent))
        _note(problem, population)
        if "range" not in state:
            highest = population.state.energy.flatten(1).nan_to_num(posinf=-math.inf).amax(-1)
            state["range"] = torch.maximum(problem.range, highest - objective.best).nan_to_num(0, 0, 0)
        return population

    def _temperature(self, problem: Problem, state: State, population: smc.Population) -> Tensor:
        dim, ranges = problem.manifold.dim, state["range"]
        if isinstance(self.schedule, Fixed):
            return ranges.new_tensor([self.schedule.at(state["stage"], dim, spread) for spread in ranges.tolist()])
        if "temperature" not in state:
            return torch.where(ranges > 0, ranges, 1)
        rise = (next_beta(population, ESS_FRACTION).flatten() * state["temperature"]).log()
        unit = 1 / math.sqrt(max(dim / 2, 1))
        return state["temperature"] / rise.clamp(SLOWEST * unit, FASTEST * unit).exp()

    def _done(self, problem: Problem, state: State) -> bool:
        temperature, context = state["temperature"], problem.objective.context
        if isinstance(self.schedule, Fixed) and (final := self.schedule.final(problem.manifold.dim)) is not None:
            return bool((temperature <= max(final, TINY)).all())
        eps = torch.finfo(problem.random.dtype).eps
        resolved = eps * torch.maximum(problem.objective.best.abs(), eps * state["range"])
        tired = not context.limited and (context.evaluations > MOST_EVALUATIONS or state["idle"] > IDLE_STAGES)
        return tired or bool((temperature <= resolved.clamp_min(TINY)).all())


def _note(problem: Problem, population: smc.Population) -> None:
    problem.objective.note(population.state.point.flatten(0, 2), population.state.energy.flatten())


def _move(problem: Problem, population: smc.Population, steps: int) -> Tensor | float:
    """Returns each walker's accepted steps. The second half has a frozen step size, and so is a true Markov chain."""
    accepted: Tensor | float = 0.0
    for step in range(steps):
        accepted += smc.move(problem.objective.context, population, 1, tune=step < steps // 2).acceptance
        _note(problem, population)
    return accepted


def _equilibrate(problem: Problem, population: smc.Population, steps: int, temperature: Tensor) -> None:
    """Double the stage while walkers lag, as they do along a wall, and while that helps.

    At equilibrium, a convex objective is on average within ``dim * temperature`` of its minimum.
    """
    before = torch.full_like(temperature, math.inf)
    for doublings in range(DOUBLINGS):
        mean = population.state.energy.flatten(1).nan_to_num(posinf=math.nan).nanmean(-1)
        if not ((mean - problem.objective.best > problem.manifold.dim * temperature) & (mean < before)).any():
            return
        before = mean
        _move(problem, population, steps * 2**doublings)
