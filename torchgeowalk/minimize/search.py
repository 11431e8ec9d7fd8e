"""The algorithm that ``anneal`` hands to the driver: a survey, restarts until they agree, and a last check."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.calls import Call
from torchgeowalk.gradients import implicit
from torchgeowalk.minimize import stopping, survey
from torchgeowalk.minimize.archive import Archive, Minima
from torchgeowalk.minimize.barrier import bfgs_for
from torchgeowalk.minimize.basin_hopping import BasinHopping
from torchgeowalk.minimize.cmaes import CMAES, LocalCMAES
from torchgeowalk.minimize.noise import Averaging, Exploration
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.restarts import Restarts, Step
from torchgeowalk.minimize.runners_up import confirm_runners_up
from torchgeowalk.minimize.solver import finish
from torchgeowalk.minimize.starts import Starts
from torchgeowalk.runtime.context import Stop
from torchgeowalk.smc.initialization import any_points
from torchgeowalk.smc.probes import has_normals

# Shares of the effort, against 1 for the solver that found the best.
EQUAL = 0.6  # of a solver that suits the problem
RIVAL, MOST_RIVAL = 0.06, 0.25  # of one that probably does not, at first and after the best has long stood
RIVAL_DIMENSIONS = 6  # beside gradients, CMA-ES has at most this over the dimension: it needs dim² evaluations
NOISY_GROWTHS = 2  # of a population that polishes under noise


def default_restarts(problem: Problem) -> Restarts:
    """The solvers of a run with neither a kernel nor a schedule."""
    dim = problem.manifold.dim
    if problem.objective.noisy:
        return Restarts([(CMAES(), EQUAL), (Exploration(), EQUAL)], CMAES(polish_growths=NOISY_GROWTHS))
    if not problem.gradient:  # small populations find narrow basins only in few dimensions
        return Restarts([(CMAES(), EQUAL), (LocalCMAES(), min(1, RIVAL + 4 / dim**2))], CMAES(), MOST_RIVAL)
    descent, ceiling = bfgs_for(problem)(), min(MOST_RIVAL, RIVAL_DIMENSIONS / dim)
    if not problem.descends:
        return Restarts([(BasinHopping(descent), EQUAL), (CMAES(), EQUAL)], CMAES())
    return Restarts([(BasinHopping(descent), EQUAL), (CMAES(), min(RIVAL, ceiling))], descent, ceiling)


class Search:
    """Every problem of a batch takes the same steps, until the last is settled.

    Args:
        init: The user's starts, ``(problems, k, *shape)``.
        annealing: What the user's kernel or schedule asks for. It takes one round, in place of the default solvers.
        differentiable: Says, given a point inside, whether the result is to carry gradients.
    """

    problem: Problem

    def __init__(
        self,
        call: Call,
        init: Tensor | None,
        annealing: PopulationAnnealing | None,
        gradient: bool | str,
        stop_below: float | None,
        differentiable: Callable[[Tensor], bool],
    ) -> None:
        self.call, self.context, self.init, self.annealing = call, call.driver, init, annealing
        self.gradient, self.stop_below, self._differentiable = gradient, stop_below, differentiable
        self.starts: Starts | None = None
        self.restarts: Restarts | None = None
        self.averaging: Averaging | None = None
        self.differentiable = False
        #: Why the run has ended, or will unless the last check finds a lower minimum.
        self.reason: str | None = None
        self.done = False
        self.quorum = stopping.QUORUM
        #: Rows of temperatures and best values ``(stages, problems)``, and the evaluations until each.
        self.history: dict[str, list[Any]] = {"temperature": [], "best": [], "evaluations": []}

    @property
    def started(self) -> bool:
        return hasattr(self, "problem") and bool((self.problem.objective.best < math.inf).all())

    def step(self) -> None:
        if self.restarts is None:
            self._begin()
        elif self.reason is None:
            self._advance(self.restarts.step(self.problem))
        elif self.restarts.unfinished:
            self._advance(self.restarts.step(self.problem, self.restarts.unfinished[0]))
        else:
            self._check()

    def _begin(self) -> None:
        context, target = self.context, self.call.target
        try:
            self.starts = Starts(context, target, self.init)
        except Stop:  # no time to spread them, but there must be an answer
            with context.no_deadline(), context.uncounted():
                x = any_points(context, target.but(function=None), self.init)
            self._pose(x[:, 0])
            self.problem.objective.measure(x.flatten(0, 1))
            raise
        self._pose((self.starts.pool if self.init is None else self.init)[:, 0])
        with context.no_deadline():
            self._measure_region(self.starts)
            # Gradients are worth their evaluations only if these leave some for the search.
            affordable = context.budget > 2 * implicit.EVALUATIONS
            self.differentiable = affordable and self._differentiable(self.problem.objective.fallback)
            self.starts.peek(max(survey.FEWEST_DRAWS, 4 * self.problem.draws))
        context.budget -= implicit.EVALUATIONS if self.differentiable else 0
        survey.survey(self.problem, self.init, self.gradient)
        if self.problem.flat.all():
            self.reason, self.done = "flat", True
        elif not self._turns_noisy():
            self._choose_solvers()

    def _pose(self, fallback: Tensor) -> None:
        objective = Objective(self.context, self.call.target, fallback, self.stop_below)
        self.problem = Problem(objective, 1.0, self.starts and self.starts.draw, self.call.walkers)
        self.rule = stopping.StoppingRule(self.problem)
        #: The best values at which the tolerance was measured.
        self.calibrated = objective.best

    def _measure_region(self, starts: Starts) -> None:
        self.problem.extent = starts.extent()
        self.problem.barrier = has_normals(self.call.target, starts.pool[:, None])

    def _choose_solvers(self) -> None:
        self.restarts = default_restarts(self.problem)
        if self.annealing is not None:  # the paper's algorithm has no polish
            self.annealing = dataclasses.replace(
                self.annealing, rough=self.problem.gradient and not self.annealing.paper
            )
            self.restarts = Restarts([(self.annealing, 1)], self.restarts.polisher)

    def _turns_noisy(self) -> bool:
        if not survey.is_noisy(self.problem):
            return False
        if self.annealing is not None:
            raise ValueError(
                "objective gave two values for one point. Make it deterministic; or leave out kernel and schedule, "
                "and the run will average the noise."
            )
        self.problem.archive, self.problem.gradient = Archive(self.problem.objective.fallback), False
        self.averaging, self.rule, self.reason = Averaging(self.problem), stopping.StoppingRule(self.problem), None
        self._choose_solvers()
        return True

    def _advance(self, step: Step) -> None:
        problem, progress, minima = self.problem, step.progress, step.minima
        details = {"values": progress.values, **progress.details}
        temperature = progress.temperature
        self.report(
            step.phase, None if temperature is None else problem.objective.by_problem(temperature).mean(-1), details
        )
        if self.averaging is not None:
            self.averaging.follow(progress)
        if minima is not None:
            self._review(minima)
        elif (problem.objective.best == -math.inf).all():
            self.reason = "unbounded"
            self.done = True

    def _review(self, minima: Minima) -> None:
        """At the end of a round: archive its minima, and see whether the run may end."""
        problem, objective, archive = self.problem, self.problem.objective, self.problem.archive
        if self.averaging is not None:
            minima = self.averaging.assess(minima)
        elif (objective.best < self.calibrated - archive.tolerance / 4).any():
            if self._turns_noisy():
                return
            survey.calibrate(problem)
            self.calibrated = objective.best
        if self.annealing is not None and not self.annealing.rough:  # walkers are still as warm as the last stage
            archive.tolerance = archive.tolerance.maximum(minima.slack[:, 0])
            self.quorum = self.annealing.quorum(minima.values.shape[1])
        archive.add(minima, problem.plateau)
        if self.averaging is not None:
            self.averaging.check_goal()
        self.reason = self.rule.reason() if self.annealing is None else "schedule"

    def _check(self) -> None:
        problem, region = self.problem, self.problem.region
        if self.averaging is not None:
            self.averaging.candidate = None
        elif self.annealing is None:
            confirm_runners_up(problem)
            if problem.descends and region is not None and not region.connected:
                # Descents can all jam at one kink of a wall, as in a level that is a maximum. CMA-ES gets past that.
                finish(solver := CMAES(), problem, solver.polish(problem, problem.objective.point))
            if self.reason == "agreement":  # unless a lower minimum has turned up, which needs its own quorum
                self.reason = self.rule.reason() if self._overtaken() else self.reason
        self.done = self.reason is not None

    def _overtaken(self) -> bool:
        return bool((stopping.agreeing(self.problem) < self.quorum).any())

    def report(self, phase: str, temperature: Tensor | None, details: dict[str, Tensor | None]) -> None:
        """End a stage. With no temperature of its own, it has that of the last."""
        best, temperatures = self.problem.objective.best, self.history["temperature"]
        if temperature is None:
            temperature = temperatures[-1][-1] if temperatures else torch.full_like(best, math.inf)
        temperatures.append(temperature.double()[None])
        self.history["best"].append(best[None])
        self.history["evaluations"].append(self.context.evaluations)
        self.context.report(phase, temperature, best=best, **details)

    def state_dict(self) -> dict[str, Any]:
        for name in ("temperature", "best"):  # one tensor is saved far faster than thousands
            self.history[name] = [torch.cat(self.history[name])] if self.history[name] else []
        objective = self.problem.objective
        state = {name: getattr(self, name) for name in ("reason", "done", "quorum", "differentiable", "calibrated")}
        parts = {"objective": objective, "problem": self.problem, "starts": self.starts}
        parts |= {"restarts": self.restarts, "rule": self.rule}
        state |= {name: part and part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]
        state["history"] = {name: list(rows) for name, rows in self.history.items()}
        return state | {"fallback": objective.fallback, "averaging": self.averaging and self.averaging.settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A state from an older version lacks ``restarts``, ``rule`` and the problem's extent."""
        self.starts = Starts(self.context, self.call.target, self.init, state["starts"])
        self._pose(state["fallback"])
        vars(self).update({name: state[name] for name in ("reason", "done", "quorum", "differentiable", "calibrated")})
        self.history = {name: list(rows) for name, rows in state["history"].items()}
        self.problem.objective.load_state_dict(state["objective"])
        self.problem.load_state_dict(state["problem"])
        if self.problem.extent is None:
            with self.context.no_deadline():
                self._measure_region(self.starts)
        self.context.budget -= implicit.EVALUATIONS if self.differentiable else 0
        if state["averaging"] is not None:
            self.averaging = Averaging(self.problem, state["averaging"])
        self._choose_solvers()
        for part, saved in ((self.restarts, state.get("restarts")), (self.rule, state.get("rule"))):
            if part is not None and saved is not None:
                part.load_state_dict(saved)
