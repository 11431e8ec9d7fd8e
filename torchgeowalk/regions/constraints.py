"""Reading linear constraints as users state them."""

from typing import Any, NamedTuple

import numpy
import scipy.sparse
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Manifold


class Bounds(NamedTuple):
    """``signs * flatten(x)[columns] <= limits``: the finite entries of ``lower``, and then of ``upper``."""

    columns: Tensor
    signs: Tensor
    limits: Tensor


def dense(value: Any) -> Any:
    """A sparse matrix of torch's or SciPy's with its zeros written out. Anything else is left as it is."""
    if scipy.sparse.issparse(value):
        return value.toarray()
    return value.to_dense() if isinstance(value, Tensor) else value


def rows(manifold: Manifold, names: tuple[str, str], A: Any, b: Any, absent: float | None) -> tuple[Tensor, Tensor]:
    """A matrix and its right side, which by default is 0. An entry of that may be ``absent``, if that is given."""
    if A is None and b is not None:
        raise ValueError(f"{names[1]} was given without {names[0]}. For bounds on coordinates, use lower and upper.")
    matrix = torch.zeros(0, manifold.size) if A is None else torch.atleast_2d(checks.tensor(names[0], A))
    if matrix.ndim != 2 or matrix.shape[1] != manifold.size or matrix.is_complex():
        raise ValueError(
            f"{names[0]} must be real, with a row for each constraint and {manifold.size} columns, one for each number "
            f"in a point of {manifold}; got shape {tuple(matrix.shape)}."
        )
    side = _numbers(names[1], 0 if b is None else b, absent)
    if side.device != matrix.device:
        side = side.to(matrix.dtype).to(matrix.device)
    if side.ndim and side.shape != matrix.shape[:1]:
        raise ValueError(f"{names[1]} must be a number or have shape ({len(matrix)},), got {tuple(side.shape)}.")
    return matrix, side.expand(len(matrix))


def limits(manifold: Manifold, name: str, value: Any, absent: float) -> Tensor:
    """``lower`` or ``upper``, with one entry for each number of a point."""
    bound = _numbers(name, absent if value is None else value, absent)
    if bound.shape == (manifold.size,):
        return bound
    try:
        return bound.expand(manifold.shape).reshape(manifold.size) if bound.ndim else bound.expand(manifold.size)
    except RuntimeError:
        raise ValueError(f"{name} must be a number or have shape {manifold.shape}, got {tuple(bound.shape)}.") from None


def bounds(lower: Tensor, upper: Tensor, device: torch.device) -> Bounds:
    both = torch.cat([-lower.to(device), upper.to(device)])
    if (crossed := (both.view(2, -1).sum(0) < 0).nonzero()).numel():
        at = int(crossed[0])
        raise ValueError(f"lower[{at}] = {lower[at]:g} exceeds upper[{at}] = {upper[at]:g}. Swap them.")
    index = both.isfinite().nonzero()[:, 0]
    return Bounds(index % len(lower), torch.where(index < len(lower), -1.0, 1.0).to(both), both[index])


def _numbers(name: str, value: Any, absent: float | None) -> Tensor:
    """As ``checks.tensor``, but an entry may be ``absent``, which is an infinity, or ``None`` in its place."""
    if absent is None:
        return checks.tensor(name, value)
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        value = torch.stack(list(value))
    if isinstance(value, Tensor):
        missing = value == absent
        return checks.tensor(name, value.masked_fill(missing, 0)).masked_fill(missing, absent)
    items = numpy.array(value, dtype=None if isinstance(value, numpy.ndarray) else object)
    gaps = numpy.isin(items, numpy.array([None, absent]))
    return checks.tensor(name, numpy.where(gaps, 0, items).tolist()).masked_fill(torch.from_numpy(gaps), absent)
