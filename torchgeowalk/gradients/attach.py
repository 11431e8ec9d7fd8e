"""Terms that add a gradient, or an error, to a result without changing its value."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchgeowalk.manifolds import Chart, LevelSet, Manifold

FIXED_MANIFOLD = (
    "The manifold's own constraint or metric depends on a tensor that requires gradients, and that term is not "
    "computed. Detach it there, or change coordinates so that the parameter is in the function or the region."
)


class _Watcher(TorchFunctionMode):
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs)))
        return function(*args, **(kwargs or {}))


def wants_gradient(compute: Callable[[], Tensor]) -> bool:
    """Whether gradients are on and ``compute`` touches a tensor that requires them, if only to compare with it."""
    if not torch.is_grad_enabled():
        return False
    with _Watcher() as watcher:
        result = compute()
    return watcher.seen or result.requires_grad


def manifold_moves(manifold: Manifold, like: Tensor) -> bool:
    """Whether gradients are on, and some factor is defined by a function that has them."""
    defined = [part for part in manifold.modules() if isinstance(part, Chart | LevelSet)]
    return any(wants_gradient(functools.partial(part.function, like.new_ones(2, *part.shape))) for part in defined)


def first_order(surrogate: Tensor, subject: str) -> Tensor:
    """``zeroed``, for a surrogate whose higher derivatives are not the result's. Asking for those raises."""

    def guard(gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            raise ValueError(f"Only first derivatives are known for {subject}, so create_graph=True cannot be used.")

    zero = zeroed(surrogate)
    if zero.requires_grad:
        zero.register_hook(guard)
    return zero


def zeroed(surrogate: Tensor) -> Tensor:
    """Zero, with the gradient of ``surrogate``."""
    return surrogate - surrogate.detach()


def refusal(like: Tensor, reason: str) -> Tensor:
    """Zero, with a backward that raises. A gradient that silently lacked a term would be a wrong result."""

    def refuse(gradient: Tensor) -> None:
        raise ValueError(reason)

    zero = like.new_zeros((), requires_grad=True)
    zero.register_hook(refuse)
    return zero
