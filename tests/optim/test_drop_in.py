"""``AnnealedLangevin`` in the place of Adam."""

import copy
from pathlib import Path

import devices
import pytest
import torch
from networks import Network, batch, descend, equal, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

Langevin = gw.optim.AnnealedLangevin


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options",
    [
        {"betas": (0.5, 0.9), "eps": 0.1},
        {"maximize": True, "weight_decay": 0.3},
        {"weight_decay": 0.3, "decoupled_weight_decay": True},
    ],
    ids=str,
)
def test_adams_arguments_mean_the_same(options, layout):
    start, pull = devices.randn(2, 3, 2, 2, seed=0).contiguous(memory_format=layout), devices.randn(2, 3, 2, 2, seed=1)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    descend(Langevin([{"params": [ours], **options}], 0.02, heat=0), lambda: (ours * pull).sin().sum(), 50)
    descend(torch.optim.Adam([theirs], 0.02, **options), lambda: (theirs * pull).sin().sum(), 50)
    torch.testing.assert_close(ours, theirs)


def test_maximize_and_decoupled_decay_on_a_curved_space():
    x = geoopt.ManifoldParameter(torch.tensor([0.6, 0.0]), manifold=geoopt.PoincareBall())
    descend(Langevin([x], 0.1, heat=0, weight_decay=2.0, decoupled_weight_decay=True), lambda: 0 * x.sum(), 200)
    assert x.norm() < 1e-3
    y = geoopt.ManifoldParameter(torch.tensor([1.0, 0]), manifold=geoopt.Sphere())
    descend(Langevin([y], 0.1, maximize=True, weight_decay=0.1, decoupled_weight_decay=True), lambda: y[1], 200)
    assert y[1] > 0.999


@pytest.mark.parametrize("kernels", [{"foreach": True}, {"fused": True}, {"foreach": False, "fused": None}], ids=str)
def test_adams_keywords_that_change_no_result_are_accepted(kernels):
    usual, other, neutral = Network(), Network(), {"amsgrad": False, "capturable": False, "differentiable": False}
    train(usual, Langevin(usual.parameters()), range(3))
    train(other, Langevin(other.parameters(), **kernels, **neutral), range(3))
    assert equal(usual, other)


def test_momentum_is_the_first_beta():
    x, y = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = Langevin([{"params": [x]}, {"params": [y], "momentum": 0.25}], momentum=0.5)
    assert [group["betas"] for group in optimizer.param_groups] == [(0.5, 0.999), (0.25, 0.999)]
    optimizer.param_groups[0]["momentum"] = 0.75
    descend(optimizer, x.sum, 1)
    assert optimizer.state[x]["exp_avg"].item() == 0.25


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"heat": -1}, ValueError, "heat must"),
        ({"heat": 2, "schedule": gw.schedules.Geometric(1, 1)}, ValueError, "schedule replaces"),
        ({"betas": 0.9}, TypeError, "pair"),
        ({"betas": (0.9, 1)}, ValueError, "below 1"),
        ({"betas": (0.5, 0.5), "momentum": 0.1}, ValueError, "Keep one"),
        ({"eps": -1}, ValueError, "eps must"),
        ({"maximize": "yes"}, TypeError, "True or False"),
        ({"amsgrad": True}, ValueError, "does not support Adam's amsgrad=True"),
        ({"capturable": True}, ValueError, "capturable=True"),
        ({"differentiable": True}, ValueError, "differentiable=True"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        Langevin(Network().parameters(), **options)


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.no_standin)])
@pytest.mark.parametrize("manifold", [geoopt.Euclidean(), geoopt.Sphere(), geoopt.PoincareBall()], ids=str)
def test_rows_without_a_gradient_never_move(manifold, sparse):
    table = geoopt.ManifoldParameter(manifold.projx(0.1 * devices.randn(12, 6, seed=0)), manifold=manifold)
    start, words = table.detach().clone(), torch.arange(8)
    optimizer = Langevin([table], 0.05, heat=2.0, total_steps=300, seed=0)
    descend(optimizer, lambda: (nn.functional.embedding(words, table, 0, sparse=sparse) - 0.2).square().sum(), 70)
    assert optimizer.temperature > 0
    assert (table != start).any(1).tolist() == [False] + 7 * [True] + 4 * [False]


