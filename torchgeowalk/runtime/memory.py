"""How much memory there is, and how it is reused."""

import psutil
import torch


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def require_memory(request: str, size: float, device: torch.device) -> None:
    """Refuse at once a request for ``size`` bytes that the device could never hold."""
    total = memory_of(device)
    if size > total:
        raise ValueError(
            f"{request} needs about {size / 2**30:,.0f} GiB of memory, and {device} has {total / 2**30:,.0f} GiB. "
            f"Ask for less."
        )
