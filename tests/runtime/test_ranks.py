"""Real processes, joined by gloo on the loopback interface."""

import os
import subprocess
import sys

import pytest

RANK = """
import math, os, sys
import torch, torch.distributed as dist
import torchgeowalk as gw

rank = int(sys.argv[2])
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
shared = {"seed": 0, "process_group": dist.group.WORLD}
sphere = gw.Sphere(3)

def same(tensor):
    other = tensor.detach().clone()
    dist.broadcast(other, 0)
    return torch.equal(other, tensor)

draws = gw.sample(sphere, lambda x: 50 * x[:, 2], walkers=1001, ess=10000, **shared)
height = draws.mean(lambda x: x[:, 2])
assert draws.converged and len(draws.points) == 1001 and height.islands == 64 and same(draws.points)
assert abs(height.value - 0.98) < 4 * height.stderr and not torch.equal(draws.points[0], draws.points[501])
assert same(gw.sample(sphere, **shared).points)
octant = gw.log_volume(gw.Polytope(sphere, -torch.eye(3)), **shared)
assert octant.converged and abs(octant.value - math.log(math.pi / 2)) < 4 * octant.stderr and same(octant.value)
best = gw.anneal(sphere, lambda x: -x[:, 2], **shared)
assert best.converged and best.value < -0.99999 and same(best.point)
x = torch.nn.Parameter(torch.full((3,), 1.0 + rank))
optimizer = gw.optim.GeodesicAnnealing([x], total_steps=60, **shared)
assert optimizer.step(lambda: None if rank else x.sum()) is None
for _ in range(60):
    loss = optimizer.step(lambda: (x - 4).square().sum())
    assert same(x) and same(loss)
assert loss < 1e-4

def failing(x):
    if rank == 1:
        os._exit(0) if sys.argv[3] == "dies" else 1 / 0
    return x[:, 2]

try:
    gw.sample(sphere, failing, **shared)
except Exception as error:
    print(type(error).__name__, error)
"""


@pytest.mark.cpu
@pytest.mark.parametrize("failure", ["raises", "dies"])
def test_ranks_agree_and_a_failure_reaches_the_others(failure, tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, "-c", RANK, str(tmp_path / "store"), str(rank), failure] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first.startswith("RuntimeError")
    if failure == "raises":
        assert "Rank 1 failed" in first and second.startswith("ZeroDivisionError")
