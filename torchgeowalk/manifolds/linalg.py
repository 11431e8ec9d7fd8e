"""Batched linear algebra for the steps, with finite gradients at zero.

Nothing here waits for a device, so a CUDA graph can hold all of it. On a card, torch's batched QR works through one
matrix at a time and its large LU synchronises: there, both give way to Cholesky factors and triangular solves.
"""

import functools
import math

import torch
from torch import Tensor

_LARGEST_LU = 16  # rows; beyond this, torch's batched LU on a card synchronises
_LEAST_SQUARE = {torch.float32: 1e-36, torch.float64: 1e-200}  # of a length: its reciprocal is still finite
_DEGREES = range(2, 10)  # of Taylor polynomials; beyond these, squaring is cheaper
_SHIFT = 8  # times sqrt(columns) eps: safely above the rounding error of a Gram matrix with a unit diagonal
_SHIFTED_PASSES = 3  # each divides the condition number by 100 or more, so three reach 1 / eps in float32
TINY = 1e-30  # keeps a quotient or a logarithm finite in float32


class Constant:
    """A tensor kept on the host at full precision. Only the first step that needs it elsewhere copies it there."""

    def __init__(self, value: Tensor) -> None:
        self.value = self.placed = value

    def like(self, x: Tensor) -> Tensor:
        if self.placed.dtype == x.dtype and self.placed.device == x.device:
            return self.placed
        if torch.compiler.is_compiling():
            return self.value.to(x.dtype).to(x.device)
        with torch.inference_mode(False):
            self.placed = self.value.to(x.dtype).to(x.device)
        return self.placed


def on_host(x: Tensor) -> bool:
    """Whether LAPACK serves: there it is the faster, and there is no device to wait for."""
    return x.is_cpu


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
    return dot(x, x).clamp_min(_LEAST_SQUARE.get(x.dtype, TINY)).sqrt()


def arc_ratio(square: Tensor, ratio: Tensor) -> Tensor:
    """``ratio``, θ / sin θ. Near 0 its derivatives cancel, so a series in ``square``, sin²(θ / 2), stands in."""
    return torch.where(square.abs() < 0.5 * math.sqrt(torch.finfo(square.dtype).eps), 1 + square * (2 / 3), ratio)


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
    error = 0.5 * torch.finfo(a.dtype).eps
    plans = []
    for degree in _DEGREES:
        radius = (error * math.factorial(degree + 1)) ** (1 / (degree + 1))
        squarings = max(0, math.ceil(math.log2(max(bound, TINY) / radius)))
        plans.append((degree + squarings, squarings, degree))
    _, squarings, degree = sorted(plans)[0]
    scaled = a.reshape(-1, *a.shape[-2:]) * 0.5**squarings
    result = scaled
    for k in range(degree, 1, -1):
        result = torch.baddbmm(scaled, scaled, result, alpha=1 / k)
    for _ in range(squarings):
        result = torch.baddbmm(result, result, result, beta=2)
    return result.reshape(a.shape)


def rotation_angle(a: Tensor) -> Tensor:
    """Of ``exp(a)``, for a real skew matrix up to 3 x 3, with both axes kept."""
    return norm(a.flatten(-2)).unsqueeze(-1) * math.sqrt(0.5)


def skew_expm1(a: Tensor, bound: float) -> Tensor:
    """:func:`expm1` of skew-Hermitian matrices. Real ones up to 3 x 3 have Rodrigues' formula, and need no bound."""
    if a.shape[-1] > 3 or a.is_complex():
        return expm1(a, bound)
    half = 0.5 * rotation_angle(a)
    sinc = half.sin() / half
    return sinc * half.cos() * a + 0.5 * sinc * sinc * matmul(a, a)


def reorthonormalize(x: Tensor) -> Tensor:
    """One Newton-Schulz step, which squares the error of nearly orthonormal columns, so rounding cannot build up."""
    return x + matmul(x, 0.5 * (eye(x) - matmul(x.mH, x)))


def orthonormalize(x: Tensor) -> Tensor:
    """Gram-Schmidt by a Cholesky factor, which is fast, and accurate if the columns are far from dependent."""
    factor = torch.linalg.cholesky_ex(x.mH @ x)[0]
    return x @ torch.linalg.solve_triangular(factor, eye(factor), upper=False).mH


