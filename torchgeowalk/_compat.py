"""Every private interface of torch that the package uses, so that a new release of torch breaks one file at most."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["foreach_copy_", "mark_dynamic", "recompile_limit", "tree_leaves", "tree_map_only", "version"]

foreach_copy_ = torch._foreach_copy_


def mark_dynamic(x: Tensor, axis: int) -> None:
    torch._dynamo.mark_dynamic(x, axis)


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=4 * limit)


def version(x: Tensor) -> int:
    """Rises whenever the tensor is edited in place."""
    return x._version
