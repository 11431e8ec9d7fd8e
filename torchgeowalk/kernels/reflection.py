"""Free motion inside any region. It is reversible and preserves volume, so it may replace the drift of HMC."""

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.target import Target, spread_over

REFLECTION_COST = 0.15  # counted against the step, where turning back counts 1
#: Positions, velocities, the log Jacobian of the second step, and whether each walker is now inside.
_Bounced = tuple[Tensor, Tensor, Tensor | float, Tensor]


def reflect(target: Target, q: Tensor, v: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor | float, Tensor]:
    """Skilling's (2012) reflection: from a step's end outside, reflect off the level set there and step again.

    If that ends outside too, or there are no normals, the walker turns back. The last result is what tuning counts
    against the step: 1 for that, and a little for a reflection, since even a vast overshoot reflects back inside.
    """
    motion, region = target.motion, target.region
    assert region is not None
    y, w, log_jacobian = motion.flow(q, v, time)
    inside = direct = target.inside(motion.lower(y)[0])
    if region.has_levels:
        y, w, more, inside = _bounce_those_outside(target, y, w, time, direct)
        log_jacobian = log_jacobian + more
    if isinstance(log_jacobian, Tensor):
        log_jacobian = torch.where(inside, log_jacobian, 0)
    return (
        torch.where(spread_over(inside, y), y, q),
        torch.where(spread_over(inside, w), w, -v),
        log_jacobian,
        torch.where(inside, REFLECTION_COST * ~direct, 1),
    )


def _bounce_those_outside(target: Target, y: Tensor, w: Tensor, time: Tensor, inside: Tensor) -> _Bounced:
    """On a CPU, picking them out costs nothing, and usually spares most walkers a gradient and a second step."""
    if not y.is_cpu or torch.compiler.is_compiling() or len(y) > 1:
        return _bounce(target, y, w, time, inside)
    if inside.all():
        return y, w, 0.0, inside
    where = (~inside).nonzero(as_tuple=True)
    *parts, more, back = _bounce(target, *(part[where][None, None] for part in (y, w, time.expand_as(inside), inside)))
    y, w, inside = (old.index_put(where, new[0, 0]) for old, new in zip((y, w, inside), (*parts, back), strict=True))
    return y, w, more.new_zeros(inside.shape).index_put(where, more[0, 0]) if isinstance(more, Tensor) else more, inside


def _bounce(target: Target, y: Tensor, w: Tensor, time: Tensor, inside: Tensor) -> _Bounced:
    motion, region = target.motion, target.region
    assert region is not None
    slope = value_and_gradient(lambda p: region.levels(motion.lower(p)[0]).amax(-1), y)[1]
    normal = motion.force(y, slope)
    push = motion.sharp(normal)
    amount = (2 * motion.pair(y, normal, w) / motion.pair(y, normal, push)).nan_to_num(0, 0, 0)
    beyond, onward, more = motion.flow(y, w - spread_over(amount, w) * push.nan_to_num(0, 0, 0), time)
    y, w = torch.where(spread_over(inside, y), y, beyond), torch.where(spread_over(inside, w), w, onward)
    more = torch.where(inside, 0, more) if isinstance(more, Tensor) else more
    return y, w, more, inside | target.inside(motion.lower(beyond)[0])
