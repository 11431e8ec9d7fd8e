"""The term that a moving boundary adds to the gradient of an integral.

If a wall ``level(x) = 0`` moves with the parameters, ``∇ ∫ f p`` gains ``∮ f p (-∇level) / |slope of level|`` over
the part of the wall that bounds the region (Reynolds' transport theorem). By the Cauchy-Crofton formula, random lines
meet a surface in proportion to its area, so that integral is an average over the places where lines through the draws
first leave the region. Only the wall that is met counts, and only its slope there, so neither the other walls nor the
shape of the level function matter. No weight has the angle of incidence in its denominator, so grazing lines are
harmless.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.gradients.attach import first_order
from torchgeowalk.gradients.lines import Lines
from torchgeowalk.gradients.trace import DETACHING, TO_PYTHON, Trace
from torchgeowalk.regions import Region
from torchgeowalk.regions.base import parts

# Times along a line, which ends at 1.
_TOLERANCE = 2**-15  # of an exit
_MARGINS = (2**-13, 2**-11, 2**-9, 2**-7)  # tried in turn, where rounding puts a point on the wrong side of a wall
_FIRST_STEP = 2**-7  # which gives the first secant
_STRIDES = (2**-2, 2**-4, 2**-6, 2**-8)  # the longest step of a search; finer ones are for regions with small holes
_DIFFERENCE = 2**-8  # the step of finite differences
_NEAR_ZERO = 0.1  # a level that could not reach 0 in this time jumps at the wall
_RIM = 2**-11  # the depth over which the density must be nearly constant at a wall

_SECANTS = 12  # steps of a search before it turns cautious
_SCAN = (1024, 64)  # lines, and points on each, that are searched for holes which the stride stepped over
_NODES = 4  # of the rule that averages the density along a line
_LINES_PER_DIMENSION = 2**14  # as each line sees less of the boundary in many dimensions
_LINES = (2**16, 2**19)  # the least and the most that are aimed for, if there are fewer draws
_MOST_ROUNDS = 16  # of lines through each draw; more say little that is new
_CHUNK = 2**15  # lines that are followed at once
_UNUSABLE = 2e-3  # the share of exits without a slope that is put down to rounding
_UNEVEN = 0.1  # the relative change of a slope or a density that shows it to have no limit at the wall

_NO_SLOPE = (
    "The region's level has no usable slope at a wall: it jumps there, is flat or turns NaN, or rounding hides it. "
    "Give gw.Sublevel a function that passes through its level continuously, state any fixed wall as a region of its "
    "own, joined with &, and use float64 for a region that is tiny beside its distance from the origin."
)
_SINGULAR = (
    "log_prob is singular at a wall that depends on tensors which require gradients, so the boundary's term has no "
    "limit. If that wall is fixed, state it as a region of its own, joined with &."
)


class NoDerivative(Exception):
    """Says why."""


class Flux(NamedTuple):
    """Points ``(problems, n, *shape)`` just inside the boundary, and zeros whose gradients sum to its ``∇ log Z``."""

    points: Tensor
    weights: Tensor


def fluxes(lines: Lines, q: Tensor, moving: list[Region], cliff: bool) -> list[Flux]:
    """From the positions ``q`` of draws. ``cliff`` says that ``log_prob`` may be ``-inf`` inside the region."""
    problems, draws = q.shape[:2]
    wanted = min(max(_LINES[0], _LINES_PER_DIMENSION * lines.manifold.dim), _LINES[1]) / math.sqrt(problems)
    rounds = min(_MOST_ROUNDS, math.ceil(wanted / draws))
    search, found = _Search(lines, cliff), []
    search.fit_stride(q[:, : math.ceil(_SCAN[0] / math.sqrt(problems))])
    met, unusable, density, change = q.new_zeros(4, problems)
    for chunk in q.split(math.ceil(_CHUNK / problems), 1):
        for exits in _exits(search, chunk, rounds):
            for part, walls, share in _walls_met(lines, exits.outer, moving):
                x, level, slope = _linearize(lines, part, walls, exits)
                weight = torch.where(slope > 0, exits.weight * share / (slope * rounds * draws), 0)
                rise = torch.where(weight > 0, first_order(level(x), "a region's boundary"), 0)
                found.append(Flux(exits.points, -weight * rise))
                counted = share * (exits.weight > 0)
                met, unusable = met + counted.sum(1), unusable + (counted * (slope == 0)).sum(1)
                density, change = density + (counted * exits.density).sum(1), change + (counted * exits.change).sum(1)
    if (unusable > _UNUSABLE * met).any():
        raise NoDerivative(_NO_SLOPE)
    if (change > _UNEVEN * density).any():
        raise NoDerivative(_SINGULAR)
    return found


class _Search:
    """Finds where lines first leave the region, by a safeguarded secant method on every level at once.

    A secant never passes the root of a concave level, and a convex level stays positive past its root, so the search
    steps over neither. An oracle is bisected.
    """

    def __init__(self, lines: Lines, cliff: bool) -> None:
        self.lines, self.cliff, self.stride = lines, cliff, _STRIDES[0]

    def _look(self, q: Tensor, home: Tensor) -> tuple[Tensor, Tensor]:
        """The levels, and whether each position has mass."""
        region, (x, energy) = self.lines.target.region, self.lines.lower(q)
        assert region is not None
        levels = region.levels(x)
        if self.cliff:
            return levels, self.lines.log_density(q, home).isfinite()
        inside = (levels.amax(-1) <= 0) & torch.as_tensor(energy, device=q.device).isfinite()
        return levels, inside & region.oracle(x) if region.has_oracle else inside

    @torch.no_grad()
    def __call__(self, q: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The times just before and just after each exit, or 1 and ``inf`` if the line has none."""
        inner, last_time = q.new_zeros(2, *q.shape[:2])
        outer, time = inner + math.inf, inner + min(_FIRST_STEP, self.stride)
        found, last = [inner.clone(), outer.clone()], self._look(q, q)[0]
        index = torch.arange(q.shape[1], device=q.device).expand_as(inner)
        for step in itertools.count():
            levels, inside = self._look(self.lines.glide(q, time.unsqueeze(-1) * z), q)
            inner, outer = torch.where(inside, time, inner), torch.where(inside, outer, time)
            found = [whole.scatter_(1, index, part) for whole, part in zip(found, (inner, outer), strict=True)]
            rate = (levels - last) / (time - last_time).unsqueeze(-1)
            root = time - torch.where(rate > 0, levels / rate, -math.inf).nan_to_num(-math.inf).amax(-1)
            guess = root + torch.where(inside, _TOLERANCE, -_TOLERANCE) / 3  # so as to land on the other side
            least = min(_TOLERANCE * 2.0 ** min(step - _SECANTS, _SECANTS * 2), self.stride)
            ahead = guess.clamp(inner + least, inner + self.stride).clamp_max(1)
            trusted = (inner < guess) & (guess < outer) & (step < _SECANTS or step % 2 == 1)
            following = torch.where(outer == math.inf, ahead, torch.where(trusted, guess, (inner + outer) / 2))
            unfinished = (outer - inner > _TOLERANCE) & (inner < 1)
            if not unfinished.any():
                break
            state = q, z, index, inner, outer, time, following, levels
            q, z, index, inner, outer, last_time, time, last = _select(unfinished, *state)
        return found[0], found[1]

    @torch.no_grad()
    def fit_stride(self, q: Tensor) -> None:
        """Shorten the stride for as long as that uncovers holes."""
        z, missed = self.lines.noise(q), math.inf
        home, along = q.repeat(1, _SCAN[1], 1), z.repeat(1, _SCAN[1], 1)
        fractions = self.lines.random.uniform(*home.shape[:2])
        for stride in _STRIDES:
            coarser, self.stride, before = self.stride, stride, missed
            times = self(q, z)[0].repeat(1, _SCAN[1]) * fractions
            scans = (part.split(math.ceil(_CHUNK / len(q)), 1) for part in (home, times.unsqueeze(-1) * along))
            missed = sum(int((~self._look(self.lines.glide(a, b), a)[1]).sum()) for a, b in zip(*scans, strict=True))
            if missed >= before:  # rounding, which no stride mends
                self.stride = coarser
            if missed >= before or missed <= 1:
                return


