"""A polytope's affine hull and a point inside it, by linear programs on HiGHS. Everything here is NumPy, in float64."""

import math
from typing import Any, NamedTuple

import numpy
import scipy.linalg
import scipy.optimize
import scipy.sparse

Array = Any

NO_BOUND = 1e20  # a wall this far off is taken to stand for none, as in HiGHS, unless the body then misses it
SCALING_SWEEPS = 30  # of Curtis and Reid's (1972) scaling, which needs only orders of magnitude
TYPICAL_BOUND = 1e3  # after scaling. HiGHS's tolerances are absolute, so they are then parts in 1e12
FEASIBILITY, LEAST_SLACK = 1e-9, 1e-8  # HiGHS's tolerance, and the room that shows a wall to be no equality
DEPENDENT = 1e-10  # a unit row this near to the span of others depends on them
CONSTANT = 1e-13  # a coordinate or a wall with no more slope than this along the hull is constant, but for rounding
DATA_ROUNDINGS = 30  # of the data's own precision, by which dependent equalities may disagree
SHOWN_ROWS = 10

INFEASIBLE = "No interior was found: the constraints are infeasible, so no point meets them all. Check their signs."
CONTRADICTORY = (
    "The equalities are infeasible: row {} of A_eq is a combination of others, but its b_eq is not the same "
    "combination of theirs. Check that totals balance."
)
TROUBLED = (
    "The polytope is numerically troubled: {}. Give it in float64, tighten bounds that are far looser than needed, "
    "and state directions that are all but fixed in A_eq."
)


class System(NamedTuple):
    """``A x <= b`` and ``E x = d``, with sparse matrices."""

    A: Array
    b: Array
    E: Array
    d: Array


class Hull(NamedTuple):
    """The points ``origin + basis @ q``. The origin is inside every wall that is not constant on them."""

    origin: Array
    basis: Array
    #: Masks of those walls, and of the ones that hold with equality at every point.
    walls: Array
    tight: Array


def inequalities(A: Array, b: Array) -> System:
    return System(scipy.sparse.csr_array(A), b, scipy.sparse.csr_array((0, A.shape[1])), b[:0])


def coordinate_units(system: System) -> Array:
    """The size of each coordinate, such that the entries and the bounds of each row are as alike as they can be."""
    entries = scipy.sparse.vstack([system.A, system.E]).tocoo()
    bounds, (rows, columns) = numpy.concatenate([system.b, system.d]), entries.shape
    logs, stated = numpy.log(numpy.abs(entries.data)), bounds != 0
    log_bounds = numpy.log(numpy.abs(bounds), where=stated, out=numpy.zeros(rows))
    in_row = (numpy.bincount(entries.row, minlength=rows) + stated).clip(1)
    in_column = numpy.bincount(entries.col, minlength=columns).clip(1)
    log_units = numpy.zeros(columns)
    for _ in range(SCALING_SWEEPS):
        sizes = (numpy.bincount(entries.row, logs + log_units[entries.col], rows) + log_bounds) / in_row
        log_units = numpy.bincount(entries.col, sizes[entries.row] - logs, columns) / in_column
        if stated.any():  # sweeps alone are slow to carry the bounds' size through rows that have none
            sums = numpy.bincount(entries.row, logs + log_units[entries.col], rows)
            log_units += numpy.mean((log_bounds - sums / (in_row - stated).clip(1))[stated])
    return 2.0 ** numpy.round(log_units / math.log(2))  # powers of 2 scale without rounding


def _scaled(system: System) -> tuple[System, Array]:
    """In units that suit HiGHS, and with rows of length 1. Returns those units too."""
    units, parts = coordinate_units(system) / 2 ** round(math.log2(TYPICAL_BOUND)), []
    for matrix, bound in (system[:2], system[2:]):
        matrix = matrix @ scipy.sparse.diags_array(units)
        lengths = numpy.sqrt(matrix.multiply(matrix).sum(1))
        lengths = numpy.where(lengths > 0, lengths, 1)
        parts += [scipy.sparse.csr_array(matrix.multiply(1 / lengths[:, None])), bound / lengths]
    return System(*parts), units


def _most_room(system: System, shares: Array, most: float) -> Array:
    """The ``x`` that maximises the sum of ``t``, where each wall leaves ``shares @ t`` of room and ``t <= most``."""
    n, k = system.A.shape[1], shares.shape[1]
    solution = scipy.optimize.linprog(
        numpy.repeat([0.0, -1.0], [n, k]),
        scipy.sparse.hstack([system.A, shares]),
        system.b,
        scipy.sparse.hstack([system.E, scipy.sparse.csr_array((len(system.d), k))]),
        system.d,
        bounds=[(None, None)] * n + [(0, most)] * k,
        options={"primal_feasibility_tolerance": FEASIBILITY, "dual_feasibility_tolerance": FEASIBILITY},
    )
    if solution.status == 2:
        raise ValueError(INFEASIBLE)
    if not solution.success:
        raise ValueError(TROUBLED.format(f"a linear program failed ({solution.message})"))
    return solution.x[:n]


