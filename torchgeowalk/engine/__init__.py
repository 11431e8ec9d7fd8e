"""Advances a population of walkers one stage at a time. Sampling, annealing and the optimizers all run on it."""

from torchgeowalk.engine.engine import Engine, Path
from torchgeowalk.engine.population import Population, resample, take

__all__ = ["Engine", "Path", "Population", "resample", "take"]
