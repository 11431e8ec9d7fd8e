"""Two real processes, joined by gloo on the loopback interface. Run as a script, this file is one of them."""

import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import OPTIMIZERS, Network, batch, descend, train

import torchgeowalk as gw

pytestmark = pytest.mark.cpu


class Wells(torch.nn.Module):
    """Its loss confines every parameter, so that a run is heated. Five rows do not divide among two ranks."""

    def __init__(self):
        super().__init__()
        self.plain, self.single = torch.nn.Parameter(torch.ones(5, 40)), torch.nn.Parameter(torch.ones(1))
        self.frame = torch.nn.Parameter(torch.eye(2, 4))

    def forward(self):
        return self.plain.square().sum() + self.single.square().sum() + self.frame[:, 2:].diagonal().sum()

    def groups(self):
        return [{"params": [self.plain, self.single]}, {"params": [self.frame], "manifold": gw.Stiefel(4, 2)}]


HEATED = {"lr": 0.1, "total_steps": 300, "heat": 2.0}


def sharded(folder):
    """Under FSDP2 a run is that of one process, and resumes through torch.distributed.checkpoint."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    whole, first, second = Wells(), fully_shard(Wells()), fully_shard(Wells())
    alone = gw.optim.AnnealedLangevin(whole.groups(), seed=0, **HEATED)
    optimizer = gw.optim.AnnealedLangevin(first.groups(), seed=0, writer=folder / "sharded", **HEATED)
    descend(optimizer, first, 50)
    checkpoint.save(dict(zip("01", get_state_dict(first, optimizer), strict=True)), checkpoint_id=folder / "saved")
    resumed = gw.optim.AnnealedLangevin(second.groups(), seed=1, **HEATED)
    model, state = get_state_dict(second, resumed)
    checkpoint.load({"0": model, "1": state}, checkpoint_id=folder / "saved")
    set_state_dict(second, resumed, model_state_dict=model, optim_state_dict=state)
    descend(optimizer, first, 15)
    descend(resumed, second, 15)
    descend(alone, whole, 65)
    assert alone.temperature > 0
    for a, b, c in zip(whole.parameters(), first.parameters(), second.parameters(), strict=True):
        assert torch.equal(b.full_tensor(), c.full_tensor())
        torch.testing.assert_close(a, b.full_tensor(), atol=1e-3, rtol=0)
    with pytest.raises(TypeError, match="sharded"):
        gw.optim.GeodesicAnnealing(first.parameters())


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    first, second = Wells(), Wells()
    optimizer, resumed = (
        ZeroRedundancyOptimizer(model.groups(), gw.optim.AnnealedLangevin, **HEATED) for model in (first, second)
    )
    descend(optimizer, first, 50)
    optimizer.consolidate_state_dict(0)
    saved = [None if rank else copy.deepcopy(optimizer.state_dict())]
    torch.distributed.broadcast_object_list(saved, 0)
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(saved[0])
    descend(optimizer, first, 15)
    descend(resumed, second, 15)
    assert resumed.optim.temperature == optimizer.optim.temperature > 0
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def work(rank, folder):
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    results = {}
    for name, build in OPTIMIZERS.items():
        model, calls = Network(dropout=0.1), []
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(rank)
        optimizer = build(model.parameters(), writer=folder / name)
        train(
            torch.nn.parallel.DistributedDataParallel(model),
            optimizer,
            range(rank, 44 if name == "langevin" else 12, 2),
        )
        results[name] = {"weights": model.state_dict(), "calls": len(calls)}

    x = torch.nn.Parameter(torch.tensor(float(5 + rank)))
    optimizer = OPTIMIZERS["annealing"]([x], total_steps=60)
    results["skipped"] = optimizer.step(lambda: None if rank else x.square()) is None
    losses = [optimizer.step(lambda: (x - 2 * rank).square()) for _ in range(60)]
    results["mean"] = x.item(), losses[-1].item()

    sharded(folder)
    zero_redundancy(rank)

    if rank:  # alone, so that any collective would time out
        model = Network()
        alone = OPTIMIZERS["annealing"](model.parameters(), distributed=False, seed=0)
        assert train(model, alone, [0] * 8) < Network().loss(batch(0))
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_ranks_with_different_batches_stay_equal(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for name in OPTIMIZERS:
        assert not torch.equal(first[name]["weights"]["frame"], Network().frame)
        assert len({path.name.split(".")[-2] for path in (tmp_path / name).iterdir()}) == 1  # of one process
    assert first["skipped"] and first["mean"] == pytest.approx((1, 1), abs=1e-3)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
