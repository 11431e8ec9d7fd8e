"""Packages for a machine with no network. They go into a scratch folder, and none replaces one that is there."""

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

#: These come with all that they need. None of them needs torch.
PACKAGES = [
    *("psutil", "scipy", "tensorboard", "tqdm"),
    *("cma", "cobra", "matplotlib", "pillow", "scikit-learn", "transformers"),
    *("arviz", "arviz-stats", "hypothesis", "mpmath", "pymanopt", "pytest", "tensorboardX"),
]
#: These come alone, or they would bring torch and JAX.
ALONE = ["geoopt", "blackjax", "pyro-ppl", "pyro-api", "opt-einsum"]
#: pip matches each platform tag exactly.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(5, 36))]


def fetch(folder: Path, names: list[str], python: str) -> None:
    """Download the named packages alone or, with no names, all that the check uses."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", str(folder)]
    command += ["--python-version", python, *(f"--platform={platform}" for platform in PLATFORMS)]
    subprocess.run([*command, "--no-deps", *(names or ALONE)], check=True)
    if not names:
        subprocess.run([*command, *PACKAGES], check=True)


def unpack(folder: Path, site: Path) -> list[str]:
    """Unpack the wheels of the packages that are not installed, and return their names and versions."""
    unpacked = {}
    for wheel in sorted(folder.glob("*.whl")):
        name, version = wheel.name.lower().split("-")[:2]
        if name == "torch" or name in unpacked or _is_installed(name):
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        unpacked[name] = f"{name} {version}"
    return list(unpacked.values())


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
