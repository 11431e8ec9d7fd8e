"""The law on a sphere whose log density is xᵀAx, which underlies ``Bingham`` and ``MatrixFisher``.

Autograd through eigenvectors divides by the gaps between eigenvalues. So A is decomposed without gradients, and each
result is a Taylor polynomial in a change of A, whose coefficients are moments of the law.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.distributions.contour import Squares, saddle_point, square_moments
from torchgeowalk.distributions.increments import increment
from torchgeowalk.distributions.rejection import rejection_sample
from torchgeowalk.distributions.transport import displacement
from torchgeowalk.manifolds import linalg, spectral

_TIED = 1e-14  # of the matrix's size: eigenvalues that are closer are equal to within float64's rounding


class Spectrum(NamedTuple):
    """Of symmetric float64 matrices, without gradients."""

    #: The largest eigenvalue, ``(...)``, and how far each is below it, ``(..., n)``. The last gap is 0.
    top: Tensor
    gaps: Tensor
    vectors: Tensor
    saddle: Tensor
    squares: Squares


def decompose(matrix: Tensor) -> Spectrum:
    """The only step that waits for a device. A matrix that is not finite gives NaN."""
    finite = linalg.finite_part(matrix.detach())
    values, vectors = torch.linalg.eigh(finite)
    values = torch.where((finite == matrix).all(-1).all(-1, keepdim=True), values, math.nan)
    gaps = values[..., -1:] - values
    saddle = saddle_point(gaps)
    return Spectrum(values[..., -1], gaps, vectors, saddle, square_moments(gaps, saddle))


class QuadraticForm(NamedTuple):
    #: Symmetric, in float64, with its gradients.
    matrix: Tensor
    spectrum: Spectrum

    def log_mass(self) -> Tensor:
        """The log of the mean of exp(xᵀAx) over the uniform law, with two derivatives."""
        squares, change = self.spectrum.squares, self._change(2)
        terms = change * (torch.diag_embed(squares.mean) + self._response(change) / 2)
        return self.spectrum.top + squares.log_mass + terms.sum((-1, -2))

    def scatter(self) -> Tensor:
        """The mean of xxᵀ."""
        vectors = self.spectrum.vectors
        return vectors @ (torch.diag_embed(self.spectrum.squares.mean) + self._response(self._change(1))) @ vectors.mT

    def divergence_from_uniform(self) -> Tensor:
        squares = self.spectrum.squares
        mean = squares.mean + self._response(self._change(1)).diagonal(dim1=-2, dim2=-1)
        return -(self.spectrum.gaps * mean).sum(-1) - squares.log_mass

    def divergence_of_uniform(self) -> Tensor:
        return self.log_mass() - self.matrix.diagonal(dim1=-2, dim2=-1).mean(-1)

    def divergence(self, other: "QuadraticForm") -> Tensor:
        # Less its largest eigenvalue, the other's matrix does not magnify the error in the trace of the scatter.
        top = other.spectrum.top
        lowered = other.matrix - top[..., None, None] * linalg.eye(other.matrix)
        cross = (lowered * self.scatter()).sum((-1, -2)) - (other.log_mass() - top)
        return self.divergence_from_uniform() - cross

    def mode(self) -> Tensor:
        """An eigenvector of the largest eigenvalue. Where several tie, its derivative does not turn among them."""
        top, gaps, vectors = self.spectrum[:3]
        apart = gaps > _TIED * (top.abs().unsqueeze(-1) + gaps[..., :1])
        turn = self._change(1)[..., -1] * torch.where(apart, gaps.reciprocal(), 0 * gaps)
        return vectors[..., -1] + (vectors @ turn.unsqueeze(-1)).squeeze(-1)

    def draw(self, shape: tuple[int, ...]) -> Tensor:
        """Exact draws ``(*shape, n)``, where the batch broadcasts to ``shape``, with the matrix's gradients."""
        n, spectrum = self.matrix.shape[-1], self.spectrum
        deviations = (spectrum.saddle / (spectrum.saddle + spectrum.gaps)).sqrt()
        parameters = torch.cat([deviations, spectrum.saddle], -1).expand(*shape, n + 1).reshape(-1, n + 1)
        x = rejection_sample(propose, parameters, least_acceptance(n)).reshape(*shape, n)
        if spectral.differentiable(self.matrix):
            x = x + displacement(x, spectrum.gaps, spectrum.squares.mean, self._change(1))
        return torch.einsum("...ij,...j->...i", spectrum.vectors, x)

    def _change(self, order: int) -> Tensor:
        """Zeros with the derivatives of the matrix, in the basis of its eigenvectors."""
        return self.spectrum.vectors.mT @ increment(self.matrix, order) @ self.spectrum.vectors

    def _response(self, change: Tensor) -> Tensor:
        """The change of the scatter, in that basis: the covariance of xxᵀ with xᵀ change x."""
        _, mean, covariance = self.spectrum.squares
        products = covariance + mean.unsqueeze(-1) * mean.unsqueeze(-2)
        diagonal = linalg.dot(covariance, change.diagonal(dim1=-2, dim2=-1).unsqueeze(-2))
        return torch.where(linalg.eye(change) == 1, diagonal, 2 * products * change)


def propose(parameters: Tensor, tries: int) -> tuple[Tensor, Tensor]:
    """From the angular central Gaussian of Kent, Ganeiber and Mardia (2018), whose best b is twice the saddle point."""
    deviations, saddle = parameters[:, :-1], parameters[:, -1]
    z = torch.randn(tries, *deviations.shape, dtype=parameters.dtype, device=parameters.device)
    y, n = z * deviations, deviations.shape[-1]
    square = y.square().sum(-1)
    ratio = 2 * saddle / n * z.square().sum(-1) / square  # (2 / n) Σ (saddle + λᵢ) xᵢ²
    return y * square.rsqrt().unsqueeze(-1), torch.rand_like(ratio).log() < n / 2 * (ratio.log() + 1 - ratio)


def least_acceptance(n: int) -> float:
    """Of ``propose``, over all matrices: the limit as all but one of the gaps grow.

    The rate is Γ(n/2) (2e/n)^(n/2) times the density at 1 of a sum of gamma variables whose shapes are 1/2 and whose
    mean is 1. That is 1 / sqrt(2πe) where one of them has all the mean, and a search over gaps finds none lower.
    """
    return math.exp(math.lgamma(n / 2) + n / 2 * math.log(2 * math.e / n)) / math.sqrt(2 * math.pi * math.e)
