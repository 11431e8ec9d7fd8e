"""How ``GeodesicAnnealing`` calls a closure."""

import copy

import devices
import numpy
import pytest
import torch
from networks import Network, batch, equal, train

import torchgeowalk as gw

both_ways = pytest.mark.parametrize("vectorize", [False, True])


def build(model, **options):
    return gw.optim.GeodesicAnnealing(model.parameters(), **{"walkers": 12, "seed": 0} | options)


@pytest.mark.parametrize(
    "convert", [lambda loss: loss, lambda loss: loss.item(), lambda loss: loss.detach().cpu().numpy()]
)
def test_the_form_of_the_closure_does_not_matter(convert):
    with_backward, without = Network().double(), Network().double()
    train(with_backward, build(with_backward), range(5))
    optimizer = build(without)
    for step in range(5):
        optimizer.step(lambda: convert(without.loss(batch(step))))  # noqa: B023
    assert equal(with_backward, without) and not equal(without, Network().double())


def test_gradients_are_those_of_one_call():
    model, twin = Network(), Network()
    twin.loss(batch(0)).backward()
    build(model).step(lambda: (loss := model.loss(batch(0)), loss.backward())[0])
    assert torch.equal(model.frame.grad, twin.frame.grad)


@both_ways
def test_none_skips(vectorize):
    skipping, steady = Network(), Network()
    train(steady, build(steady, vectorize=vectorize), range(4))
    optimizer = build(skipping, vectorize=vectorize)
    for step in range(4):
        assert optimizer.step(lambda: None) is None
        train(skipping, optimizer, [step])
    assert equal(skipping, steady)


@both_ways
def test_a_loss_computed_beforehand_is_explained(vectorize):
    model = Network()
    loss = model.loss(batch(0))
    with pytest.raises(ValueError, match="ignores the parameters"):
        build(model, vectorize=vectorize).step(lambda: loss)
    number = loss.item()
    with pytest.warns(UserWarning, match="ignores the parameters"):
        build(model, vectorize=vectorize).step(lambda: number)


@pytest.mark.parametrize(
    ("result", "error"), [(torch.ones(3), ValueError), ("low", TypeError), (numpy.ones(3), TypeError)]
)
def test_a_loss_that_is_not_one_number_is_refused(result, error):
    with pytest.raises(error, match="closure must return"):
        build(Network()).step(lambda: result)


def test_each_candidate_gets_its_own_loss_under_autocast():
    layer, outputs = Network().head, []
    layer.bias.requires_grad_(False)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        build(layer).step(lambda: outputs.append(layer(torch.ones(4)).data) or outputs[-1].sum())
        after = layer(torch.ones(4))
    assert outputs[0].dtype == torch.bfloat16
    assert len(torch.stack(outputs).float().unique(dim=0)) == 11  # a new population's centre is the best point
    assert after.sum() == min(output.sum() for output in outputs)


def test_candidates_share_one_mask_and_steps_do_not():
    x, masks = torch.nn.Parameter(torch.ones(2)), []
    optimizer = gw.optim.GeodesicAnnealing([x], walkers=6)
    before = devices.rng_state()
    for _ in range(2):
        optimizer.step(lambda: masks.append(torch.dropout(torch.ones(64), 0.5, True)) or x.sum())
    assert [len(torch.stack(part).unique(dim=0)) for part in (masks[:6], masks[6:], masks)] == [1, 1, 2]
    assert torch.equal(before, devices.rng_state())


@both_ways
def test_running_statistics_move_once_a_step(vectorize):
    model = Network(normalise=True)
    optimizer = build(model, vectorize=vectorize)
    for step in range(3):
        twin = copy.deepcopy(model)
        twin(batch(step)[0])
        train(model, optimizer, [step])
        torch.testing.assert_close(list(model.buffers()), list(twin.buffers()), atol=0, rtol=0)
        assert model.norm.num_batches_tracked == step + 1


def test_a_buffer_that_is_replaced_moves_once_a_step():
    model = Network()
    model.register_buffer("calls", torch.tensor(0))
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    train(model, build(model), range(3))
    assert model.calls == 3


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("call", [1, 7])
def test_an_exception_leaves_everything_as_it_was(failure, call):
    model, steady, calls = Network(normalise=True), Network(normalise=True), []
    train(steady, build(steady), range(6))
    optimizer = build(model)
    train(model, optimizer, range(3))
    before = copy.deepcopy(model)

    def closure():
        calls.append(model.loss(batch(3)))
        if len(calls) == call:
            raise failure
        return calls[-1]

    with pytest.raises(failure):
        optimizer.step(closure)
    assert equal(model, before) and torch.is_grad_enabled()
    train(model, optimizer, range(3, 6))
    assert equal(model, steady)


def test_views_taken_outside_the_closure_follow_the_candidates():
    x = torch.nn.Parameter(torch.ones(2, 2))
    row = x.detach()[0]
    optimizer = gw.optim.GeodesicAnnealing([x], seed=0)
    assert [optimizer.step(lambda: row.abs().sum()) for _ in range(30)][-1] < 0.1


def test_a_compiled_model_steps_without_warnings(recwarn):
    model, twin = Network(normalise=True), Network(normalise=True)
    train(torch.compile(model, backend="eager"), build(model), range(2))
    train(twin, build(twin), range(2))
    assert equal(model, twin) and not [warning for warning in recwarn if "hooks" in str(warning.message)]


def test_vectorize_accepts_dropout():
    model = Network(dropout=0.3, normalise=True).double()
    train(model, build(model, vectorize=True), range(3))
    assert not equal(model, Network(dropout=0.3, normalise=True).double())


# On a card, the loop's dropout has a kernel of its own, which draws other masks.
@pytest.mark.parametrize("options", [{"normalise": True}, pytest.param({"dropout": 0.3}, marks=pytest.mark.cpu)])
def test_vectorize_follows_the_loop(options):
    looped, batched = Network(**options).double(), Network(**options).double()
    train(looped, build(looped), range(8))
    train(batched, build(batched, vectorize=True), range(8))
    torch.testing.assert_close(looped.state_dict(), batched.state_dict())


def test_vectorize_calls_the_closure_once():
    model, calls = Network(), []
    optimizer = build(model, vectorize=True, walkers=300)
    train(model, optimizer, [0])
    optimizer.step(lambda: calls.append(1) or model.loss(batch(0)))
    assert calls == [1]


def test_vectorize_refuses_what_it_would_get_wrong():
    model = Network()
    stale = model.head.bias.detach()[:2]
    with pytest.raises(ValueError, match="one call for each candidate"):
        build(model, vectorize=True).step(lambda: model.loss(batch(0)) + stale.sum())
    with pytest.raises(ValueError, match=r"no \.item\(\)"):
        build(model, vectorize=True).step(lambda: model.loss(batch(0)).item())
    assert equal(model, Network())