def qr(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q and the diagonal of R, made positive, for columns that may be nearly dependent.

    Off the CPU this is shifted Cholesky QR (Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa 2020).
    """
    if not on_host(x):
        return cholesky_qr(x)
    q, r = torch.linalg.qr(x)
    diagonal = r.diagonal(dim1=-2, dim2=-1)
    return q * sign(diagonal).unsqueeze(-2), diagonal.abs()


def cholesky_qr(x: Tensor) -> tuple[Tensor, Tensor]:
    shift = _SHIFT * math.sqrt(x.shape[-1]) * torch.finfo(x.dtype).eps
    diagonals = []
    for size in [shift] * _SHIFTED_PASSES + [0.0]:
        factor = cholesky((x.mH @ x) * (1 + size * eye(x)))
        x = torch.linalg.solve_triangular(factor.mH, x, upper=True, left=False)
        diagonals.append(factor.diagonal(dim1=-2, dim2=-1).real)
    return x, functools.reduce(torch.mul, diagonals)


def haar(z: Tensor) -> tuple[Tensor, Tensor]:
    """Uniform orthonormal columns from Gaussian ones, and the determinant if they are square.

    Each column, from its diagonal down, gives one Householder reflection (Stewart 1980). Their product takes one
    triangular solve, and is as accurate for an ill-conditioned ``z`` as for any other.
    """
    z, p = z.tril(), z.shape[-1]
    axes = torch.eye(*z.shape[-2:], dtype=z.dtype, device=z.device)
    phases = sign(z.diagonal(dim1=-2, dim2=-1)).unsqueeze(-2)
    mirrors = z / norm(z.abs().mT).mT + axes * phases
    gram = matmul(mirrors.mH, mirrors)
    weights = torch.linalg.solve_triangular(gram * (1 - 0.5 * eye(gram)), mirrors[..., :p, :].mH, upper=True)
    return reorthonormalize((matmul(mirrors, weights) - axes) * phases), phases.squeeze(-2).prod(-1).sgn()


def sign(x: Tensor) -> Tensor:
    """``x / |x|``, and 1 at 0."""
    return torch.where(x == 0, 1, x.sgn())


def cholesky(x: Tensor) -> Tensor:
    """The lower factor, and NaN where ``x`` is not positive definite."""
    factor, failure = torch.linalg.cholesky_ex(x)
    return torch.where(failure[..., None, None] == 0, factor, math.nan)


def _has_lu(a: Tensor) -> bool:
    return on_host(a) or a.shape[-1] <= _LARGEST_LU


def solve(a: Tensor, b: Tensor) -> Tensor:
    """``inv(a) @ b`` for matrices ``b``; a singular ``a`` gives values that are huge or not finite."""
    if a.shape[-1] == 1:
        return b / a
    if _has_lu(a):
        return torch.linalg.solve_ex(a, b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1))[0]
    rows = norm(a.detach().abs())  # unlike LU with pivoting, QR is sensitive to their units
    adjoint = cholesky_qr(a / rows)[0].mH
    return torch.linalg.solve_triangular(adjoint @ (a / rows), adjoint @ (b / rows), upper=True)


def log_abs_det(a: Tensor) -> Tensor:
    if _has_lu(a):
        return torch.linalg.slogdet(a)[1]
    rows = norm(a.detach().abs())
    return (cholesky_qr(a / rows)[1] * rows.squeeze(-1)).log().sum(-1)


def unitary_det(x: Tensor) -> Tensor:
    """The determinant of an orthogonal or unitary matrix. ``det`` multiplies pivots, which underflows from n = 352."""
    phase: Tensor | int = 1
    while not _has_lu(x):  # a reflection takes the first column to an axis, and leaves a smaller unitary matrix
        pivot = sign(x[..., :1, :1])
        x = x[..., 1:, 1:] - x[..., 1:, :1] * (x[..., :1, 1:] / (pivot + x[..., :1, :1]))
        phase = phase * pivot[..., 0, 0]
    return (phase * torch.linalg.slogdet(x)[0]).sgn()


def triangle(c: Tensor, n: int, diagonal: bool) -> Tensor:
    """Lower triangular ``(n, n)`` matrices from their entries, row by row, with or without the diagonal."""
    rows, columns = torch.tril_indices(n, n, 0 if diagonal else -1, device=c.device)
    return c.new_zeros(*c.shape[:-1], n * n).index_copy(-1, rows * n + columns, c).reshape(*c.shape[:-1], n, n)


def entries(a: Tensor, diagonal: bool) -> Tensor:
    """The inverse of :func:`triangle`."""
    n = a.shape[-1]
    rows, columns = torch.tril_indices(n, n, 0 if diagonal else -1, device=a.device)
    return a.flatten(-2).index_select(-1, rows * n + columns)


def log_sphere_area(n: int) -> float:
    """Of the unit sphere in Rⁿ."""
    return math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2)
