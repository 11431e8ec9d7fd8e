"""Calling a function on many points: in chunks that fit the cache, and around the points at which it raises."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

#: From points ``(problems, n, *shape)`` to their values, and their gradients or ``None``.
Evaluation = Callable[[Tensor], tuple[Tensor, Tensor | None]]
#: What overflows, failed factorisations and the validation in torch.distributions raise.
FAILURES = ArithmeticError, RuntimeError, ValueError


def _joined(parts: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    slopes = [slope for _, slope in parts if slope is not None]
    return torch.cat([values for values, _ in parts], 1), torch.cat(slopes, 1) if slopes else None


def in_chunks(evaluate: Evaluation, x: Tensor, width: int) -> tuple[Tensor, Tensor | None]:
    if x.shape[1] <= width:
        return evaluate(x)
    return _joined([evaluate(chunk) for chunk in x.tensor_split(math.ceil(x.shape[1] / width), 1)])


def around_failures(evaluate: Evaluation, x: Tensor, gradient: bool, finest: int) -> tuple[Tensor, Tensor | None]:
    """For points of which some make the function raise: NaN at those, which are found by halving down to ``finest``."""

    def attempt(x: Tensor) -> tuple[Tensor, Tensor | None] | None:
        try:
            return evaluate(x)
        except FAILURES:
            return None

    def isolate(x: Tensor, certain: bool) -> tuple[Tensor, Tensor | None]:
        if x.shape[1] <= finest:
            failed = x.real.new_full(x.shape[:2], math.nan), torch.zeros_like(x) if gradient else None
            return failed if certain else attempt(x) or failed
        first, second = x.tensor_split(2, 1)
        if (values := attempt(first)) is not None:  # then the fault is in the second, and raising is slow
            return _joined([values, isolate(second, False)])
        return _joined([isolate(first, True), attempt(second) or isolate(second, True)])

    return isolate(x, False)
