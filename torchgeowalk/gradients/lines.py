"""Random lines through draws, shaped like the draws themselves. Leading axes are ``(problems, n)``."""

import math

import torch
from torch import Tensor

from torchgeowalk.functions import Function, value_and_gradient
from torchgeowalk.manifolds.parametrization import UNREACHED, Parametrization
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import Target

_PAIRS = 512  # of draws, beyond a few for each dimension, whose differences give the lines their shape
_PAIRS_PER_DIMENSION = 8
_TRIALS = 256  # steps tried at each length
_HALVINGS = 40  # of the length, at most: by then no float32 point moves
_STEPS_IN_A_LINE = 4  # of a length that half the draws can take; longer lines meet more walls, with less even weights
_GENTLE = 0.5  # the change of log density in such a step
_STRAIGHT = 3e-3  # the relative error of an integrated geodesic, which bounds the bias that it causes
_ROUNDING = 8  # units in the last place


class Lines:
    """The manifold's geodesics. Along any line of this class or its subclass, the flow preserves volume.

    A line is ``glide(q, t * z)`` for ``|t| <= 1``, where ``z`` is a standard normal vector.
    """

    def __init__(self, target: Target, random: Randomness) -> None:
        self.target, self.manifold, self.random = target, target.manifold, random
        self.noise_size = self.manifold.noise_size
        self.length = random.normal(1, 1, 1).fill_(1)

    @staticmethod
    @torch.no_grad()
    def through(target: Target, x: Tensor) -> tuple["Lines", Tensor]:
        """Lines that suit the draws ``(problems, n, *shape)``, and the draws' positions, shuffled."""
        # Seeded by the draws: repeatable, different for each run, and no call on the global generator.
        seed = hash(tuple(target.manifold.flatten(x[0, -1]).tolist())) & torch.iinfo(torch.int64).max
        random, parametrization = Randomness(seed, x.dtype.to_real(), x.device), target.manifold.parametrization()
        lines = Lines(target, random) if parametrization is None else _ShapedLines(target, random, parametrization)
        q = lines.lift(x[:, random.uniform(x.shape[1]).argsort()])
        lines.fit_shape(q)
        lines.fit_length(q[:, :_TRIALS])
        return lines, q

    def lift(self, x: Tensor) -> Tensor:
        return self.manifold.flatten(x)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        """The point, and an energy such that ``exp(-energy) dq`` is the Riemannian volume."""
        return self.manifold.unflatten(q), 0.0

    def glide(self, q: Tensor, z: Tensor) -> Tensor:
        return self.lift(self.manifold.walk(self.lower(q)[0], self.length * z)[0])

    def slope(self, function: Function, q: Tensor) -> tuple[Tensor, Tensor]:
        """The function of points at ``q``, and the gradient of its value at ``glide(q, z)`` in ``z``, at 0."""
        x = self.lower(q)[0]
        value, gradient = value_and_gradient(function, x)
        return value, self.length * self.manifold.components(x, gradient)

    def noise(self, q: Tensor) -> Tensor:
        return self.random.normal(*q.shape[:2], self.noise_size)

    def admitted(self, q: Tensor, home: Tensor) -> tuple[Tensor, Tensor]:
        """The points, with those of ``home`` for any that is outside, and the log of volume over ``dq``, or -inf."""
        x, energy = self.lower(q)
        log_volume = torch.where(self.target.inside(x), -torch.as_tensor(energy).to(q), -math.inf)
        inside = log_volume.isfinite()
        if not inside.all():
            x = torch.where(self.manifold.per_point(inside), x, self.lower(home)[0])
        return x, torch.where(inside, log_volume, -math.inf)

    def log_density(self, q: Tensor, home: Tensor) -> Tensor:
        """Of positions; ``-inf`` where there is no mass. ``home`` holds positions that are inside."""
        x, log_volume = self.admitted(q, home)
        if self.target.function is None:
            return log_volume
        # In the wider precision, so that a large constant in log_prob does not round the volume away.
        return (self.target.values(x).double() + log_volume).nan_to_num(-math.inf, -math.inf, -math.inf)

    def fit_shape(self, q: Tensor) -> None:
        self.length = (q - q.roll(1, 1)).square().mean((1, 2), keepdim=True).sqrt()

    def fit_length(self, q: Tensor) -> None:
        """Shorten the lines until the region and the density are both roughly resolved."""
        z, here = self.noise(q), self.log_density(q, q)
        self.length = self.length * _STEPS_IN_A_LINE
        for _ in range(_HALVINGS):
            change = self.log_density(self.glide(q, z / _STEPS_IN_A_LINE), q) - here
            suits = ((change.abs() <= _GENTLE) & self.straight(q, z)).float().mean(1) >= 0.5
            if suits.all():
                break
            self.length = torch.where(suits.view(-1, 1, 1), self.length, self.length / 2)

    def straight(self, q: Tensor, z: Tensor) -> Tensor | bool:
        """Whether two halves of the line make the whole, as they may not where ``flow`` is an integrator."""
        x, end = self.lower(q)[0], self.glide(q, z)
        y, v, _ = self.manifold.flow(x, self.manifold.gaussian(x, self.length * z / 2))
        error = (self.lift(self.manifold.flow(y, v)[0]) - end).norm(dim=-1)
        rounding = _ROUNDING * torch.finfo(q.dtype).eps * q.norm(dim=-1)
        return (error <= _STRAIGHT * (end - q).norm(dim=-1) + rounding) & (end != q).any(-1)


