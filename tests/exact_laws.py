"""Log normalisers and CDFs of the laws in ``gw.distributions``, by other methods than the package's."""

import functools
import math

import mpmath
import numpy
import scipy.integrate
import scipy.special

DIGITS = 40


def log_sphere_area(n):
    return mpmath.log(2) + n / 2 * mpmath.log(mpmath.pi) - mpmath.loggamma(n / 2)


def _log_bessel_mean(n, kappa):
    """The log of the mean of exp(κ x₁) on the sphere. mpmath's own series is too slow where κ is a few times n."""
    if kappa < 3e3 or n < 200:
        return mpmath.log(mpmath.hyp0f1(mpmath.mpf(n) / 2, kappa**2 / 4))
    peak = mpmath.acos((mpmath.hypot(n - 2, 2 * kappa) - (n - 2)) / (2 * kappa))
    angles = [peak + step / (4 * mpmath.sqrt(kappa)) for step in range(-48, 49)]  # the trapezoid rule
    total = mpmath.fsum(mpmath.exp(kappa * mpmath.cos(t)) * mpmath.sin(t) ** (n - 2) for t in angles)
    return mpmath.log(total / (4 * mpmath.sqrt(kappa))) + log_sphere_area(n - 1) - log_sphere_area(n)


@mpmath.workdps(DIGITS)
def von_mises_fisher(n, kappa):
    """The log density at the mode and its slope in κ; the divergence from the uniform law and its slope; the mean."""
    kappa = mpmath.mpf(kappa)
    first, second, third = (_log_bessel_mean(n + 2 * i, kappa) for i in range(3))
    mean = kappa / n * mpmath.exp(second - first)
    variance = mpmath.exp(second - first) / n + kappa**2 / (n * (n + 2)) * mpmath.exp(third - first) - mean**2
    facts = kappa - first - log_sphere_area(n), 1 - mean, kappa * mean - first, kappa * variance, mean
    return [float(fact) for fact in facts]


@functools.cache
@mpmath.workdps(DIGITS)
def two_level_bingham(n, k, height):
    """For exp(height (x₁² + ... + xₖ²)): log Z, the mean and variance of that sum, and the entropy."""
    a, b = mpmath.mpf(k) / 2, mpmath.mpf(n) / 2
    raw = [mpmath.rf(a, i) / mpmath.rf(b, i) * mpmath.hyp1f1(a + i, b + i, height, maxterms=10**6) for i in range(3)]
    log_z, mean = mpmath.log(raw[0]) + log_sphere_area(n), raw[1] / raw[0]
    return [float(fact) for fact in (log_z, mean, raw[2] / raw[0] - mean**2, log_z - height * mean)]


def matrix_fisher(s1, s2, s3):
    """log Z less s₁ + s₂ + s₃, from proper singular values, as one integral of Bessel functions."""

    def integrand(log_v):  # over v = 1 - u, on a log scale
        v = math.exp(log_v)
        return v * scipy.special.i0e((s1 - s2) * v / 2) * scipy.special.i0e((s1 + s2) * (2 - v) / 2) * decay(v)

    def decay(v):
        return math.exp(-(s2 + s3) * v)

    parts = [
        scipy.integrate.quad(integrand, t - 3, t, epsabs=0, epsrel=1e-13)[0] for t in math.log(2) - 3 * numpy.arange(18)
    ]
    return math.log(4 * math.pi**2 * sum(parts))


def log_heat_kernel(angle, scale):
    """Against the Riemannian volume, in mpmath's numbers. The characters serve wherever their sum is short."""
    angle, time = mpmath.mpf(angle), mpmath.mpf(scale) ** 2
    if scale > 0.45:
        terms = ((2 * k + 1) * mpmath.exp(-k * (k + 1) * time / 2) * mpmath.sin((k + 0.5) * angle) for k in range(34))
        return mpmath.log(mpmath.fsum(terms) / mpmath.sin(angle / 2) / (8 * mpmath.pi**2))
    lengths = {k: angle + 2 * mpmath.pi * k for k in range(-2, 3)}
    total = mpmath.fsum((-1) ** k * length * mpmath.exp(-(length**2) / (2 * time)) for k, length in lengths.items())
    return mpmath.log(total / (2 * mpmath.sin(angle / 2))) + time / 8 - 1.5 * mpmath.log(2 * mpmath.pi * time)


def heat_entropy(scale):
    """By the midpoint rule, which converges geometrically on a smooth periodic integrand."""
    step = min(mpmath.pi, 12 * scale) / 60
    angles = [(i + 0.5) * step for i in range(60)]
    logs = [log_heat_kernel(angle, scale) for angle in angles]
    terms = (8 * mpmath.pi * (1 - mpmath.cos(t)) * mpmath.exp(log) * log for t, log in zip(angles, logs, strict=True))
    return -step * mpmath.fsum(terms)


def heat_cdf(angles, scale):
    """Of the angle, by integrating each character."""
    k = numpy.arange(1, int(9 / scale) + 3)[:, None]
    weights = (2 * k + 1) * numpy.exp(-k * (k + 1) * scale**2 / 2)
    waves = numpy.sin(k * angles) / k - numpy.sin((k + 1) * angles) / (k + 1)
    return (angles - numpy.sin(angles) + (weights * waves).sum(0)) / math.pi


def polar_cdf(n, kappa):
    """A grid of angles from the mode of a von Mises-Fisher law, and the CDF there."""
    peak = math.acos(2 * kappa / (math.hypot(n - 2, 2 * kappa) + (n - 2) + 1e-30))
    reach = 12 / math.sqrt(math.hypot(kappa, n - 1))
    edges = numpy.linspace(max(0, peak - reach), min(math.pi, peak + reach), 20_001)
    t = (edges[1:] + edges[:-1]) / 2
    masses = scipy.special.softmax(-2 * kappa * numpy.sin(t / 2) ** 2 + (n - 2) * numpy.log(numpy.sin(t)))
    return edges, numpy.append(0, masses.cumsum())