class Operations(TorchDispatchMode):
    """Counts those that are not views, and notes the largest result that is a new tensor."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and not name.startswith(("empty", "_record_function")):
            self.names.append(name)
            if torch.is_tensor(result) and not result.is_sparse and not name.endswith("_"):
                self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("manifold", [geoopt.Euclidean(), geoopt.Sphere(), geoopt.PoincareBall()], ids=str)
@pytest.mark.no_standin
def test_a_sparse_step_is_sparse_adams_and_touches_only_its_rows(manifold):
    start = manifold.projx(0.1 * devices.randn(500, 4, seed=0))
    ours, theirs = (geoopt.ManifoldParameter(start.clone(), manifold=manifold) for _ in range(2))
    optimizer, peer = Langevin([ours], 0.02, heat=0), geoopt.optim.SparseRiemannianAdam([theirs], 0.02)
    for step in range(6):
        words = torch.tensor([step, 3, 3, 499])
        for table in (ours, theirs):
            table.grad = None
            nn.functional.embedding(words, table, sparse=True).sin().sum().backward()
        peer.step()
        with Operations() as operations:
            optimizer.step()
    assert operations.largest <= 4 * 4
    torch.testing.assert_close(ours.data, theirs.data)


def many(count, dtype=torch.float32):
    """So many each of plain tensors, frames and rotations, and a loss."""
    plain = [nn.Parameter(torch.ones(k + 1, dtype=dtype)) for k in range(count)]
    frames = [geoopt.ManifoldParameter(torch.eye(5, p, dtype=dtype), manifold=geoopt.Stiefel()) for p in (2, 5) * count]
    pulls = [devices.randn(*x.shape, seed=seed) for seed, x in enumerate(plain + frames)]
    return plain + frames, lambda: sum((x * pull).sum() for x, pull in zip(plain + frames, pulls, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_count_of_operations_does_not_grow_with_the_parameters(dtype):
    counts = []
    for count in (2, 12):
        parameters, loss = many(count, dtype)
        optimizer = Langevin(parameters)
        descend(optimizer, loss, 1)
        with Operations() as operations:
            optimizer.step()
        counts.append(len(operations.names))
        assert "_local_scalar_dense" not in operations.names
    assert counts[0] == counts[1]


def test_batched_matrices_step_as_separate_ones_do():
    (together, first), (apart, second) = many(3), many(3)
    descend(Langevin(together, 0.05, heat=0), first, 20)
    descend(Langevin([{"params": [x]} for x in apart], 0.05, heat=0), second, 20)
    torch.testing.assert_close([x.data for x in together], [x.data for x in apart])


def test_a_step_compiles_once_as_one_graph():
    graphs, ends = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for compiled in (False, True):
        parameters, loss = many(2)
        optimizer = Langevin(parameters, 0.02, heat=2.0, weight_decay=0.1, total_steps=200, seed=0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        step = torch.compile(optimizer.step, backend=backend) if compiled else optimizer.step
        for _ in range(60):
            optimizer.zero_grad()
            loss().backward()
            step()
            scheduler.step()
        ends.append([x.data for x in parameters])
    assert len(graphs) == 1 and optimizer.temperature > 0
    torch.testing.assert_close(*ends, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_below_half_precision_add_up(dtype):
    (full, first), (half, second) = many(1), many(1, dtype)
    descend(Langevin(full, 1e-3, heat=0), first, 100)
    optimizer = Langevin(half, 1e-3, heat=0)
    descend(optimizer, second, 100)
    torch.testing.assert_close([x.data.float() for x in half], [x.data for x in full], atol=2**-8, rtol=0)
    half[0].data.fill_(5)  # an edit is not undone by a copy in full precision
    descend(optimizer, second, 1)
    assert abs(half[0].item() - 5) < 0.05


def test_points_stay_in_a_ball_whose_curvature_is_learned():
    ball = geoopt.PoincareBall(1.0, learnable=True)
    x = geoopt.ManifoldParameter(torch.tensor([0.9, 0.0]), manifold=ball)
    optimizer = Langevin([x, ball.isp_c], 0.1)
    for _ in range(60):
        descend(optimizer, lambda: -x[0] - ball.c, 1)
        assert ball.c * x.square().sum() < 1
    assert ball.c > 4


def test_a_state_of_format_1_keeps_its_momentum():
    path = Path(__file__).parents[1] / "stored" / "2" / "optimizers.pt"
    saved = torch.load(path, weights_only=True, map_location=torch.get_default_device())["langevin"]
    model = Network()
    model.load_state_dict(saved["model"])
    optimizer = Langevin(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    before = copy.deepcopy(model)
    descend(optimizer, lambda: 0 * model.loss(batch(0)), 1)
    kept = (0.9 - 0.9**6) / (1 - 0.9**6)  # of the last step, in the sixth
    for (index, old), start, end in zip(
        saved["optimizer"]["state"].items(), before.parameters(), model.parameters(), strict=True
    ):
        expected = kept * old["velocity"] / ((0.999 - 0.999**6) / (1 - 0.999**6)) ** 0.5
        assert (end - start - expected).norm() < (0.05 if index == 0 else 1e-4) * expected.norm()
    twin = copy.deepcopy(model)
    again = Langevin(twin.parameters())
    again.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(3))
    train(twin, again, range(3))
    assert equal(model, twin)


@pytest.mark.cpu
def test_hugging_faces_trainer_trains_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    import transformers

    def fit(kind, checkpoint=None, **options):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
        rows = [{"input_ids": row, "labels": row} for row in (torch.arange(20)[:, None] + torch.arange(8)) % 20]
        settings = {"max_steps": 50, "save_steps": 15, "warmup_steps": 5, "weight_decay": 0.01, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / kind.__name__, disable_tqdm=True, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(kind, options))
        trainer.train(checkpoint)
        return model, trainer.evaluate(rows)["eval_loss"]

    options = {"lr": 3e-3, "decoupled_weight_decay": True, "total_steps": 50}
    whole, loss = fit(Langevin, **options)
    assert loss == pytest.approx(fit(torch.optim.AdamW, lr=3e-3)[1], rel=0.01)
    assert equal(whole, fit(Langevin, str(tmp_path / "AnnealedLangevin" / "checkpoint-15"), **options)[0])
