"""The law from which tempering starts."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.numerics import TINY
from torchgeowalk.randomness import Randomness
from torchgeowalk.target.mixture import Mixture

BROAD_SHARE = 0.1  # of a fitted reference, which bounds the weights by 10 times the broad law's
INNER_SHARE = 0.9  # of heavy-tailed points lie within the scale of Student's law, which so reaches past most others
LEAST_DIVISOR = 1e-8  # of a Student draw's square, which so stays within float32


@dataclass(frozen=True)
class Reference:
    """Gaussian in a manifold's unbounded coordinates, and uniform in the others."""

    manifold: Manifold
    #: Both ``(problems, 1, 1, free_size)``.
    center: Tensor
    scale: Tensor
    #: Whether the Gaussian is replaced by Student's law with two degrees of freedom.
    heavy: bool = False

    @staticmethod
    def around(manifold: Manifold, x: Tensor) -> "Reference":
        """Wide enough to hold the points ``(problems, n, *shape)``, and the manifold's usual range around them."""
        free = manifold.free(x)[0].unsqueeze(1)
        center = free.mean(2, keepdim=True)
        spread = (free - center).square().mean(2, keepdim=True).sqrt()
        return Reference(manifold, center, free.new_tensor(manifold.free_scales()) + 2 * spread)

    @staticmethod
    def heavy_around(manifold: Manifold, x: Tensor) -> "Reference":
        """For points whose variance may be infinite: Student's law, by their quantiles."""
        free = manifold.free(x)[0].unsqueeze(1)
        center = free.median(2, keepdim=True).values
        scale = (free - center).abs().kthvalue(math.ceil(INNER_SHARE * x.shape[1]), 2, keepdim=True).values
        return Reference(manifold, center, scale.clamp_min(TINY), heavy=True)

    def energy(self, x: Tensor) -> Tensor:
        """Minus the log density against the Riemannian volume."""
        free, log_density = self.manifold.free(x)
        z = (free - self.center) / self.scale
        half_square, k = 0.5 * (z * z).sum(-1), z.shape[-1]
        if self.heavy:
            half_square = (1 + k / 2) * half_square.log1p() - math.lgamma(1 + k / 2)
        return half_square + self.scale.log().sum(-1) + k / 2 * math.log(2 * math.pi) + log_density

    def lifted_energy(self, x: Tensor, q: Tensor, base: Tensor | float) -> Tensor:
        return self.energy(x)

    def draw(self, random: Randomness, *size: int) -> Tensor:
        z = random.normal(*size, self.manifold.free_size)
        if self.heavy:
            z = z * random.uniform(*size, 1).log().neg().clamp_min(LEAST_DIVISOR).rsqrt()
        free = self.center + self.scale * z
        return self.manifold.assemble(free, random.normal(*size, self.manifold.uniform_size))


@dataclass(frozen=True)
class FittedReference:
    """A mixture that resembles the target, and some of a broad law, which keeps the weights of the tails bounded."""

    mixture: Mixture
    broad: Reference

    def lifted_energy(self, x: Tensor, q: Tensor, base: Tensor | float) -> Tensor:
        """Minus the log density against ``exp(-base) dq``."""
        fitted = self.mixture.log_density(q) + base
        return -torch.logaddexp(fitted + math.log1p(-BROAD_SHARE), math.log(BROAD_SHARE) - self.broad.energy(x))

    def draw(self, random: Randomness, *size: int) -> tuple[Tensor, Tensor]:
        """Positions, and a mask of those that count."""
        parametrization = self.mixture.parametrization
        q, direct = self.mixture.draw(random.normal(*size, parametrization.dim), random.uniform(*size))
        broad = random.uniform(*size) < BROAD_SHARE
        return torch.where(
            broad.unsqueeze(-1), parametrization.lift(self.broad.draw(random, *size), random), q
        ), direct | broad


@dataclass(frozen=True)
class Unnormalised:
    """Another target's own law, as the hot end of a path that leads away from it."""

    target: Any

    def lifted_energy(self, x: Tensor, q: Tensor, base: Tensor | float) -> Tensor:
        return self.target.beta.new_zeros(q.shape[:3]) if self.target.function is None else -self.target.values(x)


@dataclass(frozen=True)
class Bump:
    """A Gaussian log density in a point's coordinates, with a centre and a width for each problem."""

    manifold: Manifold
    center: Tensor
    width: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        flat = self.manifold.flatten(x)
        return -0.5 * ((flat - self.center) / self.width).square().sum(-1).view(flat.shape[:-1])
