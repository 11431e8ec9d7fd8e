"""The options that every public call takes."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeAlias

import torch

from torchgeowalk._geoopt import geoopt
from torchgeowalk.kernels import Kernel
from torchgeowalk.regions import Region
from torchgeowalk.runtime.tensorboard import Writer

Space: TypeAlias = geoopt.Manifold | Region
Device = torch.device | str
Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """``gw.sample`` describes each of them."""

    seed: int | None = None
    walkers: int | None = None
    init: Any = None
    kernel: Kernel | None = None
    dtype: torch.dtype | None = None
    device: Device | None = None
    batch: int | None = None
    compile: bool | str = "auto"
    progress: bool | None = None
    writer: "Writer | None" = None
    checkpoint: Path | None = None
    max_seconds: float | None = None
    process_group: Any = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        """From the ``locals()`` of a public call, whose signature writes them all out."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def following(self, earlier: torch.Tensor) -> Self:
        """For a run whose ``init`` is an earlier result: without that, and by default where one of its tensors is."""
        return replace(self, init=None, dtype=self.dtype or earlier.dtype, device=self.device or earlier.device)
