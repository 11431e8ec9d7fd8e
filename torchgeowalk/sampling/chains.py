"""The kept draws of a warmed-up population, and the verdict on them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.runtime.context import Context
from torchgeowalk.runtime.memory import memory_of
from torchgeowalk.sampling.diagnostics import Diagnosis, diagnose
from torchgeowalk.sampling.near_gaussian import independent
from torchgeowalk.sampling.warm_up import WarmUp
from torchgeowalk.smc.adaptation import patience, report
from torchgeowalk.smc.moves import FUSED, checked
from torchgeowalk.verdict import Doubt

FEWEST_DRAWS, FIRST_DRAWS = 8, 32  # for each walker before the first diagnosis; twice as many in a batch
DRAWS_PER_SAMPLE = 1.6  # what an effective sample usually takes, at the correlation that thinning leaves
MOST_THINNED_STEPS = 4000  # for a given number of draws: many draws of a slow kernel need not each be independent
ASKED_PATIENCE = 40  # a run that was given its goal tries so many times longer
DEVICE_SHARE = 6  # draws go to the host when they would take more than one part in so many of the device
REPORTS = 200  # at most, for each lot of draws
RHAT, CHANCE_RHAT = 1.01, 1.05  # the limits if islands differ by more than chance, and if they do not
STUCK_ACCEPTANCE, STUCK_SHARE, FAIR_TRIAL = 2e-3, 0.02, 20  # the last is the accepted steps that each should have had
DIVERGENT_SHARE = 0.02  # of trajectories, beyond which stiff places are likely to be missed
TURNOVER_SHARE, LEAST_TURNOVER = 0.15, 1.5  # effective samples that a walker from an unweighted start must give
HOPELESS_TURNOVER = 1.2  # after FIRST_DRAWS, walkers that give no more than this are frozen
STALL_SPAN, STALL_GAIN = 8, 1.3  # the ESS has stalled if so many times the steps raised it by less than this
REGROWTH, MARGIN = 1.5, 1.08  # the least growth after a shortfall, and the excess that saves another diagnosis
LONG_WAY, MOST_GROWTH = 6, 100  # a long way is measured again after one part in so many
MOST_RESTARTS = 8  # for drift, each half as long again
KEPT_DRAWS = 64  # for each walker are always affordable; beyond that, four for each effective sample


class Chains:
    """Runs frozen steps and keeps every ``thin``-th state, as ``(draws, problems, walkers, *shape)``.

    It takes ``draws`` if they are given, and otherwise goes on until the verdict is good and the ESS is ``goal``.
    """

    def __init__(
        self,
        context: Context,
        warm: WarmUp,
        walkers: int,
        goal: float,
        draws: int | None,
        thin: int | None,
        asked: bool,
    ) -> None:
        self.context = context
        self.warm = warm
        self.goal = goal
        self.fixed = draws is not None
        self.exact_thin = thin is not None
        population, usual = (independent(warm.population), 1) if warm.near_gaussian else (warm.population, warm.thin)
        self.thin = thin or min(usual, max(1, MOST_THINNED_STEPS // (draws or 1)))
        target = population.target
        self.limit = context.evaluations + patience(target) * (ASKED_PATIENCE if asked else 1)
        # Islands are equal during warm-up. A count that they do not divide drops walkers from each in turn.
        _, islands, each = population.size
        index = torch.arange(islands * each, device=target.beta.device)
        kept = index[(index % each) * islands + index // each < walkers]
        self.island = kept // each
        state = population.state.map(lambda field: field.flatten(1, 2)[:, None, kept])
        self.population = replace(population, state=state)
        self.restarts = 0
        self.done = False
        self._clear()
        first = min(math.ceil(DRAWS_PER_SAMPLE * goal / walkers), 2 * FIRST_DRAWS if target.batch else FIRST_DRAWS)
        self._plan(draws or max(FEWEST_DRAWS, first))

    def _clear(self) -> None:
        state = self.population.state
        self.count = self.steps = 0
        #: The least ESS, by the steps taken at each diagnosis.
        self.ess_history: dict[int, float] = {}
        self._diagnosis: Diagnosis | None = None
        self._points, self._energies = (field.transpose(0, 1)[:0] for field in (state.point, state.energy))
        self.accepted = self.divergent = torch.zeros_like(state.energy)

    _SAVED = ("thin", "restarts", "done", "count", "steps", "ess_history", "accepted", "divergent")

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SAVED} | {
            "population": smc.save_population(self.population),
            "planned": len(self._points),
            "host": {"points": self.points, "energies": self.energies},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED}, _diagnosis=None)
        self.population = smc.load_population(state["population"], self.population.target, self.population.kernel)
        self._points, self._energies = state["host"]["points"], state["host"]["energies"]
        self._allocate(state["planned"] - self.count)

    @property
    def points(self) -> Tensor:
        return self._points[: self.count]

    @property
    def energies(self) -> Tensor:
        return self._energies[: self.count]

    def step(self) -> None:
        """Make one draw or, if those that were planned are made, judge them."""
        population = self.population
        if self.count == len(self._points):
            checked(population.target, population.state)
            self.done = self.fixed or not self._plan_more()
            return
        info = smc.move(self.context, population, self.thin)
        self.keep_walkers()
        self.steps += self.thin
        self.accepted = self.accepted.add(info.acceptance, alpha=self.thin)
        if info.divergent is not None:
            self.divergent = self.divergent + info.divergent
        if self.count % math.ceil(len(self._points) / REPORTS) == 0:
            checked(population.target, population.state)
            report(self.context, population, "sampling", info)

    def keep_walkers(self) -> None:
        self._points[self.count] = self.population.state.point[:, 0]
        self._energies[self.count] = self.population.state.energy[:, 0]
        self.count += 1
        self._diagnosis = None

    def extend(self, draws: int) -> None:
        """Go on for exactly so many more."""
        self.fixed = True
        self.done = False
        self._allocate(draws)

    def _plan(self, draws: int) -> None:
        population, compiler = self.population, self.context.compiler
        steps = draws * self.thin * population.kernel.effort(population.tuning)
        compiler.expect(compiler.estimate(steps, population.state.position.numel()))
        if compiler.active and self.thin > FUSED and not self.exact_thin:
            self.thin = FUSED * round(self.thin / FUSED)
        self._allocate(draws)

    def _allocate(self, draws: int) -> None:
        """Make room for more draws: in host memory, if they would crowd the device."""
        point = self.population.state.point
        size = (self.count + draws) * point.numel() * point.element_size()
        device = point.device if DEVICE_SHARE * size < memory_of(point.device) else torch.device("cpu")
        self._points = _grown(self.points, draws, device)
        self._energies = _grown(self.energies, draws, device)

    def _plan_more(self) -> bool:
        """Plan the draws that the goal still needs, unless it is met, or they would not help or would take too long."""
        diagnosis, population, walkers = self.diagnosis, self.population, len(self.island)
        needed = self.goal / diagnosis.ess
        needed = torch.where(verdict.unaffected(self._shortfalls(), needed), needed, needed.clamp_min(REGROWTH))
        if not population.target.batch:  # of many problems, some have too high an R-hat by chance
            needed = needed.maximum((diagnosis.rhat - 1) / (RHAT - 1))
        hopeless = (diagnosis.turnover < HOPELESS_TURNOVER) & ~diagnosis.drifting & (self.count >= FIRST_DRAWS)
        growth = float(
            torch.where(hopeless | ~verdict.unaffected(self.faults(), needed), 0, needed).nan_to_num(0).max()
        )
        # Once the chains mix, their ESS grows in proportion to their length. Short chains flatter it.
        factor = MARGIN * growth if growth < 2 * LONG_WAY else growth / LONG_WAY
        more = math.ceil(self.count * (min(factor, 4 if diagnosis.turnover.min() < 4 else MOST_GROWTH) - 1)) + 1
        cost = more * self.thin * population.kernel.cost(population.tuning) * walkers
        if growth <= 1 or self.stalled or walkers < 4 or self.context.evaluations + cost > self.limit:
            return False
        if diagnosis.drifting.any() and self.restarts < MOST_RESTARTS:
            more = math.ceil(REGROWTH * self.count)
            self.restarts += 1
            self._clear()
        while self.count + more > max(4 * self.goal / walkers, KEPT_DRAWS) and self.count > 1 and not self.exact_thin:
            self._halve()
            more = math.ceil(more / 2)
        self._plan(more)
        return True

    def _halve(self) -> None:
        """Keep every second draw, and go on at that spacing."""
        start = (self.count - 1) % 2
        self._points, self._energies = self.points[start::2], self.energies[start::2]
        self.count = len(self._points)
        self.thin *= 2

    def latest(self) -> WarmUp:
        """The walkers as they are now, in their islands, if none was dropped and they have kept their kernel."""
        if self.warm.population.walkers > len(self.island) or self.warm.near_gaussian:
            return self.warm
        state = self.population.state.map(lambda field: field[:, 0].unflatten(1, self.warm.population.size[1:]))
        return replace(self.warm, population=replace(self.population, state=state))

    @property
    def diagnosis(self) -> Diagnosis:
        if self._diagnosis is None:
            manifold, heavy = self.population.target.manifold, self.population.has_heavy_tails
            self._diagnosis = diagnose(manifold, self.points, self.energies, self.island, heavy)
            self.ess_history = {**self.ess_history, self.steps: float(self._diagnosis.ess.min())}
        return self._diagnosis

    @property
    def stalled(self) -> bool:
        """Whether the ESS has stopped growing with the steps, as when part of a statistic is frozen in each walker."""
        now, history = float(self.diagnosis.ess.min()), self.ess_history.items()
        return any(STALL_SPAN * steps <= self.steps and now < STALL_GAIN * ess for steps, ess in history)

    @property
    def frozen(self) -> bool:
        return bool(self.diagnosis.turnover.min() < 2) or self.stalled

    @property
    def acceptance(self) -> Tensor:
        return self.accepted.mean((1, 2)) / max(self.steps, 1)

    @property
    def _awaits_global_moves(self) -> bool:
        """Whether they have had too few turns to judge. In a mode narrower than the kernel's step, only they move."""
        return bool(self.population.global_moves) and self.count < FIRST_DRAWS

    def _stuck(self) -> list[Doubt]:
        acceptance, never_moved = self.acceptance, self.accepted[:, 0] < STUCK_SHARE / 2
        if self.population.global_moves:
            never_moved &= (self.points[0] == self.points[-1]).unsqueeze(-1).flatten(2).all(-1).to(never_moved.device)
        still = never_moved.float().mean(-1)
        some_stuck = (still > STUCK_SHARE + 2 / len(self.island)) & (acceptance * self.steps > FAIR_TRIAL)
        message = (
            f"Walkers are stuck: {still.max():.0%} never moved, and {acceptance.min():.2%} of steps were "
            f"accepted. If you fixed the step, leave it to be tuned. Otherwise the density may have a spike or "
            f"a pole, which other coordinates, such as a logarithm, would remove."
        )
        return verdict.doubts(((acceptance < STUCK_ACCEPTANCE) | some_stuck, message))

    def faults(self) -> list[Doubt]:
        """What is wrong in a way that more draws would not mend."""
        divergent = self.divergent.mean((1, 2)) / self.steps
        message = (
            f"{divergent.max():.0%} of trajectories diverged, so the target has stiff places that walkers may "
            f"be missing. Reparametrise it, or compare with kernel=gw.kernels.Slice()."
        )
        stuck = [] if self._awaits_global_moves else self._stuck()
        diverges = (divergent > DIVERGENT_SHARE) & (not self.population.has_funnel)
        return self.warm.doubts + stuck + verdict.doubts((diverges, message))

    def _shortfalls(self) -> list[Doubt]:
        """What is wrong in a way that a longer or larger run might mend."""
        diagnosis, turnover = self.diagnosis, min(4, max(LEAST_TURNOVER, TURNOVER_SHARE * self.count))
        stuck = self._stuck() if self._awaits_global_moves else []
        return stuck + verdict.doubts(
            (len(self.island) < 4, "With fewer than 4 walkers, convergence cannot be judged. Use more."),
            (diagnosis.drifting, "The draws still drift, so warm-up was too short. Ask for more draws."),
            (
                ~(diagnosis.rhat <= torch.where(diagnosis.islands_disagree, RHAT, CHANCE_RHAT)),
                f"Independent islands disagree (R-hat {diagnosis.rhat.max():.3f}): the target may have modes or "
                f"pieces that walkers do not cross. Use more walkers, or more draws.",
            ),
            (
                (diagnosis.turnover < turnover) & (not self.population.weighted),
                "Walkers stay near their starts, whose weights are not known. If the space is in separate pieces, "
                "sample each in a region of its own. Otherwise use more walkers, or more draws.",
            ),
        )

    def doubts(self) -> list[Doubt]:
        if not self.steps:
            return list(self.warm.doubts)
        doubts, ess = self.faults() + self._shortfalls(), self.diagnosis.ess
        if self.fixed:
            return doubts
        advice = "Mixing is slow; pass ess= to run for longer."
        if self.frozen:
            advice = "Walkers do not cross between the target's modes, so use more walkers."
        message = f"The effective sample size is {ess.min():,.0f}, short of {self.goal:,.0f}. {advice}"
        return doubts + verdict.doubts(((ess < self.goal) & verdict.unaffected(doubts, ess), message))


def _grown(kept: Tensor, more: int, device: torch.device) -> Tensor:
    # In memory each walker's draws are together, as the result has them, which saves a copy of them all.
    grown = kept.new_zeros(*kept.shape[1:3], len(kept) + more, *kept.shape[3:], device=device).movedim(2, 0)
    grown[: len(kept)] = kept
    return grown
