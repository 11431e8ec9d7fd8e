"""What can be learned of a user's function or manifold only by calling it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.manifolds.base import requiring_gradients
from torchgeowalk.randomness import Randomness

Result = TypeVar("Result")


def first_that_works(attempt: Callable[[torch.dtype, torch.device], Result], likely: torch.device) -> Result:
    """``attempt(dtype, device)``, for code that may hold tensors of either precision, on any device.

    The host comes first, and on a device float32 does, since some have no float64.
    """
    host, errors = torch.device("cpu"), []
    places = [(torch.float64, host), (torch.float32, host)]
    for device in (likely, torch.accelerator.current_accelerator(check_available=True)):
        if device is not None and device != host:
            places += [(torch.float32, device), (torch.float64, device)]
    for dtype, device in places:
        try:
            with device:
                return attempt(dtype, device)
        except (RuntimeError, TypeError) as error:
            errors.append(error)
    raise errors[0]


def probe(function: Function, n: int) -> Tensor:
    """Its values at two points of Rⁿ."""
    return first_that_works(lambda *place: function(Randomness(0, *place).normal(2, n)), torch.get_default_device())


def closed_over(function: Function, n: int) -> list[Tensor]:
    """The leaves of the autograd graph of its values."""
    with torch.inference_mode(False), torch.enable_grad():
        pending, seen = [probe(function, n).clone().grad_fn], set()
    leaves = []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.append(getattr(node, "variable", None))
            pending += [child for child, _ in node.next_functions]
    return requiring_gradients(*leaves)
