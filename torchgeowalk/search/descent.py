"""Batched quasi-Newton descent, which copes with kinks and never leaves the region."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import dot
from torchgeowalk.search import curvature
from torchgeowalk.search._shim import Engine
from torchgeowalk.search.base import Bound, resolution
from torchgeowalk.search.objective import BatchObjective, Finished, Objective
from torchgeowalk.target import Target

#: Trials in a stage. Walkers retire between stages.
TRIALS = 6
#: Until this stage steps are long, and even a smooth objective looks kinked.
YOUTH = 6


class Descent:
    """BFGS in the frame of ``manifold.walk``, from each of the points ``(n, *shape)``. The first steps have ``length``.

    There is no line search, so walkers never wait for each other. A trial is taken if it is lower, and BFGS learns from
    it even if it is not: that is how it finds the ridge of a kink. It stops at a wall; see ``BarrierDescent``. With
    ``fixed``, walkers that are done go on with the rest, so that shapes never change.
    """

    def __init__(self, objective: Objective, x: Tensor, length: float, fixed: bool = False) -> None:
        self.objective, self.fixed, self.stages, self.finished = objective, fixed, 0, False
        manifold = objective.manifold
        self.longest = manifold.longest_step * math.sqrt(manifold.dim) / 2
        #: For each walker that is still active: its point ``x``, value ``f``, gradient ``g``, and the factor ``t``
        #: and trust ``radius`` that limit its next step.
        self.now = now = self._score(x, None)
        self.active = self.survivors = torch.arange(len(x), device=x.device)
        self.done = torch.zeros_like(self.active, dtype=torch.bool)
        #: For every walker: its point, its value, and how much further it might fall.
        self.points, self.values = x.clone(), now["f"].flatten().clone()
        self.slack = torch.full_like(self.values, math.inf)
        self.past = [self.values.clone()]
        steepness = torch.linalg.vector_norm(now["g"], dim=-1, keepdim=True).clamp_min(1e-30)
        now["t"], now["idle"] = torch.ones_like(steepness), torch.zeros_like(steepness)
        now["radius"] = torch.full_like(steepness, 2 * length)
        n = manifold.noise_size
        self.inverse = (curvature.Dense if n <= curvature.DENSE else curvature.Limited)(length / steepness, n)

    def _score(self, x: Tensor, steps: Tensor | None) -> dict[str, Tensor]:
        x, f, g = self.objective(x, steps, gradient=True)
        assert g is not None
        return {"x": x, "f": f.view(-1, 1, 1), "g": g.unsqueeze(1)}

    def _merit(self, at: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """What is minimised, and its gradient."""
        return at["f"], at["g"]

    def _direction(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """The Newton step, uphill, and the most of it to take."""
        return self.inverse.apply(g).nan_to_num_(0, 0, 0), self.now["t"]

    def _learn(self, trial: dict[str, Tensor], s: Tensor, y: Tensor, t: Tensor, ratio: Tensor, lower: Tensor) -> Tensor:
        """From a trial whose slope changed by ``ratio`` times what it was. Returns the next factor ``t``."""
        # A higher trial teaches only if it overshot a minimum along the line, and did not run into a pole.
        teaches = (ratio > torch.where(lower, 0.1, 1.0)) & (ratio < 1e4) & (trial["f"] < math.inf)
        self.inverse.learn(s, y, torch.where(teaches, dot(s, y), math.inf).reciprocal_())
        return (t * torch.where(lower, 3.0, 0.3)).masked_fill_(teaches, 1)

    def _review(self, settled: Tensor, hope: Tensor, progress: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
        """The last word, after a stage, on which walkers have settled and how far each might still fall."""
        return settled, hope

    def _trial(self, watch: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the step's length, the fall that its slope promised, and with ``watch``, whether it met a kink."""
        now, manifold = self.now, self.objective.manifold
        f, g = self._merit(now)
        p, t = self._direction(g)
        full = torch.linalg.vector_norm(p, dim=-1, keepdim=True)
        t = torch.minimum(t, now["radius"] / full)
        s = p * -t
        trial = self._score(now["x"], s.squeeze(1))
        new_f, new_g = self._merit(trial)
        y = new_g - g
        promise = -dot(s, g)
        lower, ratio = new_f < f, dot(s, y) / promise
        now["t"] = self._learn(trial, s, y, t, ratio, lower)
        radius, length = now["radius"], t * full
        shrunk = torch.where(2 * length > radius, 0.7 * radius, radius)
        now["radius"] = torch.where(lower, torch.maximum(radius, 2 * length), shrunk).clamp_max_(self.longest)
        now["x"] = torch.where(manifold.per_point(lower.view(-1)), trial.pop("x"), now["x"])
        for name, new in trial.items():
            now[name] = torch.where(lower, new, now[name])
        if not watch:
            return length, promise, None
        # On a smooth objective, the mean of the two slopes gives the change of value.
        kinked = ((new_f - f) / promise + 1 - ratio / 2).abs() > 0.05 * ratio.abs() + 0.01
        if self.stages >= YOUTH:
            self.inverse.forget(kinked, 2 / max(manifold.dim, 8))
        return length, promise, kinked

    def stage(self, bar: Bound = math.inf, record: Bound = math.inf, tolerance: Bound = 0.0) -> None:
        """Make some trials, then retire the walkers that have settled, or cannot hope to get below ``bar``.

        ``bar`` is a number or one for each walker. A walker that beats ``record`` by more than ``tolerance`` goes on
        to the precision of the dtype. The others stop when they have less than ``tolerance`` to gain.
        """
        now, active, manifold = self.now, self.active, self.objective.manifold
        # A checkpoint may hold the tensors of the last stage, so this one edits copies.
        self.inverse.keep(self.survivors)
        self.points, self.values, self.slack = self.points.clone(), self.values.clone(), self.slack.clone()
        before = self._merit(now)[0]
        trials = [self._trial(self.stages >= YOUTH) for _ in range(TRIALS - 3)]
        # In so few dimensions, three trials learn the whole curvature, so they show the pace.
        midway = self._merit(now)[0] if manifold.dim <= 4 else before
        trials += [self._trial(True) for _ in range(3)]
        self.stages += 1
        kinked = torch.stack([kinks for _, _, kinks in trials[-3:] if kinks is not None]).any(0).flatten()
        f, after = now["f"].flatten(), self._merit(now)[0]
        gained, pace = (before - after).flatten(), (midway - after).flatten()
        length, promise = trials[-1][0].flatten(), trials[-1][1].flatten()
        floor = torch.finfo(f.dtype).eps * f.abs()
        now["idle"] = (now["idle"] + TRIALS).masked_fill_((gained > floor).view(-1, 1, 1), 0)
        settled = ~(length > resolution(manifold, now["x"]) / 4) | ~(promise + gained > floor)
        settled |= now["idle"].flatten() > 12 + 2 * min(manifold.dim, 100)
        # Progress along ridges comes in fits and starts, so there it is judged over a longer time.
        lately = (self.past[self.stages * 2 // 3][active] - f).abs()
        hope = torch.where(kinked, 6 * lately, (3 + self.stages) * pace) + promise
        settled, hope = self._review(settled, hope, gained + promise, floor)
        self.points[active], self.values[active], self.slack[active] = now["x"], f, hope.masked_fill(settled, 0)
        self.past.append(self.values)
        gap = f - (bar[active] if isinstance(bar, Tensor) else bar)
        # In many dimensions a walker often lingers at a saddle, and then falls much further than its pace suggested.
        beaten = gap > hope * min(10, 1 + manifold.dim / 10) + tolerance
        if isinstance(bar, Tensor):
            beaten |= f - record > 100 * hope + tolerance  # its last digits would decide nothing
        done = settled | beaten | ((hope < tolerance) & (f > record - tolerance)) | ~f.isfinite()
        if self.fixed:
            self.done = done = self.done | done
        self.finished = self.stages >= 60 + 6 * manifold.dim or bool(done.all())
        if not self.fixed:
            self.survivors = (~done).nonzero().squeeze(1)
            if len(self.survivors) < len(active):
                self.active, self.now = active[self.survivors], {key: part[self.survivors] for key, part in now.items()}


def descend(
    engine: Engine, target: Target, x: Tensor, max_iterations: int, tolerance: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The local minima of ``State.energy`` below ``x (problems, islands, walkers, *shape)``, and their energies.

    Every start must be inside the region. Each walker takes about ``max_iterations`` evaluations at most, stops when it
    has less than ``tolerance`` to gain, and stops at a wall rather than slide along it.
    """
    starts, batch = x.flatten(0, 2), target.batch is not None
    objective = BatchObjective(engine, target, x[:, 0, 0]) if batch else Objective(engine, target, starts[0])
    try:
        descent = Descent(objective, starts, length=0.3, fixed=batch)
    except Finished:
        return x, engine.evaluate(target.plain(), x).energy
    try:
        while not descent.finished and descent.stages * TRIALS < max_iterations:
            descent.stage(record=-math.inf, tolerance=tolerance)
    except Finished:
        pass  # out of time: the caller sees that on the engine
    return descent.points.reshape(x.shape), descent.values.view(x.shape[:3])
