"""How much memory a function needs for each point, so that batches can be cut to fit."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Footprint(TorchFunctionMode):
    """While a function runs on ``count`` points, ``largest`` becomes its largest temporary, in bytes for each point.

    A prime ``count`` tells tensors that grow with the batch from those that do not.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.largest = count, 1

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() % self.count == 0:
            self.largest = max(self.largest, result.numel() * result.element_size() // self.count)
        return result
