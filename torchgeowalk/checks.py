"""Validation at the door. Each message gives the argument, its value and the remedy."""

import math
import numbers
from typing import Any

import numpy
import torch
from torch import Tensor


class ConvergenceWarning(UserWarning):
    """A run ended in a state that should not be trusted. The message says why and what to try."""


def count(name: str, value: Any, least: int = 1) -> int:
    """``value`` as an int. Whole floats such as ``1e6`` pass."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")
    return int(value)  # type: ignore[call-overload]


def number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, got nan.")
    return float(value)


def positive(name: str, value: Any, below: float = math.inf) -> float:
    result = number(name, value)
    if not 0 < result < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be positive and {limit}, got {result!r}.")
    return result


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function of a batch of points, got {type(value).__name__}.")


def tensor(name: str, value: Any) -> Tensor:
    """``value`` as a finite floating-point tensor. A floating-point tensor keeps its dtype and its graph."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor):
        try:
            value = torch.from_numpy(numpy.array(numpy.asarray(value) + 0.0))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers, got {value!r}.") from error
    if not (value.is_floating_point() or value.is_complex()):
        value = value.double()
    if not value.is_meta and not value.isfinite().all():
        index = (~value.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"{name} must be finite, but {name}{index or ''} is {value[tuple(index)].item()}.")
    return value


def stated(value: Any) -> Tensor | None:
    """The tensor whose dtype and device a run should follow, if the user's value is a floating-point tensor."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return value if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) else None


def show(x: Tensor) -> str:
    """A point, short enough for a message."""
    return numpy.array2string(x.detach().cpu().numpy(), precision=6, threshold=40, separator=", ")
