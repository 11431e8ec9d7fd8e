"""Coordinates in which a polytope is round: first an inscribed ellipsoid's, and then those of its own covariance."""

import math

import numpy
import scipy.linalg
import scipy.special

from torchgeowalk.regions.presolve import Array

MOST_NEWTON_STEPS = 200  # each at least doubles the room at some wall that is far too near
CENTRED = 0.25  # a Newton decrement below 1 proves that the barrier has a minimum, and so that the body is bounded
REWEIGHTINGS = 12  # after which the ellipsoid's axes change by a few percent
EVEN_WEIGHT = 0.05  # of the walls' mean weight is kept by each, so that the centre stays off them all
TO_THE_WALL = 0.9  # the most of the way that a step goes
HALVINGS = 20  # of a step, among which the best is taken
MOST_SWEEPS, DAMPING, SETTLED = 200, 0.5, 0.01  # of expectation propagation, and the change in deviations that ends it
LEAST_CAVITY = 1e-4  # the share of a direction's precision that the other walls are taken to supply, at the least
FARTHEST = 100.0  # deviations outside a wall, beyond which the variance of a truncated normal is lost to rounding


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
            scores = (q * q).sum(1) + EVEN_WEIGHT * k / m
            weights = (weights + scores) / 2 if reweightings else scores  # undamped, the centre would swing
            reweightings += 1
    return None


def needed_walls(normals: Array, offsets: Array, digits: int) -> Array:
    """The indices of the unit ``normals`` that are not behind one that agrees with them to so many digits."""
    order = numpy.argsort(offsets)
    first = numpy.unique(normals[order].round(digits) + 0, axis=0, return_index=True)[1]
    return numpy.sort(order[first])


def moments(normals: Array, offsets: Array) -> tuple[Array, Array]:
    """Nearly the mean and a root of the covariance of the uniform law on ``normals @ q <= offsets``.

    The body should hold the unit ball as its inscribed ellipsoid. That alone can misjudge a direction's spread by the
    root of the dimension. Expectation propagation replaces each wall by a Gaussian factor along its normal, such that
    the product has the moments that the true wall would give it (Braunstein, Muntoni and Pagnani 2017).
    """
    k = normals.shape[1]
    precisions, pulls, before = offsets**-2.0, numpy.zeros(len(offsets)), numpy.ones(len(offsets))
    best = numpy.zeros(k), numpy.eye(k)
    for _ in range(MOST_SWEEPS):
        factor = scipy.linalg.cholesky(normals.T @ (precisions[:, None] * normals), check_finite=False)
        root = scipy.linalg.lapack.dtrtri(factor)[0]
        rows = normals @ root
        center = root @ (rows.T @ pulls)
        means, variances = normals @ center, (rows * rows).sum(1)
        if (means < offsets).all():
            best = center, root
        if numpy.abs(numpy.log(variances / before)).max() < 2 * SETTLED:
            break
        others = numpy.maximum(1 / variances - precisions, LEAST_CAVITY / variances)
        other_pulls, before = means / variances - pulls, variances
        cut_means, cut_variances = _truncated(other_pulls / others, others**-0.5, offsets)
        precisions += DAMPING * (1 / cut_variances - others - precisions)
        pulls += DAMPING * (cut_means / cut_variances - other_pulls - pulls)
    return best


def _truncated(means: Array, deviations: Array, limits: Array) -> tuple[Array, Array]:
    """The means and variances of normal laws that are cut off above ``limits``."""
    z = numpy.maximum((limits - means) / deviations, -FARTHEST)
    hazard = math.sqrt(2 / math.pi) / scipy.special.erfcx(-z / math.sqrt(2))
    cut_means = numpy.where(z > 0, means - deviations * hazard, limits - deviations * (z + hazard))
    return cut_means, deviations**2 * (1 - hazard * (z + hazard))
