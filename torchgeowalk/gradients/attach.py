"""Terms that add a gradient, or an error, to a result without changing its value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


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
