"""The default temperature, which is set by distances, and so needs no scale for the loss.

A run is divided into windows. The first is plain descent, and the distance that it covers is the size of a basin.
Then the points on compact manifolds get one random kick. If the second window undoes most of it, the loss confines them
in most directions: they are in a local minimum, and heat can help. If the kick stays, as it does in a network's many
flat directions, noise would only pile up there, and the run stays a descent.

Other parameters are heated only on request. A convex loss confines them too, and heat would take the steps and the
rate that its descent needs. Nor is a run of unknown length heated unasked, since it could end while hot.

Heat is an amplitude: the distance by which thermal motion would displace a point in its basin. It starts at a share
of the basin's size, as in Lindemann's criterion for melting, and falls linearly to zero. It is lowered sooner if a
window moves the points as far as the descent did, since nothing is gained above the melting point.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk import _compat
from torchgeowalk.manifolds.momentum import Momentum
from torchgeowalk.optim.members import Member, sampled
from torchgeowalk.optim.updates import Batch, largest_in_point
from torchgeowalk.randomness import Randomness

DEFAULT_STEPS = 200  # without total_steps, heat that is asked for is over before a short loop is likely to end
WINDOWS, SHORTEST_WINDOW = 20, 20  # descent and the kick take a tenth of a run; momentum needs 20 steps to turn
LONGEST_WINDOW = 200  # over longer times, even a network forgets a kick
HOT_SHARE = 0.8  # the rest of the run descends to the bottom of the last basin
LEAST_COLD = 100  # steps, in which the default momentum loses all but 3e-5 of its energy
AMPLITUDE, OPEN_AMPLITUDE = 0.32, 0.12  # of the descent's distance; less where points could escape to infinity
PACE, OPEN_PACE = 2.0, 0.5  # times the amplitude, added to lr: at a small lr, thermal motion would be too slow to mix
CONFINED = 0.65  # the share of the kick that may remain: networks mostly keep over 0.7, glasses and clusters under 0.5
HOT_BETAS = 0.9, 0.98  # the second moment must keep up with the temperature
NOISE_EVERY = 8  # normals cost four fused steps, and momentum smooths kicks over ten steps anyway


@dataclass(frozen=True)
class Timeline:
    """The length of a window, and the steps at which heat starts and ends, and whether the run's length is known."""

    window: int
    start: int
    end: int
    known: bool

    @classmethod
    def of(cls, total_steps: int | None) -> "Timeline":
        total = total_steps or DEFAULT_STEPS
        window = min(max(total // WINDOWS, SHORTEST_WINDOW), LONGEST_WINDOW)
        return cls(window, 2 * window, min(int(HOT_SHARE * total), total - LEAST_COLD), total_steps is not None)

    def level(self, step: int) -> float:
        """The amplitude, as a share of its first value."""
        return (self.end - step) / (self.end - self.start) if self.start <= step < self.end else 0.0


def amplitude_of(member: Member, level: float) -> float:
    """The temperature goes as its square, and in proportion to ``heat``."""
    return member.state["amplitude"] * level * math.sqrt(member.group["heat"])


def pace_of(member: Member, amplitude: float) -> float:
    """The rate that a heated parameter steps at."""
    return float(member.group["lr"]) + amplitude * (PACE if member.momentum.manifold.compact else OPEN_PACE)


class Noise:
    """One step's random numbers, on whichever devices they are needed."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.sources: dict[tuple[torch.dtype, torch.device], Randomness] = {}

    def normal(self, like: Tensor, *size: int) -> Tensor:
        kind = like.dtype.to_real(), like.device
        if kind not in self.sources:
            self.sources[kind] = Randomness(self.seed + len(self.sources), *kind)
        return self.sources[kind].normal(*size)

    def gaussian(self, momentum: Momentum, x: Tensor) -> Tensor:
        manifold = momentum.manifold
        return manifold.gaussian(x, self.normal(x, *x.shape[: x.ndim - manifold.ndim], manifold.noise_size))

    def direction(self, momentum: Momentum, x: Tensor) -> Tensor:
        """A tangent vector of unit length at each point."""
        v = self.gaussian(momentum, x)
        return v * momentum.square(x, v).clamp_min(torch.finfo(x.dtype).tiny).rsqrt()


def regulate(members: list[Member], step: int, timeline: Timeline, noise: Noise) -> None:
    """Measure at the end of a window, and set each parameter's ``amplitude``. It reads the device once."""
    members = [member for member in members if member.group["heat"] > 0 and not member.slot.parameter.is_meta]
    if step == timeline.window:
        _kick(members, timeline.known and _open_dim(members) < CONFINED * _dim(members), noise)
    elif step == timeline.start:
        _decide(members)
    else:
        for pool, (moved,) in _pooled((member, [member.displacement().square()]) for member in filter(_hot, members)):
            for member in pool:
                molten = member.state["distance"] * math.sqrt(member.group["heat"])
                if math.sqrt(moved) > molten:
                    member.state["amplitude"] *= max(molten / math.sqrt(moved), 0.5)


def _hot(member: Member) -> bool:
    return member.state["amplitude"] > 0


def _dim(members: Iterable[Member]) -> int:
    return sum(member.slot.manifold.dim for member in members)


def _open_dim(members: list[Member]) -> int:
    """The dimensions that are not tested, and count as if they had kept all of a kick."""
    return _dim(member for member in members if not member.momentum.manifold.compact)


def _pooled(rows: Iterable[tuple[Member, list[Tensor]]]) -> list[tuple[list[Member], list[float]]]:
    """The means of sampled values, over the parameters that have one group and one kind of point."""
    members, means = [], []
    for member, values in rows:
        members.append(member)
        means.append(torch.stack(values).mean(1))
    if not members:
        return []
    pools = defaultdict(list)
    for member, row in zip(members, torch.stack([mean.to(means[0]) for mean in means]).tolist(), strict=True):
        pools[member.slot.group, repr(member.momentum.manifold)].append((member, row))
    results = []
    for pool in pools.values():
        sizes = torch.tensor([member.slot.manifold.size for member, _ in pool], dtype=torch.float64, device="cpu")
        table = torch.tensor([row for _, row in pool], dtype=torch.float64, device="cpu")
        results.append(([member for member, _ in pool], (sizes @ table / sizes.sum()).tolist()))
    return results


def _direction(member: Member, noise: Noise) -> Tensor:
    """Of unit length at each point that has had a gradient. For a plain parameter, only its sampled entries."""
    momentum, squares, gradient = member.momentum, member.whole("exp_avg_sq"), member.slot.parameter.grad
    if member.slot.plain:
        return noise.direction(momentum, member.state["anchor"]) * (sampled(squares) > 0)
    live = largest_in_point(momentum, squares) > 0
    if gradient is not None and not gradient.is_sparse:  # the point may sit on a saddle
        live |= largest_in_point(momentum, member.slot.view(gradient).abs()) > 0
    return noise.direction(momentum, member.read()) * live


def _kick(members: list[Member], testing: bool, noise: Noise) -> None:
    """Measure the descent. Push points that are to be tested, and those that have not moved, as on a saddle."""
    members = [member for member in members if not member.slot.plain or member.group["heat"] > 1]

    def squares(member: Member) -> list[Tensor]:
        # A unit vector's entries turn the distance in coordinates into the manifold's.
        return [member.displacement().square(), sampled(_direction(member, noise)).square()]

    for pool, (moved, unit) in _pooled((member, squares(member)) for member in members):
        if not (0 < unit < math.inf and moved < math.inf):
            continue
        distance = math.sqrt(moved / unit)
        for member in pool:
            state, momentum, lr = member.state, member.momentum, float(member.group["lr"])
            amplitude = distance * (AMPLITUDE if momentum.manifold.compact else OPEN_AMPLITUDE)
            state.update(distance=math.sqrt(moved), amplitude=amplitude)
            tested = testing and momentum.manifold.compact
            if lr == 0 or member.slot.plain or not (tested or distance == 0):
                continue
            x, push = member.read(), _direction(member, noise)
            y = momentum.advance(x, momentum.stored(x, push), amplitude or lr)[0]
            member.write(torch.where(largest_in_point(momentum, push.abs()) > 0, y, x))
            state["kick"] = sampled(member.read()) - state["anchor"]


def _decide(members: list[Member]) -> None:
    """Keep the heat if the kick was undone. One decision serves all parameters, as a few in any network are stiff."""

    def products(member: Member) -> list[Tensor]:
        change, kick = member.displacement(), member.state["kick"]
        return [change * kick, kick.square(), (change * kick).square(), (kick != 0).to(kick.dtype)]

    total = remaining = float(_open_dim(members))
    members, variance = list(filter(_hot, members)), 0.0
    for pool, (along, square, spread, live) in _pooled((member, products(member)) for member in members):
        if square > 0:
            weight, count = live * _dim(pool), sum(len(member.state["kick"]) for member in pool)
            total += weight
            remaining += weight * along / square
            variance += (weight / square) ** 2 * max(spread - along**2, 0) / count
    confined = remaining + math.sqrt(variance) < CONFINED * total
    for member in members:
        state = member.state
        if not (confined and member.momentum.manifold.compact):  # only heat above the default is applied
            state["amplitude"] *= math.sqrt(max(1 - 1 / member.group["heat"], 0))
        if _hot(member):  # the first gradients can be far larger than any that follow
            state.update(step=0, exp_avg=state["exp_avg"].zero_(), exp_avg_sq=state["exp_avg_sq"].zero_())


def stir(batch: Batch, members: list[Member], amplitude: float, noise: Noise) -> None:
    """Add the noise of ``NOISE_EVERY`` steps to the averages.

    It is in proportion to the root of the second moment, which the step divides by. So each point diffuses by a
    variance of ``2 lr amplitude`` a step, unless its gradient has always been zero.
    """
    lr, beta1, beta2, *_, step = batch.rates
    if step == 1:
        return
    if batch.momentum.manifold.ndim:
        x = torch.stack(batch.points).to(batch.averages[0].dtype)
        directions = list(batch.momentum.stored(x, noise.direction(batch.momentum, x)).unbind())
    else:  # all ranks draw the whole of a sharded parameter's noise, so that its replicas stay equal
        directions = [
            member.slot.shard(noise.normal(m, *member.slot.manifold.shape))
            if member.local
            else noise.normal(m, *m.shape)
            for m, member in zip(batch.averages, members, strict=True)
        ]
    size = (1 - beta1) / beta1 * math.sqrt(2 * NOISE_EVERY * amplitude / lr / (1 - beta2 ** (step - 1)))
    _compat.foreach_addcmul_(batch.averages, _compat.foreach_sqrt(batch.squares), directions, size)
