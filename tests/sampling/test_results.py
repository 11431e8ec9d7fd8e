import io
import pickle
import sys

import laws
import pytest
import torch

import torchgeowalk as gw

S2 = gw.Sphere(3)


def tilted(x):
    return 50 * x[:, 2]


@pytest.mark.parametrize("walkers", [8, 37, 1000])
def test_any_count_of_walkers(walkers):
    draws = gw.sample(S2, tilted, walkers=walkers, draws=300, seed=0)
    assert draws.points.shape == (walkers, 300, 3) and draws.island.shape == (walkers,)
    assert draws.island.bincount().max() - draws.island.bincount().min() <= 1
    assert torch.allclose(draws.log_prob, 50 * draws.points[..., 2])


def test_evaluations_count_points():
    seen = []
    draws = gw.sample(S2, lambda x: seen.append(len(x)) or tilted(x), seed=0)
    assert draws.evaluations == sum(seen)


@pytest.mark.parametrize("law", [laws.bingham, laws.ordered_cone, laws.no_gradient, laws.tilted_rotations])
def test_our_ess_does_not_flatter(law):
    import arviz  # its first import of the day writes a file, over which workers that collect together would collide

    space, log_prob, _, _ = law(torch.float32)
    draws = gw.sample(space, log_prob, walkers=64, draws=500, seed=0)
    data = draws.to_arviz()
    assert data.posterior["x"].shape == draws.points.shape
    assert draws.ess < 1.5 * float(arviz.ess(data)["x"].min())


def test_intervals_cover():
    """108 intervals at 95% miss more than 12 times, or never, less than once in 150 trials."""
    hits = []
    for law in [laws.cap, laws.tilted_cap, laws.bingham, laws.tilted_rotations, laws.no_gradient, laws.oracle_cap]:
        space, log_prob, statistic, truth = law(torch.float32)
        for seed in range(18):
            low, high = gw.sample(space, log_prob, seed=seed).mean(statistic).interval()
            hits.append(bool(low < truth < high))
    assert 1 <= hits.count(False) <= 12


def test_a_result_can_be_saved_whatever_its_functions():
    draws = gw.sample(S2, lambda x: tilted(x), seed=0)
    loaded = pickle.loads(pickle.dumps(draws))
    assert torch.equal(loaded.mean().value, draws.mean().value) and "converged" in repr(loaded)


SEARCH = 32 * 1024  # the random points that are screened


def test_a_warm_start_is_cheap_and_right():
    first = gw.sample(S2, tilted, seed=0)
    second = gw.sample(S2, lambda x: 60 * x[:, 2], init=first, draws=4, seed=1)
    laws.assert_right(second.mean(lambda x: x[:, 2]), 1 - 1 / 60)
    # Both search for modes, and only the first tempers and tunes.
    assert second.evaluations - SEARCH < (first.evaluations - SEARCH) / 3
    far = gw.sample(S2, lambda x: -60 * x[:, 2], init=first, seed=1)
    laws.assert_right(far.mean(lambda x: x[:, 2]), 1 / 60 - 1)


def test_a_warm_start_fills_a_region_that_has_grown():
    first = gw.sample(gw.Ball(S2, [0, 0, 1], 0.1), lambda x: 1e-3 * x[:, 0], seed=0)
    second = gw.sample(gw.Ball(S2, [0, 0, 1], 1.0), lambda x: 1e-3 * x[:, 0], init=first, seed=1)
    laws.assert_right(second.mean(lambda x: x[:, 2]), (1 + torch.tensor(1.0).cos()) / 2)


def test_running_out_of_time():
    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        draws = gw.sample(S2, tilted, max_seconds=1e-6, seed=0)
    assert not draws.converged and draws.points.isfinite().all()


def test_the_bar_is_silent_unless_asked_for(monkeypatch):
    for progress in (None, False, True):
        monkeypatch.setattr(sys, "stderr", io.StringIO())
        gw.sample(S2, tilted, progress=progress, seed=0)
        assert ("evals" in sys.stderr.getvalue()) == bool(progress)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(torch.get_default_device().type)]
)
def test_the_callers_mode_changes_nothing(context):
    mean = torch.tensor([[0.0], [0.0], [50.0]])
    with context():
        inside = gw.sample(S2, lambda x: x @ mean, seed=0)
    assert torch.equal(inside.points, gw.sample(S2, lambda x: x @ mean, seed=0).points)


@pytest.mark.parametrize("law", [laws.bingham, laws.mixture, laws.far_modes])
def test_every_evaluation_is_counted(law):
    space, log_prob = law(torch.float32)[:2]
    seen = []
    draws = gw.sample(space, lambda x: seen.append(len(x)) or log_prob(x), seed=0)
    assert draws.evaluations == sum(seen)
