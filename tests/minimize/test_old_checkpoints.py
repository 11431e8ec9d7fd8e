"""Finished and noisy runs as release 0.2.0 stored them. Run as a script under that release, this file writes them."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

import torchgeowalk as gw

FOLDER = Path(__file__).parent.parent / "stored" / "2"
FIELDS = ("point", "value", "stderr", "converged", "reason", "evaluations", "agreeing", "islands")


def quartic(x):
    """Each signed axis is a minimum."""
    return -(x**4) @ x.new_tensor([4.0, 3.5, 3.0])


def noisy(x):
    return -x[:, 0] + 0.1 * torch.randn(len(x), device=x.device)


RUNS = {
    "agreement": (quartic, {}),
    "budget": (quartic, {"gradient": False, "max_evaluations": 3000}),
    "batch": (quartic, {"batch": 2}),
    "paper": (quartic, {"schedule": gw.schedules.GoyalShetty(0.1, 0.1), "walkers": 8}),
    "noisy": (noisy, {"max_evaluations": 30_000}),
}


def run(name, checkpoint, stop=None):
    """Returns the result as plain data, and how many points the objective was called at."""
    objective, options = RUNS[name]
    sizes = []

    def counted(x):
        sizes.append(x.shape[-2])
        if stop and sum(sizes) > stop:
            raise InterruptedError
        return objective(x)

    with warnings.catch_warnings(action="ignore", category=gw.ConvergenceWarning):
        best = gw.anneal(gw.Sphere(3), counted, seed=0, checkpoint=checkpoint, **options)
    plain = {field: getattr(best, field) for field in FIELDS}
    return plain | {"history": list(best.history), "runners_up": [list(other) for other in best.runners_up]}, sum(sizes)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_stored_result(name, tmp_path):
    stored = torch.load(FOLDER / "minima.pt", weights_only=True)[name]
    result, evaluations = run(name, shutil.copy(FOLDER / f"minimum_{name}.pt", tmp_path))
    assert result.pop("reason") == stored.pop("reason") and evaluations < 200  # which recognise the problem
    torch.testing.assert_close(result, stored, atol=0, rtol=0, check_device=False)


def test_an_interrupted_noisy_run_goes_on_averaging(tmp_path):
    path = shutil.copy(FOLDER / "minimum_noisy_interrupted.pt", tmp_path)
    done = torch.load(path, weights_only=True)["records"]["run"]["counts"][0]
    result, evaluations = run("noisy", path)
    assert done > 10_000 and evaluations < result["evaluations"] - done + 200
    truth = -result["point"][0]
    assert truth < -0.95 and abs(result["value"] - truth) < 5 * result["stderr"] < 0.05


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save({name: run(name, FOLDER / f"minimum_{name}.pt")[0] for name in RUNS}, FOLDER / "minima.pt")
    mark = gw.observers.checkpoint.Checkpoint.mark  # no mark is dropped, however short the run
    gw.observers.checkpoint.Checkpoint.mark = lambda self, name, state, always=False: mark(self, name, state, True)
    with pytest.raises(InterruptedError):
        run("noisy", FOLDER / "minimum_noisy_interrupted.pt", stop=20_000)
