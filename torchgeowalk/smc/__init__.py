"""Sequential Monte Carlo: one step of path, reweight, resample and move, under sampling, volumes and annealing."""

from torchgeowalk.smc.moves import adapt_preconditioner, adopt, evaluate, move, populate, tune_step
from torchgeowalk.smc.paths import Path
from torchgeowalk.smc.population import ISLANDS, Population, resample, take
from torchgeowalk.smc.serialization import load_population, save_population
from torchgeowalk.smc.transition import reweight, step

__all__ = [
    "ISLANDS",
    "Path",
    "Population",
    "adapt_preconditioner",
    "adopt",
    "evaluate",
    "load_population",
    "move",
    "populate",
    "resample",
    "reweight",
    "save_population",
    "step",
    "take",
    "tune_step",
]
