"""Everything that can be known of a call's problem, so that state from another one is never reused."""

from typing import Any

import numpy
import torch
from torch import Tensor

from torchgeowalk.functions import call
from torchgeowalk.manifolds import Manifold
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.fingerprint import Fingerprint, Recorder
from torchgeowalk.target import Target

MANIFOLD_PROBES = 64  # points at which a metric or an equation is evaluated


def describe(value: Any) -> str:
    """A setting as text that is the same in every process, as the ``repr`` of a user's own class is not."""
    if type(value).__repr__ is not object.__repr__ and not callable(value) or isinstance(value, Manifold):
        return repr(value)
    attributes = ", ".join(f"{name}={describe(item)}" for name, item in getattr(value, "__dict__", {}).items())
    return f"{getattr(value, '__name__', type(value).__name__)}({attributes})"


def fingerprint_of(target: Target, init: Tensor | None) -> Fingerprint:
    """Its ``target`` is this one, with functions that record their calls. The region, a run's own copy, is edited."""
    recorders = {}
    parts = [] if target.region is None else getattr(target.region, "parts", [target.region])
    for index, part in enumerate(parts):
        if hasattr(part, "function"):
            part.function = Recorder(part.function, target.batch)
            recorders["region" + f" number {index + 1}" * (len(parts) > 1)] = part.function
    if target.function is not None:
        recorders[target.name] = Recorder(target.function, target.batch)
        target = target.but(function=recorders[target.name])
    given = [value for part in parts for value in part.given if value is not None and not callable(value)]
    numbers = {
        "manifold": _manifold_numbers(target),
        "region": [value if isinstance(value, Tensor) else _array(value) for value in given],
        "init": [] if init is None else [init],
    }
    return Fingerprint(target, numbers, recorders)


def _array(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return torch.stack(list(value))
    return numpy.array(value)


def _manifold_numbers(target: Target) -> list[Tensor]:
    """What a manifold's ``repr`` leaves out: its periods, its basis, and the values of its metric or its equations."""
    random = Randomness(0, target.beta.dtype, torch.device("cpu"))
    numbers = []
    for part in target.manifold.modules():
        numbers += [torch.tensor(period) for period in getattr(part, "periods", None) or () if period]
        if hasattr(getattr(part, "coordinates", None), "basis"):
            numbers.append(part.coordinates.basis @ part.coordinates.basis.mT)
        if hasattr(part, "function"):
            x = random.normal(MANIFOLD_PROBES, *part.shape).to(target.beta.device)
            numbers.append(call("The manifold's function", part.function, x, part.ndim, wide=True))
    return numbers
