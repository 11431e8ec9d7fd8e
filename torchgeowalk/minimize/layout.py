"""What a minimiser may assume of the coordinates of its steps."""

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold


class Layout:
    """Which coordinates belong to one factor, and which of them only add to an entry of the point.

    Attributes:
        owners: For each coordinate, the index of its factor. With no repeated factors, each is its own.
        factors: How many there are.
        repeated: Whether the point is made of repeated factors.
        axes, entries: The coordinates that are translations, and the entries of the flat point that they add to.
        rows: If some of those are repeated factors, as the atoms of a cluster are: their entries, ``(count, width)``.
    """

    def __init__(self, manifold: Manifold, device: torch.device) -> None:
        self.manifold, blocks = manifold, manifold.blocks()
        self.repeated = sum(block.count for block in blocks) > len(set(blocks))
        self.rows: Tensor | None = None
        owners, axes, entries = [], [], []
        factor = coordinate = entry = 0
        for block in blocks:
            own = torch.arange(block.count * block.coordinates, device=device)
            owners.append(factor + own // block.coordinates)
            translations = own if block.flat else own[:0]
            axes.append(coordinate + translations)
            entries.append(entry + translations)
            if block.flat and block.count > 1 and self.rows is None:
                self.rows = entries[-1].view(block.count, -1)
            factor += block.count
            coordinate += len(own)
            entry += block.count * block.entries
        self.owners = torch.cat(owners) if self.repeated else torch.arange(coordinate, device=device)
        self.factors = factor if self.repeated else coordinate
        self.axes, self.entries = torch.cat(axes), torch.cat(entries)

    def factor_mask(self, uniform: Tensor) -> Tensor:
        """For each number in (0, 1], the coordinates of one factor."""
        return self.owners + 1 == (uniform * self.factors).ceil().unsqueeze(-1)

    def translated(self, x: Tensor) -> Tensor:
        """The entries ``(..., k)`` of points that translations act on."""
        return self.manifold.flatten(x)[..., self.entries]

    def with_translated(self, x: Tensor, values: Tensor) -> Tensor:
        return self.manifold.unflatten(self.manifold.flatten(x).index_copy(-1, self.entries, values))
