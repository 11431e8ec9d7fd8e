"""What ``Product`` and ``Power`` share."""

import math

from torch import Tensor

from torchgeowalk.manifolds.base import Block, Manifold, requiring_gradients


class Composite(Manifold):
    """What a product knows from its factors, each of which it holds ``copies`` times.

    The facts that a factor's curvature or scale decides are worked out when they are asked for, since it may change.
    """

    def _combine(self, parts: tuple[Manifold, ...], copies: int) -> None:
        self.parts, self.copies = parts, copies  # a tuple is much faster to loop over than a ModuleList
        self.dim = copies * sum(part.dim for part in parts)
        self.cannot_sample = next((part.cannot_sample for part in parts if part.cannot_sample), None)
        self.quotient = any(part.quotient for part in parts)
        self.exact = all(part.exact for part in parts)
        self.has_distance = all(part.has_distance for part in parts)

    def learnable(self) -> list[Tensor]:
        return requiring_gradients(*[tensor for part in self.parts for tensor in part.learnable()])

    def blocks(self) -> list[Block]:
        blocks = [block for part in self.parts for block in part.blocks()]
        if self.copies > 1 and len(blocks) == 1:
            return [Block(self.copies, self.parts[0].noise_size, self.parts[0].size, self.flat)]
        return blocks * self.copies

    def coordinate_periods(self) -> dict[int, float]:
        periods: dict[int, float] = {}
        start = 0
        for part in self.parts * self.copies:
            periods |= {start + index: period for index, period in part.coordinate_periods().items()}
            start += part.size
        return periods

    @property
    def antipodal(self) -> bool:  # type: ignore[override]
        return all(part.antipodal for part in self.parts)

    @property
    def log_volume(self) -> float | None:  # type: ignore[override]
        volumes = [part.log_volume for part in self.parts if part.log_volume is not None]
        return self.copies * sum(volumes) if len(volumes) == len(self.parts) or math.inf in volumes else None

    @property
    def curvature(self) -> tuple[float, float] | None:  # type: ignore[override]
        bounds = [bound for part in self.parts for bound in part.curvature or ()]
        if len(bounds) < 2 * len(self.parts):
            return None
        if self.copies * len(self.parts) > 1:
            bounds.append(0.0)  # planes across two factors are flat
        return min(bounds), max(bounds)

    @property
    def injectivity_radius(self) -> float | None:  # type: ignore[override]
        radii = [part.injectivity_radius for part in self.parts if part.injectivity_radius is not None]
        return min(radii) if len(radii) == len(self.parts) else None

    @property
    def longest_step(self) -> float:  # type: ignore[override]
        return max(part.longest_step for part in self.parts)

    @property
    def reach(self) -> float:  # type: ignore[override]
        return min(part.reach for part in self.parts)

    @property
    def noise_size(self) -> int:
        return self.copies * sum([part.noise_size for part in self.parts])

    @property
    def uniform_size(self) -> int:
        return self.copies * sum([part.uniform_size for part in self.parts])

    @property
    def free_size(self) -> int:
        return self.copies * sum([part.free_size for part in self.parts])

    @property
    def has_reference(self) -> bool:
        return all(part.has_reference for part in self.parts)

    def free_scales(self) -> list[float]:
        return [scale for part in self.parts for scale in part.free_scales()] * self.copies


def check_factors(*parts: Manifold) -> None:
    for part in parts:
        if not isinstance(part, Manifold):
            raise TypeError(f"A factor must be a torchgeowalk manifold, got {part!r}. See gw.from_geoopt.")
        if getattr(part, "names", None):
            raise TypeError(f"A Product with names cannot be a factor, got {part}. Name the outer factors instead.")
