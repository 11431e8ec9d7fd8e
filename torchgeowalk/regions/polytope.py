import copy
import math
from typing import Any, Self

import numpy
import scipy.sparse
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Euclidean, LevelSet, Manifold, Sphere, linalg
from torchgeowalk.manifolds.level_set import Flat
from torchgeowalk.regions import constraints, sections
from torchgeowalk.regions.base import Region
from torchgeowalk.regions.chords import circle_chord
from torchgeowalk.regions.presolve import System
from torchgeowalk.regions.unwrapping import windows


class Polytope(Region):
    """``{x : A @ x <= b, A_eq @ x == b_eq, lower <= x <= upper}``, for ``x`` flattened.

    Equalities work on flat spaces and spheres. They may be dependent, and on a flat space the inequalities may hide
    more. Volumes and densities are then taken within the affine hull, whose dimension is ``dim``. Points stay in your
    coordinates, and by default a run is in float64 if ``A_eq`` is a NumPy, pandas or SciPy matrix, or bounds need it.

    Complex entries flatten to (real, imaginary) pairs. An angle, as on a ``Torus``, that the constraints bound on both
    sides counts up to whole turns, so its range may cross ±π. So does a difference of angles. Any other angle is read
    as it is stored, in [-π, π).

    Args:
        manifold: Any of ours.
        A: Real, ``(m, manifold.size)``, with a row for each constraint: dense or sparse, from torch, NumPy or SciPy.
        b: A number or ``(m,)``; by default 0, which makes a cone. An entry of ``None`` or ``inf`` is no bound.
        A_eq, b_eq: Likewise, for equalities.
        lower, upper: A number, or one for each entry of a point. ``None`` or an infinity is no bound.

    Example:
        >>> Polytope(Sphere(2), -torch.eye(2)).contains(torch.tensor([[0.6, 0.8], [0.6, -0.8]]))
        tensor([ True, False])
        >>> Polytope(Euclidean(3), A_eq=[[1, 1, 1]], b_eq=1, lower=0).dim
        2
    """

    has_levels, has_oracle = True, False

    def __init__(
        self,
        manifold: Manifold,
        A: Any = None,
        b: Any = None,
        *,
        A_eq: Any = None,
        b_eq: Any = None,
        lower: Any = None,
        upper: Any = None,
    ) -> None:
        self._attach(manifold)
        if A is None and A_eq is None and lower is None and upper is None:
            raise ValueError(f"A Polytope needs A, A_eq, lower or upper. For all of {manifold}, pass that itself.")
        self.ambient, self.given = manifold, tuple(map(constraints.dense, (A, b, A_eq, b_eq, lower, upper)))
        stated = [checks.stated(value) for value in (*self.given[0:3:2], lower, upper)]
        self.like = next((tensor for tensor in stated if tensor is not None), None)
        if self.like is None and isinstance(self.given[2], numpy.ndarray):
            self.like = torch.zeros((), dtype=torch.float64)
        self.reduced: sections.Reduced | None = None
        with torch.enable_grad():  # whatever the caller's mode, the presolve notes what has no derivative
            self._read()
            if self.has_equalities or (self._may_be_rounded() and sections.has_uneven_units(self._system())):
                self._reduce()
        self._finish()

    def _tensors(self) -> list[Tensor]:
        items = (item for value in self.given for item in (value if isinstance(value, list | tuple) else [value]))
        return [item for item in items if isinstance(item, Tensor)]

    def _read(self) -> None:
        """``A`` and ``b``; the bounds, as ``constraints.Bounds`` holds them; and the ``equalities``."""
        manifold, (A, b, A_eq, b_eq, lower, upper) = self.ambient, self.given
        self.A, self.b = constraints.rows(manifold, ("A", "b"), A, b, math.inf)
        if A is None and self.like is not None:
            self.A, self.b = self.A.to(self.like), self.b.to(self.like)
        absent = self.b == math.inf  # such a row becomes 0 <= 1, so that the others keep their numbers
        self.A, self.b = self.A.masked_fill(absent[:, None], 0), self.b.masked_fill(absent, 1)
        self.equalities = constraints.rows(manifold, ("A_eq", "b_eq"), A_eq, b_eq, None)
        self.has_equalities = A_eq is not None
        self.columns, self.signs, self.limits = self.b.new_zeros(0, dtype=torch.int64), self.b[:0], self.b[:0]
        if lower is None and upper is None:
            return
        low = constraints.limits(manifold, "lower", lower, -math.inf)
        high = constraints.limits(manifold, "upper", upper, math.inf)
        self.columns, self.signs, self.limits = constraints.bounds(low, high, self.A.device)
        if self.like is None and constraints.needs_float64(low, high):
            self.like = torch.zeros((), dtype=torch.float64)
        if (fixed := low.cpu() == high.cpu()).any():
            E, d = (part.cpu() for part in self.equalities)
            pins = torch.nn.functional.one_hot(fixed.nonzero()[:, 0], manifold.size)
            self.equalities, self.has_equalities = (torch.cat([E, pins]), torch.cat([d, low.cpu()[fixed]])), True

    def _may_be_rounded(self) -> bool:
        return self.ambient.flat and not any(tensor.is_meta for tensor in self._tensors())

    def _system(self) -> System:
        A, b, columns, signs, limits, E, d = (
            part.detach().cpu().double().numpy()
            for part in (self.A, self.b, self.columns, self.signs, self.limits, *self.equalities)
        )
        bounds = scipy.sparse.csr_array((signs, (range(len(signs)), columns.astype(int))), (len(signs), A.shape[1]))
        walls = scipy.sparse.vstack([scipy.sparse.csr_array(A), bounds], format="csr")
        return System(walls, numpy.concatenate([b, limits]), scipy.sparse.csr_array(E), d)

    def _reduce(self) -> None:
        eps = 0.0 if self.given[2] is None else max(torch.finfo(part.dtype).eps for part in self.equalities)
        reduced = sections.reduce(self.ambient, self._system(), eps)
        if self.has_equalities or reduced.manifold.dim == self.ambient.dim:  # else the search for a start says why not
            reduced.manifold.sources = self._without_derivative(torch.from_numpy(reduced.tight).to(self.A.device))
            self.reduced, self.snapshot = reduced, [tensor.detach().clone() for tensor in self._tensors()]

    def _without_derivative(self, tight: Tensor) -> tuple[Tensor, ...]:
        """Tensors that, if they changed, could change the dimension, or the radius of a sphere's section."""
        rows, bounds = tight.split([len(self.b), len(self.limits)])
        entries = [self.A[rows], self.b[rows], self.limits[bounds]]
        return constraints.sources(*entries, *(self.equalities if tight.any() or not self.ambient.flat else ()))

    def _finish(self) -> None:
        self.count = len(self.b) + len(self.limits)
        if self.reduced is None:
            self._write_bounds_as_rows()
            cone = isinstance(self.ambient, Sphere) and (self._is_homogeneous() or not self.b[self.A.any(1)].any())
            self.connected = cone or isinstance(self.ambient, Euclidean)
        else:
            self._enter_section(self.reduced)
        if not len(self.b) + len(self.limits):
            self.A, self.b = self.A.new_zeros(1, self.ambient.size), self.b.new_ones(1)
        lengths = self.A.detach().norm(dim=-1)
        self.lengths = torch.where(lengths > 0, lengths, 1)
        additions = ((self.A != 0).sum(-1) - 1).clamp_min(0)
        self.blurs = (self.A.abs() * (2 * additions.sqrt() / self.lengths).unsqueeze(-1)).detach()
        self.rounds: list[slice] = []
        if periods := self.ambient.coordinate_periods():
            self._plan_unwrapping(periods)

    def _is_homogeneous(self) -> bool:
        return all(value is None for value in self.given[1:])

    def _write_bounds_as_rows(self) -> None:
        if len(self.limits):
            normals = self.signs[:, None] * torch.nn.functional.one_hot(self.columns, self.ambient.size)
            self.A, self.b = torch.cat([self.A, normals]), torch.cat([self.b, self.limits])
            self.columns, self.signs, self.limits = self.columns[:0], self.signs[:0], self.limits[:0]

    def _enter_section(self, reduced: sections.Reduced) -> None:
        """Leave out the rows that the equalities decide."""
        self.manifold, self.connected = reduced.manifold, reduced.walls is not None
        rows, bounds = torch.from_numpy(reduced.live).to(self.A.device).split([len(self.b), len(self.limits)])
        self.A, self.b = self.A[rows], self.b[rows]
        self.columns, self.signs, self.limits = self.columns[bounds], self.signs[bounds], self.limits[bounds]
        if reduced.walls is not None and len(reduced.walls[1]):
            self.normals, self.offsets = map(torch.from_numpy, reduced.walls)
        elif reduced.walls is not None:
            self.normals, self.offsets = self.A.new_zeros(1, self.manifold.noise_size), self.A.new_ones(1)
        E, d = self.equalities
        self.slides = torch.is_grad_enabled() and (E.requires_grad or d.requires_grad) and not self.manifold.learnable()
        if self.slides:
            self.correction = torch.linalg.pinv(E.detach()).mT

    def _plan_unwrapping(self, periods: dict[int, float]) -> None:
        """A row of ``gauges`` counts the turns by which one angle is off ``middles``; that of ``turns`` is one turn."""
        a, b = (part.detach().cpu().double().numpy() for part in (self.A, self.b))
        rows: list[tuple[Any, ...]] = []
        for angles in windows(a, b, periods):
            self.rounds.append(slice(len(rows), len(rows) + len(angles)))
            for index, (normal, low, high) in angles.items():
                turn = periods[index] * numpy.eye(1, len(normal), index)[0]
                rows.append((normal / (normal @ turn), 0.5 * (low + high) / (normal @ turn), turn))
        if rows:
            columns = (torch.from_numpy(numpy.array(column)) for column in zip(*rows, strict=True))
            self.gauges, self.middles, self.turns = (column.to(self.A.dtype).to(self.A.device) for column in columns)

    def __repr__(self) -> str:
        equalities = f", {len(self.equalities[1])} equalities" if self.has_equalities else ""
        return f"Polytope({self.ambient}, {self.count} constraints{equalities})"

    @property
    def dim(self) -> int:
        """Of the affine hull, or of the part of the sphere where the equalities hold."""
        return self.flattened().manifold.dim

    def flattened(self) -> "Polytope":
        """On a linear ``LevelSet``: the same set with its equations as equalities, so that it gets the presolve."""
        flat = self.manifold.current() if isinstance(self.manifold, LevelSet) else None
        if not isinstance(flat, Flat) or flat.learnable():
            return self
        (A, b, _, _, lower, upper), (A_eq, b_eq) = self.given, flat.equalities
        body = Polytope(Euclidean(flat.size), A, b, A_eq=A_eq, b_eq=b_eq, lower=lower, upper=upper)
        body.like = self.like
        return body

    def on(self, manifold: Manifold) -> Self:
        A, b, A_eq, b_eq, lower, upper = self.given
        return type(self)(manifold, A, b, A_eq=A_eq, b_eq=b_eq, lower=lower, upper=upper)

    def renewed(self, batch: int | None) -> Self:
        """The presolve is repeated only if a tensor has changed."""
        if self.reduced is not None and not all(map(torch.equal, self._tensors(), self.snapshot)):
            vars(self).update(vars(self.on(self.ambient)))
        region = copy.copy(self)
        region.batch = batch
        if self.reduced is None:
            region.manifold = region.ambient = self.ambient.current()
        region._read()
        region._finish()
        return region

    def prepared(self, dtype: torch.dtype, device: torch.device, batch: int | None) -> Self:
        with torch.no_grad():
            return super().prepared(dtype, device, batch)

    def slide(self, x: Tensor) -> Tensor:
        """The move is along the hull's normals, and so keeps its volume to first order."""
        if not self.slides:
            return x
        flat = self.manifold.flatten(x)
        E, d = (part.to(flat) for part in self.equalities)
        misses = (d - d.detach()) - flat.detach() @ (E - E.detach()).mT
        return self.manifold.unflatten(flat + misses @ self.correction.to(flat))

    def levels(self, x: Tensor) -> Tensor:
        flat = self.manifold.flatten(self.slide(x))
        for rows in self.rounds:
            turns = (flat @ self.gauges[rows].to(flat).mT - self.middles[rows].to(flat)).round()
            flat = flat - turns @ self.turns[rows].to(flat)
        levels = (flat @ self.A.to(flat).mT - self.b.to(flat)) / self.lengths.to(flat)
        if not len(self.limits):
            return levels
        bounded = flat.index_select(-1, self.columns.to(flat.device))
        return torch.cat([levels, torch.addcmul(-self.limits.to(flat), bounded, self.signs.to(flat))], -1)

    def clears(self, x: Tensor) -> Tensor:
        """A sum's rounding error grows as the root of its number of terms, in our order of them and in the user's."""
        flat, levels = self.manifold.flatten(x), self.levels(x)
        margins = torch.finfo(flat.dtype).eps * (flat.abs() @ self.blurs.to(flat).mT)
        if self.reduced is not None:
            blur = self.reduced.manifold.blur(x)
            margins = margins + blur @ self.A.to(flat).abs().mT / self.lengths.to(flat)
            margins = torch.cat([margins, blur.index_select(-1, self.columns.to(flat.device))], -1)
        return (levels + margins).amax(-1) < 0

    def hints(self) -> list[Tensor]:
        center = None if self.reduced is None else self.reduced.center
        return [] if center is None else [center.to(self.A)]

    def walls(self) -> tuple[Tensor, Tensor] | None:
        if not self.connected:
            return None
        if self.reduced is not None:
            return self.normals, self.offsets
        return self.A / self.lengths.unsqueeze(-1), self.b / self.lengths

    def chord(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.manifold, Sphere):
            return None  # in a flat space, the walls give the chords
        normals = self.A.to(x).mT
        return circle_chord(x @ normals, v @ normals, self.b.to(x), linalg.norm(v))
