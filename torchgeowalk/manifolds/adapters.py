from typing import Any

from torchgeowalk.manifolds.base import Manifold


def from_geoopt(manifold: Any, shape: Any) -> Manifold:
    raise NotImplementedError
