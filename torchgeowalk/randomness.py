"""The one source of random numbers in a run."""

import torch
from torch import Tensor

from torchgeowalk import checks

SEEDS = 2**62  # how many there are to draw from


class Randomness:
    """A private generator. Without a seed it takes one from the global generator, so ``torch.manual_seed`` works."""

    def __init__(self, seed: int | None, dtype: torch.dtype, device: torch.device) -> None:
        self.seed = int(torch.randint(SEEDS, (), device="cpu")) if seed is None else checks.count("seed", seed, 0)
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(self.seed)

    def normal(self, *size: int) -> Tensor:
        # float32 normals cost a sixth of float64 ones on a CPU, and no run can tell their laws apart.
        return torch.randn(size, generator=self.generator, dtype=torch.float32, device=self.device).to(self.dtype)

    def uniform(self, *size: int) -> Tensor:
        """Uniform on (0, 1], so that its logarithm is finite."""
        return 1 - torch.rand(size, generator=self.generator, dtype=self.dtype, device=self.device)

    def integers(self, high: int, *size: int) -> Tensor:
        return torch.randint(high, size, generator=self.generator, device=self.device)
