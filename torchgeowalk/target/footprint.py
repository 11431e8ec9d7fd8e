"""How much a function computes, from the sizes of its tensors and never from the clock."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PROBE = 7  # points in the call that is measured; a prime, which tells the temporaries that grow with it
# Bytes for a call's largest temporary. On a CPU, outgrowing the cache is several times slower.
CPU_BYTES, DEVICE_BYTES = 3 * 2**20, 2**28
HUGE_BYTES = 2**27  # below this, four points a call are worth missing the cache for


class Footprint(NamedTuple):
    """The defaults are those of a function that is cheap, or is not torch code."""

    #: For each point: the numbers in all the temporaries, and the bytes in the largest.
    numbers: int = 0
    largest: int = 1
    #: Calls to torch, each of which has an overhead.
    operations: int = 0

    def width(self, device: torch.device) -> int:
        """The most points for one call."""
        room = CPU_BYTES if device.type == "cpu" else DEVICE_BYTES
        return max(1, room // self.largest, min(4, HUGE_BYTES // self.largest))


class Measuring(TorchFunctionMode):
    """While a function runs on ``PROBE`` points, this takes its ``footprint``."""

    footprint = Footprint()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() % PROBE == 0:
            (numbers, largest, operations), each = self.footprint, result.numel() // PROBE
            self.footprint = Footprint(numbers + each, max(largest, each * result.element_size()), operations + 1)
        return result
