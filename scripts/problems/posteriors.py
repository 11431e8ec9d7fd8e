"""Bayesian models, most of them posteriordb's (stan-dev/posteriordb), written once for torch, JAX and NumPy.

Parameters lie along the last axis, after any others. Those from posteriordb need its data in ``DATA``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import scipy.special
from numpy import ndarray

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
LOG_ROOT_TAU = math.log(math.tau) / 2
Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Arrays:
    """An array library: its namespace, and the operations that the three spell differently."""

    xp: Any
    array: Function
    log_sigmoid: Function
    #: As ``jax.lax.scan``, which compiles a loop's body once.
    scan: Callable[..., tuple[Any, Any]] | None = None

    def iterate(self, step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
        """The state after each of the inputs, along the first axis of both."""
        if self.scan is not None:
            return self.scan(lambda state, value: (step(state, value),) * 2, state, inputs)[1]
        return self.xp.stack([state := step(state, value) for value in inputs])

    def normal(self, x: Any, mean: Any, scale: Any) -> Any:
        log_scale = math.log(scale) if isinstance(scale, int | float) else self.xp.log(scale)
        return -0.5 * ((x - mean) / scale) ** 2 - (log_scale + LOG_ROOT_TAU)

    def half_cauchy(self, x: Any, scale: float) -> Any:
        return math.log(2 / (math.pi * scale)) - self.xp.log1p((x / scale) ** 2)


@dataclass(frozen=True)
class Model:
    dim: int
    #: Both of unconstrained coordinates, so the prior includes the Jacobian.
    log_prior: Function
    log_likelihood: Function
    #: From those coordinates to the parameters that are reported.
    parameters: Function
    #: From the unit cube to the prior's law, in NumPy, for nested sampling.
    from_cube: Callable[[ndarray], ndarray] | None = None

    def log_prob(self, u: Any) -> Any:
        return self.log_prior(u) + self.log_likelihood(u)


def _last_positive(a: Arrays) -> Function:
    return lambda u: a.xp.concatenate([u[..., :-1], a.xp.exp(u[..., -1:])], -1)


def _log_half_cauchy_quantile(p: ndarray, scale: float) -> ndarray:
    return numpy.log(scale * numpy.tan(math.pi / 2 * p))


def _regression(a: Arrays, predictors: list[ndarray], response: ndarray, prior: Function = lambda u: 0) -> Model:
    """The coefficients, and then the log of the noise's scale."""
    design, y = a.array(numpy.stack(predictors)), a.array(response)

    def log_likelihood(u: Any) -> Any:
        return -((u[..., :-1] @ design - y) ** 2).sum(-1) / (2 * a.xp.exp(2 * u[..., -1])) - len(y) * u[..., -1]

    return Model(len(design) + 1, lambda u: prior(u) + u[..., -1], log_likelihood, _last_positive(a))


def earn_height(a: Arrays, data: Any) -> Model:
    return _regression(a, [numpy.ones_like(data["earn"]), data["height"]], data["earn"])


def kilpisjarvi(a: Arrays, data: Any) -> Model:
    means, scales = (a.array(numpy.array([data[f"{p}alpha"], data[f"{p}beta"]])) for p in ("pmu", "ps"))
    predictors = [numpy.ones_like(data["x"]), data["x"]]
    return _regression(a, predictors, data["y"], lambda u: a.normal(u[..., :2], means, scales).sum(-1))


def mesquite(a: Arrays, data: Any) -> Model:
    names = "diam1", "diam2", "canopy_height", "total_height", "density", "group"
    return _regression(a, [numpy.ones_like(data["weight"]), *(data[name] for name in names)], data["weight"])


def diamonds(a: Arrays, data: Any) -> Model:
    def prior(u: Any) -> Any:
        """Student's law with 3 degrees of freedom and scale 10 for the intercept and the noise."""
        heavy = (1 + (u[..., -2] - 8) ** 2 / 300) * (1 + a.xp.exp(2 * u[..., -1]) / 300)
        return a.normal(u[..., :-2], 0, 1).sum(-1) - 2 * a.xp.log(heavy)

    ones, *others = data["X"].T
    return _regression(a, [*(column - column.mean() for column in others), ones], data["Y"], prior)


