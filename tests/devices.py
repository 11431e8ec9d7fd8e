"""What a test needs in order to pass whatever ``--device`` is.

That option sets torch's default device before any test module is imported. Two environment variables carry it to
other processes: ``TEST_DEVICE``, and ``CUDA_STANDIN``, the path of a module whose ``install()`` makes a CPU build of
torch show a ``cuda`` device. As a script, this file applies both and then acts as ``python`` does.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

import numpy
import torch

ROOT = Path(__file__).resolve().parents[1]


def use(device):
    """Make ``device`` the default of this process, and of those that it starts through ``python`` or xdist."""
    if "standin" not in sys.modules and (path := os.environ.get("CUDA_STANDIN")):
        spec = importlib.util.spec_from_file_location("standin", path)
        sys.modules["standin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["standin"])
    if is_standin():
        sys.modules["standin"].install()
        os.environ["CUDA_STANDIN"] = os.path.abspath(sys.modules["standin"].__file__)
    os.environ["TEST_DEVICE"] = device
    if device != "cpu":
        torch.set_default_device(device)


def is_standin():
    return "standin" in sys.modules


def python(*arguments, default_device=True):
    """The command for a child that sees the same devices as this process. It takes a script, ``-c`` or ``-m``.

    With ``default_device=False`` the child's default stays the CPU, as a user's does. A child that forks or uses gloo
    must stay on the CPU altogether: start it with ``python(..., default_device=False)`` and name no device in it.
    """
    device = os.environ.get("TEST_DEVICE", "cpu") if default_device else "cpu"
    return [sys.executable, __file__, device, *map(str, arguments)]


def generator(seed=0):
    """A generator for the default device. Its numbers differ from one kind of device to another."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def randn(*size, seed=0, dtype=None):
    """On the default device, the numbers that the CPU's generator gives."""
    z = torch.randn(*size, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")
    return z.to(torch.get_default_device())


def rand(*size, seed=0, dtype=None):
    """On the default device, the numbers that the CPU's generator gives."""
    u = torch.rand(*size, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")
    return u.to(torch.get_default_device())


def host(value):
    """A NumPy array, for ``pytest.approx``, NumPy and SciPy, which cannot read a device's memory."""
    return value.numpy(force=True) if torch.is_tensor(value) else numpy.asarray(value)


def rng_state():
    """The state of the global generators: the CPU's, then the default device's."""
    device = torch.get_default_device()
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


def main(device, first, *rest):
    sys.path[1:1] = [str(ROOT), str(ROOT / "scripts")]
    use(device)
    # A device's autograd thread aborts the process if it is still freeing Python objects when a script ends.
    torch.autograd.set_multithreading_enabled(False)
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
