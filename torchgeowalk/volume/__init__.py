"""Volumes and normalising constants."""

from torchgeowalk.volume.gibbs import Gibbs
from torchgeowalk.volume.normalizer import log_normalizer, log_volume

__all__ = ["Gibbs", "log_normalizer", "log_volume"]
