"""Terms that add a gradient, or an error, to a result without changing its value."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.gradients.trace import Trace, traced
from torchgeowalk.manifolds import Manifold
from torchgeowalk.manifolds.affine import Section
from torchgeowalk.regions import Region
from torchgeowalk.regions.base import parts
from torchgeowalk.target import Target

FIXED_MANIFOLD = (
    "The manifold's own curvature, constraint or metric depends on a tensor that requires gradients, and that term is "
    "not computed. Detach it there, or change coordinates so that the parameter is in the function or the region."
)
_FIXED_HULL = (
    "A tensor that requires gradients sets a row or a bound that holds with equality at every point, as a blocked "
    "reaction's does; or it is in the equalities, beside such rows, on a sphere or in an intersection. No derivative "
    "is known there. Let only the other entries require gradients, as in lower = fixed.clone(); lower[k] = uptake."
)
ESCAPED = (
    "{} depends on a tensor that requires gradients through .item(), float(), torch.tensor() or NumPy, which autograd "
    "cannot follow. Use torch's operations on it, or to hold it fixed, convert it outside the function."
)
_ORACLE = (
    "The region's oracle depends on a tensor that requires gradients, but a bool has no derivative. Describe that "
    "wall with gw.Sublevel, or to hold it fixed, detach the tensor."
)


class Dependence(NamedTuple):
    """How a space depends on tensors that require gradients."""

    sources: list[Tensor]
    #: The parts of the region whose levels depend on them.
    moving: list[Region]
    #: Why that dependence cannot be differentiated, if it cannot.
    obstacle: str | None


def dependence(manifold: Manifold, region: Region | None, x: Tensor) -> Dependence:
    """From a few points ``(problems, n, *shape)``. ``region`` must carry the gradients of its tensors."""
    sources, moving = list(manifold.learnable()), []
    obstacle = (_FIXED_HULL if type(manifold) is Section else FIXED_MANIFOLD) if sources else None
    for part in parts(region):
        if part.has_levels:
            _, trace, escapes = traced(lambda part=part: part.levels(x))  # type: ignore[misc]
            sources += trace.sources
            moving += [part] if trace.sources else []
            obstacle = obstacle or (_FIXED_HULL if part.slides and part is not region else None)
            obstacle = obstacle or (ESCAPED.format("The region") if escapes else None)
        if part.has_oracle:
            trace = Trace()
            trace.run(lambda part=part: part.oracle(x))  # type: ignore[misc]
            if trace.switches or trace.escaped:
                sources += trace.sources
                obstacle = obstacle or _ORACLE
    return Dependence(sources, moving, obstacle)


def live(target: Target, region: Region | None) -> Target:
    """The target with the user's own ``region``, whose tensors carry gradients."""
    region, function = region and region.renewed(target.batch), target.function
    if region is None or function is None or not region.slides:
        return target.but(region=region)
    return target.but(region=region, function=lambda x: function(region.slide(x)))


def zeroed(surrogate: Tensor) -> Tensor:
    """Zero, with the gradient of ``surrogate``."""
    return surrogate - surrogate.detach()


def first_order(surrogate: Tensor, subject: str) -> Tensor:
    """``zeroed``, for a surrogate whose higher derivatives are not the result's. Asking for those raises."""

    def guard(gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise ValueError(f"Only first derivatives are known for {subject}, so create_graph=True cannot be used.")

    zero = zeroed(surrogate)
    if zero.requires_grad:
        zero.register_hook(guard)
    return zero


def refusal(like: Tensor, reason: str, sources: Sequence[Tensor] = ()) -> Tensor:
    """Zero, with a backward that raises. A gradient that silently lacked a term would be a wrong result.

    ``torch.autograd.grad`` visits only what leads to its inputs, so ``sources`` must hold the tensors whose term is
    missing.
    """
    return _Refusal.apply(reason, like.new_zeros((), requires_grad=True), *sources)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reason: str, zero: Tensor, *sources: Tensor) -> Tensor:
        context.reason = reason
        return zero.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise ValueError(context.reason)
