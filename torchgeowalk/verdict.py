"""Reasons not to trust a run, each with the problems that it applies to."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.checks import ConvergenceWarning
from torchgeowalk.runtime.ranks import Ranks


class Doubt(NamedTuple):
    #: Says why, and what to try.
    message: str
    #: ``(problems,)``, or a bool for all of them.
    where: Tensor | bool = True


OUT_OF_TIME = Doubt("max_seconds ran out.")


def doubts(*candidates: tuple[Tensor | bool, str]) -> list[Doubt]:
    """Those of the (where, message) pairs that apply to some problem."""
    return [Doubt(message, where) for where, message in candidates if torch.as_tensor(where).any()]


def unaffected(found: Sequence[Doubt], like: Tensor) -> Tensor:
    """Which problems no doubt applies to, shaped and placed ``like`` a tensor of one value for each."""
    good = torch.ones_like(like, dtype=torch.bool)
    for doubt in found:
        good &= ~torch.as_tensor(doubt.where).to(like.device)
    return good


def converged(found: Sequence[Doubt], batch: int | None, device: torch.device | str = "cpu") -> Any:
    """A bool, or one for each problem of a batch, on ``device``."""
    good = unaffected(found, torch.ones(batch or 1, device=device))
    return good if batch else bool(good)


def gathered(ranks: Ranks, found: Sequence[Doubt]) -> list[Doubt]:
    """The doubts of all ranks."""
    local = [Doubt(doubt.message, torch.as_tensor(doubt.where).cpu()) for doubt in found]
    return [doubt for theirs in ranks.gather(local) for doubt in theirs]


def messages(found: Sequence[Doubt], batch: int | None) -> tuple[str, ...]:
    def label(doubt: Doubt) -> str:
        failed = (~converged([doubt], batch)).nonzero().flatten().tolist() if batch else []
        return f"In {len(failed)} of {batch} problems, the first being {failed[0]}: " if failed else ""

    return tuple(dict.fromkeys(label(doubt) + doubt.message for doubt in found))


def warn(reasons: Sequence[str]) -> None:
    """From a public call, at its caller."""
    if reasons:
        warnings.warn(" ".join(reasons), ConvergenceWarning, stacklevel=3)
