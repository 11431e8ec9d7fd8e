"""Coordinates in which a polytope is round: those of an ellipsoid that is nearly the largest inside it."""

import numpy
import scipy.linalg

from torchgeowalk.regions.presolve import Array

MOST_NEWTON_STEPS = 200  # each at least doubles the room at some wall that is far too near
CENTRED = 0.25  # a Newton decrement below 1 proves that the barrier has a minimum, and so that the body is bounded
REWEIGHTINGS = 12  # after which the ellipsoid's axes change by a few percent
EVEN_WEIGHT = 0.05  # of the walls' mean weight is kept by each, so that the centre stays off them all
TO_THE_WALL = 0.9  # the most of the way that a step goes
PARALLEL_DIGITS = 6  # in which the unit normals of parallel walls agree
HALVINGS = 20  # of a step, among which the best is taken


def inscribed_ellipsoid(A: Array, b: Array) -> tuple[Array, Array] | None:
    """The ``center`` and ``root`` of ``center + root @ ball`` in ``A q <= b``, for ``b > 0``; ``None`` if unbounded.

    It is the Dikin ellipsoid of a barrier whose weights are the walls' own leverage scores. That fixed point is John's
    ellipsoid (Cohen, Cousins, Lee and Yang 2019), which repeated and distant walls do not distort.
    """
    m, k = A.shape
    if m <= k:
        return None
    center, weights, reweightings = numpy.zeros(k), numpy.ones(m), 0
    for _ in range(MOST_NEWTON_STEPS):
        slopes = A / (b - A @ center)[:, None]
        q, r = scipy.linalg.qr(numpy.sqrt(weights)[:, None] * slopes, mode="economic", check_finite=False)
        sizes = numpy.abs(r.diagonal())
        if not sizes.min() > numpy.finfo(float).eps * sizes.max():
            return None
        pull = q.T @ numpy.sqrt(weights)
        if reweightings == REWEIGHTINGS:
            return center, scipy.linalg.solve_triangular(r, numpy.eye(k))
        direction = -scipy.linalg.solve_triangular(r, pull)
        closing = slopes @ direction
        if pull @ pull > CENTRED**2 and closing.max() <= 0:
            return None
        times = min(m, TO_THE_WALL / max(closing.max(), 1 / m)) * 0.5 ** numpy.arange(HALVINGS)
        center = center + times[(numpy.log1p(-numpy.outer(times, closing)) @ weights).argmax()] * direction
        if reweightings or pull @ pull < CENTRED**2:
            weights = (q * q).sum(1) + EVEN_WEIGHT * k / m
            reweightings += 1
    return None


def needed_walls(normals: Array, offsets: Array) -> Array:
    """The indices of the unit ``normals`` that are neither behind a parallel one nor beyond the reach of John's bound.

    A body lies within its dimension times that ellipsoid. Twice that leaves room for an inexact one.
    """
    order = numpy.argsort(offsets)
    order = order[offsets[order] < 2 * normals.shape[1] * max(offsets.min(), 1)]
    first = numpy.unique(normals[order].round(PARALLEL_DIGITS) + 0, axis=0, return_index=True)[1]
    return numpy.sort(order[first])
