"""The laws that tie a cover to its manifold."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.functions import directional_derivative, value_and_gradient
from torchgeowalk.manifolds import Manifold
from torchgeowalk.manifolds.covers import Cover
from torchgeowalk.manifolds.defects import gap, point_gap
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.verdicts import Judge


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


def check_cover(cover: Cover, x: Tensor, random: Randomness, judge: Judge, draws: int) -> None:
    manifold = cover.manifold
    q, c = cover.lift(x, random), random.normal(len(x), cover.dim) * (0.7 / cover.dim**0.5)
    moved = cover.move(q, c)
    judge.small("cover: lower undoes lift", point_gap(manifold, x, cover.lower(q)[0]))
    judge.small("cover: -c undoes move", gap(q, cover.move(moved, -c)))
    judge.small("cover: glide composes", gap(cover.glide(q, 3 * c), cover.glide(cover.glide(q, c), 2 * c)))
    judge.small("cover: offset inverts move", gap(c, cover.offset(q, moved)))
    judge.small("cover: center", gap(q[:, None], cover.center(q[:, None].expand(-1, 3, -1))))
    slope, (y, energy, pull) = random.normal(len(x), manifold.size), cover.linearize(moved)

    def height(q: Tensor) -> Tensor:
        x, energy = cover.lower(q)
        return (manifold.flatten(x) * slope).sum(-1) + energy

    judge.small("cover: linearize", gap(height(moved), (manifold.flatten(y) * slope).sum(-1) + energy))
    judge.small("cover: linearize", gap(value_and_gradient(height, moved)[1], pull(manifold.unflatten(slope))))
    gradient = random.normal(len(x), cover.size)
    slopes = value_and_gradient(lambda c: cover.move(q, c) * gradient, 0 * c)[1]
    judge.small("cover: components", gap(slopes, cover.components(q, gradient)))
    if cover.dim == manifold.dim:
        start = q.unsqueeze(1).expand(-1, cover.dim, -1)
        stretch = log_stretch(manifold, lambda c: cover.lower(cover.move(start, c))[0], c)
        judge.small("cover: energy and log_jacobian", gap(stretch, cover.log_jacobian(c) - cover.lower(moved)[1]))
    elif manifold.compact:
        q = start = cover.lift(manifold.uniform(random.normal(draws, manifold.uniform_size)), random)
        for _ in range(6):
            moved = cover.move(q, random.normal(draws, cover.dim) * (2 / cover.dim**0.5))
            accepted = random.uniform(draws).log() <= cover.lower(q)[1] - cover.lower(moved)[1]
            q = torch.where(accepted[:, None], moved, q)
        judge.same_law("cover: lift draws from exp(-energy)", _statistics(cover, start), _statistics(cover, q))


def _statistics(cover: Cover, q: Tensor) -> Tensor:
    return torch.cat([(q * q).mean(-1, keepdim=True), q, cover.manifold.features(cover.lower(q)[0])], -1)
