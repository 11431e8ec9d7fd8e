"""What any ``torch.optim.Optimizer`` must do, for both of ours."""

import copy
import io
import pickle

import devices
import pytest
import torch
from networks import OPTIMIZERS, Network, batch, equal, train

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

pytestmark = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def grouped(model):
    ball = gw.Ball(gw.Euclidean(3), torch.zeros(3), 2.0)
    rest = [(name, parameter) for name, parameter in model.named_parameters() if name != "head.bias"]
    return [{"params": rest}, {"params": [("head.bias", model.head.bias)], "region": ball, "lr": 0.05}]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_checkpoint_resumes_bit_for_bit(build, dtype):
    whole, first, second = (Network(normalise=True).to(dtype) for _ in range(3))
    train(whole, build(grouped(whole), seed=3, total_steps=10), range(10))
    optimizer = build(grouped(first), seed=3, total_steps=10)
    train(first, optimizer, range(5))
    saved = through_a_file({"model": first.state_dict(), "optimizer": optimizer.state_dict()})
    resumed = build(grouped(second), seed=99, total_steps=10)
    second.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    assert resumed.temperature == optimizer.temperature
    assert isinstance(resumed.param_groups[1]["region"], gw.Ball)
    train(second, resumed, range(5, 10))
    assert equal(whole, second) and not equal(whole, first)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_alike_and_alone(build, clone, tmp_path):
    model = Network()
    optimizer = build(grouped(model), writer=tmp_path)
    train(model, optimizer, range(3))
    twin, twins = clone((model, optimizer))
    before = copy.deepcopy(twin)
    train(model, optimizer, range(3, 6))
    assert equal(twin, before) and twins.run["steps"] == 3
    train(twin, twins, range(3, 6))
    assert equal(model, twin)


def test_a_loaded_state_is_not_shared_with_its_source(build):
    model, twin = Network(), Network()
    optimizer, other = build(model.parameters()), build(twin.parameters())
    train(model, optimizer, range(3))
    twin.load_state_dict(model.state_dict())
    other.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(3))
    train(twin, other, range(3))
    assert equal(model, twin)


def test_a_foreign_or_newer_state_is_refused(build):
    model = Network()
    optimizer = build(model.parameters())
    with pytest.raises(ValueError, match="another optimizer"):
        optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    newer = optimizer.state_dict()
    kind, version, run = newer["param_groups"][0]["annealing"]
    newer["param_groups"][0]["annealing"] = kind, version + 1, run
    with pytest.raises(ValueError, match=f"format {version + 1}"):
        optimizer.load_state_dict(newer)


def test_the_global_generator_is_neither_read_nor_moved(build):
    quiet, noisy = Network(), Network()
    torch.manual_seed(1)
    optimizer = build(quiet.parameters())
    before = devices.rng_state()
    train(quiet, optimizer, range(4))
    assert torch.equal(before, devices.rng_state())
    torch.manual_seed(1)
    optimizer = build(noisy.parameters())
    for step in range(4):
        torch.rand(step + 1)
        train(noisy, optimizer, [step])
    assert equal(quiet, noisy)


def test_seeds_differ(build):
    models = Network(), Network()
    for seed, model in enumerate(models):
        train(model, build(model.parameters(), total_steps=200, seed=seed), range(25))
    assert not equal(*models)


def test_hooks_fire_once(build):
    model, calls = Network(), []
    optimizer = build(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_post_hook(lambda _, saved: calls.append("annealing" in saved["param_groups"][0]))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [0])
    assert calls == [True, "loaded", "before", "after"]


def test_a_rate_scheduled_to_zero_stands_still(build):
    model = Network()
    optimizer = build(model.parameters(), seed=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step not in (5, 6)))
    moved = []
    for step in range(14):
        before = copy.deepcopy(model)
        assert train(model, optimizer, [step]).isfinite()
        scheduler.step()
        moved.append(not equal(before, model))
    assert any(moved[:5]) and not any(moved[5:7]) and any(moved[7:])


def test_frozen_parameters_stay_and_new_groups_join(build):
    model, start = Network(), Network()
    model.head.bias.requires_grad_(False)
    optimizer = build(model.head.parameters(), seed=0)
    train(model, optimizer, range(6))
    assert torch.equal(model.frame, start.frame) and not torch.equal(model.head.weight, start.head.weight)
    optimizer.add_param_group({"params": [model.frame]})
    train(model, optimizer, range(12))
    assert torch.equal(model.head.bias, start.head.bias) and not torch.equal(model.frame, start.frame)
    torch.testing.assert_close(model.frame.mT @ model.frame, torch.eye(4))


def test_state_follows_the_model_to_another_dtype(build):
    model = Network()
    optimizer = build(model.parameters(), seed=0)
    first = train(model, optimizer, [0] * 3)
    model.double()
    assert train(model, optimizer, [0] * 20) < first
    torch.testing.assert_close(model.frame.mT @ model.frame, torch.eye(4).double(), atol=1e-12, rtol=0)


