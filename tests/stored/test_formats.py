"""What earlier releases wrote still opens, and goes on to the right answer."""

import shutil
from pathlib import Path

import laws
import networks
import pytest
import torch
from stored import cases

import torchgeowalk as gw
from torchgeowalk.runtime.checkpoint import VERSION

pytestmark = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / str(version + 1) for version in range(VERSION)], ids=lambda path: path.name
)


@pytest.mark.parametrize("name", cases.RUNS)
def test_an_interrupted_run_goes_on(folder, name, tmp_path):
    path, run = shutil.copy(folder / f"{name}.pt", tmp_path), cases.RUNS[name][0]
    saved = torch.load(path, weights_only=True)
    if saved["version"] < 3:
        done, probes = max(record["counts"][0] for record in saved["records"].values()), 0
    else:
        done = max(phase["evaluations"] for phase in saved["phases"].values())
        (function,) = saved["fingerprint"]["functions"].values()
        probes = sum(len(x) for x, _ in function["samples"]) + sum(count for count, _ in function["traces"])
    result, truth = run(counter := cases.Counter(), checkpoint=path)
    assert done > 100 and counter.points <= result.evaluations - done + probes + 200  # some recognise the problem
    if isinstance(result, gw.Minimum):
        assert torch.as_tensor(result.converged).all() and (result.value - truth).abs().max() < 1e-5
    else:
        laws.assert_right(result, truth)
    assert torch.load(path, weights_only=True)["version"] == VERSION


def test_a_finished_run_gives_its_draws(folder, tmp_path):
    draws = cases.finished(checkpoint=shutil.copy(folder / "finished.pt", tmp_path))
    assert torch.equal(draws.points.cpu(), torch.load(folder / "finished_points.pt"))


@pytest.mark.parametrize("name", networks.OPTIMIZERS)
def test_an_optimizer_goes_on(folder, name):
    saved, model = torch.load(folder / "optimizers.pt", weights_only=True)[name], networks.Network()
    optimizer = networks.OPTIMIZERS[name](model.parameters(), total_steps=40)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    stored = saved["optimizer"]
    run = stored["annealing"]["run"] if "annealing" in stored else stored["param_groups"][0]["annealing"][-1]
    assert optimizer.temperature == float(run.get("temperature", 0))
    before = model.loss(networks.batch(0)).item()
    assert networks.train(model, optimizer, [0] * 35) < before and optimizer.run["steps"] == 40