class _Exits(NamedTuple):
    """Lines that left the region. Where problems have unequal numbers of them, padding has no weight."""

    home: Tensor
    direction: Tensor
    #: The times just inside and outside the boundary, the positions then, and the point inside.
    before: Tensor
    after: Tensor
    inner: Tensor
    outer: Tensor
    points: Tensor
    weight: Tensor
    #: The density at the wall, and how much it changes just inside, against its mean along the line.
    density: Tensor
    change: Tensor


@torch.no_grad()
def _exits(search: _Search, q: Tensor, rounds: int) -> Iterator[_Exits]:
    """Both ends of one line through each draw, in each round. Between rounds the draws take a step of hit-and-run."""
    lines = search.lines
    for _ in range(rounds):
        z, here = lines.noise(q), lines.log_density(q, q)
        home, both = q.repeat(1, 2, 1), torch.cat([z, -z], 1)
        inner, outer = search(home, both)
        left = outer < math.inf
        ahead, behind = torch.where(left, (inner + outer) / 2, 1).chunk(2, 1)
        # The draws that would have found the same exit lie on the last `span` of the line before it.
        span = (ahead + behind).clamp_max(1).repeat(1, 2)
        if left.any():
            yield _weigh(lines, *_select(left, home, both, inner, outer, span, here.repeat(1, 2)))
        # A window placed at random about the draw makes the proposal symmetric.
        offset, place, threshold = lines.random.uniform(3, *q.shape[:2])
        time = torch.lerp(-behind.minimum(offset), ahead.minimum(1 - offset), place)
        proposal = lines.glide(q, time.unsqueeze(-1) * z)
        q = torch.where((lines.log_density(proposal, q) - here > threshold.log()).unsqueeze(-1), proposal, q)


