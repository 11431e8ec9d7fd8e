"""The spaces that walkers move on."""

from torchgeowalk.manifolds.adapters import from_geoopt
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.chart import Chart
from torchgeowalk.manifolds.constrained import Constrained
from torchgeowalk.manifolds.euclidean import Euclidean
from torchgeowalk.manifolds.grassmann import Grassmann
from torchgeowalk.manifolds.hyperbolic import Hyperbolic
from torchgeowalk.manifolds.level_set import LevelSet
from torchgeowalk.manifolds.orthogonal import SpecialOrthogonal
from torchgeowalk.manifolds.power import Power
from torchgeowalk.manifolds.product import Product
from torchgeowalk.manifolds.projective import ComplexProjective
from torchgeowalk.manifolds.spd import SPD
from torchgeowalk.manifolds.sphere import Sphere
from torchgeowalk.manifolds.stiefel import Stiefel
from torchgeowalk.manifolds.torus import Torus
from torchgeowalk.manifolds.unitary import SpecialUnitary, Unitary

__all__ = [
    "SPD",
    "Chart",
    "ComplexProjective",
    "Constrained",
    "Euclidean",
    "Grassmann",
    "Hyperbolic",
    "LevelSet",
    "Manifold",
    "Power",
    "Product",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Sphere",
    "Stiefel",
    "Torus",
    "Unitary",
    "from_geoopt",
]
