"""Everything before the first kept draw, as a list of phases."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.kernels.hamiltonian import MOST_STEPS
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.funnels import add_funnel_moves, deep_funnels
from torchgeowalk.sampling.global_moves import add_blind_moves, add_global_moves
from torchgeowalk.sampling.located import locate, starved_modes, unfinished
from torchgeowalk.sampling.near_gaussian import suits_independence, take_long_strides
from torchgeowalk.sampling.poles import add_wall_scaling
from torchgeowalk.sampling.reference import wider_reference
from torchgeowalk.sampling.tails import flat_direction, improper
from torchgeowalk.smc import ISLANDS, Population, paths
from torchgeowalk.smc.adaptation import adaptive_step, burn_in, patience, tempering_step
from torchgeowalk.smc.initialization import LONG_BURN_IN, hot_population, hot_target
from torchgeowalk.smc.probes import DISTORTING_NOISE, check_function, rounding_noise
from torchgeowalk.smc.rejection import exact_draws
from torchgeowalk.smc.selection import first_kernel, select_kernel, select_parametrization
from torchgeowalk.smc.serialization import load_target, save_target
from torchgeowalk.target import Target
from torchgeowalk.verdict import Doubt

MOST_STAGES = 5000  # of tempering: enough for thousands of nats in a thousand dimensions
PRECISION_INTERVAL = 8  # stages between checks that rounding has not made colder targets meaningless
WEIGHING_WALKERS = 16  # in an island: resampling fewer does not weigh modes
DIVERGENCE_RATE, STEP_CUT = 0.005, 0.6  # while more trajectories than this diverge, the step is cut by this factor
MOST_CUTS = 4  # which leave an eighth of the step
DRAW_CORRELATION = 0.4  # between kept draws: thinning more gains little ESS for each draw
PROBE_POINTS, BATCH_PROBE_POINTS = 256, 32  # far-flung ones, by which a warm start notices new mass


@dataclass(frozen=True)
class WarmUp:
    #: At the target, with its tuning frozen.
    population: Population
    #: Steps between draws.
    thin: int
    #: Reasons not to trust the run, which more draws would not remove.
    doubts: list[Doubt]
    #: Far-flung points and minor peaks, and their energies above the walkers'.
    probes: tuple[Tensor, Tensor] | None = None
    #: Whether to draw by independent proposals from one Gaussian, in place of the walkers' kernel.
    near_gaussian: bool = False


class WarmingUp:
    """Each phase is a method, which does one step of its work and names the phase that comes next."""

    def __init__(
        self, context: Context, target: Target, kernel: Kernel | None, walkers: int, init: Tensor | None, ess: float
    ) -> None:
        self.context = context
        self.target = target
        self.kernel = kernel
        #: In each island.
        self.walkers = walkers
        self.init = init
        self.ess = ess
        self.limit = context.evaluations + 2 * patience(target)
        #: Where tempering starts.
        self.hot = hot_target(target, init)
        if target.function is None and target.region is not None and target.region.connected:
            self.hot = self.hot.but(reference=None)
        self.population: Population
        self.phase = "initialise"
        self.stages = 0
        self.mixed = False
        #: Whether the walkers began at Gaussians on the target's modes, and whether the search for those was finished.
        self.fitted, self.finished = False, True
        self.peaks: Tensor | None = None
        self.thin = 1
        self.doubts: list[Doubt] = []
        self.probes: tuple[Tensor, Tensor] | None = None
        self.near_gaussian = False

    @property
    def done(self) -> bool:
        return self.phase == "done"

    def step(self) -> None:
        self.phase = getattr(self, self.phase)()

    def result(self) -> WarmUp:
        return WarmUp(self.population, self.thin, self.doubts, self.probes, self.near_gaussian)

    def state_dict(self) -> dict[str, Any]:
        names = "phase", "stages", "mixed", "fitted", "finished", "peaks", "thin", "probes", "near_gaussian"
        state = {name: getattr(self, name) for name in names}
        state["doubts"] = [tuple(doubt) for doubt in self.doubts]
        return state | {"hot": save_target(self.hot), "population": smc.save_population(self.population)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hot = self.hot if state["hot"] is None else load_target(state["hot"], self.target)
        vars(self).update(state, hot=hot, doubts=[Doubt(*doubt) for doubt in state["doubts"]])
        self.population = smc.load_population(state["population"], self.target, self.kernel)

    @property
    def _is_uniform(self) -> bool:
        return self.target.function is None and self.hot.reference is None

    @property
    def _known_points(self) -> Tensor | None:
        known = [points for points in (self.init, self.peaks) if points is not None]
        return torch.cat(known, 1) if known else None

    def _start_from(self, init: Tensor | None) -> None:
        def pick_kernel(x: Tensor) -> Kernel:
            check_function(self.context, self.target, x)
            return self.kernel or first_kernel(self.context, self.target, x)

        self.population = hot_population(self.context, self.hot, ISLANDS, self.walkers, init, pick_kernel)
        if self._is_uniform:
            self.population.target = self.population.target.but(beta=self.target.beta)
        smc.tune_step(self.context, self.population)

    def initialise(self) -> str:
        located = locate(self.context, self.target, self.kernel, self.walkers, self.init)
        if located is not None:
            self.peaks, self.finished, self.hot = located.peaks, located.finished, self.hot.but(reference=located.broad)
        if located is not None and located.population is not None:
            self.population, self.fitted = located.population, True
            return "temper" if self.population.target.reference else "settle"
        self._start_from(self._known_points)
        return "settle" if self._is_uniform else "temper"

    def temper(self) -> str:
        """One step towards the target, which gives separate modes their true weights."""
        context, population = self.context, self.population
        self.stages += 1
        if self.stages >= MOST_STAGES or context.evaluations > self.limit:
            return self._give_up_tempering()
        due = self.stages % PRECISION_INTERVAL == 0
        if due and rounding_noise(context, population.target, population.state.point).min() > 0.5:
            return self._give_up_tempering()
        if not self.fitted:
            select_parametrization(context, population)
        before = population.target.beta
        tempering_step(context, population, paths.adaptive_tempering())
        arrived = bool(population.target.beta.min() == 1)
        if not arrived and torch.equal(population.target.beta, before):  # the step is lost to rounding
            return self._give_up_tempering()
        if self.fitted and not arrived:  # the target is not Gaussian, so some places are stiffer than others
            population.tuning = {**population.tuning, "wide": True}
        wider = None if self.fitted else wider_reference(population, self.hot, arrived)
        if wider and flat_direction(context, population):  # no law is wide enough for that
            return self._give_up_tempering()
        if wider:
            self.hot = self.hot.but(reference=wider)
            self._start_from(population.state.point[:, :, 0])
            return "temper"
        return "settle" if arrived else "temper"

    def _give_up_tempering(self) -> str:
        smc.step(self.context, self.population, paths.to_target, steps=0)
        self.population.weighted = False
        return "settle"

    def settle(self) -> str:
        """Burn in at the target, unless there are doubts that no sampler could remove."""
        context, population = self.context, self.population
        population.weighted &= self.walkers >= WEIGHING_WALKERS or self._is_uniform
        self.doubts = imprecision(context, population) + flat_direction(context, population)
        if not self.doubts or self.target.batch:  # the other problems of a batch go on regardless
            select_parametrization(context, population)
            self.doubts = self.doubts + add_wall_scaling(context, population)
            add_funnel_moves(context, population)
            self.mixed = burn_in(context, population, 2 if population.weighted else LONG_BURN_IN)
            if not (population.weighted or self.doubts):  # the walkers may since have gone where precision is worse
                self.doubts = imprecision(context, population)
            self.doubts = self.doubts + improper(context, population)
        return "done" if self.doubts and not self.target.batch else "find_modes"

    def find_modes(self) -> str:
        context, free = self.context, self.kernel is None
        if isinstance(self.kernel, GeodesicWalk) and self.kernel.shaped is False:  # the paper's runs as written
            return "select_kernel"
        if self.fitted:
            doubts = starved_modes(self.population)
        else:
            self.population, doubts, self.peaks = add_global_moves(
                context, self.population, self.hot, self._known_points, self.ess, self.mixed, free
            )
        if not (self.finished or doubts):
            doubts = unfinished(context, self.population)
        if not self.population.has_funnel:  # it may show only now that the walkers have spread
            add_funnel_moves(context, self.population)
            if self.population.has_funnel:
                self.mixed = burn_in(context, self.population, LONG_BURN_IN)
        doubts += deep_funnels(context, self.population)
        if self.fitted and not doubts:
            add_blind_moves(context, self.population, self.mixed)
        self.doubts = self.doubts + doubts
        return "select_kernel"

    def select_kernel(self) -> str:
        if not (self.fitted and take_long_strides(self.context, self.population)):
            self.population = select_kernel(self.context, self.population, free=self.kernel is None)
        return "freeze"

    def freeze(self) -> str:
        """The last stage of tuning, which sets the steps between draws."""
        context, population = self.context, self.population
        half = max(1, population.steps // 2)
        correlation = adaptive_step(context, population, longer=4)[1]
        self.thin = max(1, round(half * min(4, math.log(DRAW_CORRELATION) / math.log(correlation))))
        # Walkers that helped to tune their own moves are slightly biased, so they take some frozen steps. The last
        # tuning may have left a step that suits most walkers, and is unstable for those in the stiffest places.
        for cuts in range(MOST_CUTS + 1):
            divergent = smc.move(context, population, 2 * self.thin, compile=False).divergent
            stable = divergent is None or divergent.float().mean() < DIVERGENCE_RATE * 2 * self.thin
            if stable or population.has_funnel or cuts == MOST_CUTS:
                break
            tuning = population.tuning
            num_steps = min(math.ceil(tuning["num_steps"] / STEP_CUT), MOST_STEPS)
            population.tuning = {**tuning, "step": STEP_CUT * tuning["step"], "num_steps": num_steps}
        self.near_gaussian = self.kernel is None and suits_independence(context, population)
        x = self._probe_points()
        self.probes = x, heights(context, population, x)
        return "done"

    def _probe_points(self) -> Tensor:
        target, walkers = self.target, self.population.state.point[:, :, 0]
        points = [walkers if self.peaks is None else self.peaks]
        laws = [] if target.function is None else [self.hot]
        if target.region is not None and not (target.function is None and target.region.connected):
            laws.append(hot_target(target.but(region=None), walkers))  # the region may grow
        count = BATCH_PROBE_POINTS if target.batch else PROBE_POINTS
        for law in laws:
            found = exact_draws(self.context, law.but(function=None), count, 4 * count)
            points.append(found.spread(found.least))
        return torch.cat(points, 1)[:, None]


def imprecision(context: Context, population: Population) -> list[Doubt]:
    """A doubt if rounding distorts the target where the walkers now are."""
    dtype = population.target.beta.dtype
    remedy = "Use dtype=torch.float64." if dtype == torch.float32 else "Compute log_prob in float64, or rescale it."
    message = f"The precision is too coarse for this target in {dtype}: rounding distorts it. {remedy}"
    noise = rounding_noise(context, population.target, population.state.point)
    return verdict.doubts((noise > DISTORTING_NOISE, message))


def heights(context: Context, population: Population, x: Tensor) -> Tensor:
    """The energies of points ``(problems, 1, k, *shape)`` above the walkers' mean; infinite where there is no mass."""
    state = population.state
    context.count(x.shape[2])
    energies = population.target.plain().evaluate(x, state.point[:, :1, :1]).energy
    return (energies - state.energy.mean((1, 2), keepdim=True)).nan_to_num(math.inf, math.inf, math.inf)
