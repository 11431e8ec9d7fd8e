"""The laws that tie a parametrization to its manifold."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.functions import directional_derivative, value_and_gradient
from torchgeowalk.manifolds import Manifold
from torchgeowalk.manifolds.defects import gap, point_gap
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.verdicts import Judge

_MOVES = 6  # of Metropolis, enough for a wrong law to shift


def gram(manifold: Manifold, x: Tensor, vectors: Tensor) -> Tensor:
    """The products ``(n, k, k)`` of tangent vectors ``(n, k, *shape)`` at points ``(n, *shape)``."""
    x = x.unsqueeze(1).expand_as(vectors)
    return torch.stack([manifold.inner(x, v.unsqueeze(1).expand_as(vectors), vectors) for v in vectors.unbind(1)], 1)


def log_stretch(manifold: Manifold, chart: Callable[[Tensor], Tensor], c: Tensor) -> Tensor:
    """The log density of the manifold's volume against the coordinates ``c``, of shape ``(n, dim)``, of a chart."""
    copies = c.unsqueeze(1).repeat(1, manifold.dim, 1)
    axes = torch.eye(manifold.dim, dtype=c.dtype, device=c.device).expand_as(copies)
    x, vectors = map(manifold.unflatten, directional_derivative(lambda c: manifold.flatten(chart(c)), copies, axes))
    vectors = manifold.proju(x, vectors) if manifold.quotient else vectors
    return 0.5 * gram(manifold, x[:, 0], vectors).slogdet()[1]


def check_parametrization(
    parametrization: Parametrization, x: Tensor, random: Randomness, judge: Judge, draws: int
) -> None:
    manifold = parametrization.manifold
    q, c = (
        parametrization.lift(x, random),
        random.normal(len(x), parametrization.dim) * (2 * parametrization.dim) ** -0.5,
    )
    moved = parametrization.move(q, c)
    judge.small("parametrization: lower undoes lift", point_gap(manifold, x, parametrization.lower(q)[0]))
    judge.small("parametrization: -c undoes move", gap(q, parametrization.move(moved, -c)))
    judge.small(
        "parametrization: glide composes",
        gap(parametrization.glide(q, 3 * c), parametrization.glide(parametrization.glide(q, c), 2 * c)),
    )
    judge.small("parametrization: offset inverts move", gap(c, parametrization.offset(q, moved)))
    judge.small("parametrization: center", gap(q[:, None], parametrization.center(q[:, None].expand(-1, 3, -1))))
    slope, (y, energy, pull) = random.normal(len(x), manifold.size), parametrization.linearize(moved)

    def height(q: Tensor) -> Tensor:
        x, energy = parametrization.lower(q)
        return (manifold.flatten(x) * slope).sum(-1) + energy

    judge.small("parametrization: linearize", gap(height(moved), (manifold.flatten(y) * slope).sum(-1) + energy))
    judge.small(
        "parametrization: linearize", gap(value_and_gradient(height, moved)[1], pull(manifold.unflatten(slope)))
    )
    gradient = random.normal(len(x), parametrization.size)
    slopes = value_and_gradient(lambda c: parametrization.move(q, c) * gradient, 0 * c)[1]
    judge.small("parametrization: components", gap(slopes, parametrization.components(q, gradient)))
    if parametrization.dim == manifold.dim:
        start = q.unsqueeze(1).expand(-1, parametrization.dim, -1)
        stretch = log_stretch(manifold, lambda c: parametrization.lower(parametrization.move(start, c))[0], c)
        judge.small(
            "parametrization: energy and log_jacobian",
            gap(stretch, parametrization.log_jacobian(c) - parametrization.lower(moved)[1]),
        )
    elif manifold.compact:
        q = start = parametrization.lift(manifold.uniform(random.normal(draws, manifold.uniform_size)), random)
        for _ in range(_MOVES):
            moved = parametrization.move(q, random.normal(draws, parametrization.dim) * (2 / parametrization.dim**0.5))
            accepted = random.uniform(draws).log() <= parametrization.lower(q)[1] - parametrization.lower(moved)[1]
            q = torch.where(accepted[:, None], moved, q)
        judge.same_law(
            "parametrization: lift draws from exp(-energy)",
            _statistics(parametrization, start),
            _statistics(parametrization, q),
        )


def _statistics(parametrization: Parametrization, q: Tensor) -> Tensor:
    return torch.cat(
        [(q * q).mean(-1, keepdim=True), q, parametrization.manifold.features(parametrization.lower(q)[0])], -1
    )