def _weigh(lines: Lines, q: Tensor, z: Tensor, inner: Tensor, outer: Tensor, span: Tensor, here: Tensor) -> _Exits:
    """An exit's weight is the density there, over the integral of the density along the span."""

    def at(time: Tensor) -> Tensor:
        return lines.glide(q, time.unsqueeze(-1) * z)

    left = outer < math.inf
    before, after = inner * left, torch.where(left, outer + _TOLERANCE, 0)
    for margin in _MARGINS:
        early, late = (lines.admitted(at(time), q)[1].isfinite() for time in (before, after))
        if early.all() and not (late & left).any():
            break
        before = torch.where(early, before, (inner - margin).clamp_min(0))
        after = torch.where(late & left, outer + margin, after)
    edge = at(before)
    points, log_volume = lines.admitted(edge, q)
    density, change = torch.ones_like(span), torch.zeros_like(span)
    if lines.target.function is not None or log_volume.nan_to_num(0, 0, 0).any():
        # Evenly spaced nodes, of which the draw is one, make the reciprocal of their mean exactly unbiased.
        depths = [(inner + span * node / _NODES).remainder(span) for node in range(1, _NODES)]
        nodes = [here, *[lines.log_density(at(inner - depth), q) for depth in depths]]
        mean = torch.stack(nodes).logsumexp(0) - math.log(_NODES)
        density = (lines.log_density(edge, q) - mean).exp().to(span)
        deeper = (lines.log_density(at(inner - span.clamp_max(2 * _RIM) / 2), q) - mean).exp().to(span)
        change = (density - deeper).abs()
    # A standard normal velocity crosses a wall of unit slope at the mean speed sqrt(2 / π).
    weight = torch.where(left, density / (span * math.sqrt(2 / math.pi)), 0)
    return _Exits(q, z, before, after, edge, at(after), points, weight, density.clamp_min(1), change)


@torch.no_grad()
def _walls_met(lines: Lines, outer: Tensor, moving: list[Region]) -> list[tuple[Region, Tensor, Tensor]]:
    """For each moving part, which of its walls each line met, and their share of all that it met.

    Walls that coincide share equally, as they would in a central difference.
    """
    region, x = lines.target.region, lines.lower(outer)[0]
    assert region is not None
    levels = {part: part.levels(x) for part in parts(region) if part.has_levels}
    crossed = {part: (level > 0) & (level < math.inf) for part, level in levels.items()}
    others = ~region.oracle(x) if region.has_oracle else torch.zeros_like(outer[..., 0], dtype=torch.bool)
    # A level that is undefined beyond another wall is not what ends the region there.
    unexplained = ~(others | torch.cat(list(crossed.values()), -1).any(-1)).unsqueeze(-1)
    crossed = {part: walls | (unexplained & ~(levels[part] <= 0)) for part, walls in crossed.items()}
    count = (torch.cat(list(crossed.values()), -1).sum(-1) + others).clamp_min(1)
    return [(part, crossed[part], crossed[part].sum(-1).to(outer) / count) for part in moving]