def test_a_parameter_off_its_manifold_is_named(build):
    model = Network()
    optimizer = build(model.named_parameters())
    torch.nn.init.normal_(model.frame)
    with pytest.raises(ValueError, match=r"'frame' is not on .*projx"):
        train(model, optimizer, [0])
    with pytest.raises(ValueError, match=r"parameter 0 of group 0 is not on"):
        build(model.parameters())


def test_autocast_leaves_the_geometry_in_full_precision(build):
    model = Network()
    optimizer = build(model.parameters(), seed=0)
    kind = model.frame.device.type
    with torch.autocast(kind, torch.bfloat16):
        first = train(model, optimizer, [0])
        assert train(model, optimizer, [0] * 25) < first
        assert torch.is_autocast_enabled(kind) and torch.is_grad_enabled()
    assert not torch.equal(model.frame, Network().frame)
    torch.testing.assert_close(model.frame.mT @ model.frame, torch.eye(4))


@pytest.mark.parametrize(
    "value",
    [torch.tensor(2.0), torch.tensor([2 + 1j, -1j]), torch.tensor([2.0, 1.0], dtype=torch.bfloat16)],
    ids=["scalar", "complex", "bfloat16"],
)
def test_unusual_plain_parameters(build, value):
    x = torch.nn.Parameter(value.clone())
    optimizer = build([x, torch.nn.Parameter(torch.zeros(0))], seed=0)

    def closure():
        optimizer.zero_grad()
        loss = x.abs().float().square().sum()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(60)]
    assert losses[-1] < 0.5 * value.abs().float().square().sum() and x.dtype == value.dtype


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"lr": -1.0}, ValueError, "lr must"),
        ({"lr": float("nan")}, ValueError, "lr must"),
        ({"total_steps": 0}, ValueError, "total_steps"),
        ({"schedule": "cosine"}, TypeError, "gw.schedules"),
        ({"writer": 3}, TypeError, "SummaryWriter"),
        ({"seed": 0.5}, TypeError, "seed"),
    ],
)
def test_bad_options(build, options, error, words):
    with pytest.raises(error, match=words):
        build(Network().parameters(), **options)


def test_a_key_that_only_adam_honours_is_refused(build):
    build([{"params": Network().parameters(), "amsgrad": False, "fused": True, "name": "all"}])
    with pytest.raises(ValueError, match="amsgrad=True"):
        build([{"params": Network().parameters(), "amsgrad": True}])


@pytest.mark.parametrize("setting", [{"total_steps": 50}, {"schedule": gw.schedules.Geometric(1, 1)}], ids=str)
def test_a_group_cannot_set_what_belongs_to_the_run(build, setting):
    words = f"all groups share one {next(iter(setting))}"
    with pytest.raises(ValueError, match=words):
        build([{"params": Network().parameters(), **setting}])
    build([{"params": Network().parameters(), **setting}], **setting)  # as ZeroRedundancyOptimizer passes it
    optimizer = build((model := Network()).parameters())
    optimizer.param_groups[0].update(setting)
    with pytest.raises(ValueError, match=words):
        train(model, optimizer, [0])


