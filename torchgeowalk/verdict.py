"""Reasons not to trust a run, each with the problems that it applies to."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.checks import ConvergenceWarning


class Doubt(NamedTuple):
    #: Says why, and what to try.
    message: str
    #: ``(problems,)``, or a bool for all of them.
    where: Tensor | bool = True


def doubts(*candidates: tuple[Tensor | bool, str]) -> list[Doubt]:
    """Those of the (where, message) pairs that apply to some problem."""
    return [Doubt(message, where) for where, message in candidates if torch.as_tensor(where).any()]


def converged(found: Sequence[Doubt], batch: int | None) -> Any:
    """A bool, or one for each problem of a batch."""
    good = torch.ones(batch or 1, dtype=torch.bool, device="cpu")
    for doubt in found:
        good &= ~torch.as_tensor(doubt.where).cpu()
    return good if batch else bool(good)


def messages(found: Sequence[Doubt], batch: int | None) -> tuple[str, ...]:
    def label(doubt: Doubt) -> str:
        failed = (~converged([doubt], batch)).nonzero().flatten().tolist() if batch else []
        return f"In {len(failed)} of {batch} problems, the first being {failed[0]}: " if failed else ""

    return tuple(label(doubt) + doubt.message for doubt in found)


def warn(reasons: Sequence[str]) -> None:
    """From a public call, at its caller."""
    if reasons:
        warnings.warn(" ".join(reasons), ConvergenceWarning, stacklevel=3)
