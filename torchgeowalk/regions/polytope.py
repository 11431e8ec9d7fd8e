from typing import Any

import numpy
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Euclidean, Manifold, Sphere, linalg
from torchgeowalk.regions.base import Region
from torchgeowalk.regions.chords import circle_chord
from torchgeowalk.regions.unwrapping import windows


class Polytope(Region):
    """``{x : A @ flatten(x) <= b}``. Complex entries flatten to (real, imaginary) pairs.

    An angle, as on a ``Torus``, that the constraints bound on both sides counts up to whole turns, so its range may
    cross ±π. So does a difference of angles. Any other angle is read as it is stored, in [-π, π).

    Args:
        manifold: Any of ours.
        A: Real, ``(m, manifold.size)``, with a row for each constraint.
        b: A number or ``(m,)``; by default 0, which makes a cone. Like ``A``, it may require gradients.

    Example:
        >>> Polytope(Sphere(2), -torch.eye(2)).contains(torch.tensor([[0.6, 0.8], [0.6, -0.8]]))
        tensor([ True, False])
    """

    has_levels, has_oracle = True, False

    def __init__(self, manifold: Manifold, A: Any, b: Any = None) -> None:
        self._attach(manifold)
        self.given = (A, b)
        self.like = checks.stated(A)
        self.A = torch.atleast_2d(checks.tensor("A", A))
        if self.A.ndim != 2 or self.A.shape[1] != manifold.size or not len(self.A) or self.A.is_complex():
            raise ValueError(
                f"A must be real, with a row for each constraint and {manifold.size} columns, one for each number "
                f"in a point of {manifold}; got shape {tuple(self.A.shape)}."
            )
        bound = checks.tensor("b", 0 if b is None else b)
        if bound.device != self.A.device:
            bound = bound.to(self.A.dtype).to(self.A.device)
        if bound.ndim and bound.shape != self.A.shape[:1]:
            raise ValueError(f"b must be a number or have shape ({len(self.A)},), got {tuple(bound.shape)}.")
        self.b = bound.expand(len(self.A))
        lengths = self.A.detach().norm(dim=-1)
        self.lengths = torch.where(lengths > 0, lengths, 1)
        cone = isinstance(manifold, Sphere) and (b is None or not self.b.any())
        self.connected = cone or isinstance(manifold, Euclidean)
        self.rounds: list[slice] = []
        if periods := manifold.coordinate_periods():
            self._plan_unwrapping(periods)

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
        return f"Polytope({self.manifold}, {len(self.A)} constraints)"

    def levels(self, x: Tensor) -> Tensor:
        flat = self.manifold.flatten(x)
        for rows in self.rounds:
            turns = (flat @ self.gauges[rows].to(flat).mT - self.middles[rows].to(flat)).round()
            flat = flat - turns @ self.turns[rows].to(flat)
        return (flat @ self.A.to(flat).mT - self.b.to(flat)) / self.lengths.to(flat)

    def walls(self) -> tuple[Tensor, Tensor] | None:
        return (self.A / self.lengths.unsqueeze(-1), self.b / self.lengths) if self.connected else None

    def chord(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.manifold, Sphere):
            return None  # in a flat space, the walls give the chords
        normals = self.A.to(x).mT
        return circle_chord(x @ normals, v @ normals, self.b.to(x), linalg.norm(v))
