"""Every private interface of torch that the package uses, so that a new release of torch breaks one file at most."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sqrt = torch._foreach_sqrt
foreach_sub_ = torch._foreach_sub_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """``torch.compiler.disable``, without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def mark_dynamic(x: Tensor, axis: int) -> None:
    torch._dynamo.mark_dynamic(x, axis)


def recompile_limit(limit: int) -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=4 * limit)


def is_transforming() -> bool:
    """Whether this runs inside ``vmap`` or another transform of ``torch.func``."""
    return torch._C._are_functorch_transforms_active()


def version(x: Tensor) -> int:
    """Rises whenever the tensor is edited in place."""
    return x._version
