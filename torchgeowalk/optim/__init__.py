"""Annealing behind the interface of ``torch.optim.Optimizer``."""

from torchgeowalk.optim.annealing import GeodesicAnnealing
from torchgeowalk.optim.langevin import AnnealedLangevin

__all__ = ["AnnealedLangevin", "GeodesicAnnealing"]