class _ShapedLines(Lines):
    """A parametrization's lines, whose directions can have any fixed covariance."""

    def __init__(self, target: Target, random: Randomness, parametrization: Parametrization) -> None:
        super().__init__(target, random)
        self.parametrization, self.noise_size = parametrization, parametrization.dim

    def lift(self, x: Tensor) -> Tensor:
        return self.parametrization.lift(x, self.random)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.parametrization.lower(q)

    def glide(self, q: Tensor, z: Tensor) -> Tensor:
        return self.parametrization.glide(q, self.length * z @ self.root)

    def slope(self, function: Function, q: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = value_and_gradient(lambda q: function(self.lower(q)[0]), q)
        return value, self.length * self.parametrization.components(q, gradient) @ self.root.mT

    def straight(self, q: Tensor, z: Tensor) -> Tensor | bool:
        return True

    def fit_shape(self, q: Tensor) -> None:
        """From differences of draws. Pairs with a gap between them are left out, so that far pieces do not count."""
        dim = self.noise_size
        q = q[:, : _PAIRS + _PAIRS_PER_DIMENSION * dim]
        rows = self.parametrization.offset(q, q.roll(1, 1))
        rows = rows.masked_fill(rows == UNREACHED, 0).nan_to_num(0, 0, 0)
        between = self.parametrization.move(q, rows * (1 + self.random.uniform(*q.shape[:2], 1)) / 3)
        here = self.log_density(q, q)
        joined = self.log_density(between, q) >= here.minimum(here.roll(1, 1)) - 2
        joined |= joined.sum(1, keepdim=True) < 4 * dim
        rows = rows * joined.unsqueeze(-1)
        # Outliers are shortened, or a heavy tail would leave only one direction.
        typical = rows.abs().masked_fill(rows == 0, math.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
        rows = rows / typical
        rows = rows / rows.abs().mean(-1, keepdim=True).clamp_min(1)
        if q.shape[1] < 2 * dim:
            self.root = torch.diag_embed(typical.squeeze(1))
        else:  # unlike a covariance matrix, R keeps the digits of a thin slanted direction
            self.root = torch.linalg.qr(rows, mode="r").R * typical * joined.sum(1).view(-1, 1, 1).to(q).rsqrt()
