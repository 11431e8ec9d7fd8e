"""The kept draws of a warmed-up population, and the verdict on them."""

import math

import torch
from torch import Tensor

from torchgeowalk.engine import Engine
from torchgeowalk.engine.engine import FUSED
from torchgeowalk.engine.mixing import report
from torchgeowalk.sampling.diagnostics import Diagnosis, diagnose
from torchgeowalk.sampling.results import Samples
from torchgeowalk.sampling.warm_up import WarmUp
from torchgeowalk.target import Shaped


class Chains:
    """Runs frozen steps and keeps every ``thin``-th state, as ``(draws, walkers, *shape)``."""

    def __init__(self, engine: Engine, warm: WarmUp, walkers: int, thin: int) -> None:
        self.engine, self.warm, self.thin = engine, warm, thin
        population = self.population = warm.population
        _, islands, each = population.size
        # Islands are equal during warm-up. A count that they do not divide drops a last walker from some.
        index = torch.arange(islands * each, device=population.state.energy.device)
        kept = index[(index % each) * islands + index // each < walkers]
        self.island = kept // each
        population.state = population.state.map(lambda field: field.flatten(1, 2)[:, None, kept])
        self.clear()

    def clear(self) -> None:
        state = self.population.state
        self.points, self.energies = state.point[0, :0], state.energy[0, :0]
        self.accepted, self.divergent, self.steps = torch.zeros_like(state.energy), torch.zeros_like(state.energy), 0

    def __len__(self) -> int:
        return len(self.points)

    def work(self, draws: float) -> float:
        """What so many more draws would add to ``Engine.work``."""
        population = self.population
        steps = draws * self.thin * population.kernel.effort(population.tuning)
        return self.engine.compiler.estimate(steps, population.state.position.numel())

    def extend(self, draws: int, exact_thin: bool = False) -> None:
        engine, population = self.engine, self.population
        engine.compiler.expect(self.work(draws))
        if engine.compiler.active and self.thin > FUSED and not exact_thin:
            self.thin = FUSED * round(self.thin / FUSED)
        count = len(self)
        points, energies = _grown(self.points, draws), _grown(self.energies, draws)
        every = math.ceil(draws / 200)
        while count < len(points) and not (count and engine.out_of_time):
            info = engine.move(population, self.thin)
            points[count], energies[count] = population.state.point[0, 0], population.state.energy[0, 0]
            self.accepted += self.thin * info.acceptance
            if info.divergent is not None:
                self.divergent += info.divergent
            count, self.steps = count + 1, self.steps + self.thin
            if count % every == 0:
                engine.checked(population.target, population.state)
                report(engine, population, "sampling", info)
        engine.checked(population.target, population.state)
        self.points, self.energies = points[:count], energies[:count]

    def halve(self) -> None:
        """Keep every second draw, and go on at that spacing."""
        start = (len(self) - 1) % 2
        self.points, self.energies, self.thin = self.points[start::2], self.energies[start::2], 2 * self.thin

    def diagnose(self) -> Diagnosis:
        return diagnose(self.population.target.manifold, self.points, self.energies, self.island)

    @property
    def acceptance(self) -> float:
        return float(self.accepted.mean()) / self.steps

    def faults(self) -> list[str]:
        """What is wrong in a way that more draws would not mend."""
        faults = list(self.warm.doubts)
        frozen = (self.accepted < 0.01).float().mean().item()
        if self.acceptance < 2e-3 or (frozen > 0.02 and self.acceptance * self.steps > 20):
            faults.append(
                f"Walkers are stuck: {frozen:.0%} never moved, and {self.acceptance:.2%} of steps were accepted. "
                f"Leave the kernel and its step to be tuned."
            )
        if (rate := float(self.divergent.mean()) / self.steps) > 0.02:
            faults.append(
                f"{rate:.0%} of trajectories diverged, so the target has stiff places that walkers may be missing. "
                f"Reparametrise it, or compare with kernel=gw.kernels.Slice()."
            )
        return faults

    def shortfalls(self, diagnosis: Diagnosis) -> list[str]:
        """What is wrong in a way that a longer or larger run might mend."""
        if len(self.island) < 4:
            return ["With fewer than 4 walkers, convergence cannot be judged. Use more."]
        if diagnosis.drifting:
            return ["The draws are still drifting, so warm-up was too short for this target. Ask for more draws."]
        if diagnosis.rhat > (1.01 if diagnosis.islands_disagree else 1.05):
            return [
                f"Independent islands disagree (R-hat {diagnosis.rhat:.3f}): the target may have modes or pieces "
                f"that walkers do not cross. Use more walkers, or more draws."
            ]
        if not self.population.weighted and diagnosis.turnover < min(4, 0.4 * len(self)):
            return ["Walkers stay near their starts, whose weights are not known. Use more walkers, or more draws."]
        return []

    def result(self, diagnosis: Diagnosis, doubts: list[str]) -> Samples:
        population = self.population
        tuning = f"step {float(population.tuning['step']):.3g}"
        tuning += f", {population.tuning['leaps']} leaps" if "leaps" in population.tuning else ""
        tuning += ", shaped" if isinstance(population.target.motion, Shaped) else ""
        kernel = " + ".join([f"{type(population.kernel).__name__}({tuning})", *map(repr, population.crossings)])
        return Samples(
            self.points.transpose(0, 1).contiguous(),
            self.island,
            0 - self.energies.mT.contiguous(),
            diagnosis.ess,
            diagnosis.rhat,
            not doubts,
            self.engine.evaluations,
            kernel,
            self.acceptance,
            self.thin,
            population.target.manifold,
            tuple(doubts),
        )


def _grown(kept: Tensor, more: int) -> Tensor:
    grown = kept.new_empty(len(kept) + more, *kept.shape[1:])
    grown[: len(kept)] = kept
    return grown
