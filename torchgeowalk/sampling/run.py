"""A run of the sampler: warm up, then draw until the verdict is good."""

import contextlib
import math
from dataclasses import dataclass

import torch

from torchgeowalk import smc
from torchgeowalk.calls import FEWEST_WALKERS, Call
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.runtime.context import Stop
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.sampling.assembly import from_chains, from_exact_draws
from torchgeowalk.sampling.chains import FEWEST_DRAWS, Chains
from torchgeowalk.sampling.failures import check_failures
from torchgeowalk.sampling.results import Samples
from torchgeowalk.sampling.warm_start import warm_start
from torchgeowalk.sampling.warm_up import WarmingUp, WarmUp, imprecision
from torchgeowalk.smc import ISLANDS
from torchgeowalk.smc.adaptation import patience
from torchgeowalk.smc.initialization import COVARIANCE_WALKERS, any_points
from torchgeowalk.target import Target
from torchgeowalk.verdict import OUT_OF_TIME

DEFAULT_ESS, BATCH_ESS = 4000, 400  # means to 1.6% of a deviation; and the least for each problem of a large batch
WALKERS = 512, 1024, 8192  # enough to weigh modes, to fill the vector units, and the most that still gains
SAMPLES_PER_WALKER = 64  # beyond which a long run repays the warm-up of more walkers
CONVEX_SAMPLES = 4  # that each walker gives of the uniform law on a convex body, in the fewest draws
CACHED_NUMBERS = 2**18  # in a population that stays in the processor's cache
# Numbers that take as long to compute as the overhead of a step and of one call to torch, and that fill an accelerator.
STEP_NUMBERS, OPERATION_NUMBERS, DEVICE_STEP_NUMBERS = 2**20, 2**12, 2**28
TUNING_WALKERS = 128  # the fewest for a costly function: four in each island
BATCH_WALKERS = 2**16  # shared among the problems of a batch
MOST_GROWTH, MOST_WALKERS, MOST_NUMBERS = 32, 2**18, 2**23  # of a fresh attempt with more walkers


@dataclass(frozen=True)
class Request:
    kernel: Kernel | None = None
    ess: float | None = None
    draws: int | None = None
    thin: int | None = None
    #: From an earlier result that was given as ``init``, and whether that was of this very target.
    warm: WarmUp | None = None
    same_target: bool = False
    #: Whether to run walkers even where exact draws are cheap.
    walk: bool = False
    #: Whether ``ess`` is a wish of the caller's, which has another way if it is not met.
    optional: bool = False
    #: Begins the names of this run's phases, in a call that makes several.
    prefix: str = ""


def run(call: Call, request: Request) -> Samples:
    """This rank's draws. ``pool`` joins them with the other ranks'."""
    target, manifold, ranks = call.target, call.target.manifold, call.driver.ranks
    if manifold.cannot_sample:
        raise ValueError(f"{manifold} cannot be sampled exactly: {manifold.cannot_sample}. gw.anneal still works.")
    if target.function is None and target.region is None and manifold.log_volume == math.inf:
        raise ValueError(f"{manifold} has infinite volume, so no uniform law. Give a log_prob or a bounded region.")
    ess = request.ess and request.ess / ranks.size
    walkers = call.walkers or _default_walkers(target, ess)
    goal = ess or (DEFAULT_ESS if target.batch is None else min(DEFAULT_ESS, max(BATCH_ESS, 4 * walkers)))
    kept = ranks.size * target.problems * (walkers * request.draws if request.draws else 2 * goal)
    asked = f"walkers={walkers} with draws={request.draws}" if request.draws else f"ess={goal:g}"
    require_memory(asked, 2 * kept * (manifold.size + 1) * target.beta.dtype.itemsize, torch.device("cpu"))
    exact = None
    if request.kernel is None and target.function is None and not request.walk:
        with contextlib.suppress(Stop):
            exact = from_exact_draws(call, walkers, request.draws or math.ceil(goal / walkers))
    if all(ranks.gather(exact is not None)) and exact:
        return exact
    attempts = _Attempts(call, request, walkers, goal)
    try:
        chains = attempts.complete()
    except Stop:
        chains = attempts.salvage()
    doubts = chains.doubts()
    if chains.steps:  # the walkers may have filled a tail since warm-up judged the precision
        with call.driver.no_deadline():
            check_failures(call.driver, chains.population)
            doubts += imprecision(call.driver, chains.population)
    if not attempts.finished and (doubts or chains.count < (request.draws or FEWEST_DRAWS)):
        doubts.insert(0, OUT_OF_TIME)
    if more := max(ranks.gather(chains.count)) - chains.count:
        chains.extend(more)
        with contextlib.suppress(Stop):
            call.driver.complete(f"{request.prefix}evening out", chains)
    return from_chains(call, chains, doubts)


