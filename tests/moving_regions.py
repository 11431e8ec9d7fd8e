"""Regions with exact volumes. Each is ``(region(t), log_volume(t), t)`` for a vector of parameters ``t``."""

import math

import devices
import scipy.special
import torch

import torchgeowalk as gw

PLANE = gw.Euclidean(2)


def faces(n):
    return torch.cat([torch.eye(n), -torch.eye(n)])


def box(n, scales=1.0, shift=0.0):
    """In the upper bounds, as multiples of the scales."""

    def region(t):
        return gw.Polytope(gw.Euclidean(n), faces(n), torch.cat([shift + scales * t, torch.full((n,), -shift)]))

    return region, lambda t: t.log().sum(), torch.linspace(1, 2, n).tolist()


def simplex(n):
    """In the slanted facet's coefficients."""

    def region(t):
        return gw.Polytope(gw.Euclidean(n), torch.cat([-torch.eye(n), t[None]]), torch.eye(n + 1)[-1])

    return region, lambda t: -t.log().sum(), torch.linspace(1, 3, n).tolist()


def polygon(sides):
    angles = torch.arange(sides) * 2 * math.pi / sides
    normals = torch.stack([angles.cos(), angles.sin()], -1)
    return lambda t: gw.Polytope(PLANE, normals, t.expand(sides)), lambda t: 2 * t.log().sum(), [1.0]


def repeated_facets():
    """One facet three times at different scales, and an idle one just beyond."""
    rows = torch.cat([faces(3), torch.tensor([[1.0], [7], [1]]) * torch.eye(3)[0]])

    def region(t):
        return gw.Polytope(gw.Euclidean(3), rows, torch.cat([t[:1], torch.ones(5), t[:1], 7 * t[:1], t[1:]]))

    return region, lambda t: (1 + t.min()).log(), [1.0, 1.01]


def slanted_needle():
    turn = torch.linalg.qr(devices.randn(5, 5, seed=0))[0]
    widths = torch.tensor([1e-3, 1, 1, 1, 1e-3])

    def region(t):
        return gw.Polytope(gw.Euclidean(5), faces(5) @ turn, (widths * t).repeat(2))

    return region, lambda t: t.log().sum(), [1.0] * 5


def ball(n, level):
    """As ``level(distance, radius) <= 0``."""
    return (
        lambda t: gw.Sublevel(gw.Euclidean(n), lambda x: level(x.norm(dim=-1), t)),
        lambda t: n * t.log().sum(),
        [2.0],
    )


def ellipsoid(n):
    def region(t):
        return gw.Sublevel(gw.Euclidean(n), lambda x: (x / t).square().sum(-1), 1)

    return region, lambda t: t.log().sum(), torch.linspace(1, 2, n).tolist()


def superellipsoid(n):
    """In the exponent."""

    def log_volume(t):
        return (n * torch.lgamma(1 + 1 / t) - torch.lgamma(1 + n / t)).sum()

    return lambda t: gw.Sublevel(gw.Euclidean(n), lambda x: x.abs().pow(t).sum(-1), 1), log_volume, [3.0]


def bump():
    def region(t):
        return gw.Sublevel(PLANE, lambda x: -(-x.square().sum(-1) / 2).exp(), -t)

    return region, lambda t: (-t.log()).log().sum(), [1e-12]


def thin_shell():
    def region(t):
        return gw.Sublevel(gw.Euclidean(3), lambda x: (x.norm(dim=-1) - t[0]).square(), t[1] ** 2)

    return region, lambda t: ((t[0] + t[1]) ** 3 - (t[0] - t[1]) ** 3).log(), [1.0, 0.05]


def slit(level):
    """A square less the strip ``|x| < t``."""

    def region(t):
        return gw.Polytope(PLANE, faces(2), torch.ones(4)) & gw.Sublevel(PLANE, lambda x: level(x[:, 0], t))

    return region, lambda t: (1 - t).log().sum(), [0.02]


def two_pieces():
    def region(t):
        def level(x):
            return torch.maximum((x[:, 0].abs() - 30).abs() - t[0], x[:, 1].abs() - t[1])

        return gw.Sublevel(PLANE, level)

    return region, lambda t: t.log().sum(), [1.0, 1.0]


def undefined_outside():
    """``sqrt(x) + sqrt(y) <= t``, which is NaN beyond the axes."""

    def region(t):
        return gw.Polytope(PLANE, -torch.eye(2)) & gw.Sublevel(PLANE, lambda x: x.sqrt().sum(-1), t)

    return region, lambda t: 4 * t.log().sum(), [1.5]


def in_numpy():
    def region(t):
        return gw.Sublevel(gw.Euclidean(3), lambda x: (x.detach().cpu().numpy() ** 2).sum(-1), t)

    return region, lambda t: 1.5 * t.log().sum(), [2.0]


