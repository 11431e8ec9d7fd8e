"""Matrix functions for ``projx`` and ``logmap``, whose derivatives are right at repeated eigenvalues.

Autograd through an eigenvector divides by the gaps between eigenvalues, all of which are zero at the identity. So each
decomposition here is taken of a detached matrix, and the derivatives come from Newton's method on the equation that
defines the result. These functions wait for the device, and no step uses them.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchgeowalk.manifolds import linalg

_HALF_TURN = 2.0**-32  # an angle this near π counts as π; further off, float64 still tells its sense
_SINGULAR = 16  # times eps: a smaller divided difference is the cut locus, where there is no derivative


def differentiable(x: Tensor) -> bool:
    """Whether a derivative may be taken with respect to ``x``, in either mode."""
    return x.requires_grad or (not torch.compiler.is_compiling() and forward_ad.unpack_dual(x).tangent is not None)


def _with_derivatives(root: Tensor, newton_step: Callable[[Tensor], Tensor]) -> Tensor:
    """``root``, unchanged in value. Each step, its Jacobian held fixed, makes one more derivative right."""
    for _ in range(2):
        step = newton_step(root)
        root = root + (step - step.detach())
    return root


def _reciprocal(x: Tensor, least: Tensor | float) -> Tensor:
    return torch.where(x.abs() > least, 1 / x, 0)


def polar(x: Tensor, special: bool = False) -> Tensor:
    """The nearest matrix with orthonormal columns, or with ``special`` the nearest rotation."""
    left, values, right = torch.linalg.svd(x.detach(), full_matrices=False)
    if special:
        last = torch.linalg.slogdet(left @ right)[0].unsqueeze(-1)
        signs = torch.cat([torch.ones_like(values[..., 1:]), last], -1)
        left, values = left * signs.unsqueeze(-2), values * signs
    nearest = linalg.reorthonormalize(left @ right)
    if not differentiable(x):
        return nearest
    least = torch.finfo(x.dtype).eps * values[..., :1].unsqueeze(-1)
    turning = _reciprocal(values.unsqueeze(-1) + values.unsqueeze(-2), least)
    leaning = _reciprocal(values.unsqueeze(-2), least)

    def newton_step(start: Tensor) -> Tensor:  # towards a Hermitian qᴴx, and x in the span of q
        q = linalg.reorthonormalize(start)
        overlap = q.mH @ x
        change = q @ right.mH @ ((right @ (overlap - overlap.mH) @ right.mH) * turning)
        if x.shape[-2] > x.shape[-1]:
            change = change + ((x - q @ overlap) @ right.mH) * leaning
        return q - start + change @ right

    return _with_derivatives(nearest, newton_step)


def logarithm(x: Tensor, exponents: Tensor, vectors: Tensor) -> Tensor:
    """The logarithm of ``x`` that has these eigenvalues and orthonormal eigenvectors, which carry no derivatives."""
    if not differentiable(x):
        return (vectors * exponents.unsqueeze(-2)) @ vectors.mH
    half = 0.5 * (exponents.unsqueeze(-1) - exponents.unsqueeze(-2))
    sinhc = torch.where(half == 0, 1, half.sinh() / half)
    slopes = _reciprocal(sinhc, _SINGULAR * torch.finfo(x.dtype).eps) * (half - exponents.unsqueeze(-1)).exp()
    turned = vectors.mH @ x.to(vectors.dtype) @ vectors
    result = _with_derivatives(torch.diag_embed(exponents), lambda a: (turned - torch.linalg.matrix_exp(a)) * slopes)
    return vectors @ result @ vectors.mH


def unitary_eigen(u: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenangles in [-π, π] and orthonormal eigenvectors of a unitary matrix, in float64 on the host.

    A phase turns the widest gap of the spectrum to -1. The Cayley transform is then a well-conditioned Hermitian
    matrix with the same eigenvectors, which ``eig`` would not keep orthogonal.
    """
    u = linalg.reorthonormalize(linalg.reorthonormalize(u.detach().cpu().to(torch.complex128)))
    sizes = torch.linalg.eigvalsh(0.5 * (u + u.mH)).clamp(-1, 1).acos().flip(-1)
    edges = torch.cat([-sizes[..., :1], sizes, 2 * math.pi - sizes[..., -1:]], -1)
    widest = edges.diff().argmax(-1, keepdim=True)
    middle = (0.5 * (edges[..., 1:] + edges[..., :-1])).take_along_dim(widest, -1)
    turned = u * torch.exp(1j * (math.pi - middle)).unsqueeze(-1)
    cayley = 1j * linalg.solve(linalg.eye(u) + turned, linalg.eye(u) - turned)
    vectors = torch.linalg.eigh(0.5 * (cayley + cayley.mH))[1]
    return (vectors.conj() * (u @ vectors)).sum(-2).angle(), vectors


def rotation_eigen(u: Tensor) -> tuple[Tensor, Tensor]:
    """As :func:`unitary_eigen`, for a real logarithm: eigenvectors of -1 are paired into planes that turn by π."""
    angles, vectors = unitary_eigen(u)
    reverses = (math.pi - angles.abs() < _HALF_TURN).unsqueeze(-2)
    weights, basis = torch.linalg.eigh(((vectors * reverses) @ vectors.mH).real)
    basis = (basis * (weights > 0.5).unsqueeze(-2))[..., u.shape[-1] % 2 :]
    planes = basis[..., 0::2] @ basis[..., 1::2].mT
    others = ((vectors * torch.where(reverses, 0, 1j * angles.unsqueeze(-2))) @ vectors.mH).real
    return torch.linalg.eigh(-1j * (others + math.pi * (planes - planes.mT)))
