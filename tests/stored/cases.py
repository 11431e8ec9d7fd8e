"""Runs whose files are kept, one folder for each checkpoint format, so that every later release must open them.

``PYTHONPATH=tests:scripts python tests/stored/cases.py`` writes the present format's folder.
Never rewrite an older one.
"""

import contextlib
import math
from pathlib import Path

import laws
import networks
import torch

import torchgeowalk as gw
from torchgeowalk.runtime import checkpoint

SINGLE = torch.float32
FEW = {"walkers": 128, "seed": 0}
SCALES = torch.linspace(0, 30, 10, dtype=SINGLE)
BOX = gw.Polytope(gw.Euclidean(3), torch.cat([torch.eye(3), -torch.eye(3)]), 1.0)


def sampling(law):
    def run(watch, **more):
        space, log_prob, statistic, truth = law(SINGLE)
        return gw.sample(space, watch(log_prob), ess=500, **FEW, **more).mean(statistic), truth

    return run


def normalising(watch, **more):
    truth = math.log(2 * math.pi / 20)
    return gw.log_normalizer(gw.Sphere(3), watch(lambda x: 20 * (x[:, 2] - 1)), stderr=0.05, **FEW, **more), truth


def minimising(space, truth, **options):
    def run(watch, **more):
        return gw.anneal(space, watch(lambda x: x[..., 2] + 0.1 * x[..., 0].square()), seed=0, **options, **more), truth

    return run


def as_stored(law, log_prob):
    """A file knows a density by its operations too, so those that wrote it stay here, whatever ``laws`` now uses."""

    def build(dtype):
        space, _, statistic, truth = law(dtype)
        return space, log_prob, statistic, truth

    return build


def narrow_lines(dtype):
    scales = torch.tensor([0, 1e2, 1e4], dtype=dtype)
    return gw.ComplexProjective(3), lambda x: -x.abs().square() @ scales, lambda x: 1e4 * x[:, 2].abs().square(), 1


def tilted_simplex(dtype):
    space, _, statistic, truth = laws.simplex(dtype, 3)
    return space, lambda x: 1e-9 * x[:, 1], statistic, truth


#: A run, and the share of its function's calls after which it is interrupted.
RUNS = {
    "tempering": (sampling(as_stored(laws.tilted_rotations, lambda x: 10 * laws.trace(x))), 0.2),
    "flips": (sampling(as_stored(laws.bingham, lambda x: (SCALES * x * x).sum(-1))), 0.9),
    "jumps": (sampling(laws.far_modes), 0.95),
    "billiard": (sampling(tilted_simplex), 0.9),
    "walk": (sampling(laws.no_gradient), 0.8),
    "lines": (sampling(narrow_lines), 0.9),
    "bridge": (normalising, 0.95),
    "descents": (minimising(gw.Sphere(3), -1), 0.5),
    "clouds": (minimising(gw.Sphere(3), -1, gradient=False), 0.5),
    "barrier": (minimising(BOX, -1), 0.5),
    "batch": (minimising(gw.Sphere(3), -1, batch=2), 0.5),
    "classical": (minimising(gw.Sphere(3), -1, kernel=gw.kernels.Hamiltonian(), walkers=32), 0.5),
}


class Counter:
    """Wraps a function, counts its calls and points, and raises at the call ``stop``."""

    def __init__(self, stop=None):
        self.stop, self.calls, self.points = stop, 0, 0

    def __call__(self, function):
        def counted(x):
            self.calls, self.points = self.calls + 1, self.points + len(x)
            if self.calls == self.stop:
                raise InterruptedError
            return function(x)

        return counted


def finished(**more):
    return gw.sample(gw.Sphere(3), lambda x: 50 * x[:, 2], draws=8, **FEW, **more)


def write(folder):
    folder.mkdir()
    checkpoint.SNAPSHOT_SHARE = math.inf  # no step is passed over, however short the run
    for name, (run, share) in RUNS.items():
        run(whole := Counter())
        with contextlib.suppress(InterruptedError):
            run(Counter(int(share * whole.calls)), checkpoint=folder / f"{name}.pt")
    torch.save(finished(checkpoint=folder / "finished.pt").points, folder / "finished_points.pt")
    for lock in folder.glob("*.lock"):
        lock.unlink()
    states = {}
    for name, build in networks.OPTIMIZERS.items():
        model = networks.Network()
        optimizer = build(model.parameters(), seed=0, total_steps=40)
        networks.train(model, optimizer, range(5))
        states[name] = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(states, folder / "optimizers.pt")


if __name__ == "__main__":
    write(Path(__file__).parent / str(checkpoint.VERSION))
