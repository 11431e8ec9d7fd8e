"""One call of a closure for a whole batch of candidates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SKIPPED = {Tensor.backward, torch.autograd.backward}
_ON_THE_PARAMETER = {Tensor.grad.__get__, Tensor.grad.__set__}  # type: ignore[union-attr]


class _Substitute(TorchFunctionMode):
    """Gives torch's functions another tensor wherever they are passed a parameter, and skips ``backward``."""

    def __init__(self, parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        super().__init__()
        self.values = {id(parameter): value for parameter, value in zip(parameters, values, strict=True)}

    def swap(self, argument: Any) -> Any:
        if type(argument) in (tuple, list):
            return type(argument)([self.swap(item) for item in argument])
        return self.values.get(id(argument), argument)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SKIPPED:
            return None
        if func in _ON_THE_PARAMETER:
            return func(*args)
        kwargs = {name: self.swap(value) for name, value in (kwargs or {}).items()}
        if func is functional.batch_norm and kwargs["training"]:
            args = (args[0], None, None)  # the running statistics cannot take a batch of updates, and need none
        return func(*self.swap(args), **kwargs)


class PlainDropout(TorchFunctionMode):
    """Draws dropout's masks as ``vmap`` does. A card's own kernel would draw others from the same seed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            kept = 1 - kwargs["p"]
            return args[0] * torch.empty_like(args[0]).bernoulli_(kept).div_(kept)
        return func(*args, **kwargs)


def call_vectorized(closure: Callable[[], Any], parameters: Sequence[Tensor], batches: Sequence[Tensor]) -> Any:
    """The closure's losses ``(n,)``, for each parameter's values ``(n, *shape)``; ``None`` if that is its answer."""
    skipped = False

    def one(*values: Tensor) -> Tensor:
        nonlocal skipped
        with _Substitute(parameters, values):
            loss = closure()
        skipped = loss is None
        return torch.as_tensor(0.0 if skipped else loss).reshape(())

    try:
        with torch.no_grad():
            losses = torch.vmap(one, randomness="same")(*batches)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"vectorize=True cannot batch this closure: {error}\nIt must be plain torch code that returns a tensor, "
            f"with no .item(), NumPy or branch on a value. Otherwise pass vectorize=False."
        ) from error
    return None if skipped else losses
