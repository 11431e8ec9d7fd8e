"""How the library calls, checks and differentiates the user's functions."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from torchgeowalk import checks

#: Of a batch of points: a tensor, or for named parameters a dict of them.
Function = Callable[[Any], Tensor]


class BadValue(ValueError):
    """A function failed at a ``point`` where it must not."""

    def __init__(self, message: str, point: Tensor | None = None) -> None:
        super().__init__(message)
        self.point = point


def pointwise(function: Callable[[Any], Any], *, numpy: bool = False) -> Function:
    """Batch a function of one point by calling it once for each point.

    The function gets a tensor, or with ``numpy=True`` an array, which NumPy code needs in a run on a device; for named
    parameters, a dict of those. It returns a number, a bool, an array or a tensor. Results that carry gradients keep
    them. A function written for a whole batch is far faster; ``torch.vmap(function)`` makes one from plain torch code.

    >>> pointwise(lambda x: float(x[0]) ** 2)(torch.tensor([[1.0, 0.0], [3.0, 4.0]]))
    tensor([1., 9.])
    """
    checks.function("function", function)

    def each(points: Tensor) -> Any:
        return points.detach().cpu().numpy() if numpy else points

    def batched(points: Any) -> Tensor:
        if isinstance(points, dict):
            rows = zip(*map(each, points.values()), strict=True)
            values = [function(dict(zip(points, row, strict=True))) for row in rows]
            points = next(iter(points.values()))
        else:
            values = [function(point) for point in each(points)]
        if all(isinstance(value, Tensor) for value in values):
            return torch.stack(values).to(points.device)
        result = _as_tensor("the pointwise function", values).to(points.device)
        return result.to(points.real.dtype) if result.is_floating_point() else result

    return batched


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.from_numpy(numpy.array(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must return numbers, got {value!r:.80}.") from error


def call(name: str, function: Function, x: Tensor, ndim: int, batch: int | None = None, wide: bool = False) -> Tensor:
    """Evaluate a user's function at points ``(..., *shape)``, where ``shape`` has ``ndim`` axes.

    The function sees a copy, laid out as ``(n, *shape)`` or ``(batch, n, *shape)``. It must give one value for each
    point, or with ``wide`` any number of them, which then stay as trailing axes.
    """
    leading, shape = x.shape[: x.ndim - ndim], x.shape[x.ndim - ndim :]
    points = x.reshape(-1, *shape) if batch is None else x.reshape(batch, -1, *shape)
    rows = points.shape[: points.ndim - ndim]
    try:
        values = function(points.clone(memory_format=torch.contiguous_format))
    except RuntimeError as error:
        if "device" in str(error) and "cpu" in str(error):
            raise RuntimeError(
                f"{name} was given points on {x.device}, and uses tensors that are elsewhere. Move them there, or "
                f'pass their device to the call, as in device="{"cuda" if x.is_cpu else "cpu"}". torch says: {error}'
            ) from error
        if "dtype" in str(error) or "scalar type" in str(error):
            error.add_note(f"{name} was given points of {x.dtype}. To match its tensors, pass dtype= to the call.")
        raise
    values = (values if isinstance(values, Tensor) else _as_tensor(name, values)).to(x.device)
    if wide and values.shape[: len(rows)] == rows:
        return values.reshape(leading + values.shape[len(rows) :])
    if values.shape != rows and values.shape != (*rows, 1):
        raise ValueError(
            f"{name} got points of shape {tuple(points.shape)} and returned shape {tuple(values.shape)}; it must "
            f"return one value for each point, shape {tuple(rows)}. Reduce over the last axes only, as in "
            f"x.sum(-1) and x[..., 0], or wrap a function of one point in gw.pointwise."
        )
    return values.reshape(leading)


def with_pullback(function: Function, x: Tensor) -> tuple[Tensor, Callable[[Tensor | None], Tensor]]:
    """``function(x)``, and a map for one use, from weights to the gradient of its weighted sum. ``None`` means ones."""
    if torch.compiler.is_compiling():
        value, pull = torch.func.vjp(function, x)[:2]
        return value, lambda weights: pull(torch.ones_like(value) if weights is None else weights)[0]
    # Outside the compiler, plain autograd has less overhead and accepts every custom autograd.Function. The first use
    # of torch.func, or of grad_outputs, would also spend up to a second on imports.
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        value = function(leaf)

    def gradient(weights: Tensor | None) -> Tensor:
        if not value.requires_grad:
            return torch.zeros_like(x)
        with torch.enable_grad():
            total = (value if weights is None else value * weights).sum()
        return torch.autograd.grad(total, leaf, materialize_grads=True)[0]

    return value.detach(), gradient


def value_and_gradient(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    """``function(x)``, and the gradient of its sum."""
    value, pull = with_pullback(function, x)
    return value, pull(None)


def directional_derivative(function: Function, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The value and its derivative along ``direction``, by reverse mode twice, which more operators support."""
    value, pull = torch.func.vjp(function, x)[:2]
    push = torch.func.vjp(lambda cotangent: pull(cotangent)[0], torch.zeros_like(value))[1]
    return value, push(direction)[0]
