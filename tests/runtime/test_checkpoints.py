import subprocess
from pathlib import Path

import devices
import laws
import pytest
import torch

import torchgeowalk as gw

S2 = gw.Sphere(3)


def tilted(x):
    return 50 * x[:, 2]


# Forked children run each call with a write at every mark, so that kills land inside writes too.
KILLER = """
import os, random, signal, sys, time
import laws, torch
import torchgeowalk as gw
from torchgeowalk.runtime import checkpoint

checkpoint.INTERVAL, checkpoint.SHARE = 0, 0.9
space, log_prob = laws.mixture(torch.float32)[:2]
run = {
    "sample": lambda **more: gw.sample(space, log_prob, ess=20000, seed=0, **more).points,
    "volume": lambda **more: gw.log_volume(laws.simplex(torch.float32)[0], seed=0, **more).value,
    "anneal": lambda **more: gw.anneal(space, lambda x: -log_prob(x), gradient=False, seed=0, **more).history.best,
}[sys.argv[1]]
start = time.monotonic()
unbroken = run()
seconds, moments = time.monotonic() - start, random.Random(0)
for trial in range(20):
    path = f"{sys.argv[2]}/{trial}.pt"
    if not (child := os.fork()):
        run(checkpoint=path)
        os._exit(0)
    time.sleep(moments.uniform(0, 1.5 * seconds))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert torch.equal(run(checkpoint=path), unbroken), trial
"""


@pytest.mark.cpu  # CUDA cannot be used after a fork
@pytest.mark.parametrize("call", ["sample", "volume", "anneal"])
def test_killed_runs_resume_bit_for_bit(call, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run(devices.python("-c", KILLER, call, tmp_path), check=True)
    assert len(list(tmp_path.glob("*.pt"))) == 20


def test_ctrl_c_saves_and_the_next_run_does_only_the_rest(tmp_path):
    path, seen = tmp_path / "run.pt", []

    def log_prob(x):
        seen.append(len(x))
        if len(seen) == 600:
            raise KeyboardInterrupt
        return tilted(x)

    with pytest.raises(KeyboardInterrupt):
        gw.sample(S2, log_prob, draws=600, checkpoint=path)
    saved = torch.load(path, weights_only=True)
    resumed = gw.sample(S2, log_prob, draws=600, checkpoint=path)
    assert saved["version"] == 2 and sum(seen[600:]) < resumed.evaluations - 1e5
    assert torch.equal(resumed.points, gw.sample(S2, tilted, draws=600, seed=saved["seed"]).points)


@pytest.mark.parametrize(
    "other",
    [
        {"log_prob": lambda x: 51 * x[:, 2]},
        {"space": gw.Sphere(4)},
        {"space": gw.Region(S2, lambda x: x[:, 0] > -0.5)},
        {"seed": 1},
        {"draws": 9},
    ],
)
def test_another_problem_is_refused(other, tmp_path):
    path = tmp_path / "run.pt"
    problem = {
        "space": gw.Region(S2, lambda x: x[:, 0] > 0),
        "log_prob": tilted,
        "seed": 0,
        "draws": 8,
        "checkpoint": path,
    }
    gw.sample(**problem)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another problem"):
        gw.sample(**problem | other)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: b"notes", lambda data: data[:40000] + bytes(64) + data[40064:]]
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    path = tmp_path / "run.pt"
    gw.sample(S2, tilted, seed=0, checkpoint=path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        gw.sample(S2, tilted, seed=0, checkpoint=path)
    assert path.read_bytes() == damaged


def test_a_record_names_only_the_librarys_classes(tmp_path):
    from torchgeowalk.runtime.records import decode, encode

    with pytest.raises(ValueError, match="no part"):
        decode(encode(Path("x"), {}), {}, torch.device("cpu"))


def test_a_run_from_another_device_goes_on(tmp_path):
    path = tmp_path / "run.pt"
    with pytest.warns(gw.ConvergenceWarning):
        gw.sample(S2, tilted, ess=4e5, seed=0, checkpoint=path, max_seconds=0.2)
    saved = torch.load(path, weights_only=True)
    for record in saved["records"].values():
        record.update(device="xpu", random=torch.zeros(16, dtype=torch.uint8, device="cpu"))
    torch.save(saved, path)
    laws.assert_right(gw.sample(S2, tilted, ess=4e5, seed=0, checkpoint=path).mean(lambda x: x[:, 2]), 0.98)
