"""Geodesic balls, on which a function of the distance from the centre has one-dimensional integrals."""

from collections.abc import Callable

import numpy
import scipy.special
import torch
from numpy import ndarray

import torchgeowalk as gw

Profile = Callable[[ndarray], ndarray]

#: Convex on a cap of radius 1. The cone of the distance is the extreme case of each inequality.
PROFILES: dict[str, Profile] = {"distance": lambda t: t, "distance²": lambda t: t * t}


def cap(n: int) -> gw.Ball:
    """The cap of radius 1 in Sⁿ, around the last axis."""
    return gw.Ball(gw.Sphere(n + 1), torch.eye(n + 1, dtype=torch.float64)[-1], 1.0)


class Radial:
    """Gauss-Legendre quadrature, in logarithms, over a ball in Sⁿ, or with ``shell=numpy.sinh`` in Hⁿ."""

    def __init__(self, n: int, radius: float = 1.0, shell: Profile = numpy.sin) -> None:
        # Cold laws crowd at the centre and negative temperatures at the rim, so the panels shrink towards both.
        near = numpy.geomspace(1e-10, 1, 300)
        edges = radius * numpy.unique(numpy.concatenate([near, 1 - near]))
        nodes, weights = scipy.special.roots_legendre(12)
        half = numpy.diff(edges)[:, None] / 2
        self.distance = (edges[:-1, None] + half * (1 + nodes)).ravel()
        self.log_weight = numpy.log(half * weights).ravel() + (n - 1) * numpy.log(shell(self.distance))

    def log_z(self, f: Profile, beta: ndarray | float) -> ndarray:
        """``log ∫ exp(-beta f)``, up to the area of the unit sphere, for each ``beta``."""
        return scipy.special.logsumexp(self._log_mass(f, beta), axis=-1)

    def mean(self, f: Profile, beta: ndarray | float) -> ndarray:
        return scipy.special.softmax(self._log_mass(f, beta), axis=-1) @ f(self.distance)

    def _log_mass(self, f: Profile, beta: ndarray | float) -> ndarray:
        return self.log_weight - numpy.multiply.outer(beta, f(self.distance))
