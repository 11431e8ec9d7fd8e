"""The numbers in which the theorems are stated: n, R, r and D."""

import math
from dataclasses import dataclass

import numpy
import scipy.optimize

from torchgeowalk import checks
from torchgeowalk.manifolds import Manifold, Sphere
from torchgeowalk.regions import Ball, Region

THINNEST = 1e-12  # a cone whose inner radius is below this is flat, to within rounding


@dataclass(frozen=True)
class Geometry:
    """A strongly convex region of a manifold with non-negative curvature, as the theorems see it."""

    #: The paper's n.
    dim: int
    #: R, an upper bound on the Frobenius norm of the curvature tensor. It is not a sectional bound.
    curvature_norm: float
    #: r, the radius of some ball inside the region.
    inner_radius: float
    #: D, an upper bound on the distance between two of its points.
    diameter: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", checks.count("dim", self.dim))
        object.__setattr__(self, "curvature_norm", checks.number("curvature_norm", self.curvature_norm))
        if not 0 <= self.curvature_norm < math.inf:
            raise ValueError(f"curvature_norm must be finite and at least 0, got {self.curvature_norm!r}.")
        for name in ("inner_radius", "diameter"):
            object.__setattr__(self, name, checks.positive(name, getattr(self, name)))
        if self.inner_radius > self.diameter:
            raise ValueError(f"inner_radius={self.inner_radius} exceeds diameter={self.diameter}. Are they swapped?")


def curvature_norm(manifold: Manifold) -> float:
    """An upper bound on ``|R| = sqrt(Σ R_ijkl²)`` from the sectional bounds, exact where the curvature is constant.

    Split the tensor into one of constant curvature m, the middle of the bounds, whose norm is ``|m| sqrt(2n(n - 1))``,
    and a rest E, whose sectional curvatures lie within ±h. For ``u ~ N(0, I)``, Wick's rule and the first Bianchi
    identity give ``E|E(·, u)u|² = |Ric E|² + 3|E|²/2``. That operator has n - 1 eigenvalues of size at most ``h|u|²``,
    and ``E|u|⁴ = n(n + 2)``, so ``|E|² <= 2h² n(n - 1)(n + 2)/3``.

    The result also bounds the norm of ``R(·, u)u`` for a unit ``u``, which is what the paper's Appendix E describes.

    Args:
        manifold: One that states its ``curvature``.

    Returns:
        The paper's R.

    >>> curvature_norm(Sphere(3))
    2.0
    """
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be a torchgeowalk manifold such as gw.Sphere(3), got {manifold!r}.")
    if manifold.curvature is None:
        raise ValueError(f"The curvature of {manifold} is not known. Give your own bound in a gw.theory.Geometry.")
    (low, high), n = manifold.curvature, manifold.dim
    return math.sqrt(2 * n * (n - 1)) * (abs(low + high) + (high - low) * math.sqrt((n + 2) / 3)) / 2


def convexity_radius(manifold: Manifold) -> float:
    """Open balls up to this radius are strongly convex, by Whitehead's theorem. 0 if nothing is known."""
    if manifold.curvature is None or manifold.injectivity_radius is None:
        return 0.0
    high = manifold.curvature[1]
    return min(manifold.injectivity_radius, math.pi / math.sqrt(high) if high > 0 else math.inf) / 2


def geometry(space: Manifold | Region, *, inner_radius: float | None = None, diameter: float | None = None) -> Geometry:
    """The parameters of a space. The radii of a convex ball and of a cone on a sphere are found; give any others.

    Args:
        space: A strongly convex region of a manifold with non-negative curvature.
        inner_radius: The radius of some ball inside it.
        diameter: An upper bound on the distance between two of its points.

    Returns:
        n, R, r and D, for the functions that state the theorems.

    >>> geometry(Ball(Sphere(3), [0, 0, 1], 0.5))
    Geometry(dim=2, curvature_norm=2.0, inner_radius=0.5, diameter=1.0)
    """
    manifold = space.manifold if isinstance(space, Region) else space
    norm = curvature_norm(manifold)
    if manifold.curvature is not None and manifold.curvature[0] < 0:
        raise ValueError(
            f"The theorems need non-negative curvature, and that of {manifold} goes down to {manifold.curvature[0]:g}. "
            f"gw.sample is still exact there; judge it by its ess and rhat."
        )
    if inner_radius is None or diameter is None:
        radius, width = _radii(space)
        inner_radius, diameter = (
            radius if inner_radius is None else inner_radius,
            width if diameter is None else diameter,
        )
    return Geometry(manifold.dim, norm, inner_radius, diameter)


def _radii(space: Manifold | Region) -> tuple[float, float]:
    if isinstance(space, Ball) and space.radius <= convexity_radius(space.manifold):
        return space.radius, 2 * space.radius
    if isinstance(space, Region) and isinstance(space.manifold, Sphere) and (walls := space.walls()):
        # The point of the unit normals' convex hull that is nearest the origin lies at sin(r) from it.
        normals = walls[0].detach().cpu().double().numpy()
        normals = normals[normals.any(-1)]
        if len(normals):
            table = numpy.vstack([normals.T, numpy.ones(len(normals))])
            weights = scipy.optimize.nnls(table, numpy.eye(1, len(table), len(table) - 1)[0])[0]
            sine = float(numpy.linalg.norm(weights @ normals) / weights.sum())
            if sine < THINNEST:
                raise ValueError(f"{space} has no interior. Remove one of its constraints.")
            return math.asin(min(sine, 1.0)), math.pi
    raise ValueError(
        f"{space} is not known to be strongly convex and bounded, so give its inner_radius and diameter. "
        f"gw.theory.applicability looks for a reason that the theorems do not apply."
    )