def _default_walkers(target: Target, ess: float | None) -> int:
    least, usual, most = WALKERS
    size = target.manifold.size
    wanted = min(max(usual, (ess or 0) / SAMPLES_PER_WALKER), most)
    if ess and target.function is None and target.region is not None and target.region.connected:
        wanted = min(wanted, max(COVARIANCE_WALKERS, ess / CONVEX_SAMPLES))  # there are no modes to weigh
    fitting = min(max(least, CACHED_NUMBERS / size), max(FEWEST_WALKERS, 4 * size, BATCH_WALKERS / target.problems))
    # Warm-up costs as many steps however many walkers take them, so they need only outweigh a call's overhead.
    numbers, _, operations = target.footprint
    room = STEP_NUMBERS + OPERATION_NUMBERS * operations if target.beta.is_cpu else DEVICE_STEP_NUMBERS
    repaying = max(room / max(numbers, 1), TUNING_WALKERS, 4 * size, (ess or 0) / SAMPLES_PER_WALKER)
    return 2 ** int(math.log2(min(wanted, fitting, repaying)))


class _Attempts:
    """Warm up and draw. Where walkers cannot cross between modes, only more of them can weigh those better."""

    def __init__(self, call: Call, request: Request, walkers: int, goal: float) -> None:
        self.call = call
        self.request = request
        self.walkers = walkers
        self.goal = goal
        self.warming: WarmingUp | None = None
        self.chains: list[Chains] = []
        self.finished = False

    def complete(self) -> Chains:
        call, request, driver = self.call, self.request, self.call.driver
        warm = request.warm
        if warm is not None and not request.same_target:
            warm = warm_start(driver, call.target, warm, request.kernel, call.walkers, self.goal)
        if warm is not None:
            self.walkers = call.walkers or warm.population.walkers
        while True:
            name = f"{request.prefix}{self.walkers}"
            if warm is None:
                # Tuning needs a crowd, even if only a few walkers go on to draw.
                each = max(2 if call.target.batch else 4, math.ceil(self.walkers / ISLANDS))
                self.warming = WarmingUp(driver, call.target, request.kernel, each, call.init, self.goal)
                warm = driver.complete(f"{name}/warm-up", self.warming).result()
            asked = request.ess is not None and not request.optional
            chains = Chains(driver, warm, self.walkers, self.goal, request.draws, request.thin, asked)
            self.chains = [*self.chains[-1:], chains]
            driver.complete(f"{name}/draws", chains)
            if not (larger := self._more_walkers(chains)):
                self.finished = True
                return chains
            self.walkers, warm = larger, None

    def _more_walkers(self, chains: Chains) -> int | None:
        target = self.call.target
        helps = chains.doubts() and chains.frozen and chains.population.weighted and not chains.faults()
        if not helps or self.call.walkers is not None or self.call.driver.evaluations > patience(target):
            return None
        growth = min(MOST_GROWTH, max(4, 2 * self.goal / float(chains.diagnosis.ess.min())))
        larger = ISLANDS * math.ceil(self.walkers / ISLANDS * growth)
        return larger if larger <= min(MOST_WALKERS, MOST_NUMBERS / (target.manifold.size * target.problems)) else None

    def salvage(self) -> Chains:
        """The best that a stopped run has: a fair number of draws, or any, or its walkers as they stand."""
        for least in (FEWEST_DRAWS, 1):
            for chains in reversed(self.chains):
                if chains.count >= least:
                    return chains
        driver, target = self.call.driver, self.call.target
        population = self.chains[-1].warm.population if self.chains else getattr(self.warming, "population", None)
        if population is None:
            with driver.no_deadline():
                x = any_points(driver, target, self.call.init).unsqueeze(2)
                population = smc.populate(driver, target, GeodesicWalk(), x)
        chains = Chains(driver, WarmUp(population, 1, []), self.walkers, self.goal, 1, 1, asked=False)
        chains.keep_walkers()
        return chains
