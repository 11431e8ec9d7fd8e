"""Points that avoid each other. In few dimensions they hit a narrow basin far sooner than independent ones."""

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold

#: How many draws each point is picked from, and how many points are picked at a time.
CANDIDATES, _GROUP = 6, 16


def spread_out(manifold: Manifold, draws: Tensor, taken: Tensor) -> Tensor:
    """Of every ``CANDIDATES`` draws, the furthest from the points ``taken`` and those picked before (Mitchell 1991)."""
    draws, others, picked = draws.unflatten(0, (-1, CANDIDATES)), manifold.features(taken), []
    for x, features in zip(draws.split(_GROUP), manifold.features(draws).split(_GROUP), strict=True):
        room = torch.cdist(features.flatten(0, 1), others).amin(-1).view(-1, CANDIDATES)
        index = torch.arange(len(x), device=x.device), room.argmax(-1)
        picked.append(x[index])
        others = torch.cat([others, features[index]])
    return torch.cat(picked)