@torch.no_grad()
def _linearize(lines: Lines, part: Region, walls: Tensor, exits: _Exits) -> tuple[Tensor, Function, Tensor]:
    """Points at which to differentiate the level of the walls met, that level, and its slope.

    The slope is sought outside first, where a hinge has one; then inside, for a level that is NaN outside; and then
    by finite differences, for a level that autograd cannot follow. It is 0 if there is none, and infinite at a jump
    whose place is fixed, such as the seam of an angle.
    """

    def level(x: Tensor) -> Tensor:
        return torch.where(walls, part.levels(x), 0).sum(-1)

    trace, wanted = Trace(), walls.any(-1) & (exits.weight > 0)
    trace.run(lambda: part.levels(exits.points[:, :1]))
    attempts: list[tuple[Callable[[Function, Tensor], tuple[Tensor, Tensor]], Tensor]] = []
    if not trace.operations & (DETACHING | TO_PYTHON):
        attempts += [(lines.slope, exits.outer), (lines.slope, exits.inner)]
    attempts.append((functools.partial(_differences, lines), exits.inner))
    chosen, slope = exits.home, torch.zeros_like(exits.weight)
    for method, q in attempts:
        value, gradient = method(level, q)
        size = _norm(gradient)
        usable = wanted & (slope == 0) & (size < math.inf) & (size > 0) & (value.abs() <= _NEAR_ZERO * size)
        chosen, slope = torch.where(usable.unsqueeze(-1), q, chosen), torch.where(usable, size, slope)
        if ((wanted & (slope == 0)).sum(1) <= _UNUSABLE / 2 * wanted.sum(1)).all():
            break
    else:
        if not trace.switches:
            slope = slope.masked_fill((slope == 0) & _at_switches(lines, level, exits), math.inf)
    return lines.lower(chosen)[0], level, slope


def _at_switches(lines: Lines, level: Function, exits: _Exits) -> Tensor:
    """Which lines would have stayed inside if no discontinuous operation on the position had changed its result."""
    home, inside = exits.home.detach().requires_grad_(), Trace()

    def level_at(time: Tensor) -> Tensor:
        return level(lines.lower(lines.glide(home, time.unsqueeze(-1) * exits.direction))[0])

    inside.run(lambda: level_at(exits.before))
    frozen = Trace(replay=inside.switches).run(lambda: level_at(exits.after))
    return (level(lines.lower(exits.outer)[0]) > 0) & ~(frozen > 0)


def _differences(lines: Lines, function: Function, q: Tensor) -> tuple[Tensor, Tensor]:
    """As ``Lines.slope``, by central differences; NaN at a kink or a jump, where the two sides disagree."""
    value, steps = function(lines.lower(q)[0]), _DIFFERENCE * torch.eye(lines.noise_size).to(q)

    def changes(steps: Tensor) -> Tensor:
        ends = [lines.glide(q, step.expand(*q.shape[:2], -1)) for step in steps]
        return torch.stack([function(lines.lower(end)[0]) - value for end in ends], -1) / _DIFFERENCE

    forward, backward = changes(steps), -changes(-steps)
    smooth = _norm(forward - backward) <= _UNEVEN * _norm(forward + backward)
    return value, torch.where(smooth.unsqueeze(-1), (forward + backward) / 2, math.nan)


def _norm(vectors: Tensor) -> Tensor:
    """Without squaring the entries, which may be as small as a level's values."""
    largest = vectors.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(vectors.dtype).tiny)
    return (vectors / largest).norm(dim=-1) * largest.squeeze(-1)


def _select(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The entries where ``mask (problems, n)`` holds, and as few others as keep the tensors rectangular."""
    index = (~mask).byte().argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
    rows = torch.arange(len(mask), device=mask.device).unsqueeze(-1)
    return [tensor[rows, index] for tensor in tensors]
