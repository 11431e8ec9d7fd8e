"""A mean is called converged only if its error bar can be trusted."""

import math

import pytest
import torch

import torchgeowalk as gw


@pytest.fixture(scope="module")
def draws():
    return gw.sample(gw.Sphere(3), seed=0)


def near_pole(x, share):
    return x[..., 2] > 1 - 2 * share


def top(draws, count):
    return draws.points[..., 2].flatten().topk(count + 1).values[-1]


UNSOUND = {
    "NaN": lambda x: x[:, 0].log(),
    "infinite": lambda x: torch.where(near_pole(x, 0.1), math.inf, 0),
    "never, as floats": lambda x: 1e6 * near_pole(x, 1e-6),
    "never, as integers": lambda x: near_pole(x, 1e-6).long(),
    "always": lambda x: (~near_pole(x, 1e-6)).float(),
    "hinge": lambda x: (x[:, 2] - 1 + 1e-6).relu(),
    "narrow peak": lambda x: (1e4 * (x[:, 2] - 1)).exp(),
    "one entry of several": lambda x: torch.stack([x[:, 0], near_pole(x, 1e-6) * x[:, 2]], -1),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_a_mean_without_an_error_bar_is_not_converged(draws, name):
    with pytest.warns(gw.ConvergenceWarning, match="NaN|handful"):
        mean = draws.mean(UNSOUND[name])
    assert not mean.converged and mean.doubts and draws.converged


@pytest.mark.parametrize("seen", [0, 1, 3])
def test_a_rare_event_has_an_honest_error_bar(draws, seen):
    mean = draws.mean(lambda x: x[:, 2] > top(draws, seen))
    # An event expected so often is seen this seldom in under a hundredth of runs.
    plausible = {0: 4.6, 1: 6.6, 3: 10.0}[seen] / draws.ess
    assert mean.converged and plausible < mean.value + 4 * mean.stderr < 2 * plausible


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.norm(dim=-1),
        lambda x: x.square().sum(-1) - 1,
        lambda x: torch.ones(len(x)),
        lambda x: (x[:, :, None] * x[:, None]).tril(),
        lambda x: (5 * x[:, 0]).exp(),
        lambda x: 3 * near_pole(x, 0.01),
        lambda x: torch.complex(x[:, 0], 0 * x[:, 1]),
    ],
)
def test_constants_and_ordinary_statistics_raise_no_alarm(draws, f):
    mean = draws.mean(f)
    assert mean.converged and mean.stderr.isfinite().all()


def test_each_problem_of_a_batch_has_its_own_verdict():
    shifts = torch.tensor([[2.0], [0.0]])
    with pytest.warns(gw.ConvergenceWarning, match="1 of 2"):
        mean = gw.sample(gw.Sphere(3), batch=2, seed=0).mean(lambda x: (x[..., 0] + shifts).log())
    assert mean.converged.tolist() == [True, False]