def closure_of(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    return closure


@pytest.mark.parametrize("manifold", [gw.Stiefel(8, 2), geoopt.Stiefel()], ids=["ours", "geoopt's"])
@pytest.mark.parametrize("shape", [(8, 2), (2, 8), (2, 2, 2, 2)], ids=["tall", "wide", "convolution"])
def test_a_groups_manifold_constrains_a_plain_weight(build, manifold, shape):
    weight, pull = torch.nn.Parameter(devices.randn(*shape, seed=0)), devices.randn(*shape, seed=1)
    if len(shape) == 4:
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    optimizer = build([{"params": [weight], "manifold": manifold}], seed=0)
    losses = [optimizer.step(closure_of(optimizer, lambda: (weight * pull).sum())).item() for _ in range(30)]
    assert losses[-1] < losses[0] and weight.shape == shape
    torch.testing.assert_close(torch.linalg.svdvals(weight.data.flatten(1)), torch.ones(2))
    saved = through_a_file(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["manifold"] is manifold
    with pytest.raises(ValueError, match="saved with the manifold"):
        build([weight]).load_state_dict(saved)


def test_the_advice_for_a_groups_manifold_works(build):
    layer = torch.nn.Linear(8, 4)

    def fresh():
        return build([{"params": [layer.weight], "manifold": geoopt.Stiefel()}])

    optimizer = fresh()
    layer.reset_parameters()
    with pytest.raises(ValueError, match="Build the optimizer after that"):
        optimizer.step(closure_of(optimizer, layer.weight.sum))
    optimizer = fresh()
    optimizer.step(closure_of(optimizer, layer.weight.sum))
    torch.testing.assert_close(layer.weight @ layer.weight.mT, torch.eye(4))


def test_a_padding_row_on_a_sphere_is_explained_at_once(build):
    table = torch.nn.Embedding(10, 4, padding_idx=0)
    before = table.weight.detach().clone()
    with pytest.raises(ValueError, match=r"no nearest point.*padding_idx"):
        build([{"params": table.parameters(), "manifold": geoopt.Sphere()}])
    assert torch.equal(table.weight, before)


def test_bad_manifolds(build):
    for parameter, manifold, error, words in [
        (torch.ones(4, 3), gw.Stiefel(5, 3), ValueError, "does not suit"),
        (torch.ones(2, 4, 3), geoopt.Stiefel(), ValueError, "with a size"),
        (torch.eye(3), gw.Unitary(3), TypeError, "complex"),
        (torch.ones(3), "sphere", TypeError, "such as gw.Stiefel"),
        (torch.zeros(3), gw.Sphere(3), ValueError, "is not on"),
    ]:
        with pytest.raises(error, match=words):
            build([{"params": [torch.nn.Parameter(parameter)], "manifold": manifold}])


def test_edits_to_the_groups_are_followed(build):
    old, new = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.ones(2, 2) + torch.eye(2))
    optimizer = build([old], seed=0)
    optimizer.step(closure_of(optimizer, lambda: old.square().sum()))
    left = old.detach().clone()
    optimizer.param_groups[0] = {"params": [new]}
    closure = closure_of(optimizer, lambda: (new + 1).square().sum() + old.sum())
    losses = [optimizer.step(closure).item() for _ in range(15)]
    assert losses[-1] < losses[0] and torch.equal(old, left) and optimizer.run["steps"] == 16
    optimizer.param_groups[0]["manifold"] = gw.Stiefel(2, 2)
    for _ in range(3):
        optimizer.step(closure)
    torch.testing.assert_close(new.mT @ new, torch.eye(2))


def test_a_lazy_module_joins_once_it_has_run(build):
    layer, x = torch.nn.LazyLinear(1), torch.ones(4, 3)
    optimizer = build(layer.parameters(), seed=0)
    first = (layer(x) - 2).square().mean().item()
    closure = closure_of(optimizer, lambda: (layer(x) - 2).square().mean())
    assert min(optimizer.step(closure).item() for _ in range(30)) < first / 2


def test_a_curvature_that_is_changed_is_followed(build):
    ball = geoopt.PoincareBall(1.0, learnable=True)
    x = geoopt.ManifoldParameter(torch.zeros(2), manifold=ball)
    optimizer = build([x], seed=0)
    ball.load_state_dict(geoopt.PoincareBall(16.0, learnable=True).state_dict())
    for _ in range(60):
        optimizer.step(closure_of(optimizer, lambda: -x[0]))
    assert 0.2 < x.norm() <= 0.25


def test_the_closure_keeps_the_users_precision_and_the_geometry_is_exact(build):
    model, inside, outside = Network(), set(), set()

    class Products(torch.overrides.TorchFunctionMode):
        seen = outside

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__ or "matmul" in func.__name__:
                self.seen.add(torch.get_float32_matmul_precision())
            return func(*args, **(kwargs or {}))

    def loss():
        products.seen = inside
        value = model.loss(batch(0))
        products.seen = outside
        return value

    torch.set_float32_matmul_precision("medium")
    try:
        with Products() as products:
            optimizer = build(model.parameters(), seed=0)
            for _ in range(2):
                optimizer.step(closure_of(optimizer, loss))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert inside == {"medium"} and outside == {"highest"}


@pytest.mark.no_standin
def test_a_distributed_checkpoint_resumes_bit_for_bit(build, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    first, second = Network(), Network()
    optimizer, resumed = build(grouped(first), seed=0), build(grouped(second), seed=1)
    train(first, optimizer, range(18))
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save(dict(zip("01", get_state_dict(first, optimizer), strict=True)), checkpoint_id=tmp_path)
        model, state = get_state_dict(second, resumed)
        checkpoint.load({"0": model, "1": state}, checkpoint_id=tmp_path)
    set_state_dict(second, resumed, model_state_dict=model, optim_state_dict=state)
    train(first, optimizer, range(5))
    train(second, resumed, range(5))
    assert equal(first, second)


def test_bad_regions(build):
    x = geoopt.ManifoldParameter(torch.tensor([1.0, 0, 0]), manifold=geoopt.Sphere())
    for region, error, words in [
        (gw.Ball(gw.Sphere(3), [0, 0, 1.0], 0.5), ValueError, "outside its region"),
        (gw.Ball(gw.Sphere(4), [0, 0, 0, 1.0], 0.5), ValueError, "group of its own"),
        (gw.Ball(gw.Euclidean(3), [1.0, 0, 0], 0.5), ValueError, "same manifold"),
        (lambda x: x[0] > 0, TypeError, "gw.Region"),
    ]:
        with pytest.raises(error, match=words):
            build([{"params": [x], "region": region}])


@pytest.mark.cpu
def test_lightning_trains_and_resumes(build, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, data, _):
            return self.network.loss(data)

        def configure_optimizers(self):
            optimizer = build(self.parameters(), seed=0)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def fit(epochs, checkpoint=None):
        module = Module()
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader([batch(0)] * 6, batch_size=None), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.network

    whole = fit(2)
    assert whole.loss(batch(0)) < Network().loss(batch(0))
    fit(1)
    assert equal(whole, fit(2, tmp_path / "1.ckpt"))