def _relative_interior(system: System) -> tuple[Array, Array]:
    """A point that is off every wall that any point is off, and a mask of the others, which are hidden equalities."""
    tight, points = numpy.ones(len(system.b), dtype=bool), []
    identity = scipy.sparse.eye_array(len(system.b), format="csc")
    while True:
        points.append(_most_room(system, identity[:, tight], 1.0))
        freed = tight & (system.b - system.A @ points[-1] > LEAST_SLACK)
        tight &= ~freed
        if not (freed.any() and tight.any()):
            return numpy.mean(points, 0), tight


def without_far_walls(system: System) -> System:
    near = system.b < NO_BOUND * abs(system.A).sum(1)
    return system._replace(A=system.A[near], b=system.b[near])


def deepest_point(A: Array, b: Array) -> Array:
    """The centre of a largest ball in ``A x <= b``, once each coordinate is scaled. There must be room for one."""
    whole = inequalities(A, b)
    for system in (without_far_walls(whole), whole):
        scaled, units = _scaled(system)
        most = numpy.abs(scaled.b).max(initial=TYPICAL_BOUND)
        x = units * _most_room(scaled, scipy.sparse.csr_array(abs(scaled.A).sum(1)[:, None] > 0), most)
        if ((A @ x < b) | ~A.any(1)).all():
            return x
    rows = numpy.flatnonzero(_relative_interior(scaled)[1] & A.any(1)).tolist()
    if not rows:
        raise ValueError(TROUBLED.format("it is too thin for a point inside to be found"))
    shown = ", ".join(map(str, rows[:SHOWN_ROWS])) + ", ..." * (len(rows) > SHOWN_ROWS)
    raise ValueError(
        f"No interior was found: rows {shown} hold with equality at every point (those of lower and upper follow "
        f"those of A). State such constraints as A_eq and b_eq, or loosen b."
    )


def independent_rows(E: Array, tolerance: float) -> tuple[Array, Array]:
    """Of a dense matrix with rows no longer than 1: the indices of rows that span it, and its null space's basis."""
    if not len(E):
        return numpy.arange(0), numpy.eye(E.shape[1])
    q, r, order = scipy.linalg.qr(E.T, pivoting=True)
    rank = int((numpy.abs(r.diagonal()) > tolerance).sum())
    return order[:rank], q[:, rank:]


def affine_hull(system: System, eps: float) -> Hull:
    """``eps`` is the precision in which the equalities were given."""
    far = system.b >= NO_BOUND * abs(system.A).sum(1)
    if far.any():
        hull = affine_hull(without_far_walls(system), eps)
        if (system.A[far] @ hull.origin < system.b[far]).all():
            walls, tight = far & (system.A @ hull.basis).any(1), numpy.zeros_like(far)
            walls[~far], tight[~far] = hull.walls, hull.tight
            return hull._replace(walls=walls, tight=tight)
    (A, b, all_rows, all_values), units = _scaled(system)
    tolerance = max(DEPENDENT, DATA_ROUNDINGS * eps)
    spanning = independent_rows(all_rows.toarray(), tolerance)[0]
    E, d = all_rows[spanning], all_values[spanning]
    x, tight = _relative_interior(System(A, b, E, d))
    if (numpy.abs(all_rows @ x - all_values) > tolerance * (TYPICAL_BOUND + numpy.linalg.norm(x))).any():
        raise ValueError(CONTRADICTORY.format(int(numpy.abs(all_rows @ x - all_values).argmax())))

    # A coordinate that a bound pins takes that bound's very value, so that no rounding puts it outside.
    single = numpy.flatnonzero(tight & (numpy.diff(A.indptr) == 1))
    first = system.A.indptr[single]
    pinned = system.A.indices[first]
    x[pinned] = system.b[single] / system.A.data[first] / units[pinned]
    free = numpy.setdiff1d(numpy.arange(len(x)), pinned)
    tight_rows = numpy.setdiff1d(numpy.flatnonzero(tight), single)
    E, d = scipy.sparse.vstack([E, A[tight_rows]]).tocsr(), numpy.concatenate([d, b[tight_rows]])
    spanning, null = independent_rows(dense := E[:, free].toarray(), DEPENDENT)
    if len(spanning):
        x[free] += scipy.linalg.lstsq(dense[spanning], (d - E @ x)[spanning], lapack_driver="gelsy")[0]
    basis = numpy.zeros((len(x), null.shape[1]))
    basis[free] = null * (numpy.linalg.norm(null, axis=1, keepdims=True) > CONSTANT)
    walls = ~tight & (numpy.linalg.norm(A @ basis, axis=1) > CONSTANT)
    if (A @ x >= b)[walls].any():
        raise ValueError(TROUBLED.format("it is too thin for a point inside to be found"))
    return Hull(units * x, units[:, None] * basis, walls, tight)
