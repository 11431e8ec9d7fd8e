"""What one step of ``GeodesicAnnealing`` asks of the searches: when to cool, to reheat, and to refine."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.schedules import Fixed
from torchgeowalk.search import Objective, Recombination, Tempering

#: Successive clouds start this far from the best point, and with this step, both as multiples of the usual step.
#: A better minimum often lies near a good one, where a narrow cloud finds it and a wide one falls back.
REHEATS = ((0.0, 1.0), (0.0, 4.0), (1.5, 0.3))
#: On a compact manifold, a cloud at the best point gains less than a fresh start, which is this far away.
FAR = 8.0
#: The largest share of ``total_steps`` at the end in which steps must shrink, and nothing is reheated.
ENDING = 0.3
#: A cloud is given up when it trails the best point by this many times what it can still expect to fall.
HOPE = 4.0
#: A narrow cloud has settled when it can expect to fall by no more than this many roundings.
ROUNDING = 50

#: Plain tensors and numbers, which pass from stage to stage.
Memory = dict[str, Any]


class Outcome(NamedTuple):
    memory: Memory
    phase: str
    values: Tensor
    temperature: float
    step: float
    #: Which walkers' moves were taken, or for a cloud, beat the best point. Only a log asks.
    accepted: Callable[[], Tensor]


class _Status(NamedTuple):
    """Of a cloud after a stage."""

    lowest: float
    step: float
    temperature: float
    finished: bool
    rounding: float


def default_population(manifold: Manifold) -> tuple[int, int]:
    """How many walkers, and in how many clouds. Where clouds can start anywhere, several find more than one large."""
    dim = manifold.dim
    clouds = min(1 + dim // 6, 4, 192 // (12 + dim)) if manifold.compact else 1
    return (1 + clouds * (12 + dim), clouds) if clouds > 1 else (min(16 + 4 * dim, 128), 1)


@dataclass
class Stage:
    """``objective.home`` is the best point so far, and ``objective`` records any better one."""

    objective: Objective
    walkers: int
    clouds: int
    #: Multiplies each coordinate of a step. In these units, ``reach`` is the usual step in few dimensions.
    scale: Tensor | float
    reach: float
    #: The objective's function sets these: the loss of the best point so far on this stage's data, and its last losses.
    incumbent: float = math.nan
    latest: Tensor = field(init=False)

    @property
    def usual_step(self) -> float:
        """A cloud can steer only so many directions. In more, a wide one drifts, and is slow to narrow."""
        return self.reach * min(1.0, math.sqrt(self.walkers / self.clouds / 2 / self.objective.manifold.dim))

    def temper(self, memory: Memory, schedule: Fixed, stage: int) -> Outcome:
        """Population annealing at the schedule's temperature. The walkers are scored again before they move."""
        objective, manifold, x = self.objective, self.objective.manifold, self.objective.home
        if "search" in memory:
            search, spread = Tempering(manifold, memory["search"]), memory["spread"]
        else:
            search, spread = Tempering.start(manifold, x[None], self.walkers, self.usual_step), self._range()
        temperature = schedule.at(stage, manifold.dim, spread)
        for move in range(schedule.steps or 1):
            values = search.stage(objective, self.scale, temperature=temperature, rescore=move == 0)[1]
        memory = {"search": search.state, "spread": spread}
        return Outcome(memory, "cooling", values, temperature, float(search.step), lambda: values == self.latest)

    def _range(self) -> float:
        objective = self.objective
        steps = objective.random.normal(self.walkers, objective.manifold.noise_size) * (self.reach * self.scale)
        values = objective(objective.home.expand(self.walkers, -1), 2 * steps).values
        finite = values[values.isfinite()]
        return (float(finite.max() - finite.min()) if len(finite) else 0.0) or 1.0

    def recombine(self, memory: Memory, left: float, total: float) -> Outcome:
        """A stage of clouds that cool by themselves, with ``left`` of ``total`` steps to come. Both may be infinite."""
        manifold = self.objective.manifold
        memory = {"best_step": self.usual_step} | memory
        if len(memory.get("clouds", ())) != self.clouds:
            memory["owner"] = 0
            memory["clouds"] = [_fresh(index, memory["best_step"], FAR * bool(index)) for index in range(self.clouds)]
        ending = 1 - min(max(left, 0) / min(ENDING * total, 30 + manifold.dim), 1)
        clouds, statuses, losses = [], [], []
        for index, cloud in enumerate(memory["clouds"]):
            search = self._search(cloud)
            # Too wide a cloud on a compact manifold sees no trend, and so would never narrow by itself.
            limit = max(cloud["start"], self.usual_step / 2) if manifold.compact else None
            if ending:
                cloud = {"ceiling": 3 * float(search.step)} | cloud
                limit = min(cloud["ceiling"] * ((1 - ending) ** 3 + 1e-4), limit or math.inf)
            record = self.objective.value
            values = search.stage(self.objective, self.scale, limit)[1]
            # Asking whether a search has finished takes many small operations, and can wait a few stages.
            finished = cloud["age"] % 4 == 0 and bool(search.finished())
            lowest, step, temperature = torch.cat([values.amin(-1), search.step, search.temperature]).tolist()
            status = _Status(lowest, step, temperature, finished, torch.finfo(values.dtype).eps * abs(lowest))
            cloud = cloud | {"search": search.state, "age": cloud["age"] + 1}
            if lowest < min(record, self.incumbent):
                memory |= {"best_step": step, "owner": index}
            owns = memory["owner"] == index
            clouds.append(self._next(cloud, status, owns, ending, memory["best_step"]))
            if owns and clouds[-1]["count"] != cloud["count"]:
                memory["owner"] = None
            statuses.append(status)
            losses.append(values)
        leader, values = min(statuses), torch.cat(losses)
        memory, phase = memory | {"clouds": clouds}, "refining" if ending else "cooling"
        return Outcome(memory, phase, values, leader.temperature, leader.step, lambda: values < self.incumbent)

    def _search(self, cloud: Memory) -> Recombination:
        objective, manifold, x = self.objective, self.objective.manifold, self.objective.home[None]
        if "search" in cloud:
            return Recombination(manifold, cloud["search"])
        if cloud["hop"]:  # or the longest of some shorter hops that stays in the region
            lengths = cloud["hop"] * self.usual_step * 0.5 ** torch.arange(8, dtype=x.dtype, device=x.device)
            steps = objective.random.normal(8, manifold.noise_size) * lengths.unsqueeze(-1) * self.scale
            ends = torch.cat([manifold.walk(x.expand(8, -1), steps)[0], x])
            x = ends[objective.target.inside(ends).int().argmax()][None]
        return Recombination.start(manifold, x, (self.walkers - 1) // self.clouds, cloud["start"])

    def _next(self, cloud: Memory, status: _Status, owns: bool, ending: float, best_step: float) -> Memory:
        """Go on, or start again. The cloud that ``owns`` the best point, by having found it, must refine it first.

        Only this stage's losses are compared, so the data may change between stages.
        """
        lowest, step, temperature, finished, rounding = status
        manifold, count = self.objective.manifold, cloud["count"]
        if lowest == math.inf:  # the cloud has left the region, or where the loss is defined
            return _fresh(count, step / 4) if self.incumbent < math.inf else cloud
        narrow, trailing = step < self.usual_step / 30, lowest - self.incumbent
        # In a quadratic well, a cloud's mean value lies this far above the bottom.
        heat = temperature * manifold.dim / 2
        hopeless = step < cloud["start"] / 2 and trailing > HOPE * heat > 0
        settled = finished or (narrow and heat < ROUNDING * rounding)
        behind = hopeless or (ending > 0 and settled) or (ending > 0.3 and trailing > heat / 2)
        if behind and (owns or ending) and not cloud.get("refines"):
            return _fresh(count, best_step) | {"refines": True}
        if ending:
            return cloud
        if finished and heat == 0 and cloud["age"] == 1 and not manifold.compact:  # a plateau: look further
            return _fresh(count, min(4 * step, 1e3 * self.reach))
        if settled or (not owns and (hopeless or narrow)):
            hop, width = REHEATS[(count + 1) % len(REHEATS)]
            if manifold.compact and not hop:
                hop, width = FAR, 1.0
            return _fresh(count + 1, self.usual_step * width, hop)
        return cloud


def _fresh(count: int, step: float, hop: float = 0.0) -> Memory:
    return {"count": count, "start": step, "hop": hop, "age": 0}
