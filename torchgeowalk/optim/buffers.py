"""Keeps what a forward pass changes in a model, such as BatchNorm's statistics, from changing for every candidate."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

#: A module, the name of one of its buffers, that buffer, and a copy of its value.
Snapshot = list[tuple[nn.Module, str, Tensor, Tensor]]


@contextmanager
def modules_called(found: dict[int, nn.Module]) -> Iterator[Snapshot]:
    """Add each module that runs inside to ``found``, with its descendants, and snapshot it before it does."""
    before: Snapshot = []

    def note(module: nn.Module, _: object) -> None:
        if id(module) not in found:
            new = {id(part): part for part in module.modules() if id(part) not in found}
            found.update(new)
            before.extend(snapshot(list(new.values())))

    # A compiled model runs eagerly this once, so that the hook is not traced.
    hook = nn.modules.module.register_module_forward_pre_hook
    with hook(note), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*when there are global hooks on modules.*")
        yield before


def snapshot(modules: list[nn.Module]) -> Snapshot:
    return [
        (module, name, buffer, buffer.detach().clone())
        for module in modules
        if module.training
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    ]


def changes(before: Snapshot) -> tuple[Snapshot, Snapshot]:
    """The buffers that have changed since ``before``: as they were then, and as they are."""
    old, new = [], []
    for module, name, buffer, value in before:
        now = getattr(module, name)
        if now is not None and (now is not buffer or not torch.equal(buffer, value)):
            old.append((module, name, buffer, value))
            new.append((module, name, now, now.detach().clone()))
    return old, new


def restore(saved: Snapshot) -> None:
    for module, name, buffer, value in saved:
        buffer.data.copy_(value)
        if getattr(module, name) is not buffer:
            setattr(module, name, buffer)