def _schools(a: Arrays, data: Any, centred: bool) -> Model:
    """Eight effects or their standard scores, their mean, and the log of their spread."""
    y, errors, xp = a.array(data["y"]), a.array(data["sigma"]), a.xp

    def effects(u: Any) -> Any:
        return u[..., :8] if centred else u[..., 8:9] + xp.exp(u[..., 9:]) * u[..., :8]

    def log_prior(u: Any) -> Any:
        each = a.normal(u[..., :8], u[..., 8:9], xp.exp(u[..., 9:])) if centred else a.normal(u[..., :8], 0, 1)
        return each.sum(-1) + a.normal(u[..., 8], 0, 5) + a.half_cauchy(xp.exp(u[..., 9]), 5) + u[..., 9]

    def from_cube(p: ndarray) -> ndarray:
        z = scipy.special.ndtri(p)
        return numpy.concatenate([z[..., :8], 5 * z[..., 8:9], _log_half_cauchy_quantile(p[..., 9:], 5)], -1)

    return Model(
        10,
        log_prior,
        lambda u: a.normal(y, effects(u), errors).sum(-1),
        lambda u: xp.concatenate([effects(u), u[..., 8:9], xp.exp(u[..., 9:])], -1),
        None if centred else from_cube,
    )


def low_dim_gauss_mix(a: Arrays, data: Any) -> Model:
    """The lower mean, the logs of the gap to the upper and of the two scales, and the logit of the lower's weight."""
    y, xp = a.array(data["y"]), a.xp

    def parameters(u: Any) -> Any:
        upper, weight = u[..., :1] + xp.exp(u[..., 1:2]), xp.exp(a.log_sigmoid(u[..., 4:]))
        return xp.concatenate([u[..., :1], upper, xp.exp(u[..., 2:4]), weight], -1)

    def log_prior(u: Any) -> Any:
        """The order and the two half-normals each double the density. The weight is Beta(5, 5)."""
        weight = 5 * (a.log_sigmoid(u[..., 4]) + a.log_sigmoid(-u[..., 4])) - float(scipy.special.betaln(5, 5))
        return a.normal(parameters(u)[..., :4], 0, 2).sum(-1) + math.log(8) + u[..., 1:4].sum(-1) + weight

    def log_likelihood(u: Any) -> Any:
        p = parameters(u)
        lower = a.normal(y, p[..., :1], p[..., 2:3]) + a.log_sigmoid(u[..., 4:])
        return xp.logaddexp(lower, a.normal(y, p[..., 1:2], p[..., 3:4]) + a.log_sigmoid(-u[..., 4:])).sum(-1)

    def from_cube(p: ndarray) -> ndarray:
        least = (1 - p[..., :1]) ** 0.5  # the chance to lie above the lesser of two draws
        lower, upper = -2 * scipy.special.ndtri(least), -2 * scipy.special.ndtri(least * (1 - p[..., 1:2]))
        scales = 2 * scipy.special.ndtri((1 + p[..., 2:4]) / 2)
        logit = scipy.special.logit(scipy.special.betaincinv(5, 5, p[..., 4:]))
        return numpy.concatenate([lower, numpy.log(upper - lower), numpy.log(scales), logit], -1)

    return Model(5, log_prior, log_likelihood, parameters, from_cube)


def arma11(a: Arrays, data: Any) -> Model:
    """The level, the two coefficients, and the log of the noise's scale."""
    y, xp, scales = a.array(data["y"]), a.xp, numpy.array([10.0, 2, 2])
    prior_scales = a.array(scales)

    def log_prior(u: Any) -> Any:
        return a.normal(u[..., :3], 0, prior_scales).sum(-1) + a.half_cauchy(xp.exp(u[..., 3]), 2.5) + u[..., 3]

    def log_likelihood(u: Any) -> Any:
        first, theta = y[0] - u[..., 0] * (1 + u[..., 1]), u[..., 2]
        surprises = xp.moveaxis(y[1:] - u[..., :1] - u[..., 1:2] * y[:-1], -1, 0)
        errors = a.iterate(lambda error, surprise: surprise - theta * error, first, surprises)
        return a.normal(xp.concatenate([first[None], errors]), 0, xp.exp(u[..., 3])).sum(0)

    def from_cube(p: ndarray) -> ndarray:
        coefficients = scales * scipy.special.ndtri(p[..., :3])
        return numpy.concatenate([coefficients, _log_half_cauchy_quantile(p[..., 3:], 2.5)], -1)

    return Model(4, log_prior, log_likelihood, _last_positive(a), from_cube)


def gp_pois_regr(a: Arrays, data: Any) -> Model:
    """The logs of a length and an amplitude, and a whitened Gaussian process."""
    xp, counts, jitter = a.xp, a.array(data["k"]), a.array(1e-10 * numpy.eye(len(data["x"])))
    squares = a.array(numpy.subtract.outer(data["x"], data["x"]) ** 2)

    def log_rates(u: Any) -> Any:
        covariance = xp.exp(2 * u[..., 1, None, None] - squares / (2 * xp.exp(2 * u[..., 0, None, None])))
        return (xp.linalg.cholesky(covariance + jitter) * u[..., None, 2:]).sum(-1)

    def log_prior(u: Any) -> Any:
        length = 25 * u[..., 0] - 4 * xp.exp(u[..., 0])  # Gamma(25, 4)
        return length + a.normal(xp.exp(u[..., 1]), 0, 2) + u[..., 1] + a.normal(u[..., 2:], 0, 1).sum(-1)

    def log_likelihood(u: Any) -> Any:
        f = log_rates(u)
        return (counts * f - xp.exp(f)).sum(-1)

    return Model(13, log_prior, log_likelihood, lambda u: xp.concatenate([xp.exp(u[..., :2]), log_rates(u)], -1))


