import contextlib
import errno
import math
import os
import pickle
import subprocess
import zipfile

import devices
import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.runtime import checkpoint
from torchgeowalk.runtime.migration import migrate

S2 = gw.Sphere(3)


def tilted(x):
    return 50 * x[:, 2]


# Forked children run each call with a write at every step, so that kills land inside writes too.
KILLER = """
import os, random, signal, sys, time
import laws, torch
import torchgeowalk as gw
from torchgeowalk.runtime import checkpoint

checkpoint.WRITE_INTERVAL, checkpoint.WRITE_SHARE = 0, 0.9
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
    assert saved["version"] == 3 and sum(seen[600:]) < resumed.evaluations - 1e5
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


def test_a_file_holds_only_plain_data(tmp_path):
    path, (space, log_prob) = tmp_path / "run.pt", laws.far_modes(torch.float32)[:2]
    gw.log_normalizer(space, log_prob, walkers=128, stderr=0.1, seed=0, checkpoint=path)
    with zipfile.ZipFile(path) as archive:
        structure = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert structure.count(b"torchgeowalk") == 1  # the name of the format
    saved = torch.load(path, weights_only=True)
    assert set(saved["phases"]) == {"pilot/128/warm-up", "pilot/128/draws", "estimate"}


def test_an_old_record_runs_no_code(tmp_path):
    class Removal:
        def __reduce__(self):
            return os.remove, (str(victim),)

    (victim := tmp_path / "notes").touch()
    structure = torch.frombuffer(bytearray(pickle.dumps(Removal())), dtype=torch.uint8)
    saved = {"records": {"run": {"structure": structure, "tensors": {}}}, "witness": None}
    with contextlib.suppress(TypeError):
        migrate(saved, lambda records: {})
    assert victim.exists()


def test_two_runs_cannot_share_a_file(tmp_path):
    path, refusals = tmp_path / "run.pt", []

    def log_prob(x):
        if not refusals:
            with pytest.raises(ValueError, match="in use by another run") as refusal:
                gw.sample(S2, tilted, checkpoint=path)
            refusals.append(refusal)
        return tilted(x)

    first = gw.sample(S2, log_prob, seed=0, checkpoint=path)
    assert refusals and torch.equal(first.points, gw.sample(S2, log_prob, seed=0, checkpoint=path).points)


def test_a_place_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="checkpoint=.*cannot be written"):
        gw.sample(S2, lambda x: 1 / 0, checkpoint=tmp_path / "file" / "run.pt")


def test_a_disk_that_fills_loses_nothing(tmp_path, monkeypatch):
    path = tmp_path / "run.pt"

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def log_prob(x):
        monkeypatch.setattr(os, "fsync", full)
        return tilted(x)

    monkeypatch.setattr(checkpoint, "WRITE_INTERVAL", 0)
    with pytest.warns(UserWarning, match="could not be written") as caught:
        draws = gw.sample(S2, log_prob, seed=0, checkpoint=path)
    assert len(caught) == 1 and torch.equal(draws.points, gw.sample(S2, tilted, seed=0).points)
    assert torch.load(path, weights_only=True)["phases"] == {} and not list(tmp_path.glob("*.partial"))


def test_a_users_kernel_resumes(tmp_path):
    class Mine(gw.kernels.Kernel):
        def __init__(self, shortening):
            self.shortening = shortening

        def step(self, target, state, tuning, noise, jit=None):
            return gw.kernels.GeodesicWalk().step(target, state, {"step": tuning["step"] / self.shortening}, noise)

    def run(kernel):
        return gw.log_normalizer(S2, lambda x: x[:, 2], kernel=kernel, seed=0, checkpoint=tmp_path / "run.pt")

    first = run(Mine(2))
    laws.assert_right(first, math.log(4 * math.pi * math.sinh(1)))
    assert run(Mine(2)).value == first.value
    with pytest.raises(ValueError, match="its kernel was Mine"):
        run(Mine(3))


def test_gibbs_keeps_its_first_run(tmp_path):
    def use():
        law = gw.Gibbs(S2, tilted, seed=0, checkpoint=tmp_path / "run.pt")
        return law.log_prob(torch.eye(3)), law.sample((5,))

    (density, draws), (again, redrawn) = use(), use()
    assert abs(density[2] - math.log(50 / (2 * math.pi))) < 0.1
    assert torch.equal(density, again) and torch.equal(draws, redrawn)


def test_a_run_from_another_device_goes_on(tmp_path):
    path = tmp_path / "run.pt"
    with pytest.warns(gw.ConvergenceWarning):
        gw.sample(S2, tilted, ess=4e5, seed=0, checkpoint=path, max_seconds=0.2)
    saved = torch.load(path, weights_only=True)
    for record in saved["phases"].values():
        record.update(device="xpu", random=torch.zeros(16, dtype=torch.uint8, device="cpu"))
    torch.save(saved, path)
    laws.assert_right(gw.sample(S2, tilted, ess=4e5, seed=0, checkpoint=path).mean(lambda x: x[:, 2]), 0.98)
