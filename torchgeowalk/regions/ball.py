import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Euclidean, Manifold, Product, Sphere, linalg
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions.base import Region


class Ball(Region):
    """The points within a geodesic distance of a centre.

    Args:
        manifold: One with ``has_distance``.
        center: One point, of shape ``manifold.shape``; for named parameters, a dict.
        radius: Positive. Like the centre, it may be a tensor that requires gradients.

    Example:
        >>> Ball(Sphere(3), [0, 0, 1], radius=0.5).contains(torch.eye(3))
        tensor([False, False,  True])
    """

    has_levels, has_oracle, connected = True, False, True

    def __init__(self, manifold: Manifold, center: Any, radius: float | Tensor) -> None:
        self._attach(manifold)
        if not manifold.has_distance:
            raise ValueError(f"{manifold} has no closed-form distance, so no Ball. Use gw.Sublevel with your own.")
        if isinstance(center, Mapping) and isinstance(manifold, Product) and manifold.names:
            if set(center) != set(manifold.names):
                raise ValueError(f"center must have the keys {list(manifold.names)}, got {list(center)}.")
            center = manifold.pack(*[center[name] for name in manifold.names])
        self.like = checks.stated(center)
        self.center = manifold.accept("center", checks.tensor("center", center))
        if self.center.shape != manifold.shape:
            raise ValueError(f"center must be one point of shape {manifold.shape}, got {tuple(self.center.shape)}.")
        self.radius, self.given = checks.positive("radius", radius), (center, radius)
        self.rim = radius.reshape(()) if isinstance(radius, Tensor) else self.radius  # with its gradient

    def __repr__(self) -> str:
        return f"Ball({self.manifold}, radius={self.radius:g})"

    def levels(self, x: Tensor) -> Tensor:
        return (self.manifold.dist(self.center.to(x), x) - self.rim).unsqueeze(-1)

    def hints(self) -> list[Tensor]:
        return [self.center]

    def chord(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.manifold, Sphere | Euclidean):
            return None
        away, v = self.manifold.flatten(x - self.center.to(x)), self.manifold.flatten(v)
        square, rate, speed = (away * away).sum(-1), (away * v).sum(-1), linalg.norm(v).squeeze(-1)
        if isinstance(self.manifold, Euclidean):
            half = (rate * rate + speed * speed * (self.radius**2 - square)).clamp_min(0).sqrt()
            return (-rate - half) / speed**2, (-rate + half) / speed**2
        # A quadratic in tan(angle / 2), written in chord lengths so that small caps keep their digits.
        limit = (2 * math.sin(min(self.radius, math.pi) / 2)) ** 2
        slack, rate = (limit - square).clamp_min(0), 2 * rate / speed
        discriminant = rate * rate + (4 - square - limit) * slack
        root = torch.where(discriminant >= 0, discriminant.clamp_min(0).sqrt(), math.nan)
        low, high = -2 * torch.atan2(slack, root - rate) / speed, 2 * torch.atan2(slack, root + rate) / speed
        return low.nan_to_num(-math.inf), high.nan_to_num(math.inf)

    def propose(self, random: Randomness, *size: int) -> tuple[Tensor, Tensor] | None:
        manifold, radius = self.manifold, self.radius
        on_sphere = isinstance(manifold, Sphere) and radius <= math.pi / 2
        if not (on_sphere or isinstance(manifold, Euclidean)):
            return None
        center = self.center.expand(size + manifold.shape)
        direction = manifold.flatten(manifold.gaussian(center, random.normal(*size, manifold.size)))
        # sin(t)^(dim - 1) is at most a constant times t^(power - 1), with equality at the rim, where the mass is.
        power = 1 + (manifold.dim - 1) * (radius / math.tan(radius) if on_sphere else 1)
        log_ratio = random.uniform(*size).log() / power
        length = radius * log_ratio.exp()
        x = manifold.walk(center, direction * (length.unsqueeze(-1) / linalg.norm(direction)))[0]
        if not on_sphere:
            return x, length <= radius
        log_weight = (manifold.dim - 1) * (length.sin() / math.sin(radius)).log() - (power - 1) * log_ratio
        return x, random.uniform(*size).log() <= log_weight
