"""The law from which tempering starts."""

import math
from dataclasses import dataclass

from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.randomness import Randomness


@dataclass(frozen=True)
class Reference:
    """Gaussian in a manifold's unbounded coordinates, and uniform in the others."""

    manifold: Manifold
    #: Both ``(problems, 1, 1, free_size)``.
    center: Tensor
    scale: Tensor

    @staticmethod
    def around(manifold: Manifold, x: Tensor) -> "Reference":
        """Wide enough to hold the points ``(problems, n, *shape)``, and the manifold's usual range around them."""
        free = manifold.free(x)[0].unsqueeze(1)
        center = free.mean(2, keepdim=True)
        spread = (free - center).square().mean(2, keepdim=True).sqrt()
        return Reference(manifold, center, free.new_tensor(manifold.free_scales()) + 2 * spread)

    def energy(self, x: Tensor) -> Tensor:
        """Minus the log density against the Riemannian volume."""
        free, log_density = self.manifold.free(x)
        z = (free - self.center) / self.scale
        return (0.5 * z * z + self.scale.log() + 0.5 * math.log(2 * math.pi)).sum(-1) + log_density

    def draw(self, random: Randomness, *size: int) -> Tensor:
        free = self.center + self.scale * random.normal(*size, self.manifold.free_size)
        return self.manifold.assemble(free, random.normal(*size, self.manifold.uniform_size))
