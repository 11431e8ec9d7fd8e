"""A Gaussian cloud in the tangent frame, which follows its best walkers and learns their shape.

This is matrix adaptation (Beyer and Sendhoff 2017) with negative weights: CMA-ES without a factorisation.
"""

import functools
import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.search.base import Bound, Search, deviation, resolution
from torchgeowalk.search.objective import Objective

#: With more coordinates than this, only their scales are learned.
DENSE = 160
#: Stages between looks at whether an island still improves.
REVIEW = 8


class _Rates(NamedTuple):
    #: By rank, ``(samples, 2)``: the weight in the new centre, and in the new shape.
    weights: Tensor
    #: The path's decay and gain, and its weights in the shape and in the size.
    decay: float
    gain: float
    stretch: float
    growth: float
    #: What the shape's weights add up to.
    total: float


@functools.lru_cache(64)
def _rates(samples: int, n: int, dense: bool, dtype: torch.dtype, device: torch.device) -> _Rates:
    raw = [math.log((samples + 1) / 2 / rank) for rank in range(1, samples + 1)]
    good, bad = sum(w for w in raw if w > 0), -sum(w for w in raw if w < 0)
    parents = good**2 / sum(w * w for w in raw if w > 0)
    forget = (parents + 2) / (n + parents + 5)
    faster = 1 if dense else (n + 2) / 3
    stretch = min(0.2, faster * 2 / ((n + 1.3) ** 2 + parents))
    # A large cloud could learn faster than this cap, but on a rugged objective it would learn the ruggedness.
    learn = min(0.1, faster * 2 * (parents - 1.75 + 1 / parents) / ((n + 2) ** 2 + parents))
    # A long sample with a negative weight must not turn the shape inside out.
    unlearn = min(learn, 0.5 * samples / (samples + n) if dense else 0.3)
    weights = [[w / good, 0.5 * learn * w / good] if w > 0 else [0, 0.5 * unlearn * w / bad] for w in raw]
    damping = 1 + forget + 2 * max(0, math.sqrt((parents - 1) / (n + 1)) - 1)
    # Mirrored samples partly cancel. This keeps the path's length unbiased when the ranks are random.
    gain = math.sqrt(parents / (1 - parents / samples) * forget * (2 - forget))
    total = 0.5 * (stretch + learn - unlearn)
    table = torch.tensor(weights, dtype=dtype, device=device)
    return _Rates(table, 1 - forget, gain, 0.5 * stretch, forget / damping, total)


