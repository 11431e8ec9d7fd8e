"""The manifold on which a polytope's equalities hold, and the polytope's walls in that manifold's coordinates."""

import math
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from torchgeowalk.manifolds import Euclidean, Manifold, Sphere
from torchgeowalk.manifolds.affine import Section
from torchgeowalk.regions import presolve, rounding
from torchgeowalk.regions.presolve import Array, System

RAW_DIGITS, ROUND_DIGITS = 11, 6  # in which parallel walls' normals agree, before the body is rounded and after
UNEVEN = 1e6  # the ratio of a body's units beyond which walkers cannot learn its shape by themselves


class Reduced(NamedTuple):
    manifold: Section
    #: Masks of the inequalities that the section does not decide, and of those that are equalities on it.
    live: Array
    tight: Array
    #: If it is known to be convex: ``A`` and ``b`` in the section's parametrization.
    walls: tuple[Array, Array] | None
    #: A point well inside, if one is known.
    center: Tensor | None


def reduce(manifold: Manifold, system: System, eps: float) -> Reduced:
    if manifold.flat:
        return _reduce_flat(manifold, system, eps)
    if isinstance(manifold, Sphere):
        return _reduce_sphere(manifold, system, eps)
    raise ValueError(f"A_eq and equal bounds work on flat spaces and spheres, not {manifold}. Use gw.LevelSet.")


def has_uneven_units(system: System) -> bool:
    """Whether every coordinate has a wall on each side, and their sizes are too far apart."""
    units = presolve.coordinate_units(system)
    enclosed = (system.A.max(0).toarray() > 0) & (system.A.min(0).toarray() < 0)
    return bool(enclosed.all() and units.max() > UNEVEN * units.min())


def _reduce_flat(manifold: Manifold, system: System, eps: float) -> Reduced:
    origin, axes, live, tight = presolve.affine_hull(system, eps)
    if not axes.shape[1]:
        raise ValueError(f"The constraints leave a single point, x = {origin}. Remove an equality, or loosen a bound.")
    A, b = system.A[live], system.b[live]
    near = b < presolve.NO_BOUND * abs(A).sum(1)
    near |= bool((b < -presolve.NO_BOUND * abs(A).sum(1)).any())  # the body itself is that far off
    normals, offsets = _unit_rows((A @ axes)[near], (b - A @ origin)[near])
    needed = rounding.needed_walls(normals, offsets, RAW_DIGITS)
    ellipsoid = rounding.inscribed_ellipsoid(normals[needed], offsets[needed])
    if ellipsoid is None:
        axes = numpy.linalg.qr(axes)[0] * axes.any(1, keepdims=True)
    else:
        origin, axes = origin + axes @ ellipsoid[0], axes @ ellipsoid[1]
        normals, offsets = _unit_rows(A[near] @ axes, b[near] - A[near] @ origin)
        needed = rounding.needed_walls(normals, offsets, ROUND_DIGITS)
        A, b = A[near][needed], b[near][needed]
        mean, root = rounding.moments(normals[needed], offsets[needed])
        origin, axes = origin + axes @ mean, axes @ root
    section = Section(manifold, Euclidean(axes.shape[1]), torch.from_numpy(origin), torch.from_numpy(axes))
    center = manifold.unflatten(torch.from_numpy(origin))
    return Reduced(section, live, tight, _unit_rows(A @ axes, b - A @ origin), center)


def _reduce_sphere(manifold: Manifold, system: System, eps: float) -> Reduced:
    E, d = _unit_rows(system.E.toarray(), system.d)
    tolerance = max(presolve.DEPENDENT, presolve.DATA_ROUNDINGS * eps)
    spanning, null = presolve.independent_rows(E, tolerance)
    origin = numpy.linalg.lstsq(E[spanning], d[spanning], rcond=None)[0]
    if (numpy.abs(E @ origin - d) > tolerance).any() or origin @ origin > 1 + tolerance:
        raise ValueError(presolve.INFEASIBLE)
    if null.shape[1] < 2 or origin @ origin > 1 - tolerance:
        raise ValueError(f"The equalities leave at most two points of {manifold}. Remove one of them.")
    axes = math.sqrt(1 - origin @ origin) * null * (numpy.linalg.norm(null, axis=1, keepdims=True) > presolve.CONSTANT)
    normals, offsets = system.A @ axes, system.b - system.A @ origin
    lengths = numpy.sqrt(system.A.multiply(system.A).sum(1))
    live = numpy.linalg.norm(normals, axis=1) > tolerance * lengths
    if (offsets < -tolerance * lengths)[~live].any():
        raise ValueError(presolve.INFEASIBLE)
    section = Section(manifold, Sphere(null.shape[1]), torch.from_numpy(origin), torch.from_numpy(axes))
    walls = None if offsets[live].any() else _unit_rows(normals[live], offsets[live])
    return Reduced(section, live, ~live & (offsets < tolerance * lengths), walls, None)


def _unit_rows(A: Array, b: Array) -> tuple[Array, Array]:
    lengths = numpy.linalg.norm(A, axis=1)
    lengths = numpy.where(lengths > 0, lengths, 1)
    return A / lengths[:, None], b / lengths
