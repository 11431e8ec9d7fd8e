"""Checkpoints, and ranks."""

import os
import subprocess
import sys

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.runtime.checkpoint import Checkpoint


def rugged(x):
    return (x * x - (5 * x + 1).cos()).sum(-1)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (gw.Sphere(6), {}),
        (gw.Sphere(300), {"max_evaluations": 3000}),
        (gw.Torus(4), {"gradient": False}),
        (gw.Ball(gw.Euclidean(3), [1, 1, 1], 1.0), {}),
        (gw.Torus(3), {"kernel": gw.kernels.GeodesicWalk(), "walkers": 64}),
        (gw.Torus(3), {"batch": 2}),
    ],
    ids=["descents", "limited memory", "cmaes", "barrier", "kernel", "batch"],
)
@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_broken_run_resumes_bit_for_bit(space, options, tmp_path, monkeypatch):
    offer = Checkpoint.offer
    monkeypatch.setattr(Checkpoint, "offer", lambda self, name, snapshot, always: offer(self, name, snapshot, True))
    calls, crash = 0, None

    def objective(x):
        nonlocal calls
        calls += 1
        if calls == crash:
            raise OSError("the power failed")
        return rugged(x)

    unbroken, total = gw.anneal(space, objective, seed=0, **options), calls
    for _ in range(3):
        calls, crash = 0, total // 4
        with pytest.raises(OSError, match="power"):
            gw.anneal(space, objective, seed=0, checkpoint=tmp_path / "run.pt", **options)
    calls, crash = 0, None
    resumed = gw.anneal(space, objective, seed=0, checkpoint=tmp_path / "run.pt", **options)
    assert calls < 0.7 * total
    assert torch.equal(resumed.point, unbroken.point) and resumed.evaluations == unbroken.evaluations
    assert all(map(torch.equal, resumed.history, unbroken.history))
    with pytest.raises(ValueError, match="another problem"):
        gw.anneal(space, lambda x: 2 * rugged(x), seed=0, checkpoint=tmp_path / "run.pt", **options)


def on_rank(rank, folder):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    shared = {"process_group": torch.distributed.group.WORLD, "seed": 0}
    counts, results = [], []

    def counted(x):
        counts.append(x.shape[-2])
        return rugged(x)

    for options in ({}, {"gradient": False, "max_evaluations": 30_001, "stop_below": -99}, {"batch": 2}):
        counts.clear()
        best = gw.anneal(gw.Torus(2), counted, **shared, **options)
        results.append((best.point, best.value, best.history.best, best.evaluations, best.islands, sum(counts)))
    with pytest.raises(ZeroDivisionError if rank else RuntimeError):
        gw.anneal(gw.Torus(2), lambda x: rugged(x) + 1 / (1 - rank), **shared)
    torch.save(results, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ranks_share_the_work_and_the_result(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    least = 2 * float(rugged(torch.linspace(-1, 1, 100_001)[:, None]).min())
    for ours, theirs in zip(first, second, strict=True):
        assert all(map(torch.equal, ours[:3], theirs[:3])) and ours[3:5] == theirs[3:5]
        assert ours[3] == ours[5] + theirs[5] and (ours[1] - least).abs().max() < 1e-5
    assert first[1][3] == 30_001


if __name__ == "__main__":
    on_rank(int(sys.argv[1]), sys.argv[2])
