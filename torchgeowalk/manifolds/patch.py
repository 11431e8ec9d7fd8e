"""The part of a ``LevelSet`` that is a graph over one tangent plane. Unlike the whole, it has coordinates."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.level_set import LevelSet
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.randomness import Randomness

_STEEPEST = 2  # the log of the factor by which a point's area may be foreshortened more than the typical one's


class Patch(Manifold):
    """The points that Newton's method reaches along the normals at ``center``, from its tangent plane.

    It serves to draw from a Gaussian and to move in its parametrization, and has no geodesics.
    """

    exact = False

    def __init__(self, surface: LevelSet, center: Tensor) -> None:
        super().__init__()
        self.surface, self.shape, self.dim = surface, surface.shape, surface.dim
        self.center = center
        self.axes = torch.linalg.svd(surface.normals(center).vectors)[2][surface.rank :]
        self.at_center = surface.normals(center)

    def projx(self, x: Tensor) -> Tensor:
        return self.surface.projx(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.surface.proju(x, u)

    def holds(self, x: Tensor) -> bool:
        """Whether all these points are in the patch, and none is near a fold."""
        start = self.center + self.coordinates(x) @ self.axes
        reached = self.surface.leads_to(self.at_center.repeated(x), start, x, self.center)
        log_cosines = self.at_center.log_cosine(self.surface.normals(x))
        return bool(reached.all() and log_cosines.min() > log_cosines.median() - _STEEPEST)

    def coordinates(self, x: Tensor) -> Tensor:
        return (x - self.center) @ self.axes.mT

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The point, with its first derivative, and the log of its foreshortening: infinite if there is no point."""
        surface, start = self.surface, self.center + q @ self.axes
        with torch.no_grad():
            x, settled = surface.project_along(self.at_center.repeated(q), start, self.center)
            normals = surface.normals(x)
        log_cosine = torch.where((settled & normals.others_hold)[..., 0], self.at_center.log_cosine(normals), math.inf)
        if start.requires_grad:
            shift = (start - start.detach()).unsqueeze(-1)
            across = linalg.solve(normals.vectors @ self.at_center.vectors.mT, normals.vectors @ shift)
            x = x + (shift - self.at_center.vectors.mT @ across).squeeze(-1)
        return x, log_cosine

    def parametrization(self) -> Parametrization:
        return _Graph(self)

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def free_size(self) -> int:
        return self.dim

    def free_scales(self) -> list[float]:
        return [0.0] * self.dim

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.coordinates(x), -self.at_center.log_cosine(self.surface.normals(x.detach()))

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        x, log_cosine = self.lower(free)
        return torch.where(log_cosine.isfinite().unsqueeze(-1), x, math.nan)


class _Graph(Parametrization):
    def __init__(self, patch: Patch) -> None:
        super().__init__(patch, patch.dim, patch.dim)
        self.patch = patch

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.patch.coordinates(x)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.patch.lower(q)


def patch_around(surface: LevelSet, x: Tensor) -> Patch | None:
    """One that holds all the points ``(k, n)``, if there is any."""
    center = surface.projx(x.mean(0))
    if not center.isfinite().all():
        return None
    patch = Patch(surface, center)
    return patch if patch.holds(x) else None
