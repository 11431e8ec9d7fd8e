"""What can be learned of the function that defines a ``Chart`` or a ``LevelSet`` by calling it."""

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.manifolds.base import requiring_gradients
from torchgeowalk.randomness import Randomness


def probe(function: Function, n: int) -> Tensor:
    """Its values at some points of Rⁿ. It may close over tensors of either precision, on any device."""
    host, errors = torch.device("cpu"), []
    devices = [torch.get_default_device(), host, torch.accelerator.current_accelerator(check_available=True)]
    points = Randomness(0, torch.float32, host).normal(2, n)
    for device in filter(None, devices):
        for dtype in (torch.float32, torch.float64):
            try:
                return function(points.to(device, dtype))
            except (RuntimeError, TypeError) as error:
                errors.append(error)
    raise errors[0]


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