class Recombination(Search):
    """Each stage scores an island's centre, as walker 0, and a fresh cloud of mirrored pairs around it."""

    @classmethod
    def start(cls, manifold: Manifold, x: Tensor, walkers: int, step: float | Tensor) -> Self:
        """Islands centred on ``x (islands, *shape)``, with at least 3 ``walkers``. ``step`` may be ``(islands,)``."""
        flat, n = manifold.flatten(x), manifold.noise_size
        zero = flat.new_zeros(len(x), 1, n)
        root = zero + (step[:, None, None] if isinstance(step, Tensor) else step)
        worst = flat.new_full((len(x),), math.inf)
        state = {"anchor": x, "shift": zero, "path": zero, "root": root[:, 0].diag_embed() if n <= DENSE else root}
        state |= {"values": worst[:, None], "level": worst, "idle": torch.zeros_like(worst)}
        return cls(manifold, {**state, "walkers": max(walkers, 3), "stages": 0})

    def stage(
        self, objective: Objective, scale: Tensor | float | None = None, limit: float | None = None
    ) -> tuple[Tensor, Tensor]:
        state, manifold = self.state, self.manifold
        anchor, root, walkers = state["anchor"], state["root"], state["walkers"]
        islands, n = root.shape[0], manifold.noise_size
        dense = n <= DENSE
        rates = _rates(walkers - 1, n, dense, root.dtype, root.device)
        if limit is None and state["stages"] % REVIEW == 0 and manifold.longest_step < math.inf:
            limit = manifold.longest_step
        if limit is not None:
            root = root * (limit / self.step.clamp_min(1e-36)).clamp_max(1)[:, None, None]

        # The centre is a step away from the last one, like the cloud, so that one call of walk serves both.
        z = objective.random.normal(islands, walkers // 2, n)
        z = torch.cat([z, -z if walkers % 2 else -z[:, 1:]], 1)
        offsets = torch.bmm(z, root) if dense else z * root
        steps = torch.cat([state["shift"], state["shift"] + offsets], 1)
        starts = anchor.expand(walkers, *manifold.shape) if islands == 1 else anchor.repeat_interleave(walkers, 0)
        points, values, _ = objective(starts, (steps if scale is None else steps * scale).view(-1, n))
        points, values = points.reshape(islands, walkers, *manifold.shape), values.view(islands, walkers)

        ranks = _ranks(objective, points[:, 1:], values[:, 1:])
        mean, shape = rates.weights[ranks].unsqueeze(1).unbind(-1)
        path = torch.baddbmm(state["path"], mean, z, beta=rates.decay, alpha=rates.gain)
        if dense:
            change = torch.baddbmm(torch.bmm(z.mT * shape, z), path.mT, path, alpha=rates.stretch)
            root = torch.baddbmm(root, change, root, beta=1 - rates.total)
        else:
            root = root * (torch.bmm(shape, z * z) + rates.stretch * path * path - rates.total).exp()
        length = torch.linalg.vector_norm(path, dim=-1, keepdim=True)
        root = root * length.mul_(rates.growth / math.sqrt(n - 0.4)).sub_(rates.growth).clamp_max_(0.7).exp_()

        changes = {"anchor": points[:, 0], "shift": torch.bmm(mean, offsets), "path": path, "root": root}
        self.state = state = {**state, **changes, "values": values, "stages": state["stages"] + 1}
        if state["stages"] % REVIEW == 0:
            level = values.median(-1)[0].to(root.dtype)
            state["idle"] = torch.where(level < state["level"], 0, state["idle"] + REVIEW)
            state["level"] = torch.minimum(level, state["level"])
        return points, values

    def run(self, objective: Objective, limit: float | None) -> tuple[Tensor, Tensor]:
        """``REVIEW`` stages. The limit is applied less often once the cloud has begun to shrink."""
        for index in range(REVIEW):
            check = not index or (self.stages < 4 * REVIEW and index % 2)
            scored = self.stage(objective, limit=limit if check else None)
        return scored

    def spent(self, lowest: Tensor, spread: Tensor, record: Bound, ended: Bound, tolerance: Bound) -> Tensor:
        """Which islands have finished, or are far above the ``record``, or only repeat a value that is known.

        ``lowest`` and ``spread`` describe each island's values, and ``ended`` is the least of a finished island.
        """
        follows = (lowest > ended - tolerance) | (lowest - 5 * spread > record)
        beaten = lowest - 50 * spread > record + tolerance
        # Once rounding or a plateau has made most values equal, ranks say nothing.
        ties = (self.state["values"].sort(-1)[0].diff(dim=-1) == 0).sum(-1)
        rounded = (ties > 0.6 * self.walkers) & (self.state["idle"] > 0)
        return self.finished() | rounded | ((spread > 0) & (beaten | (follows & (10 * spread < tolerance))))

    def resize(self, walkers: int) -> None:
        self.state = {**self.state, "walkers": max(walkers, 3)}

    @property
    def walkers(self) -> int:
        return self.state["walkers"]

    @property
    def step(self) -> Tensor:
        return torch.linalg.vector_norm(self.state["root"], dim=(1, 2)) / math.sqrt(self.manifold.noise_size)

    @property
    def temperature(self) -> Tensor:
        """That of the Gibbs law, in a quadratic well, whose values spread as the cloud's do."""
        return deviation(self.state["values"]) / math.sqrt(self.manifold.dim / 2)

    def finished(self) -> Tensor:
        state = self.state
        values, step = state["values"], self.step
        lowest = values.amin(-1)
        flat = values.amax(-1) - lowest <= 4 * torch.finfo(values.dtype).eps * lowest.abs()
        patience = 60 + 60 * self.manifold.dim / state["walkers"]
        moving = (step > resolution(self.manifold, state["anchor"]) / 2) & (step < math.inf)
        return flat | ~moving | (state["idle"] > patience)


def _ranks(objective: Objective, points: Tensor, values: Tensor) -> Tensor:
    """Walkers outside the region come last, the furthest out last of all."""
    region = objective.region
    if region is None or not region.has_levels:
        return values.argsort(-1).argsort(-1)
    order = region.levels(points).amax(-1).argsort(-1)
    return order.gather(-1, values.gather(-1, order).argsort(dim=-1, stable=True)).argsort(-1)
