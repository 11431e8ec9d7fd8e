"""What one step of ``GeodesicAnnealing`` asks of a search: when to cool, to reheat, and to refine."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.schedules import Fixed
from torchgeowalk.search import Objective, Recombination, Tempering
from torchgeowalk.search.base import deviation

#: The first steps of successive searches, relative to the usual one.
REHEATS = (1.0, 1.0, 0.3, 3.0)
#: The share of ``total_steps`` at the end in which steps must shrink, and no new search starts.
ENDING = 0.3
#: A search is given up when it trails the best point by this many deviations of its own values.
HOPE = 30.0


class Outcome(NamedTuple):
    #: Plain tensors and numbers, for the next stage.
    memory: dict[str, Any]
    phase: str
    values: Tensor
    temperature: Tensor | float
    step: Tensor
    acceptance: Tensor


@dataclass
class Stage:
    """The search starts from ``objective.home``, the best point so far, and ``objective`` records any better one."""

    objective: Objective
    walkers: int
    #: Multiplies each coordinate of a step. In these units, a step of ``reach`` goes anywhere.
    scale: Tensor | float
    reach: float
    #: The loss of the best point so far, on this stage's data. It is known once anything has been scored.
    incumbent: float = math.nan

    @property
    def first_step(self) -> float:
        """A cloud can steer only so many directions. In more, a wide one drifts, and is slow to narrow."""
        return self.reach * min(1.0, math.sqrt(self.walkers / 2 / self.objective.manifold.dim))

    def temper(self, memory: dict[str, Any], schedule: Fixed, stage: int) -> Outcome:
        """Population annealing at the schedule's temperature. The walkers are scored again before they move."""
        objective, manifold, x = self.objective, self.objective.manifold, self.objective.home
        memory = dict(memory)
        if "spread" not in memory:
            steps = objective.random.normal(self.walkers, manifold.noise_size) * (self.reach * self.scale)
            values = objective(x.expand(self.walkers, -1), steps).values
            finite = values[values.isfinite()]
            memory["spread"] = (float(finite.max() - finite.min()) if len(finite) else 0.0) or 1.0
        if "search" in memory:
            search = Tempering(manifold, memory["search"])
        else:
            search = Tempering.start(manifold, x[None], self.walkers, self.first_step / 2)
        temperature = schedule.at(stage, manifold.dim, memory["spread"])
        for move in range(schedule.steps or 1):
            values = search.stage(objective, self.scale, temperature=temperature, rescore=move == 0)[1]
        return Outcome(memory | {"search": search.state}, "cooling", values, temperature, search.step, search.acceptance)

    def recombine(self, memory: dict[str, Any], progress: float) -> Outcome:
        """A stage of a cloud that cools by itself. ``progress`` is the share of ``total_steps`` that is done, or 0."""
        objective, manifold = self.objective, self.objective.manifold
        memory = {"restarts": 0, "next_step": self.first_step, "best_step": self.first_step} | memory
        fresh = "search" not in memory
        if fresh:
            search = Recombination.start(manifold, objective.home[None], self.walkers - 1, memory["next_step"])
        else:
            search = Recombination(manifold, memory["search"])
        ending, limit = min(max(progress - 1 + ENDING, 0) / ENDING, 1), None
        if ending:
            limit = memory.setdefault("ceiling", 3 * float(search.step)) * ((1 - ending) ** 3 + 1e-4)
        values = search.stage(objective, self.scale, limit)[1]
        lowest, spread, step, finished = torch.cat(
            [values.amin(-1), deviation(values), search.step, search.finished()]
        ).tolist()
        # Every comparison is between losses of this one stage, so the data may change from stage to stage.
        trailing = lowest - self.incumbent
        if trailing < 0:
            memory["best_step"] = step
        if lowest < math.inf:
            memory |= {"search": search.state, "next_step": step}
        refining = memory.get("refining", False)
        hopeless = trailing > (HOPE * spread if ending < 0.4 else 3 * spread) and (spread > 0 or ending > 0)
        if lowest == math.inf:
            if self.incumbent < math.inf:  # the cloud has left the region, or where the loss is defined
                memory = _restart(memory, step / 4)
        elif ending:
            if not refining and (hopeless or finished):
                memory = _restart(memory, memory["best_step"]) | {"refining": True, "ceiling": memory["ceiling"]}
        elif finished and fresh and spread == 0:  # a plateau: look further
            memory = _restart(memory, min(4 * step, 1e3 * self.reach))
        elif finished or hopeless:
            restarts = memory["restarts"] + 1
            memory = _restart(memory, self.first_step * REHEATS[restarts % len(REHEATS)]) | {"restarts": restarts}
        phase = "refining" if ending else "cooling"
        acceptance = (values < self.incumbent).to(values.dtype).mean()
        return Outcome(memory, phase, values, search.temperature, search.step, acceptance)


def _restart(memory: dict[str, Any], step: float) -> dict[str, Any]:
    return {key: value for key, value in memory.items() if key != "search"} | {"next_step": step}
