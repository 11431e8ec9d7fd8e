"""Objectives that are the largest of many smooth terms."""

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function


class Max:
    """The function ``x -> terms(x).amax(-1)``, for packings, minimax designs and Chebyshev fits.

    It works wherever a function does. ``gw.anneal`` also sees its terms: it descends their soft maximum, which has no
    kinks, and cools that until it is the maximum to the last digits.

    Args:
        terms: Maps points ``(n, *shape)`` to ``(n, k)``. Each term should be smooth.

    Example:
        >>> import torchgeowalk as gw
        >>> i, j = torch.triu_indices(4, 4, 1)
        >>> best = gw.anneal(gw.Power(gw.Sphere(3), 4), Max(lambda x: (x @ x.mT)[:, i, j]), seed=0)
        >>> round(float(best.value), 5)  # the tetrahedron
        -0.33333

    References:
        Polak, Royset and Womersley (2003), Algorithms with adaptive smoothing for finite minimax problems, J. Optim.
        Theory Appl. 119(3).
    """

    def __init__(self, terms: Function) -> None:
        checks.function("terms", terms)
        self.terms = terms

    def __call__(self, x: Tensor) -> Tensor:
        terms = torch.as_tensor(self.terms(x))
        if terms.ndim < 2 or not terms.shape[-1]:
            raise ValueError(f"terms must return a row for each point, (n, k); got shape {tuple(terms.shape)}.")
        return terms.amax(-1)
