"""The kept draws of a warmed-up population, and the verdict on them."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.engine import Engine
from torchgeowalk.engine.engine import FUSED
from torchgeowalk.engine.mixing import report
from torchgeowalk.runtime.memory import memory_of
from torchgeowalk.sampling.diagnostics import Diagnosis, diagnose
from torchgeowalk.sampling.warm_up import WarmUp
from torchgeowalk.verdict import Doubt, doubts


class Chains:
    """Runs frozen steps and keeps every ``thin``-th state, as ``(draws, problems, walkers, *shape)``."""

    def __init__(self, engine: Engine, warm: WarmUp, walkers: int, thin: int, exact_thin: bool, draws: int) -> None:
        self.engine, self.warm, self.thin, self.exact_thin = engine, warm, thin, exact_thin
        _, islands, each = warm.population.size
        # Islands are equal during warm-up. A count that they do not divide drops walkers from each in turn.
        index = torch.arange(islands * each, device=warm.population.state.energy.device)
        kept = index[(index % each) * islands + index // each < walkers]
        self.island = kept // each
        state = warm.population.state.map(lambda field: field.flatten(1, 2)[:, None, kept])
        self.population = replace(warm.population, state=state)
        self.restarts = 0
        self.clear()
        self.plan(draws)

    def clear(self) -> None:
        state = self.population.state
        self.count = self.steps = 0
        #: The steps taken and the least ESS, at each diagnosis.
        self.trail: dict[int, float] = {}
        self._points, self._energies = (field.transpose(0, 1)[:0] for field in (state.point, state.energy))
        self.accepted, self.divergent = torch.zeros_like(state.energy), torch.zeros_like(state.energy)

    @property
    def points(self) -> Tensor:
        return self._points[: self.count]

    @property
    def energies(self) -> Tensor:
        return self._energies[: self.count]

    def work(self, draws: float) -> float:
        """What so many more draws would add to ``Engine.work``."""
        population = self.population
        steps = draws * self.thin * population.kernel.effort(population.tuning)
        return self.engine.compiler.estimate(steps, population.state.position.numel())

    def plan(self, draws: int) -> None:
        """Make room for more draws: in host memory, if they would crowd the device."""
        engine = self.engine
        engine.compiler.expect(self.work(draws))
        if engine.compiler.active and self.thin > FUSED and not self.exact_thin:
            self.thin = FUSED * round(self.thin / FUSED)
        point = self.population.state.point
        size = (self.count + draws) * point.numel() * point.element_size()
        device = point.device if 6 * size < memory_of(point.device) else torch.device("cpu")
        self._points, self._energies = _grown(self.points, draws, device), _grown(self.energies, draws, device)

    def fill(self) -> None:
        engine, population = self.engine, self.population
        every = math.ceil(len(self._points) / 200)
        while self.count < len(self._points) and not (self.count and engine.out_of_time):
            info = engine.move(population, self.thin)
            self._points[self.count] = population.state.point[:, 0]
            self._energies[self.count] = population.state.energy[:, 0]
            self.accepted = self.accepted.add(info.acceptance, alpha=self.thin)
            if info.divergent is not None:
                self.divergent = self.divergent + info.divergent
            self.count, self.steps = self.count + 1, self.steps + self.thin
            if self.count % every == 0:
                engine.checked(population.target, population.state)
                report(engine, population, "sampling", info)
            engine.journal.mark("draws", self, always=self.count == len(self._points))
        engine.checked(population.target, population.state)

    def halve(self) -> None:
        """Keep every second draw, and go on at that spacing."""
        start = (self.count - 1) % 2
        self._points, self._energies = self.points[start::2], self.energies[start::2]
        self.count, self.thin = len(self._points), 2 * self.thin

    def latest(self) -> WarmUp:
        """The walkers as they are now, in their islands, if none was dropped."""
        size = self.warm.population.size[1:]
        if size.numel() > len(self.island):
            return self.warm
        state = self.population.state.map(lambda field: field[:, 0].unflatten(1, size))
        return replace(self.warm, population=replace(self.population, state=state))

    def diagnose(self) -> Diagnosis:
        manifold, heavy = self.population.target.manifold, self.population.has_heavy_tails
        diagnosis = diagnose(manifold, self.points, self.energies, self.island, heavy)
        self.trail = {**self.trail, self.steps: float(diagnosis.ess.min())}
        return diagnosis

    @property
    def stalled(self) -> bool:
        """Whether the ESS has stopped growing with the steps, as when part of a statistic is frozen in each walker."""
        return any(8 * steps <= self.steps and self.trail[self.steps] < 1.3 * ess for steps, ess in self.trail.items())

    @property
    def acceptance(self) -> Tensor:
        return self.accepted.mean((1, 2)) / self.steps

    def faults(self) -> list[Doubt]:
        """What is wrong in a way that more draws would not mend."""
        acceptance, frozen = self.acceptance, (self.accepted < 0.01).float().mean((1, 2))
        divergent = self.divergent.mean((1, 2)) / self.steps
        return self.warm.doubts + doubts(
            (
                (acceptance < 2e-3) | ((frozen > 0.02 + 2 / len(self.island)) & (acceptance * self.steps > 20)),
                f"Walkers are stuck: {frozen.max():.0%} never moved, and {acceptance.min():.2%} of steps were "
                f"accepted. If you fixed the step, leave it to be tuned. Otherwise the density may have a spike or "
                f"a pole, which other coordinates, such as a logarithm, would remove.",
            ),
            (
                divergent > 0.02,
                f"{divergent.max():.0%} of trajectories diverged, so the target has stiff places that walkers may "
                f"be missing. Reparametrise it, or compare with kernel=gw.kernels.Slice().",
            ),
        )

    def shortfalls(self, diagnosis: Diagnosis) -> list[Doubt]:
        """What is wrong in a way that a longer or larger run might mend."""
        return doubts(
            (len(self.island) < 4, "With fewer than 4 walkers, convergence cannot be judged. Use more."),
            (diagnosis.drifting, "The draws still drift, so warm-up was too short. Ask for more draws."),
            (
                diagnosis.rhat > torch.where(diagnosis.islands_disagree, 1.01, 1.05),
                f"Independent islands disagree (R-hat {diagnosis.rhat.max():.3f}): the target may have modes or "
                f"pieces that walkers do not cross. Use more walkers, or more draws.",
            ),
            (
                (diagnosis.turnover < min(4, max(1.5, 0.15 * self.count))) & (not self.population.weighted),
                "Walkers stay near their starts, whose weights are not known. If the space is in separate pieces, "
                "sample each in a region of its own. Otherwise use more walkers, or more draws.",
            ),
        )


def _grown(kept: Tensor, more: int, device: torch.device) -> Tensor:
    # In memory each walker's draws are together, as the result has them, which saves a copy of them all.
    grown = kept.new_zeros(*kept.shape[1:3], len(kept) + more, *kept.shape[3:], device=device).movedim(2, 0)
    grown[: len(kept)] = kept
    return grown
