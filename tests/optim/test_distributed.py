"""Two real processes, joined by gloo on the loopback interface. Run as a script, this file is one of them."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from networks import OPTIMIZERS, Network, batch, train


def work(rank, folder):
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    results = {}
    for name, build in OPTIMIZERS.items():
        model, calls = Network(dropout=0.1), []
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(rank)
        optimizer = build(model.parameters(), writer=folder / name)
        train(torch.nn.parallel.DistributedDataParallel(model), optimizer, range(rank, 12, 2))
        results[name] = {"weights": model.state_dict(), "calls": len(calls)}

    x = torch.nn.Parameter(torch.tensor(float(5 + rank)))
    optimizer = OPTIMIZERS["annealing"]([x], total_steps=60)
    results["skipped"] = optimizer.step(lambda: None if rank else x.square()) is None
    losses = [optimizer.step(lambda: (x - 2 * rank).square()) for _ in range(60)]
    results["mean"] = x.item(), losses[-1].item()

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
        assert [process.wait(180) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for name in OPTIMIZERS:
        assert not torch.equal(first[name]["weights"]["frame"], Network().frame)
        assert len(list((tmp_path / name).iterdir())) == 1
    assert first["skipped"] and first["mean"] == pytest.approx((1, 1), abs=1e-3)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
