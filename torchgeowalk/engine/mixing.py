"""How fast walkers forget where they were, and stages that last just long enough."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.engine.engine import Engine, Path
from torchgeowalk.engine.population import Population
from torchgeowalk.kernels import Info
from torchgeowalk.manifolds import Manifold
from torchgeowalk.target import Target

#: The correlation that half a stage aims to leave.
_MEMORY = 0.55


def statistics(manifold: Manifold, x: Tensor, energy: Tensor, most: int) -> Tensor:
    """The energy and at most ``most`` of the manifold's features, along a new last axis."""
    features = manifold.features(x)
    energy = energy.nan_to_num(0, 0, 0).to(features.dtype)
    return torch.cat([energy.unsqueeze(-1), features[..., :: math.ceil(features.shape[-1] / most)]], -1)


def compressor(values: Tensor) -> Callable[[Tensor], Tensor]:
    """A map under which statistics like these, along axis 1, have light tails. Its input leads with the same axes."""
    center = values.median(1, keepdim=True).values
    scale = 3 * (values - center).abs().median(1, keepdim=True).values.clamp_min(1e-30)
    return lambda more: ((more.flatten(1, -2) - center) / scale).asinh().view_as(more)


def standardiser(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and inverse spread along axis 1. A statistic that is constant but for rounding gets a gain of 0."""
    center = values.mean(1, keepdim=True)
    spread = (values - center).square().mean(1, keepdim=True).sqrt()
    return center, torch.where(spread > 16 * torch.finfo(values.dtype).eps * center.abs(), 1 / spread, 0)


class Watch:
    """Statistics ``(problems, n, k)`` of a sample of the walkers: standardised as they were at first, and squared."""

    def __init__(self, population: Population, features: int = 48) -> None:
        self.population, self.features = population, features
        self.walkers = math.ceil(1024 / population.size[1])
        self.zero = population.state.energy[:, 0, :1].nan_to_num(0, 0, 0)
        self.every = math.ceil(population.size[0] / 128)
        raw = self._raw()
        self.compress = compressor(raw) if population.has_heavy_tails else lambda values: values
        self.center, self.gain = standardiser(self.compress(raw))
        self.first = self._standard(raw)

    def _some(self, field: Tensor) -> Tensor:
        return field[:: self.every, :, : self.walkers].flatten(1, 2)

    def _raw(self) -> Tensor:
        state = self.population.state
        x, energy = (self._some(field) for field in (state.point, state.energy))
        if state.reference is not None:  # what the next weights depend on is what most needs to mix
            energy = energy - self._some(state.reference)
        raw = statistics(self.population.target.manifold, x, energy - self.zero[:: self.every], self.features)
        if state.base is None:
            return raw
        return torch.cat([raw, self._some(state.base).unsqueeze(-1).to(raw.dtype)], -1)

    def _standard(self, raw: Tensor) -> Tensor:
        z = ((self.compress(raw) - self.center) * self.gain).nan_to_num(0).clamp(-1e6, 1e6)
        return torch.cat([z, z * z], -1)

    def now(self) -> Tensor:
        return self._standard(self._raw())

    def has_drifted(self) -> bool:
        change = self.now() - self.first
        return bool((change.mean(1).square() * change.shape[1] > 25 * change.square().mean(1)).any())

    def has_forgotten(self, memory: float) -> bool:
        """Whether no statistic keeps more than this correlation, beyond chance, in nine problems of ten."""
        return bool(self.memories().amax(-1).quantile(0.9) < memory + 4 / math.sqrt(self.first.shape[1]))

    def memories(self) -> Tensor:
        """Each statistic's correlation with its first values, ``(problems, k)``; 0 for those that are constant."""
        return _correlation(self.first, self.now())


def _correlation(a: Tensor, b: Tensor) -> Tensor:
    variance = ((a - a.mean(1, keepdim=True)).square() + (b - b.mean(1, keepdim=True)).square()).mean(1)
    return torch.where(variance > 1e-6, 1 - (a - b).square().mean(1) / variance, 0)


def stay(population: Population) -> tuple[Target, None]:
    """The path that keeps the target."""
    return population.target, None


def advance(engine: Engine, population: Population, path: Path = stay, patience: int = 1) -> tuple[Info, float]:
    """One stage with tuning, which also sets the length of the next. Returns the correlation that half of it left.

    That correlation comes from how the squared displacement saturates, which is ``1 + ρ`` times greater over twice
    the steps. Unlike a ratio to the variance, it is not fooled by separate modes that no walker leaves.
    """
    engine.retarget(population, path)
    watch, half = Watch(population), max(1, population.steps // 2)
    engine.move(population, half, tune=True, compile=False)
    middle = watch.now()
    info = engine.move(population, half, tune=True, compile=False)
    end = watch.now()
    engine.checked(population.target, population.state)
    _check_bounded(population)
    short = ((middle - watch.first).square() + (end - middle).square()).mean(1) / 2
    memories = ((end - watch.first).square().mean(1) / short - 1).clamp(0, 1)
    memories = torch.minimum(memories, _correlation(middle, end).clamp_min(0))  # which is less noisy when they mix
    typical = memories[:, 1:].nanquantile(0.75, dim=-1).nan_to_num(1)
    memory = float(torch.maximum(typical, memories[:, 0].nan_to_num(0)).quantile(0.7).clamp(0.02, 0.98))
    kernel, dim = population.kernel, population.target.manifold.dim
    most = patience * (8 if kernel.uses_gradient else 20 + 4 * dim)
    population.steps = 2 * min(most, max(1, round(half * min(2, max(0.5, math.log(_MEMORY) / math.log(memory))) + 0.2)))
    return info, memory


def settle(engine: Engine, population: Population, folds: float = 3, budget: float = 30) -> bool:
    """Tune at a fixed target until the walkers pass ``folds`` correlation times with no drift.

    ``budget`` is in the estimated seconds of ``Engine.work``. Returns whether they also forgot where they were, in
    every statistic.
    """
    limit = engine.work + budget
    for _ in range(100):
        watch, passed = Watch(population), 0.0
        for _ in range(6):
            info, memory = advance(engine, population, patience=4)
            report(engine, population, "warm-up", info)
            passed += min(3, -2 * math.log(memory))
            if passed >= folds or engine.out_of_time or engine.work > limit:
                break
        if engine.out_of_time or engine.work > limit:
            return False
        if not watch.has_drifted():
            return watch.has_forgotten(0.15)
    return False


def _check_bounded(population: Population) -> None:
    target = population.target
    if target.manifold.compact:
        return
    free = target.manifold.free(population.state.point)[0]
    if free.numel() and free.abs().amax(-1).nanmedian() > 1e15:
        raise ValueError(
            f"The walkers run off to infinity: the law on {target.region or target.manifold} has infinite mass. "
            f"Bound the region, or give a log_prob that decays."
        )


def report(engine: Engine, population: Population, phase: str, info: Info) -> None:
    energy = population.state.energy
    temperature = (1 / population.target.beta).clamp_max(1e30) if phase == "tempering" else 1.0
    step = population.tuning["step"]
    engine.report(phase, temperature, values=energy, best=energy.min(), acceptance=info.acceptance, step=step)
