"""Reading linear constraints as users state them."""

import math
from typing import Any, NamedTuple

import numpy
import scipy.sparse
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Manifold

SHORTEST_RANGE = 1e-3  # which holds ten thousand of float32's numbers


class Bounds(NamedTuple):
    """``signs * flatten(x)[columns] <= limits``: the finite entries of ``lower``, and then of ``upper``."""

    columns: Tensor
    signs: Tensor
    limits: Tensor


def dense(value: Any) -> Any:
    """A sparse matrix with its zeros written out, and a table as an array. Anything else is left as it is."""
    if scipy.sparse.issparse(value):
        return value.toarray()
    if isinstance(value, Tensor):
        return value.to_dense()
    return numpy.asarray(value) if hasattr(value, "__array__") else value


def needs_float64(lower: Tensor, upper: Tensor) -> bool:
    """Whether some range is so short, beside its distance from 0, that float32 would hold few numbers in it."""
    low, high = lower.detach().cpu(), upper.detach().cpu()
    return bool(((high > low) & (high - low < SHORTEST_RANGE * low.abs()) & (low > -math.inf)).any())


def rows(manifold: Manifold, names: tuple[str, str], A: Any, b: Any, absent: float | None) -> tuple[Tensor, Tensor]:
    """A matrix and its right side, which by default is 0. An entry of that may be ``absent``, if that is given."""
    if A is None and b is not None:
        raise ValueError(f"{names[1]} was given without {names[0]}. For bounds on coordinates, use lower and upper.")
    matrix = torch.zeros(0, manifold.size) if A is None else torch.atleast_2d(checks.tensor(names[0], _plain(A)))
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
        return checks.tensor(name, _plain(value))
    like = next((item for item in value if isinstance(item, Tensor)), None) if isinstance(value, list | tuple) else None
    if like is not None:
        entries = (absent if item is None else item for item in value)
        value = torch.stack([item if isinstance(item, Tensor) else like.new_tensor(item) for item in entries])
    if isinstance(value, Tensor):
        missing = value == absent
        return checks.tensor(name, value.masked_fill(missing, 0)).masked_fill(missing, absent)
    items = numpy.array(value, dtype=None if isinstance(value, numpy.ndarray) else object)
    gaps = numpy.isin(items, numpy.array([None, absent]))
    if (items != items).any():
        raise ValueError(f"{name} holds NaN, in {value!r:.200}. For no bound, give None or {absent}.")
    return checks.tensor(name, numpy.where(gaps, 0, items).tolist()).masked_fill(torch.from_numpy(gaps), absent)


def _plain(value: Any) -> Any:
    """pandas gives its nullable numbers as an array of objects."""
    return value.tolist() if isinstance(value, numpy.ndarray) and value.dtype == object else value


def sources(*entries: Tensor) -> tuple[Tensor, ...]:
    """The leaves of autograd's graph that these depend on. Not those that only share a vector with them."""
    terms = [part.flatten().cpu().double() for part in entries if part.requires_grad and part.numel()]
    if not terms:
        return ()
    values = torch.cat(terms)
    total = values @ torch.arange(1, len(values) + 1, device=values.device).to(values).sqrt()  # so that none cancel
    leaves, nodes, seen = [], [total.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [following for following, _ in node.next_functions]
    slopes = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
    return tuple(leaf for leaf, slope in zip(leaves, slopes, strict=True) if slope.any())
