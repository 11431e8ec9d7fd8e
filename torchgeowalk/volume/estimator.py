"""Sequential Monte Carlo between the target and a law whose normaliser is known.

The product of an island's mean weights along the path estimates the ratio of the two normalisers, without bias if the
path and its tuning are fixed beforehand. So a pilot population chooses those, and fresh islands then follow them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.calls import Call
from torchgeowalk.kernels.base import Tuning
from torchgeowalk.sampling import Samples
from torchgeowalk.sampling.chains import ASKED_PATIENCE
from torchgeowalk.sampling.diagnostics import mean_variance
from torchgeowalk.sampling.warm_up import MOST_STAGES
from torchgeowalk.smc import ISLANDS, Population, paths
from torchgeowalk.smc.adaptation import patience, report, tempering_step
from torchgeowalk.smc.moves import checked
from torchgeowalk.smc.serialization import load_target, save_target
from torchgeowalk.target import Target

# Where a path widens, its weights have heavy tails. With long steps or short stages, rare walkers would carry much of
# the mean, and nearly every island would come out too low together. Hence high ESS fractions, and longer stages.
FIRST_ESS_FRACTION, ESS_FRACTION, LENGTHENING = 0.7, 0.85, 1.5
WALKERS, BATCH_WALKERS = 32, 8  # in each island at first
MOST_NUMBERS = 2**22  # in a population
UNEVEN, DOMINATED = 0.4, 0.25  # shares of the islands that count in the mean: too few to stop, and to be trusted
MARGIN, MOST_GROWTH = 1.5, 64  # of the walkers, over what the error so far calls for
MOST_UNEVEN_ROUNDS = 8  # after which more rounds of this size will not even the islands out
STRAY_SCORE, STRAY_SHARE = 8, 0.1  # a mean that differs by so many standard errors, and this share of a deviation


class KnownEnd(Protocol):
    #: Whether walkers go from the target to the known law, so that islands estimate 1 / Z and not Z.
    backwards: bool

    def start(self, walkers: int) -> Population:
        """Fresh islands at ``beta = 0``, with the known normaliser in their ``log_mass``."""


class Stage(NamedTuple):
    #: Only its temperature and its motion count.
    target: Target
    tuning: Tuning
    steps: int


class Estimator:
    """Rounds of as many islands, and as large ones, as a standard error of ``goal`` needs.

    ``last_factor`` gives the log of one more factor for each island, from its walkers at the target.
    """

    def __init__(
        self,
        call: Call,
        end: KnownEnd,
        pilot: Samples,
        goal: float,
        asked: bool,
        last_factor: Callable[[Population], Tensor] | None = None,
    ) -> None:
        self.call = call
        self.last_factor = last_factor
        self.end = end
        self.pilot = pilot
        self.goal = goal
        self.limit = call.driver.evaluations + patience(call.target) * (ASKED_PATIENCE if asked else 1)
        self.usual_walkers = BATCH_WALKERS if call.target.batch else WALKERS
        self.walkers = math.ceil(call.walkers / ISLANDS) if call.walkers else self.usual_walkers
        self.schedule: list[Stage] | None = None
        #: The islands' log estimates ``(problems, islands)`` in each round, and the walkers that they had.
        self.rounds: list[Tensor] = []
        self.round_walkers = self.walkers
        #: The round in progress, its next stage, and the evaluations before it.
        self.population: Population | None = None
        self.stage = self.round_start = 0
        #: For each problem, whether the last round's walkers ended unlike the pilot's.
        self.strays: Tensor | bool = False
        self.done = False

    _SAVED = ("walkers", "rounds", "round_walkers", "stage", "round_start", "strays", "done")

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self._SAVED} | {"schedule": None, "population": None}
        if self.schedule is not None:
            state["schedule"] = [(save_target(target), tuning, steps) for target, tuning, steps in self.schedule]
        if self.population is not None:
            state["population"] = smc.save_population(self.population)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        target, warm = self.call.target, self.pilot.warm
        vars(self).update({name: state[name] for name in self._SAVED if name in state})
        if state["schedule"] is not None:
            self.schedule = [Stage(load_target(old, target), *rest) for old, *rest in state["schedule"]]
        if state["population"] is not None:
            kernel = None if warm is None else warm.population.kernel
            self.population = smc.load_population(state["population"], target, kernel)

    def step(self) -> None:
        if self.schedule is None:
            self.schedule = self._pilot_schedule()
        elif self.population is None:
            self._begin_round(self.schedule)
        elif self.stage < len(self.schedule):
            self._follow(self.population, self.schedule[self.stage])
        else:
            self._end_round(self.population)

    def _pilot_schedule(self) -> list[Stage]:
        context, population = self.call.driver, self.end.start(max(self.walkers, self.usual_walkers))
        schedule: list[Stage] = []
        while len(schedule) < MOST_STAGES:
            beta = paths.next_beta(population, ESS_FRACTION if schedule else FIRST_ESS_FRACTION).clamp_max(1)
            if beta.min() == 1:
                break
            smc.reweight(context, population, paths.to_beta(beta))
            if not schedule:
                smc.step(context, population, paths.stay, steps=0)
                smc.tune_step(context, population)
            tempering_step(context, population, paths.stay)
            target = self.call.target.but(beta=beta, motion=population.target.motion)
            schedule.append(Stage(target, population.tuning, int(LENGTHENING * population.steps)))
        return schedule

    def _begin_round(self, schedule: list[Stage]) -> None:
        driver = self.call.driver
        self.round_start = driver.evaluations
        population = self.end.start(self.walkers)
        if schedule and _variant(schedule[0].target) != _variant(population.target):
            self.schedule = None  # it was resumed by another device or release, which chose other coordinates
            return
        effort = sum(stage.steps * population.kernel.effort(stage.tuning) for stage in schedule)
        driver.compiler.expect(driver.compiler.estimate(effort, population.state.position.numel()))
        self.population = population
        self.stage = 0

    def _follow(self, population: Population, stage: Stage) -> None:
        population.target = population.target.but(motion=stage.target.motion)
        population.tuning = stage.tuning
        info = smc.step(self.call.driver, population, paths.to_beta(stage.target.beta), stage.steps, tune=False)
        checked(population.target, population.state)
        report(self.call.driver, population, "tempering", info)
        self.stage += 1

    def _end_round(self, population: Population) -> None:
        driver, target = self.call.driver, self.call.target
        smc.reweight(driver, population, paths.to_target)
        if self.last_factor is not None:
            population.log_mass = population.log_mass + self.last_factor(population)
        # Larger islands have weights that are more even, so they replace the smaller.
        kept = self.rounds if self.round_walkers == self.walkers else []
        self.rounds = [*kept, torch.as_tensor(population.log_mass)]
        self.round_walkers = self.walkers
        self.population = None
        self.strays = not self.end.backwards and _strays(self.pilot, population)
        _, error, share = pooled(torch.cat(self.rounds, -1))
        uneven = bool((share < UNEVEN).any())
        growth = max(float((error / self.goal).nan_to_num(0).square().max()), 4 if uneven else 0)
        fitting = max(self.walkers, MOST_NUMBERS // (ISLANDS * target.manifold.size * target.problems))
        affordable = self.walkers * (self.limit - driver.evaluations) / max(driver.evaluations - self.round_start, 1)
        wanted = math.ceil(self.walkers * min(MOST_GROWTH, MARGIN * growth * len(self.rounds)))
        larger = int(min(wanted, self.walkers if self.call.walkers else fitting, affordable))
        self.done = growth <= 1 or larger < self.walkers or (uneven and len(self.rounds) > MOST_UNEVEN_ROUNDS)
        if larger > 2 * self.walkers * len(self.rounds):
            self.walkers = larger


def pooled(log_masses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the islands' mean, its standard error, and the share of the islands that count in it."""
    islands = log_masses.shape[-1]
    value = log_masses.logsumexp(-1) - math.log(islands)  # the mean of the logs would be biased
    squares = (log_masses - value.unsqueeze(-1)).expm1().square()
    variance = (squares.sum(-1) / (islands - 1)).nan_to_num(math.inf, math.inf)
    return value, (variance / islands).sqrt(), 1 / (1 + variance)


def _variant(target: Target) -> Any:
    return target.parametrization and target.parametrization.variant


def _strays(pilot: Samples, population: Population) -> Tensor:
    """Whether the walkers that followed the path differ grossly from the pilot's, in each problem."""
    features = pilot.manifold.features
    last = (pilot.points if pilot.batch else pilot.points[None])[:, :, -1]
    there = features(last.to(pilot.island.device)).transpose(0, 1)
    here = features(population.state.point[:, :, :: math.ceil(population.size[2] / WALKERS)]).mean(2).transpose(0, 1)
    noise = mean_variance(there, pilot.island) + here.var(0) / ISLANDS
    gap = (here.mean(0) - there.mean(0)).square()
    rounding = (there.mean(0).square() + there.var(0).mean(-1, keepdim=True)) * torch.finfo(there.dtype).eps
    return ((gap > STRAY_SCORE**2 * noise) & (gap > STRAY_SHARE**2 * there.var(0) + rounding)).any(-1)
