"""Batched quasi-Newton descent, which copes with kinks and never leaves the region."""

import math

import torch
from torch import Tensor

from torchgeowalk.engine import Engine
from torchgeowalk.functions import value_and_gradient
from torchgeowalk.search import curvature
from torchgeowalk.search.base import Bound, resolution
from torchgeowalk.search.curvature import dot
from torchgeowalk.search.objective import BatchObjective, Finished, Objective
from torchgeowalk.target import Target

#: Trials in a stage. Walkers retire between stages.
TRIALS = 6
#: Until this stage steps are long, and even a smooth objective looks kinked.
YOUTH = 6


class Descent:
    """BFGS in the frame of ``manifold.walk``, from each of the points ``(n, *shape)``. The first steps have ``length``.

    There is no line search, so walkers never wait for each other. A trial is taken if it is lower, and BFGS learns from
    it even if it is not: that is how it finds the ridge of a kink. With ``barrier``, the region's levels, which must be
    differentiable, add a logarithmic barrier that fades as the walker settles. With ``fixed``, walkers that are
    done go on with the rest, so that shapes never change.
    """

    def __init__(
        self, objective: Objective, x: Tensor, length: float, barrier: bool = False, fixed: bool = False
    ) -> None:
        self.objective, self.barrier, self.fixed, self.stages, self.finished = objective, barrier, fixed, 0, False
        manifold, region = objective.manifold, objective.region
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
        if barrier and region is not None:
            now["weight"] = 0.03 * length * steepness / math.sqrt(region.levels(x).shape[-1])
        n = manifold.noise_size
        self.inverse = (curvature.Dense if n <= curvature.DENSE else curvature.Limited)(length / steepness, n)

    def _score(self, x: Tensor, steps: Tensor | None) -> dict[str, Tensor]:
        x, f, g = self.objective(x, steps, gradient=True)
        region = self.objective.region
        assert g is not None
        found = {"x": x, "f": f.view(-1, 1, 1), "g": g.unsqueeze(1)}
        if self.barrier and region is not None:
            margin = torch.finfo(g.dtype).eps  # so that a start on the boundary has a finite value
            wall, slope, _ = value_and_gradient(lambda x: (-(margin - region.levels(x)).abs().log().sum(-1), ()), x)
            push = self.objective.manifold.components(x, slope).nan_to_num(0, 0, 0)
            found |= {"wall": wall.nan_to_num(0, 0, 0).view(-1, 1, 1), "push": push.unsqueeze(1)}
        return found

    def _merit(self, at: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """What is minimised, and its gradient."""
        if not self.barrier:
            return at["f"], at["g"]
        weight = self.now["weight"]
        return at["f"] + weight * at["wall"], torch.addcmul(at["g"], weight, at["push"])

    def _trial(self, watch: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the step's length, the fall that its slope promised, and with ``watch``, whether it met a kink."""
        now, manifold = self.now, self.objective.manifold
        f, g = self._merit(now)
        p = self.inverse.apply(g).nan_to_num_(0, 0, 0)
        full = torch.linalg.vector_norm(p, dim=-1, keepdim=True)
        t = torch.minimum(now["t"], now["radius"] / full)
        s = p * -t
        trial = self._score(now["x"], s.squeeze(1))
        new_f, new_g = self._merit(trial)
        y = new_g - g
        promise, bend = -dot(s, g), dot(s, y)
        lower, ratio = new_f < f, bend / promise
        # A higher trial teaches only if it overshot a minimum along the line, and did not run into a pole.
        teaches = (ratio > torch.where(lower, 0.1, 1.0)) & (ratio < 1e4) & (new_f < math.inf)
        self.inverse.learn(s, y, torch.where(teaches, bend, math.inf).reciprocal_())
        now["t"] = (t * torch.where(lower, 3.0, 0.3)).masked_fill_(teaches, 1)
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
        trials = [self._trial(self.stages >= YOUTH or index >= TRIALS - 3) for index in range(TRIALS)]
        self.stages += 1
        kinked = torch.stack([kinks for _, _, kinks in trials[-3:] if kinks is not None]).any(0).flatten()
        f, gained = now["f"].flatten(), (before - self._merit(now)[0]).flatten()
        length, promise = trials[-1][0].flatten(), trials[-1][1].flatten()
        floor = torch.finfo(f.dtype).eps * f.abs()
        now["idle"] = (now["idle"] + TRIALS).masked_fill_((gained > floor).view(-1, 1, 1), 0)
        settled = ~(length > resolution(manifold, now["x"]) / 4) | ~(promise + gained > floor)
        settled |= now["idle"].flatten() > 12 + 2 * min(manifold.dim, 100)
        # Progress along ridges comes in fits and starts, so there it is judged over a longer time.
        lately = (self.past[self.stages * 2 // 3][active] - f).abs()
        hope = torch.where(kinked, 6 * lately, (3 + self.stages) * gained) + promise
        if self.barrier:
            settled, hope = self._fade(settled, gained + promise, floor), hope + 10 * now["weight"].flatten()
        self.points[active], self.values[active], self.slack[active] = now["x"], f, hope.masked_fill(settled, 0)
        self.past.append(self.values)
        gap = f - (bar[active] if isinstance(bar, Tensor) else bar)
        done = settled | (gap > hope + tolerance) | ((hope < tolerance) & (f > record - tolerance)) | ~f.isfinite()
        if self.fixed:
            self.done = done = self.done | done
        self.finished = self.stages >= 60 + 6 * manifold.dim or bool(done.all())
        if not self.fixed:
            self.survivors = (~done).nonzero().squeeze(1)
            if len(self.survivors) < len(active):
                self.active, self.now = active[self.survivors], {key: part[self.survivors] for key, part in now.items()}

    def _fade(self, settled: Tensor, progress: Tensor, floor: Tensor) -> Tensor:
        """Weaken the barrier of walkers that are near its minimum. Returns which have settled for good."""
        now = self.now
        weight = now["weight"].flatten()
        # The barrier is spent once it is lost in the value's rounding, or holds the walker only a rounding from a wall.
        force = torch.linalg.vector_norm(now["g"], dim=(1, 2)) * resolution(self.objective.manifold, now["x"])
        fade = (settled | (progress < weight)) & (weight > torch.maximum(floor, force) / 4) & (weight > 1e-30)
        now["weight"] = torch.where(fade, 0.2 * weight, weight).view(-1, 1, 1)
        now["t"], now["idle"] = (now[key].masked_fill(fade.view(-1, 1, 1), to) for key, to in (("t", 1), ("idle", 0)))
        return settled & ~fade


def descend(engine: Engine, target: Target, x: Tensor, max_iterations: int) -> tuple[Tensor, Tensor]:
    """The local minima of ``State.energy`` below ``x (problems, islands, walkers, *shape)``, and their energies.

    Every start must be inside the region. Each walker takes about ``max_iterations`` evaluations at most, and stops
    at a wall rather than slide along it.
    """
    starts, batch = x.flatten(0, 2), target.batch is not None
    objective = BatchObjective(engine, target, x[:, 0, 0]) if batch else Objective(engine, target, starts[0])
    try:
        descent = Descent(objective, starts, length=0.3, fixed=batch)
    except Finished:
        return x, engine.evaluate(target.plain(), x).energy
    try:
        while not descent.finished and descent.stages * TRIALS < max_iterations:
            descent.stage()
    except Finished:
        pass  # out of time: the caller sees that on the engine
    return descent.points.reshape(x.shape), descent.values.view(x.shape[:3])
