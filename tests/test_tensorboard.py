"""Each test reads the event files back."""

import math
import subprocess
import sys
import time

import pytest
import torch
from networks import OPTIMIZERS, Network, batch, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch.overrides import TorchFunctionMode
from torch.utils.tensorboard import SummaryWriter

import torchgeowalk as gw
from torchgeowalk.runtime import tensorboard
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import TensorBoardLog

each_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
TAGS = {
    "temperature",
    "objective/best",
    "objective/median",
    "objective/spread",
    "acceptance",
    "step_size",
    "evaluations",
}


def events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def curve(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def settings(folder):
    content = events(folder).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


def test_a_report_becomes_curves_a_histogram_a_layout_and_settings(tmp_path):
    log = TensorBoardLog(tmp_path, {"lr": 0.5, "seed": 2**60 + 1, "space": "<b>*Ball*</b>", "compile": True})
    values = torch.tensor([[5.0, 1, 4], [2, 3, math.inf]])
    log(Report(7, "cooling", 60, 0.25, values, torch.tensor(-1.0), torch.tensor([0.25, 0.75]), torch.tensor(2.0)))
    log(Report(8, "cooling", 70, math.inf, torch.full((3,), math.inf)))
    log.close()
    expected = {"temperature": 0.25, "objective/best": -1, "objective/median": 3, "objective/spread": 2}
    for tag, value in (expected | {"acceptance": 0.5, "step_size": 2}).items():
        assert curve(tmp_path, tag) == {7: value}
    assert curve(tmp_path, "evaluations") == {7: 60, 8: 70}
    histogram = events(tmp_path).Histograms("population/objective")[0].histogram_value
    assert (histogram.min, histogram.max, histogram.sum, sum(histogram.bucket)) == (1, 5, 15, 5)
    assert "custom_scalars__config__" in events(tmp_path).Tags()["tensors"]
    assert settings(tmp_path) == {"lr": 0.5, "seed": str(2**60 + 1), "space": "<b>*Ball*</b>", "compile": "True"}
    assert all(path.is_file() for path in tmp_path.iterdir())


@each_optimizer
@pytest.mark.parametrize("finish", ["flush", "close"])
def test_the_users_own_flush_or_close_completes_the_curves(build, finish, tmp_path):
    model, writer = Network(), SummaryWriter(tmp_path)
    optimizer, losses, temperatures = build(model.parameters(), writer=writer), [], []
    for step in range(10):
        losses.append(train(model, optimizer, [step]).item())
        temperatures.append(optimizer.temperature)
        if step % 5 == 4:
            getattr(writer, finish)()
            assert curve(tmp_path, "temperature") == pytest.approx(dict(enumerate(temperatures)))
    langevin = isinstance(optimizer, gw.optim.AnnealedLangevin)
    best = torch.tensor(losses).cummin(0)[0].tolist() if langevin else losses
    assert curve(tmp_path, "objective/best") == dict(enumerate(best))  # files of one second are read in any order
    assert set(events(tmp_path).Tags()["scalars"]) == TAGS - ({"acceptance", "objective/spread"} if langevin else set())
    assert settings(tmp_path)["optimizer"] == type(optimizer).__name__
    writer.close()


def test_langevin_logs_a_loss_only_if_given_one(tmp_path):
    model = Network()
    optimizer = gw.optim.AnnealedLangevin(model.parameters(), writer=tmp_path)
    loss = model.loss(batch(0))
    loss.backward()
    assert optimizer.step() is None and optimizer.step(loss=loss) is loss and optimizer.step(loss=0.5) == 0.5
    optimizer.close()
    assert curve(tmp_path, "objective/best") == {1: loss.item(), 2: 0.5} and len(curve(tmp_path, "temperature")) == 3


def test_the_best_loss_counts_steps_that_were_not_written(tmp_path):
    x = torch.nn.Parameter(torch.ones(1))
    x.grad = torch.ones(1)
    optimizer = gw.optim.AnnealedLangevin([x], writer=tmp_path)
    for step in range(700):
        optimizer.step(loss=torch.tensor({333: -1.0, 334: math.nan}.get(step, 2.0)))
    optimizer.close()
    assert curve(tmp_path, "objective/best")[699] == -1 and curve(tmp_path, "objective/median")[699] == 2


def test_leaving_the_interpreter_completes_the_curves(tmp_path):
    script = """
import sys, torch, torchgeowalk as gw
from torch.utils.tensorboard import SummaryWriter
x = torch.nn.Parameter(torch.ones(2))
kept = [gw.optim.GeodesicAnnealing([x], writer=w) for w in (sys.argv[1], SummaryWriter(sys.argv[2]))]
for optimizer in kept * 7:
    optimizer.step(lambda: x.square().sum())
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "ours", tmp_path / "theirs"], check=True)
    for name in ("ours", "theirs"):
        assert list(curve(tmp_path / name, "objective/best")) == list(range(7))


@each_optimizer
def test_a_resumed_run_continues_its_curves(build, tmp_path):
    model = Network()
    first = build(model.parameters(), writer=tmp_path)
    train(model, first, range(4))
    saved = first.state_dict()
    del first
    second = build(model.parameters(), writer=str(tmp_path))
    second.load_state_dict(saved)
    train(model, second, range(4))
    second.close()
    logged = sorted(events(tmp_path).Scalars("evaluations"), key=lambda event: event.wall_time)
    assert [event.step for event in logged] == list(range(8))
    assert all(a.value < b.value for a, b in zip(logged, logged[1:], strict=False))


@pytest.mark.parametrize("call", [gw.sample, gw.anneal])
def test_calls_log_and_leave_the_users_writer_open(call, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        file = writer.file_writer
        result = call(gw.Sphere(3), lambda x: 5 * x[:, 0], seed=0, writer=writer)
        assert writer.all_writers == {str(tmp_path): file}
        assert {"temperature", "objective/best", "objective/median"} <= set(events(tmp_path).Tags()["scalars"])
        assert 0 < max(curve(tmp_path, "evaluations").values()) <= result.evaluations
    assert settings(tmp_path)["space"] == "Sphere(3)"


class Transfers(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__")
        return func(*args, **(kwargs or {}))


def test_a_long_run_is_thinned_and_read_in_batches(tmp_path, monkeypatch):
    steps, now = 20_000, [time.time()]
    monkeypatch.setattr(tensorboard, "time", type("Clock", (), {"time": lambda: now[0]}))
    values = torch.arange(8.0)
    with SummaryWriter(tmp_path) as writer, Transfers() as transfers:
        log = TensorBoardLog(writer, {})
        for stage in range(steps):
            now[0] += 1e-3
            log(Report(stage, "cooling", stage, 1.0, values))
    logged = list(curve(tmp_path, "objective/median"))
    assert logged[:100] == list(range(100)) and logged[-1] == steps - 1
    assert 500 < len(logged) < 0.03 * steps * 1e-3 / tensorboard.SECONDS_PER_EVENT
    assert transfers.count < 10
