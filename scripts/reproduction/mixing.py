"""Theorem 3: the steps that the geodesic walk takes to spread from half of a cap to all of it.

The start is 2-warm. The total variation is measured as the excess of mass in the starting half. Where the walk is
too slow to follow, the time comes from its slowest mode, which one step from equilibrium is enough to measure.
"""

import math

import numpy
import scipy.linalg
import torch
from matplotlib.axes import Axes
from torch import Tensor

import torchgeowalk as gw
from reproduction.balls import cap
from reproduction.tables import Table
from torchgeowalk import smc
from torchgeowalk.calls import Call, open_call
from torchgeowalk.options import Options
from torchgeowalk.smc import Population

EPSILON, WARMNESS = 0.1, 2.0
#: The most numbers that one simulation may update, for each dimension in the experiment.
EFFORT = 1.5e8


def _uniform(call: Call, step: float | None, walkers: int) -> Population:
    x = gw.sample(call.region, walkers=walkers, draws=8, seed=0).points[:, 0]
    return smc.populate(call.driver, call.target, gw.kernels.GeodesicWalk(step), x[None, None])


def tuned_step(call: Call) -> float:
    population = _uniform(call, None, 2048)
    smc.move(call.driver, population, 60, tune=True)
    return float(population.tuning["step"])


def followed(call: Call, step: float, walkers: int) -> int:
    """The first step at which the total variation is down to ``EPSILON``."""
    population, steps = _uniform(call, step, walkers), 0
    x = population.state.point.clone()
    # The walk commutes with reflections, so the sign of each coordinate moves as if that one alone had been folded.
    # Folding them all gives n measurements of the same time.
    x[..., :-1].abs_()
    population = smc.populate(call.driver, call.target, population.kernel, x)
    while float((population.state.point[..., :-1] > 0).double().mean()) - 0.5 > EPSILON:
        stride = 1 + steps // 200
        smc.move(call.driver, population, stride)
        steps += stride
    return steps


def _modes(x: Tensor) -> Tensor:
    """Trial functions ``(3, walkers, n)``: each coordinate across the cap, times powers of the depth."""
    return torch.stack([x[:, :-1] * (x[:, -1:] - math.cos(1)) ** power for power in range(3)])


def predicted(call: Call, step: float, walkers: int) -> float:
    """The same time, from the Rayleigh-Ritz estimate of the slowest mode that is odd across the cap."""
    population = _uniform(call, step, walkers)
    before = _modes(population.state.point[0, 0])
    smc.move(call.driver, population, 1)
    flat, change = before.flatten(1), (_modes(population.state.point[0, 0]) - before).flatten(1)
    rates, vectors = scipy.linalg.eigh((change @ change.mT / 2).numpy(), (flat @ flat.mT).numpy())
    mode = torch.from_numpy(vectors[:, 0]) @ flat
    share = float((mode * flat[0].sign()).mean() ** 2 / (2 * mode.square().mean()))
    return math.log(share / EPSILON) / -math.log1p(-rates[0])


def run(dims: list[int], ax: Axes) -> Table:
    rows: dict[str, list[float]] = {}
    for n in dims:
        ball, walkers = cap(n), max(256, 8192 // n)
        geometry = gw.theory.geometry(ball)
        order = gw.theory.mixing_time(geometry, epsilon=EPSILON, warmness=WARMNESS)
        rows.setdefault("Theorem 3, with constant 1", []).append(order.value)
        with open_call("reproduce", ball, None, Options(seed=1, compile=False, progress=False), {}) as call:
            steps = {
                "Theorem 3's step": gw.theory.safe_step(geometry, EPSILON / (2 * WARMNESS)).value,
                "largest safe step": gw.theory.safe_step(geometry).value,
                "tuned step": tuned_step(call),
            }
            for name, step in steps.items():
                time = predicted(call, step, 16 * walkers)
                rows.setdefault(f"{name}, from the slowest mode", []).append(time)
                if name != "Theorem 3's step" and time * walkers * n < EFFORT * len(dims):
                    rows.setdefault(f"{name}, simulated", []).append(followed(call, step, walkers))
    colors = {name: f"C{index}" for index, name in enumerate(["Theorem 3", *steps])}
    for name, row in rows.items():
        style = "o" if name.endswith("simulated") else "-" if name.endswith("mode") else "--"
        ax.plot(dims[: len(row)], row, style, color=colors[name.split(",")[0]], label=name)
    ax.plot(
        dims, [rows["largest safe step, simulated"][0] * (n / dims[0]) ** 3 for n in dims], "k:", label="slope of n³"
    )
    ax.set(yscale="log", ylabel="steps to total variation 0.1", title="Mixing on a cap of radius 1, from half of it")
    return Table(dims, rows, "\n".join(_exponent(name, dims, row) for name, row in rows.items()))


def _exponent(name: str, dims: list[int], row: list[float]) -> str:
    last = dims[: len(row)][-3:]
    slope = numpy.polyfit(numpy.log(last), numpy.log(row[-3:]), 1)[0]
    return f"- {name}: n^{slope:.2f} from n = {last[0]} to {last[-1]}"