def ball_and_oracle(n):
    def region(t):
        space = gw.Euclidean(n)
        return gw.Ball(space, torch.zeros(n), t[0]) & gw.Region(space, lambda x: (x[:, :2] > 0).all(-1))

    return region, lambda t: n * t.log().sum(), [1.0]


def cap(manifold, n, height):
    """Where the first of ``n`` coordinates of a unit vector exceeds ``t``."""

    def log_volume(t):
        return math.log(scipy.special.betainc((n - 1) / 2, 0.5, 1 - float(t) ** 2))

    return lambda t: gw.Sublevel(manifold, lambda x: t - x.flatten(1)[:, 0]), log_volume, [height]


def thin_lune():
    """In its angle, in thousandths, and the height at which it is cut off."""

    def region(t):
        angle = t[0] / 1000
        rows = [-torch.eye(3)[1], torch.stack([-angle.sin(), angle.cos(), 0 * angle]), torch.eye(3)[2]]
        return gw.Polytope(gw.Sphere(3), torch.stack(rows), torch.cat([torch.zeros(2), t[1:]]))

    return region, lambda t: t[0].log() + t[1].log1p(), [1.0, 0.3]


def small_rotations():
    def region(t):
        return gw.Sublevel(gw.SpecialOrthogonal(3), lambda x: 1 + 2 * t.cos() - x.diagonal(dim1=1, dim2=2).sum(-1))

    return region, lambda t: (t - t.sin()).log().sum(), [0.7]


def hyperbolic_disc():
    def region(t):
        return gw.Sublevel(gw.Hyperbolic(3), lambda x: x[:, 0], t.cosh())

    return region, lambda t: (t.cosh() - 1).log().sum(), [2.5]


def across_the_seam():
    def region(t):
        return gw.Sublevel(gw.Torus(4), lambda x: (x.cos() + t.cos()).amax(-1))

    return region, lambda t: t.log().sum(), [0.5, 0.7, 1.0, 2.0]


def up_to_a_seam():
    """An angle in ``[-π, t]``, whose level jumps at the lower end."""
    return lambda t: gw.Polytope(gw.Torus(2), [[1, 0]], t), lambda t: (math.pi + t).log().sum(), [-1.0]


def lune_by_longitude():
    def region(t):
        return gw.Sublevel(gw.Sphere(3), lambda x: torch.atan2(x[:, 1], x[:, 0]), t)

    return region, lambda t: (math.pi + t).log().sum(), [-1.0]


REGIONS = {
    "box in 30": lambda: box(30),
    "box in mixed units": lambda: box(4, torch.tensor([1e-4, 1, 1e2, 1e4])),
    "box far away": lambda: box(3, shift=1e4),
    "simplex in 20": lambda: simplex(20),
    "polygon": lambda: polygon(100),
    "repeated facets": repeated_facets,
    "slanted needle": slanted_needle,
    "ball in 30": lambda: ball(30, lambda r, t: (r / t) ** 8 - 1),
    "hinge": lambda: ball(5, lambda r, t: (r - t).relu()),
    "cubic level": lambda: ball(2, lambda r, t: (r - t) ** 3),
    "saturating level": lambda: ball(3, lambda r, t: (50 * (r - t)).tanh()),
    "ellipsoid in 12": lambda: ellipsoid(12),
    "superellipsoid in 8": lambda: superellipsoid(8),
    "bump": bump,
    "thin shell": thin_shell,
    "slit": lambda: slit(lambda x, t: t - x.abs()),
    "hidden slit": lambda: slit(lambda x, t: (-((x / t) ** 2)).exp() - math.exp(-1)),
    "two pieces": two_pieces,
    "undefined outside": undefined_outside,
    "in NumPy": in_numpy,
    "ball and oracle in 6": lambda: ball_and_oracle(6),
    "cap in 30": lambda: cap(gw.Sphere(31), 31, 0.5),
    "cap of frames": lambda: cap(gw.Stiefel(5, 2), 5, 0.6),
    "cap of a level set": lambda: cap(gw.LevelSet(lambda x: x.square().sum(-1) - 1, 3), 3, 0.3),
    "thin lune": thin_lune,
    "small rotations": small_rotations,
    "hyperbolic disc": hyperbolic_disc,
    "across the seam": across_the_seam,
    "up to a seam": up_to_a_seam,
    "lune by longitude": lune_by_longitude,
}


def finite_differences(exact, at, step=1e-4):
    t = torch.tensor(at, dtype=torch.float64)
    shifts = step * t.abs().diag()
    return torch.tensor([float(exact(t + shift) - exact(t - shift)) for shift in shifts]) / (2 * step * t.abs())
