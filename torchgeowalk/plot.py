"""Pictures of results. Each function takes a result and optional axes, and returns the axes.

They need matplotlib: ``pip install "torchgeowalk[plot]"``.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.minimize import Minimum
from torchgeowalk.sampling import Samples

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["history", "rotations", "sphere", "traces"]

TOLERANCE = 1e-3  # a point this near to the manifold looks to be on it
BAND = 0.05, 0.95  # the quantiles between which traces shades the walkers
FACING = 0.1  # a mean direction shorter than this is no reason to turn the globe
#: Every five degrees, so that the wires look round; one in six is drawn.
LONGITUDES = numpy.linspace(0, 2 * math.pi, 73)
COLATITUDES = numpy.linspace(0, math.pi, 37)
WIRES = {"rstride": 6, "cstride": 6, "color": "0.75", "linewidth": 0.4}
ZOOM = 1.5  # the globe fills the space that the hidden axes leave
LEGEND_CORNER = 0.88, 1  # clear of the globe
TRACE_WIDTH = 0.8  # thin enough for crossing traces to be told apart


def sphere(
    draws: Samples | Tensor, ax: "Axes | None" = None, *, problem: int | None = None, most: int = 4000, **style: Any
) -> "Axes":
    """Draws on S², or unit vectors ``(..., 3)``, on a globe that is turned to face them.

    Args:
        draws: A result of ``gw.sample``, which is coloured by its log density, or points.
        ax: Axes with ``projection="3d"``. By default, a new figure's.
        problem: Which problem of a batch to show.
        most: How many draws to show at most.
        style: For matplotlib's ``scatter``.

    Returns:
        The axes.
    """
    x, log_prob = _points(draws, (3,), "S²", problem, most)
    if not numpy.allclose(numpy.linalg.norm(x, axis=-1), 1, atol=TOLERANCE):
        raise ValueError("draws must lie on S², but some are not unit vectors. Plot them with matplotlib's scatter.")
    ax = _globe(ax, x)
    shade = {"c": log_prob} if numpy.ptp(log_prob) > 0 and "color" not in style else {}
    ax.scatter(*x.T, **{"s": 4, "linewidths": 0, **shade, **style})
    return ax


def rotations(
    draws: Samples | Tensor, ax: "Axes | None" = None, *, problem: int | None = None, most: int = 1500, **style: Any
) -> "Axes":
    """Draws on SO(3), or matrices ``(..., 3, 3)``, as the places to which they send the x, y and z axes.

    Args:
        draws: A result of ``gw.sample``, or points.
        ax: Axes with ``projection="3d"``. By default, a new figure's.
        problem: Which problem of a batch to show.
        most: How many draws to show at most.
        style: For matplotlib's ``scatter``.

    Returns:
        The axes.
    """
    x = _points(draws, (3, 3), "SO(3)", problem, most)[0]
    if not numpy.allclose(x.swapaxes(-1, -2) @ x, numpy.eye(3), atol=TOLERANCE):
        raise ValueError("draws must be rotations, but some are not orthogonal. Project them with projx first.")
    ax = _globe(ax, x.sum(-1) / math.sqrt(3))
    for column, (name, color) in enumerate(zip("xyz", ("tab:red", "tab:green", "tab:blue"), strict=True)):
        ax.scatter(*x[..., column].T, **{"s": 4, "linewidths": 0, "color": color, "label": f"{name} axis", **style})
    ax.legend(loc="upper left", bbox_to_anchor=LEGEND_CORNER, markerscale=3, frameon=False)
    return ax


def traces(
    draws: Samples, ax: "Axes | None" = None, *, f: Function | None = None, problem: int | None = None, most: int = 8
) -> "Axes":
    """A statistic along ``most`` walkers from across the islands, over the central 90% of all walkers.

    Args:
        draws: A result of ``gw.sample``.
        ax: The axes to draw on. By default, a new figure's.
        f: Maps points ``(n, *shape)`` to ``(n,)``. By default it is the log density or, where that is constant, the
            first coordinate that varies and is the same for every representative of a point.
        problem: Which problem of a batch to show.
        most: How many walkers to follow.

    Returns:
        The axes.
    """
    if not isinstance(draws, Samples):
        raise TypeError(f"draws must be the result of gw.sample, got {type(draws).__name__}.")
    most = checks.count("most", most)
    x, values = _one_problem(draws, problem)
    label = "log density"
    if f is not None:
        checks.function("f", f)
        values, label = call("f", f, x, draws.manifold.ndim), "f"
    elif values.min() == values.max():
        features = draws.manifold.features(x)
        index = int((features != features[0, 0]).flatten(0, 1).any(0).int().argmax())
        values, label = features[..., index], f"coordinate {index}"
    lines, ax = _array(values), _axes(ax)
    steps = draws.thin * numpy.arange(lines.shape[1])
    ax.fill_between(steps, *numpy.quantile(lines, BAND, axis=0), color="0.9", label="90% of walkers")
    ax.plot(steps, lines[_spaced(len(lines), most)].T, linewidth=TRACE_WIDTH, marker="." if len(steps) == 1 else None)
    ax.set(xlabel="step", ylabel=label)
    ax.legend(frameon=False)
    return ax


def history(best: Minimum, ax: "Axes | None" = None) -> "Axes":
    """The best value so far against the evaluations spent, with the temperature on a second scale to the right.

    Args:
        best: A result of ``gw.anneal``.
        ax: The axes to draw on. By default, a new figure's.

    Returns:
        The axes of the best value.
    """
    if not isinstance(best, Minimum):
        raise TypeError(f"best must be the result of gw.anneal, got {type(best).__name__}.")
    temperature, values, evaluations = map(_array, best.history)
    ax = _axes(ax)
    ax.step(evaluations, values, where="post", color="tab:blue", marker="o", markevery=[-1])
    ax.set(xlabel="evaluations", xscale="log")
    ax.set_ylabel("best value", color="tab:blue")
    # A survey is infinitely hot and a descent may be at 0; neither has a place on a logarithmic scale.
    shown = (temperature > 0) & (temperature < math.inf)
    if shown.any():
        right = ax.twinx()
        right.semilogy(evaluations[shown], temperature[shown], ".", color="tab:orange", markersize=3)
        right.set_ylabel("temperature", color="tab:orange")
    return ax


def _array(x: Tensor) -> numpy.ndarray:
    return x.detach().cpu().double().numpy()


def _spaced(count: int, most: int) -> numpy.ndarray:
    return numpy.linspace(0, count - 1, min(count, most)).round().astype(int)


def _one_problem(draws: Samples, problem: int | None) -> tuple[Tensor, Tensor]:
    if isinstance(draws.points, dict):
        raise TypeError(f"These draws have the named parameters {list(draws.points)}. Plot draws.to_arviz() instead.")
    if draws.batch is None and problem is None:
        return draws.points, draws.log_prob
    if draws.batch is None:
        raise ValueError(f"problem={problem!r} picks one of a batch, and these draws have none. Leave it out.")
    if problem is None or checks.count("problem", problem, 0) >= draws.batch:
        raise ValueError(f"These draws hold {draws.batch} problems. Pick one, from problem=0 up; got {problem!r}.")
    return draws.points[int(problem)], draws.log_prob[int(problem)]


def _points(
    draws: Samples | Tensor, shape: tuple[int, ...], space: str, problem: int | None, most: int
) -> tuple[numpy.ndarray, numpy.ndarray]:
    x, log_prob = _one_problem(draws, problem) if isinstance(draws, Samples) else (checks.tensor("draws", draws), None)
    if x.shape[-len(shape) :] != shape or x.is_complex() or not x.numel():
        raise ValueError(
            f"draws must hold points of {space}, real and of shape {shape}; got shape {tuple(x.shape)}. "
            f"For other spaces, use gw.plot.traces."
        )
    x = x.reshape(-1, *shape)
    rows = torch.from_numpy(_spaced(len(x), checks.count("most", most))).to(x.device)
    return _array(x[rows]), numpy.zeros(len(rows)) if log_prob is None else _array(log_prob.flatten()[rows])


def _axes(ax: Any, projection: str | None = None) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('gw.plot needs matplotlib: pip install "torchgeowalk[plot]"') from error
    return pyplot.figure(layout="constrained").add_subplot(projection=projection)


def _globe(ax: Any, directions: numpy.ndarray) -> Any:
    """A wire sphere, seen from the mean of the directions if they have one."""
    ax = _axes(ax, "3d")
    if getattr(ax, "name", None) != "3d":
        raise ValueError(f'ax must be three-dimensional, got {ax!r}. Make it with add_subplot(projection="3d").')
    longitude, polar = numpy.meshgrid(LONGITUDES, COLATITUDES)
    grid = numpy.sin(polar) * numpy.cos(longitude), numpy.sin(polar) * numpy.sin(longitude), numpy.cos(polar)
    ax.plot_wireframe(*grid, **WIRES)
    x, y, z = mean = directions.mean(0)
    if numpy.linalg.norm(mean) > FACING:
        ax.view_init(math.degrees(math.atan2(z, math.hypot(x, y))), math.degrees(math.atan2(y, x)))
    ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1), proj_type="ortho")
    ax.set_box_aspect((1, 1, 1), zoom=ZOOM)
    ax.set_axis_off()
    return ax
