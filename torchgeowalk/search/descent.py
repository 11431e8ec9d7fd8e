"""Batched quasi-Newton descent, which copes with kinks and never leaves the region."""

import math

import torch
from torch import Tensor

from torchgeowalk.engine import Engine
from torchgeowalk.functions import value_and_gradient
from torchgeowalk.search import curvature
from torchgeowalk.search.base import resolution
from torchgeowalk.search.curvature import dot
from torchgeowalk.search.objective import Finished, Objective
from torchgeowalk.target import Target

#: Trials in a stage. Walkers retire between stages.
TRIALS = 6


class Descent:
    """BFGS in the frame of ``manifold.walk``, from each of the points ``(n, *shape)``.

    Every walker makes one trial at a time, inside its own bracket, until it meets the weak Wolfe conditions. Those
    make a step cross a kink, so that BFGS learns the ridge (Lewis and Overton 2013). With ``barrier``, the region's
    levels, which must be differentiable, add a logarithmic barrier that fades as the walker settles.
    """

    def __init__(self, objective: Objective, x: Tensor, length: float, barrier: bool = False) -> None:
        self.objective, self.barrier, self.stages = objective, barrier, 0
        manifold = objective.manifold
        self.longest = manifold.longest_step * math.sqrt(manifold.dim) / 2
        f, g, wall, push = self._score(x, None)[1:]
        #: The lowest point of each walker, its value, and a bound on what it has lately gained in a stage.
        self.points, self.values, self.pace = x.clone(), f.flatten().clone(), torch.full_like(f.flatten(), math.inf)
        self.active = torch.arange(len(x), device=x.device)
        steepness = torch.linalg.vector_norm(g, dim=-1, keepdim=True).clamp_min(1e-30)
        n = manifold.noise_size
        self.inverse = (curvature.Dense if n <= curvature.DENSE else curvature.Limited)(length / steepness, n)
        self.now = {"x": x, "f": f, "g": g}
        if barrier and wall is not None and push is not None:
            assert objective.region is not None
            weight = 0.03 * length * steepness / math.sqrt(objective.region.levels(x[:1]).shape[-1])
            self.now |= {"wall": wall, "push": push, "weight": weight}
        self._aim()

    def _score(self, x: Tensor, steps: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        x, f, g = self.objective(x, steps, gradient=True)
        region = self.objective.region
        assert g is not None
        if not self.barrier or region is None:
            return x, f.view(-1, 1, 1), g.unsqueeze(1), None, None
        margin = torch.finfo(g.dtype).eps  # so that a start on the boundary has a finite value
        wall, slope, _ = value_and_gradient(lambda x: (-(margin - region.levels(x)).abs().log().sum(-1), ()), x)
        push = self.objective.manifold.components(x, slope.nan_to_num(0, 0, 0))
        return x, f.view(-1, 1, 1), g.unsqueeze(1), wall.nan_to_num(0, 0, 0).view(-1, 1, 1), push.unsqueeze(1)

    def _aim(self, fresh: Tensor | None = None) -> None:
        """Choose a direction, and open a new bracket for the ``fresh`` walkers, by default all."""
        now = self.now
        g = torch.addcmul(now["g"], now["weight"], now["push"]) if self.barrier else now["g"]
        p = self.inverse.apply(g).neg_().nan_to_num_(0, 0, 0)
        now["p"], now["slope"] = p, dot(g, p)
        t = (self.longest / torch.linalg.vector_norm(p, dim=-1, keepdim=True)).clamp_max_(1)
        if fresh is None:
            now["t"], now["low"], now["high"] = t, torch.zeros_like(t), torch.full_like(t, math.inf)
        else:
            now["t"] = torch.where(fresh, t, now["t"])
            now["low"], now["high"] = now["low"].masked_fill(fresh, 0), now["high"].masked_fill(fresh, math.inf)

    def _trial(self) -> None:
        now = self.now
        t, slope = now["t"], now["slope"]
        s = t * now["p"]
        x, f, g, wall, push = self._score(now["x"], s.squeeze(1))
        rise, y = (f - now["f"]).to(g.dtype), g - now["g"]
        if wall is not None and push is not None:
            rise, y = rise + now["weight"] * (wall - now["wall"]), y + now["weight"] * (push - now["push"])
        expected, bend = t * slope, dot(s, y)
        lower = rise < 1e-4 * expected
        # A step that is still steep is taken if a longer one has failed narrowly, as it does at a wall or a cliff.
        taken = lower & ((bend > -0.1 * expected) | (now["high"] < 1.1 * t) | (t > 1e3))
        self.inverse.learn(s, y, torch.where(taken & (bend > -1e-3 * expected), bend, math.inf).reciprocal_())
        now["x"] = torch.where(self.objective.manifold.per_point(taken.view(-1)), x, now["x"])
        for name, new in (("f", f), ("g", g), ("wall", wall), ("push", push)):
            if new is not None:
                now[name] = torch.where(taken, new, now[name])
        now["low"], now["high"] = low, high = torch.where(lower, t, now["low"]), torch.where(lower, now["high"], t)
        # The least of the parabola through what is known, where nothing shorter has been tried.
        shrink = (0.5 * expected / (expected - rise)).nan_to_num_(0).clamp_(0.2, 0.5)
        now["t"] = torch.where(low > 0, torch.minimum(4 * low, low.lerp(high.clamp_max(1e30), 0.5)), t * shrink)
        self._aim(taken)

    def stage(self, bar: Tensor | float = math.inf, record: float = math.inf, tolerance: float = 0.0) -> None:
        """Make some trials, then retire the walkers that have settled, or cannot hope to get below ``bar``.

        ``bar`` is a number or one for each walker. A walker that beats ``record`` by more than ``tolerance`` goes on
        to the precision of the dtype. The others stop when they have less than ``tolerance`` to gain.
        """
        now, active = self.now, self.active
        before = self._merit()
        for _ in range(TRIALS):
            self._trial()
        self.stages += 1
        f, gained = now["f"].flatten(), (before - self._merit()).nan_to_num(0, math.inf, 0)
        pace = torch.maximum(gained, 0.3 * self.pace[active].nan_to_num(posinf=0))
        floor = torch.finfo(f.dtype).eps * f.abs()
        length = torch.linalg.vector_norm(now["t"] * now["p"], dim=(1, 2))
        tight = now["high"].flatten() <= 1.001 * now["low"].flatten()
        promise = -(now["t"] * now["slope"]).flatten()
        settled = ~(length > resolution(self.objective.manifold, now["x"]) / 4) | tight | ~(promise + gained > floor)
        if self.barrier:
            weight = now["weight"].flatten()
            fade = (settled | (gained < weight)) & (weight > torch.maximum(floor, 1e-3 * floor.new_tensor(1e-30)))
            fade &= ~settled | (gained > 0) | (self.stages < 40)
            pace, settled = torch.maximum(pace, weight.to(pace)), settled & ~fade
            now["weight"] = torch.where(fade, 0.1 * weight, weight).view(-1, 1, 1)
            self._aim(fade.view(-1, 1, 1))
        self.points[active], self.values[active], self.pace[active] = now["x"], f, pace
        hope = pace * (4 + self.stages)
        gap = f - (bar[active] if isinstance(bar, Tensor) else bar)
        done = settled | (gap > hope + tolerance) | ((hope < tolerance) & (f > record - tolerance)) | ~f.isfinite()
        if done.any():
            index = (~done).nonzero().squeeze(1)
            self.active, self.now = active[index], {name: part[index] for name, part in now.items()}
            self.inverse.keep(index)

    def _merit(self) -> Tensor:
        now = self.now
        return (now["f"] + now["weight"] * now["wall"] if self.barrier else now["f"]).flatten()

    @property
    def slack(self) -> Tensor:
        """How much further each walker might fall."""
        return 4 * self.pace

    @property
    def finished(self) -> bool:
        return not len(self.active)


def descend(engine: Engine, target: Target, x: Tensor, max_iterations: int) -> tuple[Tensor, Tensor]:
    """The local minima of ``State.energy`` below ``x (1, islands, walkers, *shape)``, and their energies.

    Every start must be inside the region. Each walker takes about ``max_iterations`` evaluations at most, and stops
    at a wall rather than slide along it.
    """
    starts = x.flatten(0, 2)
    try:
        descent = Descent(Objective(engine, target, starts[0]), starts, length=0.3)
    except Finished:
        return x, engine.evaluate(target.plain(), x).energy
    try:
        while not descent.finished and descent.stages * TRIALS < max_iterations:
            descent.stage()
    except Finished:
        pass  # out of time: the caller sees that on the engine
    return descent.points.reshape(x.shape), descent.values.view(x.shape[:3])
