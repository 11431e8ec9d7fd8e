"""Each test reads the event files back."""

import errno
import math
import subprocess
import threading
import time

import devices
import pytest
import tensorboardX
import torch
from networks import OPTIMIZERS, Network, batch, equal, train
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
LANGEVIN_TAGS = TAGS - {"acceptance", "objective/spread"}
LANGEVIN_TAGS |= {"gradient/norm", "gradient/tangent_norm", "gradient/noise_ratio", "step_length", "manifold_distance"}


def events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def curve(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def text(folder):
    return events(folder).Tensors("torchgeowalk/text_summary")[0].tensor_proto.string_val[0].decode()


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
    assert set(events(tmp_path).Tags()["scalars"]) == (LANGEVIN_TAGS if langevin else TAGS)
    assert f"optimizer: {type(optimizer).__name__}" in text(tmp_path)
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
gw.runtime.tensorboard.COMPLETE = 1
kept = [gw.optim.GeodesicAnnealing([x], writer=w) for w in (sys.argv[1], SummaryWriter(sys.argv[2]))]
for optimizer in kept * 7:
    optimizer.step(lambda: x.square().sum())
"""
    subprocess.run(devices.python("-c", script, tmp_path / "ours", tmp_path / "theirs"), check=True)
    for name in ("ours", "theirs"):
        assert max(curve(tmp_path / name, "objective/best")) == 6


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
        assert writer.file_writer is file
        assert {"temperature", "objective/best", "objective/median"} <= set(events(tmp_path).Tags()["scalars"])
        assert 0 < max(curve(tmp_path, "evaluations").values()) <= result.evaluations
    assert "space: Sphere(3)" in text(tmp_path)


class Transfers(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__")
        return func(*args, **(kwargs or {}))


def test_a_long_run_is_thinned_but_keeps_its_spikes(tmp_path, monkeypatch):
    steps, now = 3000, [time.time()]
    monkeypatch.setattr(tensorboard, "time", type("Clock", (), {"time": lambda: now[0]}))
    x, spikes = torch.nn.Parameter(torch.ones(2)), range(150, 2950, 140)
    losses, gradients = 1 + 0.1 * devices.rand(steps), 1 + 0.1 * devices.rand(steps, 2, seed=1)
    losses[spikes], gradients[[step + 1 for step in spikes]] = 9.0, 50.0
    optimizer = gw.optim.AnnealedLangevin([x], writer=tmp_path)
    for step in range(steps):
        now[0] += 2e-4
        x.grad = gradients[step]
        optimizer.step(loss=losses[step])
    optimizer.close()
    logged = curve(tmp_path, "objective/median")
    assert list(logged)[:100] == list(range(100)) and max(logged) == steps - 1 and len(logged) < 150
    assert [step for step, loss in logged.items() if loss == 9] == list(spikes) and len(spikes) == 20
    assert [step - 1 for step, norm in curve(tmp_path, "gradient/norm").items() if norm > 50] == list(spikes)


def test_skipped_reports_are_not_read_from_their_device(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(tensorboard, "time", type("Clock", (), {"time": lambda: now}))
    monkeypatch.setattr(tensorboard, "COMPLETE", 1)
    log, values = TensorBoardLog(tmp_path, {}), torch.arange(8.0)
    with Transfers() as transfers:
        for stage in range(500):
            log(Report(stage, "cooling", stage, 1.0, values, values[0]))
    log.close()
    assert transfers.count == 1 and list(curve(tmp_path, "objective/median")) == [0, 499]


def test_the_curves_of_a_step_are_what_they_say(tmp_path):
    x, pull = torch.nn.Parameter(torch.eye(4, 2)), devices.randn(4, 2)
    group = {"params": [x], "manifold": gw.Stiefel(4, 2)}
    optimizer = gw.optim.AnnealedLangevin([group], 0.1, heat=2.0, total_steps=200, writer=tmp_path, seed=0)
    lengths, x.grad = [], pull
    for _ in range(45):
        before = x.detach().clone()
        optimizer.step()
        lengths.append((x - before).norm().item())
    optimizer.param_groups[0]["lr"] = 0.0
    x.data *= 1.001
    optimizer.step()
    optimizer.close()
    assert curve(tmp_path, "step_length") == pytest.approx(dict(enumerate([*lengths, 0])), abs=1e-6)
    assert curve(tmp_path, "gradient/norm")[3] == pytest.approx(pull.norm().item())
    start = torch.eye(4, 2)
    tangent = pull - start @ (start.mT @ pull + pull.mT @ start) / 2
    assert curve(tmp_path, "gradient/tangent_norm")[0] == pytest.approx(tangent.norm().item())
    ratios, distances = curve(tmp_path, "gradient/noise_ratio"), curve(tmp_path, "manifold_distance")
    assert ratios[39] == 0 < ratios[44]
    assert distances[44] < 1e-6 and distances[45] == pytest.approx(1e-3 * x.abs().max().item(), rel=0.01)


@pytest.mark.parametrize("kind", [SummaryWriter, tensorboardX.SummaryWriter], ids=["torch", "tensorboardX"])
@each_optimizer
def test_a_shared_writer_is_left_as_its_user_has_it(build, kind, tmp_path):
    model, writer = Network(), kind(str(tmp_path))
    files = dict(writer.all_writers)
    train(model, build(model.parameters(), writer=writer), range(3))
    assert writer.all_writers == files
    writer.add_custom_scalars({"Mine": {"Both": ["Multiline", ["a", "b"]]}})
    writer.close()
    (layout,) = events(tmp_path).Tensors("custom_scalars__config__")
    assert b"Mine" in layout.tensor_proto.string_val[0] and len(curve(tmp_path, "objective/best")) == 3
    assert "hparams" not in {data.plugin_data.plugin_name for data in events(tmp_path).summary_metadata.values()}


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be written"):
        gw.optim.AnnealedLangevin(Network().parameters(), writer=tmp_path / "file" / "log")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("fault", ["full disk", "blocked queue"])
def test_a_log_that_fails_warns_once_and_the_run_goes_on(fault, tmp_path, monkeypatch):
    model, twin, released = Network(), Network(), threading.Event()
    optimizer = OPTIMIZERS["langevin"](model.parameters(), writer=tmp_path, seed=0)
    train(model, optimizer, range(2))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full disk":  # in the writer's own thread, which dies of it
        monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
    else:
        monkeypatch.setattr(SummaryWriter, "add_scalar", lambda *_, **__: released.wait())
        monkeypatch.setattr(tensorboard, "PATIENCE", 0.1)
    with pytest.warns(UserWarning, match="without its TensorBoard log") as caught:
        train(model, optimizer, range(2, 30))
        optimizer.close()
    released.set()
    train(twin, OPTIMIZERS["langevin"](twin.parameters(), seed=0), range(30))
    assert len(caught) == 1 and equal(model, twin)
