"""The manifolds that every test here runs over. A new manifold adds a row."""

import functools
import math

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt


def ring_metric(x):
    """The torus of revolution with radii 2 and 1, in (tube angle, axial angle)."""
    return torch.diag_embed(torch.stack([torch.ones_like(x[:, 0]), (2 + x[:, 0].cos()) ** 2], -1))


def ring_equation(x):
    return ((x[:, :2] ** 2).sum(-1).sqrt() - 2) ** 2 + x[:, 2] ** 2 - 1


def graph_metric(x):
    """Of the surface z = xy, which is not diagonal."""
    slope = x.flip(-1)
    return torch.eye(2, dtype=x.dtype, device=x.device) + slope[:, :, None] * slope[:, None, :]


def linkage(x):
    """Two unit rods in the plane, hinged at the origin and at each other."""
    return torch.stack([(x[:, :2] ** 2).sum(-1) - 1, ((x[:, 2:] - x[:, :2]) ** 2).sum(-1) - 1], -1)


class Orthant(geoopt.Manifold):
    """A user's own geoopt manifold: positive vectors, flat in their logarithms."""

    name, ndim, reversible = "Orthant", 1, False

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v) / x**2).sum(-1, keepdim=keepdim)

    def expmap(self, x, u):
        return x * (u / x).exp()

    def retr(self, x, u):
        return x + u + u * u / (2 * x)

    def projx(self, x):
        return x.clamp_min(1e-30)

    def proju(self, x, u):
        return u

    def egrad2rgrad(self, x, u):
        return x * x * u

    def _check_point_on_manifold(self, x, *, atol=1e-5, rtol=1e-5):
        return bool((x > 0).all()), "not positive"

    def _check_vector_on_tangent(self, x, u, *, atol=1e-5, rtol=1e-5):
        return True, None


SPAN = torch.ones(5, 3, dtype=torch.float64).tril()

NATIVE = {
    "circle": lambda: gw.Sphere(2),
    "sphere": lambda: gw.Sphere(4),
    "SO(2)": lambda: gw.SpecialOrthogonal(2),
    "SO(3)": lambda: gw.SpecialOrthogonal(3),
    "SO(4)": lambda: gw.SpecialOrthogonal(4),
    "O(3)": lambda: gw.Stiefel(3, 3),
    "Stiefel(3, 1)": lambda: gw.Stiefel(3, 1),
    "Stiefel(5, 2)": lambda: gw.Stiefel(5, 2),
    "Grassmann(4, 2)": lambda: gw.Grassmann(4, 2),
    "Grassmann(4, 3)": lambda: gw.Grassmann(4, 3),
    "U(1)": lambda: gw.Unitary(1),
    "U(2)": lambda: gw.Unitary(2),
    "SU(2)": lambda: gw.SpecialUnitary(2),
    "SU(3)": lambda: gw.SpecialUnitary(3),
    "CP2": lambda: gw.ComplexProjective(3),
    "torus": lambda: gw.Torus(3),
    "scalar": lambda: gw.Euclidean(),
    "Euclidean": lambda: gw.Euclidean(2, 3),
    "hyperbolic": lambda: gw.Hyperbolic(4),
    "SPD": lambda: gw.SPD(3),
    "power": lambda: gw.Power(gw.Sphere(3), 2),
    "power of SPD": lambda: gw.Power(gw.SPD(2), 2),
    "pose": lambda: gw.Product(gw.SpecialOrthogonal(3), gw.Euclidean(3)),
    "mixed product": lambda: gw.Product(gw.ComplexProjective(2), gw.Unitary(1), gw.Power(gw.Torus(1), 2)),
}
INTEGRATED = {
    "ring chart": lambda: gw.Chart(ring_metric, 2, periods=2 * math.pi),
    "graph chart": lambda: gw.Chart(graph_metric, 2),
    "ring surface": lambda: gw.LevelSet(ring_equation, 3),
    "linkage": lambda: gw.LevelSet(linkage, 4),
}
ADAPTED = {
    "subspace": lambda: gw.from_geoopt(geoopt.Sphere(intersection=SPAN), 5),
    "Poincare": lambda: gw.from_geoopt(geoopt.PoincareBall(0.5), 2),
    "projected spheres": lambda: gw.from_geoopt(geoopt.SphereProjection(2.0), (2, 2)),
    "flat stereographic": lambda: gw.from_geoopt(geoopt.Stereographic(0.0), 2),
    "Lorentz": lambda: gw.from_geoopt(geoopt.Lorentz(2.0), 3),
    "scaled": lambda: gw.from_geoopt(geoopt.Scaled(geoopt.Sphere(), 3.0), 3),
    "geoopt product": lambda: gw.from_geoopt(
        geoopt.ProductManifold((geoopt.SphereProjection(), 2), (geoopt.Stiefel(), (3, 2))), 8
    ),
    "subclass": lambda: gw.from_geoopt(Orthant(), 2),
}
TABLE = NATIVE | INTEGRATED | ADAPTED

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


@functools.cache
def build(name):
    return TABLE[name]()
