"""The algorithm that ``anneal`` hands to the driver: a survey, restarts until they agree, and a last check."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.calls import Call
from torchgeowalk.functions import Function
from torchgeowalk.gradients import implicit
from torchgeowalk.gradients.attach import live
from torchgeowalk.minimize import stopping, survey, units
from torchgeowalk.minimize.archive import Archive, Minima
from torchgeowalk.minimize.basin_hopping import BasinHopping
from torchgeowalk.minimize.cmaes import CMAES, LocalCMAES
from torchgeowalk.minimize.differences import BarrierDifferenceBFGS, DifferenceBFGS
from torchgeowalk.minimize.line_search import LineSearch, is_separable
from torchgeowalk.minimize.noise import Averaging, Exploration
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.restarts import Restarts
from torchgeowalk.minimize.soft_maximum import bfgs_for
from torchgeowalk.minimize.solver import Solver
from torchgeowalk.minimize.starts import Starts
from torchgeowalk.minimize.verification import challenge_best, confirm_runners_up
from torchgeowalk.smc.probes import has_normals

# Shares of the effort, against 1 for the solver that found the best.
EQUAL = 0.6  # of a solver that suits the problem
RIVAL, MOST_RIVAL = 0.06, 0.25  # of one that probably does not, at first and after the best has long stood
RIVAL_DIMENSIONS = 6  # beside gradients, CMA-ES has at most this over the dimension: it needs dim² evaluations
NOISY_GROWTHS = 2  # of a population that polishes under noise
EARLY_UNITS_SHARE = 0.03  # of the effort so far, that measuring the units may cost before the run is about to end
MOST_RESCALINGS = 4  # each reaches further; more would only chase a minimum that is flatter than quadratic
_SAVED = ("reason", "done", "measured", "rescalings")


def default_restarts(problem: Problem) -> Restarts:
    """The solvers of a run with neither a kernel nor a schedule."""
    dim = problem.manifold.dim
    if problem.objective.noisy:
        return Restarts([(CMAES(), EQUAL), (Exploration(), EQUAL)], CMAES(polish_growths=NOISY_GROWTHS))
    if not problem.gradient:  # small populations find narrow basins only in few dimensions
        local = min(1, RIVAL + 4 / dim**2)
        solvers: list[tuple[Solver, float]] = [(CMAES(), EQUAL), (LocalCMAES(), local)]
        if problem.separable:
            solvers.insert(0, (LineSearch(), RIVAL))
        if problem.smooth:
            descents = BasinHopping(BarrierDifferenceBFGS() if problem.barrier else DifferenceBFGS(), first_islands=1)
            solvers.insert(0, (descents, local))
        return Restarts(solvers, CMAES(), MOST_RIVAL, openers=problem.separable + problem.smooth)
    descent, ceiling = bfgs_for(problem)(), min(MOST_RIVAL, RIVAL_DIMENSIONS / dim)
    if not problem.descends:
        return Restarts([(BasinHopping(descent), EQUAL), (CMAES(), EQUAL)], CMAES())
    return Restarts([(BasinHopping(descent), EQUAL), (CMAES(), min(RIVAL, ceiling))], descent, ceiling)


@dataclasses.dataclass
class Search:
    """Every problem of a batch takes the same steps, until the last is settled."""

    call: Call
    #: The user's starts, ``(problems, k, *shape)``.
    init: Tensor | None
    #: What the user's kernel or schedule asks for. It takes one round, in place of the default solvers.
    annealing: PopulationAnnealing | None
    gradient: bool | str
    stop_below: float | None
    #: Whether the caller has gradients on.
    differentiable: bool
    #: If the objective is a ``Max``, its terms.
    terms: Function | None = None

    def __post_init__(self) -> None:
        self.context, region = self.call.driver, self.call.region
        with torch.enable_grad():
            #: The target with the user's own region, and the tensors in it that want gradients.
            self.live = live(self.call.target, region)
        self.sources: list[Tensor] = []
        self.restarts: Restarts | None = None
        self.averaging: Averaging | None = None
        #: Why the run has ended, or will unless the last check finds a lower minimum.
        self.reason: str | None = None
        self.done = False
        #: The best values when the units were last measured, and how often they have changed.
        self.measured: Tensor | float = math.inf
        self.rescalings = 0
        #: Rows of temperatures and best values ``(stages, problems)``, and the evaluations until each.
        self.history: dict[str, list[Any]] = {"temperature": [], "best": [], "evaluations": []}

    @property
    def started(self) -> bool:
        return hasattr(self, "problem") and bool((self.problem.objective.best < math.inf).all())

    def step(self) -> None:
        if self.restarts is None:
            self._begin()
        elif self.reason is None or self.restarts.unfinished:
            self._advance(self.restarts, None if self.reason is None else self.restarts.unfinished[0])
        else:
            self._check(self.restarts)

    def _begin(self) -> None:
        self._pose(Starts(self.context, self.call.target, self.init))
        searches_region = self.problem.region is not None and self.annealing is None
        if searches_region and (found := units.units_of_region(self.problem, self.starts.sample)) is not None:
            self.problem.rescale(found)
        survey.survey(self.problem, self.init, self.gradient)
        if self.problem.flat.all():
            self.reason = "flat"
            self.done = True
        elif not self._turns_noisy():
            if self.problem.frugal and self.annealing is None:
                self.problem.smooth, self.problem.separable = survey.is_smooth(self.problem), is_separable(self.problem)
            self._choose_solvers()

    def _pose(self, starts: Starts) -> None:
        context, target, self.starts = self.context, self.call.target, starts
        objective = Objective(context, target, starts.fallback, self.stop_below)
        objective.terms = self.terms
        self.problem = Problem(objective, starts.extent, starts.draw, self.call.walkers)
        self.problem.barrier = has_normals(target, starts.sample[:, None])
        if target.region is None and len(self.problem.layout.axes):
            self.problem.center = 0 * starts.fallback if self.init is None else self.init.mean(1)
        self.rule = stopping.StoppingRule(self.problem)
        # Gradients are worth their evaluations only if these leave some for the search.
        if self.differentiable and context.budget > 2 * implicit.EVALUATIONS:
            with context.no_deadline(), torch.enable_grad():
                context.count(1)
                self.sources = implicit.parameters(self.live, starts.fallback[:, None])
            context.budget -= implicit.EVALUATIONS if self.sources else 0

    def _choose_solvers(self) -> None:
        self.restarts = default_restarts(self.problem)
        if self.annealing is not None:
            rough = self.problem.gradient and not self.annealing.paper  # the paper's algorithm has no polish
            self.annealing = dataclasses.replace(self.annealing, rough=rough)
            self.restarts = Restarts([(self.annealing, 1)], self.restarts.polisher)

    def _turns_noisy(self) -> bool:
        if not survey.is_noisy(self.problem):
            return False
        if self.annealing is not None:
            raise ValueError(
                "objective gave two values for one point. Make it deterministic; or leave out kernel and schedule, "
                "and the run will average the noise."
            )
        self.problem.gradient = False
        self.averaging = Averaging(self.problem)
        self._start_over()
        return True

    def _changes_units(self, share: float) -> bool:
        """Measure them, if the best has changed since the last time and that costs at most this share of the effort."""
        problem, objective = self.problem, self.problem.objective
        cost = 2 * len(problem.layout.axes)
        affordable = 0 < cost <= min(share * objective.effort, problem.remaining / 4)
        if self.annealing is not None or not affordable or not (objective.best < self.measured).any():
            return False
        found = units.units_at_best(problem)
        self.measured = objective.best - problem.archive.tolerance
        if found is None or self.rescalings >= MOST_RESCALINGS:
            return False
        self.rescalings += 1
        self.measured = objective.best + math.inf
        problem.rescale(found)
        problem.calibrated = self.measured
        survey.survey(problem, objective.point[:, None], problem.gradient and "auto")
        self._start_over()
        return True

    def _start_over(self) -> None:
        """Keep the best point, and forget where islands have ended."""
        self.problem.archive = Archive(self.starts.fallback)
        self.rule = stopping.StoppingRule(self.problem)
        self.reason = None
        self._choose_solvers()

    def _advance(self, restarts: Restarts, slot: int | None) -> None:
        objective = self.problem.objective
        phase, progress, minima, _ = restarts.step(self.problem, slot)
        temperature = None if progress.temperature is None else objective.by_problem(progress.temperature).mean(-1)
        self.report(phase, temperature, {"values": progress.values, **progress.details})
        if self.averaging is not None:
            self.averaging.follow(progress)
        if minima is not None:
            self._review(minima)

    def _review(self, minima: Minima) -> None:
        """At the end of a round: archive its minima, and see whether the run may end."""
        problem, archive = self.problem, self.problem.archive
        if self.averaging is not None:
            minima = self.averaging.assess(minima)
        elif (problem.objective.best < problem.calibrated - archive.tolerance / 4).any():
            if self._turns_noisy():
                return
            survey.calibrate(problem)
        if self.averaging is None and self._changes_units(EARLY_UNITS_SHARE):
            return
        if self.annealing is not None and not self.annealing.rough:  # walkers are still as warm as the last stage
            archive.tolerance = archive.tolerance.maximum(minima.slack[:, 0])
        archive.add(minima, problem.plateau)
        if self.averaging is not None:
            self.averaging.check_goal()
        self.reason = self.rule.reason() if self.annealing is None else "schedule"

    def _check(self, restarts: Restarts) -> None:
        if self.averaging is not None:
            self.averaging.candidate = None
        elif self.annealing is None and not self._changes_units(1):
            challenge_best(self.problem, restarts.polisher or CMAES())
            confirm_runners_up(self.problem)
            if self.reason == "agreement" and (stopping.agreeing(self.problem) < stopping.QUORUM).any():
                self.reason = self.rule.reason()  # a lower minimum has turned up, and needs its own quorum
        self.done = self.reason is not None

    def report(self, phase: str, temperature: Tensor | None, details: dict[str, Tensor | None]) -> None:
        """End a stage. With no temperature of its own, it has that of the last."""
        best, temperatures = self.problem.objective.best, self.history["temperature"]
        if temperature is None:
            temperature = temperatures[-1][-1] if temperatures else torch.full_like(best, math.inf)
        temperatures.append(temperature.double()[None])
        self.history["best"].append(best[None])
        self.history["evaluations"].append(self.context.evaluations)
        self.context.report(phase, temperature, best=best, **details)

    def _parts(self) -> dict[str, Any]:
        return {"problem": self.problem, "restarts": self.restarts, "rule": self.rule}

    def state_dict(self) -> dict[str, Any]:
        for name in ("temperature", "best"):  # one tensor is saved far faster than thousands
            self.history[name] = [torch.cat(self.history[name])] if self.history[name] else []
        state = {name: part.state_dict() for name, part in self._parts().items() if part is not None}
        state |= {"history": {name: list(rows) for name, rows in self.history.items()}}
        state |= {"averaging": self.averaging and self.averaging.own_state(), "starts": self.starts.state_dict()}
        return state | {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pose(Starts(self.context, self.call.target, self.init, state["starts"]))
        vars(self).update({name: state[name] for name in _SAVED if name in state})
        self.history = {name: list(rows) for name, rows in state["history"].items()}
        self.problem.load_state_dict(state["problem"])
        if state["averaging"] is not None:
            self.averaging = Averaging(self.problem, state["averaging"])
        self._choose_solvers()
        for name in {"restarts", "rule"} & state.keys():  # a state from an older version may lack them
            self._parts()[name].load_state_dict(state[name])
