"""Autocast, TF32 and bfloat16 products would each take points off their manifold by a part in a thousand."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_BACKENDS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class _ExactProducts:
    """torch's setting is one for the process, so the first thread to enter changes it, and the last to leave restores.

    torch has an old and a new interface to it, and raises when the old one is read while the two disagree. So both are
    changed, unless they disagreed already.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries = 0
        self.old_setting: str | None = None
        self.new_settings: list[str] = []

    def __enter__(self) -> None:
        with self.lock:
            self.entries += 1
            if self.entries == 1 and any(backend.fp32_precision not in ("none", "ieee") for backend in _BACKENDS):
                self._make_exact()

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.entries -= 1
            if self.entries == 0 and self.new_settings:
                self._restore()

    def _make_exact(self) -> None:
        self.new_settings = [backend.fp32_precision for backend in _BACKENDS]
        self.old_setting = None
        with contextlib.suppress(RuntimeError):
            self.old_setting = torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")
        for backend in _BACKENDS:
            backend.fp32_precision = "ieee"

    def _restore(self) -> None:
        if self.old_setting is not None:
            torch.set_float32_matmul_precision(self.old_setting)
        for backend, setting in zip(_BACKENDS, self.new_settings, strict=True):
            backend.fp32_precision = "none"  # a backend that inherited its setting goes on inheriting
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting
        self.new_settings = []


_EXACT_PRODUCTS = _ExactProducts()


def exact_matmul() -> _ExactProducts:
    """A context in which products of float32 matrices keep all their digits. It may be nested, and used in threads."""
    return _EXACT_PRODUCTS


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    with exact_matmul(), torch.autocast(device.type, enabled=False):
        yield


def require_float64(user: str, device: torch.device) -> None:
    """Weights, covariances and sums of draws are in float64 whatever the run's dtype."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f'{user} keeps its sums in float64, which {device} does not have. Run it on the CPU: pass device="cpu", '
            f"and move there the tensors that your functions use."
        ) from error