def lotka_volterra(a: Arrays, data: Any) -> Model:
    """The logs of four rates, two first populations and two scales of noise. Each year takes three steps of RK4."""
    xp, h = a.xp, 1 / 3
    seen, signs = a.array(numpy.log(numpy.vstack([data["y_init"], data["y"]]))), a.array(numpy.array([1.0, -1]))
    means, scales = a.array(numpy.array([1, 0.05, 1, 0.05])), a.array(numpy.array([0.5, 0.05, 0.5, 0.05]))

    def log_prior(u: Any) -> Any:
        rates = (a.normal(xp.exp(u[..., :4]), means, scales) + u[..., :4]).sum(-1)
        return rates + (a.normal(u[..., 4:6], math.log(10), 1) + a.normal(u[..., 6:], -1, 1)).sum(-1)

    def log_likelihood(u: Any) -> Any:
        growth, meeting = signs * xp.exp(u[..., 0:4:2]), signs * xp.exp(u[..., 1:4:2])

        def slope(logs: Any) -> Any:
            return growth - meeting * xp.flip(xp.exp(logs), (-1,))

        def step(logs: Any, _: Any) -> Any:
            first = slope(logs)
            second = slope(logs + h / 2 * first)
            third = slope(logs + h / 2 * second)
            return logs + h / 6 * (first + 2 * (second + third) + slope(logs + h * third))

        path = xp.concatenate([u[None, ..., 4:6], a.iterate(step, u[..., 4:6], numpy.arange(60))[2::3]])
        return a.normal(seen, xp.moveaxis(path, 0, -2), xp.exp(u[..., None, 6:])).sum((-1, -2))

    return Model(8, log_prior, log_likelihood, xp.exp)


def funnel(a: Arrays, data: Any) -> Model:
    """Neal's, whose reported parameters are all standard normal."""

    def parameters(u: Any) -> Any:
        return a.xp.concatenate([u[..., :1] / 3, u[..., 1:] * a.xp.exp(-u[..., :1] / 2)], -1)

    return Model(10, lambda u: -4.5 * u[..., 0], lambda u: a.normal(parameters(u), 0, 1).sum(-1), parameters)


def _standard_normal() -> dict[str, ndarray]:
    return {"ref_mean": numpy.zeros(10), "ref_sd": numpy.ones(10)}


def many_rows(a: Arrays, data: Any) -> Model:
    """Logistic regression."""
    signed = a.array(data["signed"])
    return Model(5, lambda u: a.normal(u, 0, 1).sum(-1), lambda u: a.log_sigmoid(u @ signed).sum(-1), lambda u: u)


def _labelled_rows() -> dict[str, ndarray]:
    """20,000 rows, each times its label, and Laplace's approximation, which so many make all but exact."""
    random = numpy.random.default_rng(0)
    rows = random.normal(size=(5, 20_000))
    signed, mode = rows * numpy.sign(rows[0] + random.normal(size=20_000)), numpy.zeros(5)
    for _ in range(10):
        missed = scipy.special.expit(-mode @ signed)
        covariance = numpy.linalg.inv((signed * missed * (1 - missed)) @ signed.T + numpy.eye(5))
        mode = mode + covariance @ (signed @ missed - mode)
    return {"signed": signed, "ref_mean": mode, "ref_sd": covariance.diagonal() ** 0.5}


MODELS: dict[str, Callable[[Arrays, Any], Model]] = {
    "earn_height": earn_height,
    "kilpisjarvi": kilpisjarvi,
    "mesquite": mesquite,
    "diamonds": diamonds,
    "schools_noncentred": lambda a, data: _schools(a, data, centred=False),
    "schools_centred": lambda a, data: _schools(a, data, centred=True),
    "low_dim_gauss_mix": low_dim_gauss_mix,
    "arma11": arma11,
    "gp_pois_regr": gp_pois_regr,
    "lotka_volterra": lotka_volterra,
    "funnel": funnel,
    "many_rows": many_rows,
}
_MADE_UP = {"funnel": _standard_normal, "many_rows": _labelled_rows}


def data_of(name: str) -> dict[str, ndarray] | None:
    """With the parameters' true means and deviations as ``ref_mean`` and ``ref_sd``. ``None`` if it is not at hand."""
    if name in _MADE_UP:
        return _MADE_UP[name]()
    path = DATA / f"posterior_{'eight_schools_noncentered' if name.startswith('schools') else name}.npz"
    return dict(numpy.load(path)) if path.exists() else None
