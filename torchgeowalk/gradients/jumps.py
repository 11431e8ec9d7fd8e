"""A probe for jumps whose place depends on the parameters. Autograd sees the two sides, but not the edge's motion."""

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.gradients.lines import Lines
from torchgeowalk.gradients.trace import Trace

_SEGMENTS = 2048  # that are tried, from the draws outwards
_BISECTED = 64  # of those on which a switch changes the function
_SHORTEST = 2**-5  # of a line; lengths are spread from this to a half
_HALVINGS = 18
_WIDER = 16  # over an interval so much wider, a kink's effect grows in proportion, and a jump's does not
_NEGLIGIBLE = 1e-3  # a jump's size against the function's spread
_ROUNDING = 8  # units in the last place
_TYPICAL = 0.9  # the quantile of the effects of rounding; the largest may itself be the jump


@torch.no_grad()
def has_moving_jump(function: Function, lines: Lines, q: Tensor) -> bool:
    """Whether the function jumps near the positions ``q``, at a switch on values that depend on parameters.

    The switches' effect between two points is what the function loses at the second if they keep their results from
    the first. That leaves out all smooth change, and any jump at a fixed place. Bisection then shrinks each segment
    around its largest effect, which vanishes at a kink and stays at a jump.
    """
    q = q[:, :_SEGMENTS]
    z = lines.noise(q) * (2 * _SHORTEST) ** lines.random.uniform(*q.shape[:2], 1) / 2

    def evaluate(position: Tensor, trace: Trace) -> tuple[Tensor, Tensor]:
        x, log_volume = lines.admitted(position, q)
        values = trace.run(lambda: function(x)).reshape(*q.shape[:2], -1)
        return values + 0.0 if values.dtype != torch.bool else values.to(q), log_volume.isfinite()

    def effect(start: Tensor, end: Tensor) -> Tensor:
        """In units of ``floor``."""
        first, second = (lines.glide(q, time.unsqueeze(-1) * z) for time in (start, end))
        trace = Trace()
        (before, entered), (after, stayed) = evaluate(first, trace), evaluate(second, Trace())
        frozen = evaluate(second, Trace(replay=trace.switches))[0]
        # A branch may have no value on the other side of its switch.
        change = torch.where(frozen.isfinite(), after - frozen, after - before).abs() / floor
        return change.nan_to_num(0).amax(-1) * (entered & stayed)

    eps, values = torch.finfo(q.dtype).eps, evaluate(q, Trace())[0]
    noise = (evaluate(q * (1 + _ROUNDING * eps * lines.random.normal(*q.shape)), Trace())[0] - values).abs()
    noise = noise.nan_to_num(0).kthvalue(max(1, int(_TYPICAL * q.shape[1])), 1, keepdim=True).values
    spread = (values - values.roll(1, 1)).abs().nanmedian(1, keepdim=True).values
    floor = _NEGLIGIBLE * spread + noise + _ROUNDING * eps * values.abs().nanmedian(1, keepdim=True).values
    floor = floor.clamp_min(torch.finfo(floor.dtype).tiny)

    start = q.new_zeros(q.shape[:2])
    effects = effect(start, start + 1)
    if not (effects > 1).any():
        return False
    # A large jump stands out among the effects, and a small one is found among the first that matter.
    orders = (ranked.argsort(dim=1, descending=True, stable=True) for ranked in (effects, (effects > 1).byte()))
    index = torch.cat([order[:, :_BISECTED] for order in orders], 1)
    q, z = (part.take_along_dim(index.unsqueeze(-1), 1) for part in (q, z))
    start, width = start.take_along_dim(index, 1), 1.0
    for _ in range(_HALVINGS):
        width /= 2
        middle = start + width
        start = torch.where(effect(start, middle) >= effect(middle, middle + width), start, middle)
    narrow, margin = effect(start, start + width), _WIDER * width / 2
    return bool(((narrow > 1) & (narrow >= effect(start - margin, start + margin) / 2)).any())
