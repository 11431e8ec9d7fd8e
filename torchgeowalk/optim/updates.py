"""Adam's update on batches of like parameters. It reads nothing from the device, and compiles as one graph."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk import _compat
from torchgeowalk.manifolds.momentum import Momentum


class Rates(NamedTuple):
    """Numbers that change from step to step. Under ``torch.compile`` they are tensors, so that it compiles once."""

    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    weight_decay: Any
    #: Counted from 1, for the corrections of bias.
    step: Any


@dataclass
class Batch:
    """Tensors on one device, of one dtype, that take the same step. Those on a manifold also have one shape."""

    momentum: Momentum
    rates: Rates
    maximize: bool
    #: How the weights decay: "coupled", "decoupled" or "not".
    decay: str
    #: Whether each entry is stepped by itself, so that the tensors may differ in shape.
    elementwise: bool
    #: Whether one kernel can step them all.
    fused: bool
    #: At a rate of 0 the averages are updated, and the points are left alone.
    moves: bool
    points: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    averages: list[Tensor] = field(default_factory=list)
    squares: list[Tensor] = field(default_factory=list)
    #: For points in half precision, what rounding took from each. With these they train as float32 ones do.
    remainders: list[Tensor] = field(default_factory=list)
    #: For sampling. Without a temperature, the step is Adam's.
    temperature: float | None = None
    noise: Tensor | None = None

    def __post_init__(self) -> None:
        self.packed_rates = torch.tensor(self.rates, dtype=torch.float64, device="cpu")


def update(batches: list[Batch]) -> None:
    """Step every batch, in place."""
    for batch in batches:
        rates = Rates(*batch.packed_rates.unbind()) if torch.compiler.is_compiling() else batch.rates
        points, gradients = batch.points, batch.gradients
        if batch.remainders:
            _compat.foreach_add_(batch.remainders, _widened(points))
            points, gradients = batch.remainders, _widened(gradients)
        if batch.fused and not torch.compiler.is_compiling():
            _fused_adam(batch, rates, points, gradients)
        elif batch.elementwise:
            _foreach_adam(batch, rates, points, gradients)
        elif len(points) == 1:
            _riemannian_adam(batch, rates, points[0], gradients[0], batch.averages[0], batch.squares[0])
        else:
            x, g, m, v = (torch.stack(part) for part in (points, gradients, batch.averages, batch.squares))
            _riemannian_adam(batch, rates, x, g, m, v)
            for part, stacked in ((points, x), (batch.averages, m), (batch.squares, v)):
                _compat.foreach_copy_(part, stacked.unbind())
        if batch.remainders:
            _compat.foreach_copy_(batch.points, points)
            _compat.foreach_sub_(batch.remainders, _widened(batch.points))


def _widened(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=torch.float32) for tensor in tensors]
    _compat.foreach_copy_(copies, tensors)
    return copies


def _fused_adam(batch: Batch, rates: Rates, points: list[Tensor], gradients: list[Tensor]) -> None:
    adam = _compat.fused_adamw_ if batch.decay == "decoupled" else _compat.fused_adam_
    steps = [torch.full((), rates.step, dtype=torch.float32, device=points[0].device)] * len(points)
    options = {name: value for name, value in rates._asdict().items() if name != "step"}
    adam(points, gradients, batch.averages, batch.squares, [], steps, amsgrad=False, maximize=batch.maximize, **options)


def _foreach_adam(batch: Batch, rates: Rates, points: list[Tensor], gradients: list[Tensor]) -> None:
    if batch.maximize:
        gradients = list(_compat.foreach_mul(gradients, -1.0))
    if batch.decay == "coupled":
        gradients = list(_compat.foreach_add(gradients, _compat.foreach_mul(points, rates.weight_decay)))
    if batch.decay == "decoupled":
        _compat.foreach_mul_(points, 1 - rates.lr * rates.weight_decay)
    _compat.foreach_mul_(batch.averages, rates.beta1)
    _compat.foreach_add_(batch.averages, _compat.foreach_mul(gradients, 1 - rates.beta1))
    _compat.foreach_mul_(batch.squares, rates.beta2)
    _compat.foreach_addcmul_(batch.squares, gradients, _compat.foreach_mul(gradients, 1 - rates.beta2))
    if batch.moves:
        floor, rate = _corrected(rates)
        scales = _compat.foreach_add(_compat.foreach_sqrt(batch.squares), [floor] * len(points))
        _compat.foreach_addcdiv_(points, batch.averages, _compat.foreach_mul(scales, 1 / rate))


def _corrected(rates: Rates) -> tuple[Any, Any]:
    """With Adam's corrections of bias, a step is ``rate * m / (√v + floor)``."""
    correction = (1 - rates.beta2**rates.step) ** 0.5
    return rates.eps * correction, -rates.lr * correction / (1 - rates.beta1**rates.step)


def _riemannian_adam(batch: Batch, rates: Rates, x: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    momentum = batch.momentum
    if batch.maximize:
        g = -g
    if batch.decay == "coupled":
        g = g + rates.weight_decay * x
    if batch.temperature is not None:
        _langevin(batch, rates, x, g, m, v)
        return
    average, square = momentum.blend(x, m, g, rates.beta1)
    v.lerp_(square, 1 - rates.beta2)
    if batch.moves:
        floor, rate = _corrected(rates)
        rate = v.sqrt().add_(floor).reciprocal_().mul_(rate)
        y, average = momentum.advance(_decayed(batch, rates, x), average, rate)
        if not momentum.drifts and batch.decay != "decoupled":  # projecting may change a resting point's last digit
            y = torch.where(largest_in_point(momentum, v) == 0, x, y)
        x.copy_(y)
    m.copy_(average)


def _langevin(batch: Batch, rates: Rates, x: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    """The step at a given temperature. ``v`` is one number that adapts ever more slowly, so it does not bias the law.

    ``m`` is kept multiplied by √lr, which makes its law at equilibrium independent of ``lr``.
    """
    momentum, root = batch.momentum, rates.lr**0.5
    assert batch.temperature is not None
    if not batch.moves:
        return
    average, square = momentum.blend(x, m, root * g, rates.beta1)
    v.lerp_(square.mean() / rates.lr, 2 / (rates.step + 1))
    # Where the loss is flat, adding the temperature leaves plain Langevin dynamics on loss / T, with time step lr.
    scale = v.sqrt() + (batch.temperature + torch.finfo(v.dtype).tiny ** 0.5)
    if batch.noise is not None:
        average += batch.noise * (2 * batch.temperature * scale).sqrt()
    y, average = momentum.advance(_decayed(batch, rates, x), average, -root / (1 - rates.beta1**rates.step) / scale)
    x.copy_(y)
    m.copy_(average)


def _decayed(batch: Batch, rates: Rates, x: Tensor) -> Tensor:
    """After AdamW's decay, which is a step down the gradient of |x|² / 2."""
    if batch.decay != "decoupled":
        return x
    slope = batch.momentum.blend(x, torch.zeros_like(x), x, 0.0)[0]
    return batch.momentum.advance(x, slope, -rates.lr * rates.weight_decay)[0]


def largest_in_point(momentum: Momentum, values: Tensor) -> Tensor:
    axes = tuple(range(-momentum.manifold.ndim, 0))
    return values.amax(axes, keepdim=True) if axes else values
