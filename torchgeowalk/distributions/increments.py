"""Derivatives that are known from formulas. A result is written as its Taylor polynomial in an ``increment``."""

from typing import Any

import torch
from torch import Tensor


def increment(x: Tensor, order: int) -> Tensor:
    """Zeros with the derivatives of ``x``. Differentiating more than ``order`` times raises, as does forward mode."""
    return _Term.apply(x, order, 0.0, 1.0)


class _Term(torch.autograd.Function):
    """A constant ``value`` that claims a constant ``slope``, and counts down the derivatives taken of it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, order: int, value: float, slope: float) -> Tensor:
        return torch.full_like(x, value)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, context.order, _, context.slope = inputs
        context.save_for_backward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        if context.order == 0:
            raise ValueError(
                "This derivative is of too high an order. In a law's parameters, log_prob has two derivatives; draws, "
                "moments, entropies and divergences have one. To hold a parameter fixed, detach it."
            )
        slope = context.slope
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            slope = _Term.apply(*context.saved_tensors, context.order - 1, slope, 0.0)
        return gradient * slope, None, None, None
