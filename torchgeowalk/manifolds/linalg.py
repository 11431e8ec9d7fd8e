"""Batched linear algebra for many small matrices, with no host reads and finite gradients at zero."""

import math

import torch
from torch import Tensor


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis, which is kept."""
    return (a * b).sum(-1, keepdim=True)


def finite_part(x: Tensor) -> Tensor:
    """With 0 for NaN and the infinities."""
    if torch.compiler.is_compiling() and not x.is_complex():
        return torch.where(x.abs() < math.inf, x, 0)  # on a CPU, the compiler does not vectorise isnan
    return x.nan_to_num(0, 0, 0)


def norm(x: Tensor) -> Tensor:
    """The length along the last axis, kept, and never quite zero, so that ``sin(r) / r`` is safe."""
    return dot(x, x).clamp_min(1e-36 if x.dtype == torch.float32 else 1e-200).sqrt()


def shorten(c: Tensor, length: float) -> Tensor:
    """``c``, scaled down along the last axis where it is longer than ``length``."""
    return c * ((c * c).sum(-1, keepdim=True) / length**2).clamp_min(1).rsqrt()


def eye(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and a.shape[-1] <= 3 and not a.is_complex():
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)  # fuses with its neighbours, unlike a BLAS call
    return a @ b


def expm1(a: Tensor, bound: float) -> Tensor:
    """``exp(a) - I`` to the precision of the dtype, for matrices whose norm is at most ``bound``.

    A Taylor polynomial with scaling and squaring. Fixing the work from ``bound`` makes it traceable and several times
    faster than ``torch.linalg.matrix_exp``; leaving out ``I`` keeps the digits of small steps.
    """
    error = 6e-8 if a.dtype in (torch.float32, torch.complex64) else 1.1e-16
    plans = []
    for degree in range(2, 10):
        radius = (error * math.factorial(degree + 1)) ** (1 / (degree + 1))
        squarings = max(0, math.ceil(math.log2(max(bound, 1e-30) / radius)))
        plans.append((degree + squarings, squarings, degree))
    _, squarings, degree = sorted(plans)[0]
    scaled = a.reshape(-1, *a.shape[-2:]) * 0.5**squarings
    result = scaled
    for k in range(degree, 1, -1):
        result = torch.baddbmm(scaled, scaled, result, alpha=1 / k)
    for _ in range(squarings):
        result = torch.baddbmm(result, result, result, beta=2)
    return result.reshape(a.shape)


def skew_expm1(a: Tensor, bound: float) -> Tensor:
    """:func:`expm1` of skew-Hermitian matrices. Real ones up to 3 x 3 have Rodrigues' formula, and need no bound."""
    if a.shape[-1] > 3 or a.is_complex():
        return expm1(a, bound)
    half = norm(a.flatten(-2)).unsqueeze(-1) / math.sqrt(8)
    sinc = half.sin() / half
    return sinc * half.cos() * a + 0.5 * sinc * sinc * matmul(a, a)


def reorthonormalize(x: Tensor) -> Tensor:
    """One Newton-Schulz step, which squares the error of nearly orthonormal columns, so rounding cannot build up."""
    return x + matmul(x, 0.5 * (eye(x) - matmul(x.mH, x)))


def orthonormalize(x: Tensor) -> Tensor:
    """Gram-Schmidt by a Cholesky factor, which is fast, and accurate if the columns are far from dependent."""
    factor = torch.linalg.cholesky_ex(x.mH @ x)[0]
    return x @ torch.linalg.solve_triangular(factor, eye(factor), upper=False).mH


def polar(x: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns."""
    left, _, right = torch.linalg.svd(x, full_matrices=False)
    return left @ right


def qr(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q and the diagonal of R, made positive. Only with that sign is the Q of a Gaussian matrix uniform."""
    q, r = torch.linalg.qr(x)
    diagonal = r.diagonal(dim1=-2, dim2=-1)
    return q * torch.where(diagonal == 0, 1, diagonal.sgn()).unsqueeze(-2), diagonal.abs()


def cholesky(x: Tensor) -> Tensor:
    """The lower factor, and NaN where ``x`` is not positive definite."""
    factor, failure = torch.linalg.cholesky_ex(x)
    return torch.where(failure[..., None, None] == 0, factor, math.nan)


def solve(a: Tensor, b: Tensor) -> Tensor:
    """``inv(a) @ b`` for matrices ``b``; a singular ``a`` gives values that are not finite."""
    if a.shape[-1] == 1:
        return b / a
    return torch.linalg.solve_ex(a, b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1))[0]


def triangle(c: Tensor, n: int, diagonal: bool) -> Tensor:
    """Lower triangular ``(n, n)`` matrices from their entries, row by row, with or without the diagonal."""
    rows, columns = torch.tril_indices(n, n, 0 if diagonal else -1, device=c.device)
    return c.new_zeros(*c.shape[:-1], n * n).index_copy(-1, rows * n + columns, c).unflatten(-1, (n, n))


def entries(a: Tensor, diagonal: bool) -> Tensor:
    """The inverse of :func:`triangle`."""
    n = a.shape[-1]
    rows, columns = torch.tril_indices(n, n, 0 if diagonal else -1, device=a.device)
    return a.flatten(-2).index_select(-1, rows * n + columns)


def log_sphere_area(n: int) -> float:
    """Of the unit sphere in Rⁿ."""
    return math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2)
