"""Our manifold for each of geoopt's, with the points laid out as geoopt has them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.birkhoff import Birkhoff
from torchgeowalk.manifolds.euclidean import Euclidean
from torchgeowalk.manifolds.following import Following, FromLorentz, FromScaled, FromStereographic
from torchgeowalk.manifolds.isometric import Isometric, Subspace
from torchgeowalk.manifolds.orthogonal import Orthogonal
from torchgeowalk.manifolds.power import Power
from torchgeowalk.manifolds.product import Product
from torchgeowalk.manifolds.spd import SPD
from torchgeowalk.manifolds.sphere import Sphere
from torchgeowalk.manifolds.stiefel import Stiefel
from torchgeowalk.manifolds.wrapped import Wrapped

Shape = tuple[int, ...]


def from_geoopt(manifold: Any, shape: int | Sequence[int], point: Tensor | None = None) -> Manifold:
    """The manifold of tensors of this ``shape`` on a ``geoopt.Manifold``, in geoopt's coordinates.

    It follows a curvature or a scale that changes later. A subclass of your own is tested, and samples only if its
    ``expmap`` is a geodesic of its metric.

    Args:
        manifold: Any ``geoopt.Manifold``.
        shape: Of a point. Leading axes become a ``Power``.
        point: Where the tests of a subclass start. It is needed only if that subclass has complex points, or its
            ``projx`` cannot find one.

    Returns:
        A ``Manifold`` whose points have this ``shape``.

    Example:
        >>> from_geoopt(geoopt.Sphere(), (5, 3))
        Power(Sphere(3), 5)
    """
    if not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold must be a geoopt.Manifold, such as geoopt.Sphere(), got {manifold!r}.")
    sizes = tuple(checks.count("each entry of shape", n) for n in (shape if isinstance(shape, Sequence) else [shape]))
    if point is not None:
        point = checks.tensor("point", point).detach().as_subclass(Tensor).clone()
        if point.shape != sizes:
            raise ValueError(f"point must have shape {sizes}, got {tuple(point.shape)}.")
    if type(manifold) is geoopt.Scaled:
        return _scaled(from_geoopt(manifold.base, sizes, point), manifold)
    ok, reason = (False, "it has too few axes") if len(sizes) < manifold.ndim else manifold._check_shape(sizes, "it")
    if not ok:
        raise ValueError(f"shape {sizes} does not suit {type(manifold).__name__}: {reason}")
    if type(manifold) is geoopt.Euclidean:
        return Euclidean(*sizes)
    if len(sizes) > manifold.ndim:
        return Power(from_geoopt(manifold, sizes[1:], None if point is None else point[0]), sizes[0])
    if isinstance(manifold, Manifold):
        return manifold
    if type(manifold) in (geoopt.ProductManifold, geoopt.StereographicProductManifold):
        points = [
            None if point is None else manifold.take_submanifold_value(point, i) for i in range(manifold.n_manifolds)
        ]
        return Product(*map(from_geoopt, manifold.manifolds, manifold.shapes, points))
    # By exact type: a subclass may have changed anything.
    adapter = _ADAPTERS.get(type(manifold))
    return adapter(manifold, sizes) if adapter else Wrapped(manifold, sizes, point)


def _scaled(manifold: Manifold, source: Any) -> Manifold:
    if type(manifold) is Product:
        return Product(*[_scaled(part, source) for part in manifold.parts])
    if type(manifold) is Power:
        return Power(_scaled(manifold.base, source), manifold.k)
    return Following(FromScaled(source, manifold))


def _sphere(manifold: Any, shape: Shape) -> Manifold:
    if manifold.projector is None:
        return Sphere(*shape)
    if manifold.projector.ndim > 2:
        raise ValueError(
            f"The sphere has a batch of subspaces, of shape {tuple(manifold.projector.shape[:-2])}. "
            "Make one geoopt.Sphere for each, and join them in a geoopt.ProductManifold."
        )
    values, vectors = torch.linalg.eigh(manifold.projector.detach().cpu().double())
    basis = vectors[:, values > 0.5]
    label = f"from_geoopt(Sphere in a subspace, {shape})"
    return Isometric(label, Sphere(basis.shape[1]), shape, Subspace(basis), 1.0, manifold)


def _stereographic(manifold: Any, shape: Shape) -> Manifold:
    return Following(FromStereographic(manifold, shape))


def _canonical_stiefel(manifold: Any, shape: Shape) -> Manifold:
    """The canonical volume is a constant multiple of the Frobenius one, so the same walk serves for both."""
    n, p = shape
    if n == p:
        return Orthogonal(n, weight=0.5)
    result = Stiefel(n, p)
    result.log_volume = sum(linalg.log_sphere_area(n - i) for i in range(p))
    return result


def _spd(manifold: Any, shape: Shape) -> Manifold:
    if shape[0] != shape[1]:
        raise ValueError(f"shape {shape} does not suit SymmetricPositiveDefinite: it must be square.")
    result, metric = SPD(shape[0]), manifold.default_metric.value
    if metric != "AIM":
        result.has_distance = False
        result.cannot_sample = (
            f"geoopt's {metric} option changes dist but not inner or expmap, so it defines no one volume "
            f"(gw.SPD({shape[0]}) has the affine-invariant one)"
        )
    return result


_ADAPTERS = {
    geoopt.Sphere: _sphere,
    geoopt.SphereExact: _sphere,
    geoopt.CanonicalStiefel: _canonical_stiefel,
    geoopt.EuclideanStiefel: lambda _, shape: Stiefel(*shape),
    geoopt.EuclideanStiefelExact: lambda _, shape: Stiefel(*shape),
    geoopt.Stereographic: _stereographic,
    geoopt.StereographicExact: _stereographic,
    geoopt.PoincareBall: _stereographic,
    geoopt.PoincareBallExact: _stereographic,
    geoopt.SphereProjection: _stereographic,
    geoopt.SphereProjectionExact: _stereographic,
    geoopt.Lorentz: lambda manifold, shape: Following(FromLorentz(manifold, shape)),
    geoopt.SymmetricPositiveDefinite: _spd,
    geoopt.BirkhoffPolytope: lambda _, shape: Birkhoff(shape[0]),
}
