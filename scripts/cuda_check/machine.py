"""Print the versions and the card, and fail if the library cannot be imported or there is no card."""

import importlib.metadata
import os
import platform
import sys

import torch

NAMED = ["torch", "triton", "geoopt", "numpy", "scipy", "jax", "blackjax", "pytest"]

print(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
for name in NAMED:
    print(name, next((found.version for found in importlib.metadata.distributions(name=name)), "is not installed"))
print("torchgeowalk", importlib.import_module("torchgeowalk").__version__)
if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA device.")
card = torch.cuda.get_device_properties(0)
print(f"{card.name}: sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}")
