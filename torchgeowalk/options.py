"""The options that every public call takes."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import torch

from torchgeowalk.kernels import Kernel


class Options(TypedDict, total=False):
    """``gw.sample`` describes each of them."""

    seed: int | None
    walkers: int | None
    init: Any
    kernel: Kernel | None
    dtype: torch.dtype | None
    device: torch.device | str | None
    batch: int | None
    compile: bool | str
    progress: bool | None
    writer: Any
    checkpoint: Any
    max_seconds: float | None
    process_group: Any


def check_names(name: str, options: Mapping[str, Any], own: Iterable[str]) -> None:
    """Refuse an option that the call ``name`` does not have. ``own`` are those that it has beyond ``Options``."""
    known = [*own, *Options.__annotations__]
    for option in options:
        if option not in known:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(option, known, 1))
            raise TypeError(f"{name} has no option {option}.{guess} Its options are {', '.join(known)}.")


def following(options: Options, earlier: torch.Tensor) -> Options:
    """For a run whose ``init`` is an earlier result: without that, and by default where one of its tensors is."""
    dtype, device = options.get("dtype") or earlier.dtype, options.get("device") or earlier.device
    return options | {"init": None, "dtype": dtype, "device": device}
