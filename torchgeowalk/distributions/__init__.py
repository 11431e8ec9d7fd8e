"""Laws on spheres and rotations, as ``torch.distributions``. Densities are against the Riemannian volume."""

from torchgeowalk.distributions import divergences as divergences  # importing it registers them with torch
from torchgeowalk.distributions.bingham import Bingham
from torchgeowalk.distributions.isotropic_gaussian import IsotropicGaussian
from torchgeowalk.distributions.matrix_fisher import MatrixFisher
from torchgeowalk.distributions.uniform import Uniform
from torchgeowalk.distributions.von_mises_fisher import VonMisesFisher

__all__ = ["Bingham", "IsotropicGaussian", "MatrixFisher", "Uniform", "VonMisesFisher"]
