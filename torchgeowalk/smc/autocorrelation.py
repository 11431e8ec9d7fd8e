"""How fast walkers forget where they were."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.numerics import TINY
from torchgeowalk.smc.population import Population

FEW_FEATURES, MANY_FEATURES = 48, 128  # that are watched in every stage, and where a choice rests on the slowest
WATCHED_WALKERS = 1024  # which measure a correlation to 0.03
WATCHED_PROBLEMS = 128  # of a batch, whose stages all have one length
ROUNDINGS = 16  # a statistic that spreads by fewer epsilons of its mean is constant
LEAST_VARIANCE = 1e-6  # and so is a standardised one below this
LARGEST_SCORE = 1e6  # standardised statistics are cut here, so that their fourth powers fit in float32
DRIFT_SCORE = 5  # standard errors by which a mean must move: chance gives that once in a million
MOST_PROBLEMS = 0.9  # the share of a batch that must have mixed


def statistics(manifold: Manifold, x: Tensor, energy: Tensor, most: int) -> Tensor:
    """The energy and at most ``most`` of the manifold's features, along a new last axis."""
    features = manifold.features(x)
    energy = energy.nan_to_num(0, 0, 0).to(features.dtype)
    return torch.cat([energy.unsqueeze(-1), features[..., :: math.ceil(features.shape[-1] / most)]], -1)


def compressor(values: Tensor) -> Callable[[Tensor], Tensor]:
    """A map under which statistics like these, along axis 1, have light tails. Its input leads with the same axes."""
    center = values.median(1, keepdim=True).values
    scale = 3 * (values - center).abs().median(1, keepdim=True).values.clamp_min(TINY)
    return lambda more: ((more.flatten(1, -2) - center) / scale).asinh().view_as(more)


def standardiser(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and inverse spread along axis 1. A statistic that is constant but for rounding gets a gain of 0."""
    center = values.mean(1, keepdim=True)
    spread = (values - center).square().mean(1, keepdim=True).sqrt()
    return center, torch.where(spread > ROUNDINGS * torch.finfo(values.dtype).eps * center.abs(), 1 / spread, 0)


def correlation(a: Tensor, b: Tensor) -> Tensor:
    """Along axis 1; 0 for statistics that are constant."""
    variance = ((a - a.mean(1, keepdim=True)).square() + (b - b.mean(1, keepdim=True)).square()).mean(1)
    return torch.where(variance > LEAST_VARIANCE, 1 - (a - b).square().mean(1) / variance, 0)


class AutocorrelationMonitor:
    """Statistics ``(problems, n, k)`` of a sample of the walkers: standardised as they were at first, and squared."""

    def __init__(self, population: Population, features: int = FEW_FEATURES) -> None:
        self.population = population
        self.features = features
        self.walkers = math.ceil(WATCHED_WALKERS / population.size[1])
        self.stride = math.ceil(population.size[0] / WATCHED_PROBLEMS)
        self.zero = population.state.energy[:: self.stride, 0, :1].nan_to_num(0, 0, 0)
        raw = self._raw()
        self.compress = compressor(raw) if population.has_heavy_tails else lambda values: values
        self.center, self.gain = standardiser(self.compress(raw))
        self.first = self._standard(raw)

    def _some(self, field: Tensor) -> Tensor:
        return field[:: self.stride, :, : self.walkers].flatten(1, 2)

    def _raw(self) -> Tensor:
        state = self.population.state
        energy = self._some(state.energy)
        if state.reference is not None:  # what the next weights depend on is what most needs to mix
            energy = energy - self._some(state.reference)
        raw = statistics(self.population.target.manifold, self._some(state.point), energy - self.zero, self.features)
        if state.base is None:
            return raw
        return torch.cat([raw, self._some(state.base).unsqueeze(-1).to(raw.dtype)], -1)

    def _standard(self, raw: Tensor) -> Tensor:
        z = ((self.compress(raw) - self.center) * self.gain).nan_to_num(0).clamp(-LARGEST_SCORE, LARGEST_SCORE)
        return torch.cat([z, z * z], -1)

    def now(self) -> Tensor:
        return self._standard(self._raw())

    def correlations(self) -> Tensor:
        """Of each statistic with its first values, ``(problems, k)``."""
        return correlation(self.first, self.now())

    def has_drifted(self) -> bool:
        change = self.now() - self.first
        return bool((change.mean(1).square() * change.shape[1] > DRIFT_SCORE**2 * change.square().mean(1)).any())

    def has_mixed(self, limit: float) -> bool:
        """Whether no statistic keeps more than this correlation, beyond chance."""
        return bool(self.correlations().amax(-1).quantile(MOST_PROBLEMS) < limit + 4 / math.sqrt(self.first.shape[1]))
