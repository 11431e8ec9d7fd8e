"""The sign of the curvature: from a manifold's stated bounds, or from how its geodesics spread."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.randomness import Randomness
from torchgeowalk.theory.findings import Counterexample, Finding

PLANES = 64  # that search for negative curvature side by side
TURNS = 300  # that each plane tries
INTEGRATED_TURNS = 10  # an integrator is slow
TURN_SIZE = 0.2  # radians, about: small enough to refine a plane, and large enough to cross all planes in TURNS
SHORTER = 0.6  # the geodesics of a second estimate, as a share of the first's
LENGTH_POWER = 1 / 8  # of the precision: between truncation, which grows as t², and rounding, which grows as 1 / t²
ROUNDING_MARGIN = 24  # eight times the rounding's effect on 3 (1 - stretch)
INTEGRATED_ROUNDING = 100  # an integrator adds up the rounding errors of its many steps
INTEGRATED_BIAS = 0.01  # and its step's length biases the curvature by up to this


def sectional_sign(manifold: Manifold, x: Tensor, random: Randomness) -> Finding:
    """Whether no sectional curvature is negative, judged if need be at points ``(n, *shape)``."""
    bounds = (0.0, 0.0) if manifold.dim == 1 else manifold.curvature
    if bounds is not None and bounds[0] >= 0:
        return Finding("holds", f"sectional curvature lies between {bounds[0]:g} and {bounds[1]:g}.")
    if manifold.cannot_sample:
        return Finding("unknown", f"{manifold} has no true geodesics to probe.")
    if bounds is not None:  # far out in a hyperbolic space, rounding hides the curvature
        x = manifold.base_point(random.dtype, random.device).expand(PLANES, *manifold.shape)
    witness = _negative_plane(manifold, x[:PLANES], random)
    if witness is not None:
        return Finding("fails", f"a plane has sectional curvature near {witness[0]:.2g}.", witness[1])
    if bounds is not None:
        return Finding("fails" if bounds[1] < 0 else "unknown", f"{manifold} allows curvature down to {bounds[0]:g}.")
    return Finding("not refuted", f"no negative curvature in planes at {len(x[:PLANES])} points.")


def ricci_sign(manifold: Manifold, sectional: Finding) -> Finding:
    """Ricci curvature is a sum of sectional ones, so it follows their sign where they share one."""
    if sectional.supported:
        return Finding(sectional.status, "it is a sum of sectional curvatures.")
    one_sign = manifold.dim == 2 or (manifold.curvature is not None and manifold.curvature[1] <= 0)
    if sectional.status == "fails" and one_sign:
        return Finding("fails", "no positive curvature offsets the negative.", sectional.counterexample)
    return Finding("unknown", "the sectional curvatures do not settle it.")


def _negative_plane(manifold: Manifold, x: Tensor, random: Randomness) -> tuple[float, Counterexample] | None:
    """Turn a random plane at each point towards lower curvature: most planes may be positive, as on Stiefel."""
    z = random.normal(2, len(x), manifold.noise_size)
    lowest = _sectional(manifold, x, _plane(manifold, x, z))[0]
    for _ in range(0 if manifold.dim == 2 else TURNS if manifold.exact else INTEGRATED_TURNS):
        turned = z * math.sqrt(1 - TURN_SIZE**2) + TURN_SIZE * random.normal(*z.shape)
        curvature = _sectional(manifold, x, _plane(manifold, x, turned))[0]
        z, lowest = torch.where((curvature < lowest).unsqueeze(-1), turned, z), curvature.minimum(lowest)
    plane = _plane(manifold, x, z)
    curvature, error = _sectional(manifold, x, plane)
    # Noise and an integrator's bias change with the length of the geodesics; curvature hardly does.
    ceiling = curvature + error + 2 * (curvature - _sectional(manifold, x, plane, SHORTER)[0]).abs()
    best = int(ceiling.nan_to_num(math.inf).argmin())
    if not ceiling[best] < 0:
        return None
    return float(curvature[best]), Counterexample(x[best, None].clone(), tangents=plane[:, best])


def _plane(manifold: Manifold, x: Tensor, z: Tensor) -> Tensor:
    """Two orthonormal tangents at each point."""
    u, v = manifold.gaussian(x, z[0]), manifold.gaussian(x, z[1])
    u = u / manifold.inner(x, u, keepdim=True).sqrt()
    v = v - u * manifold.inner(x, u, v, keepdim=True)
    return torch.stack([u, v / manifold.inner(x, v, keepdim=True).sqrt()])


def _sectional(manifold: Manifold, x: Tensor, plane: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The curvature K of each plane, from ``|d exp_tu (v)|² = 1 - K t² / 3``, and a generous bound on its error."""
    u, v = plane
    eps = torch.finfo(x.dtype).eps * (1 if manifold.exact else INTEGRATED_ROUNDING)
    t = 2 * scale * eps**LENGTH_POWER
    h = eps ** (1 / 3)
    y, left, right = manifold.expmap(x, torch.stack([t * u, t * u - h * v, t * u + h * v]))
    stretch = manifold.inner(y, manifold.proju(y, right - left) / (2 * h))
    rounding = eps / h * (1 + manifold.flatten(x).norm(dim=-1) / manifold.flatten(v).norm(dim=-1))
    error = ROUNDING_MARGIN * rounding / t**2 + (0 if manifold.exact else INTEGRATED_BIAS)
    # A jump in the coordinates, such as an angle that wraps, is not curvature.
    return torch.where(stretch < 2, 3 * (1 - stretch) / t**2, math.inf), error.nan_to_num(math.inf, math.inf)
