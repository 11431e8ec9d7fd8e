"""Finding the mass on an unbounded space, before any walker is tempered towards it.

Descents from starts of every size end at peaks, and each peak gets a Gaussian (Laplace's approximation). The mass of a
hierarchical model is far from its peak, so points along the descents get Gaussians too, and those with the best
evidence lower bound are kept (Zhang, Carpenter, Gelman and Vehtari 2022, "Pathfinder"). Then many points are screened,
and those that lie above what the Gaussians predict start the next descents.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.manifolds import Euclidean
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.minimize.bfgs import descent_paths
from torchgeowalk.numerics import TINY
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.costs import affordable
from torchgeowalk.sampling.laplace import (
    DENSE_DIMS,
    LEAST_GAIN,
    PROBES,
    WIDEST,
    Gaussians,
    Potential,
    axis_widths,
    fit_gaussians,
)
from torchgeowalk.sampling.mode_seeds import far_apart
from torchgeowalk.sampling.starts import SCALES, descend_from, energies_at, log_spaced
from torchgeowalk.target import Mixture, Reference, Target

# The work of each part of a round, in numbers that the function computes: each is about a tenth of a second's.
DESCENT_WORK, FIT_WORK, SCREEN_WORK = 2**19, 2**25, 2**26
STARTS, PATCHES, PEAKS = (12, 64), (2, 16), (4, 96)  # the fewest and the most in a round, as the work allows
SCREENED = 256, 2**21  # likewise. The most put some 50,000 near any one scale
SCREEN_CALLS, SCREEN_PIECES = 12, 8  # each of a narrow band of scales; one that raises is cut in at most so many
DEVIATIONS, MAGNITUDES = (1.0, 1e3), (1 / 3, 3.0)  # scales of starts, in a mode's widths and in the modes' coordinates
EXCESS, RELATIVE_EXCESS = 3.0, 0.01  # of a lead over the prediction: in nats, and as a share of its depth
MISPREDICTED = 0.25  # the share of leads in a band, beyond which the tails are not Gaussian and leads mean little
APPROACH, APPROACHED_MODES = 0.1, 8  # a share of the way to a mode, and the most modes that are so approached
WEIGHING_DRAWS = 64  # give a Gaussian's mass to a factor of about 2, which is all that a start needs
CONFIRMING_ITERATIONS, CONFIRMING_TOLERANCE = 30, 1e-5  # of a descent from a peak: enough to get along a ridge
EXPLAINED = 0.7  # of the mass found must be that of the peaks, for tempering to start from the Gaussians
MOST_ROUNDING = 0.25  # of a variance, that rounding may add to the draws of a Gaussian that is weighed
NEGLIGIBLE, RELEVANT, PATCH_SHARE = 1e-7, 1e-3, 0.02  # shares of the mass: to drop a peak, to mind it, to keep a patch
MOST_PATCHES, MOST_GAUSSIANS, MOST_ROUNDS = 6, 256, 8
RIDGE_PEAKS = 12  # beyond which the peaks may be one level ridge, and from which that is judged
COMMON = 3  # starts in the rarest basin. With fewer, others as rare were likely missed (Good 1953)
EVEN_SHARE = 0.2  # of a mixture's weight is spread evenly, in case the masses are misjudged
BROADER = 2.0  # than the Gaussians is the law that guards their tails


class Fits(NamedTuple):
    """Gaussians, and what is known of each."""

    centers: Tensor
    rows: Tensor
    peaked: Tensor
    #: Logs: by importance sampling at a peak and elsewhere its lower bound, and the most that it may well be.
    mass: Tensor
    hope: Tensor
    #: How many starts are known to lie in its basin, and whether the user gave one.
    hits: Tensor
    given: Tensor

    def only(self, chosen: Tensor) -> "Fits":
        return Fits(*[field[chosen] for field in self])

    @property
    def shares(self) -> Tensor:
        """Of the mass, at the most."""
        return (self.hope - self.mass.logsumexp(0)).exp()


class Search:
    """For one problem whose function has a gradient. ``home`` is a point with mass."""

    def __init__(self, context: Context, target: Target, home: Tensor) -> None:
        parametrization = target.manifold.parametrization()
        assert parametrization is not None
        self.context, self.target, self.parametrization = context, target, parametrization
        axes = torch.tensor(parametrization.unbounded, device=home.device).nonzero()[:, 0]
        self.potential = Potential(context, target, parametrization, axes, home)
        self.dim = len(axes)
        #: Of the unbounded axes, on which the Gaussians lie. Each is for the other coordinates of its own centre.
        self.free = parametrization
        if self.dim < parametrization.size:
            self.free = Parametrization(Euclidean(self.dim), self.dim, self.dim)
        #: The lowest energy so far.
        self.best = math.inf
        self.has_sound_fit = self.has_peak = False
        self.fits: Fits

    def start(self, starts: Tensor, init: Tensor | None) -> None:
        """The first round, from points ``(k, *shape)`` with mass, and from the user's."""
        given = starts[:0] if init is None else far_apart(self.target.manifold, init[0], MOST_GAUSSIANS)
        given = given[energies_at(self.context, self.target, given, starts[0]).isfinite()] if len(given) else given
        self.fits = self._explore(torch.cat([given, starts]), len(given), starts[:0])

    def complete(self) -> bool:
        """Go on until no more modes turn up. Returns whether that was reached."""
        self.fits, lower = self._distinct(self.fits), self.parametrization.lower
        for turn in range(MOST_ROUNDS):
            leads, lows = self._screen()
            # Symmetry in sign is common, and makes modes that are easy to find however small their basins.
            mirrors = self.fits.centers[self._relevant()][: 0 if turn else STARTS[1]]
            mirrors = self._with_mass(mirrors.index_copy(-1, self.potential.axes, -mirrors[:, self.potential.axes]))
            known, starts = int(self._relevant().sum()), torch.cat([mirrors, leads])
            if len(starts):
                found = self._explore(lower(starts)[0], len(mirrors), lower(lows)[0] if len(lows) else lows)
                found = found._replace(given=torch.zeros_like(found.given))
                self.fits = self._distinct(Fits(*map(torch.cat, zip(self.fits, found, strict=True))))
            hits = self.fits.hits[self._relevant()]
            if len(hits) <= 1 or (len(hits) <= known and hits.min() >= COMMON):
                return True
            if len(self.fits.mass) >= MOST_GAUSSIANS or (len(hits) > RIDGE_PEAKS and self.is_on_a_ridge()):
                break
        return False

    def is_on_a_ridge(self) -> bool:
        """Whether most peaks are not isolated, as on a ring: a descent from a deviation away stays there, as high."""
        fits = self.fits.only(self._relevant().nonzero()[:RIDGE_PEAKS, 0])
        if not len(fits.mass) or fits.rows.shape[1] == 1:
            return False
        widest = fits.rows.take_along_dim(fits.rows.norm(dim=-1).argmax(-1)[:, None, None], 1)
        aside = self.potential.shifted(fits.centers, widest)
        ends = self._descended(torch.where(self.potential(aside).isfinite(), aside[:, 0], fits.centers))
        shifts = Gaussians(*fits[:3]).standardise((ends - fits.centers)[:, None, self.potential.axes].double())
        x = self.parametrization.lower(torch.cat([ends, fits.centers]))[0]
        there, here = energies_at(self.context, self.target, x, x[-1]).chunk(2)
        level = (shifts.norm(dim=-1)[:, 0] > 0.5) & ((there - here).abs() < LEAST_GAIN)
        return bool(2 * level.sum() > len(level))

    def _descended(self, q: Tensor) -> Tensor:
        x, plain = self.parametrization.lower(q)[0], self.target.plain()
        ends = descent_paths(self.context, plain, x, CONFIRMING_ITERATIONS, CONFIRMING_TOLERANCE)[0][-1]
        return self.parametrization.lift(ends, self.context.random)

    def _with_mass(self, q: Tensor) -> Tensor:
        return q[self.potential(q[None])[0].isfinite()] if len(q) else q

    def _relevant(self) -> Tensor:
        return self.fits.peaked & (self.fits.shares > RELEVANT)

    def _explore(self, starts: Tensor, given: int, others: Tensor) -> Fits:
        """Gaussians at the peaks above the starts, at some points on the way there, and at some of the ``others``."""
        context, target = self.context, self.target
        points = 2 * (self.dim if self.dim <= DENSE_DIMS else PROBES) + WEIGHING_DRAWS // 8
        most = affordable(target, FIT_WORK / points, PEAKS)
        paths, energies, basins = descend_from(context, target, starts, given, most, self.best)
        self.best = min(self.best, float(energies.min()))
        peaks, hits = basins[basins >= 0].unique(return_counts=True)
        is_given = (basins[:given, None] == peaks).any(0)
        patches = affordable(target, FIT_WORK / points / 8, PATCHES)
        if not len(others):
            others = _along(paths, energies)
        x = torch.cat([paths[-1, peaks], others[:patches]])
        climbs = torch.arange(len(x), device=x.device) < len(peaks)
        gaussians = fit_gaussians(self.potential, self.parametrization.lift(x, context.random), climbs)
        if gaussians.peaked.any() and gaussians.peaked.sum() + self.has_peak > 1:
            gaussians = self._confirmed(gaussians)
        self.has_peak |= bool(gaussians.peaked.any())
        padding = 0, len(x) - len(peaks)
        hits, is_given = (torch.nn.functional.pad(field, padding) for field in (hits + COMMON * is_given, is_given))
        return Fits(*gaussians, *self._weigh(gaussians), hits, is_given)

    def _confirmed(self, gaussians: Gaussians) -> Gaussians:
        """Straight steps gain little along a thin, curved ridge. A fresh descent leaves that, and stays at a peak."""
        peaks = Gaussians(*[field[gaussians.peaked] for field in gaussians])
        shifts = (self._descended(peaks.centers) - peaks.centers)[:, None, self.potential.axes]
        stayed = peaks.standardise(shifts.double()).abs().amax((1, 2)) < 1
        return gaussians._replace(peaked=gaussians.peaked.masked_scatter(gaussians.peaked, stayed))

    def _weigh(self, gaussians: Gaussians) -> tuple[Tensor, Tensor]:
        z = self.context.random.normal(1, WEIGHING_DRAWS, self.dim).double()
        z = torch.cat([torch.zeros_like(z[:, :1]), z], 1)
        q = self.potential.shifted(gaussians.centers, gaussians.offsets(z))
        heights = self.potential(q)
        # Deep in a funnel, rounding swallows the offsets, and the draws say nothing of the mass.
        kept = gaussians.standardise((q - gaussians.centers[:, None])[..., self.potential.axes].double())
        resolved = (kept - z).square().mean(1).amax(-1) < MOST_ROUNDING
        # One that grew without end is on a floor, which is reported once there are draws to compare it with.
        sound = resolved & (gaussians.rows.abs().amax((1, 2)) < WIDEST / 2)
        if sound.any() or self.has_sound_fit:
            heights, self.has_sound_fit = heights.masked_fill(~sound[:, None], math.inf), True
        log_weights = gaussians.log_volumes[:, None] + z.square().sum(-1) / 2 - heights
        laplace, log_weights = log_weights[:, 0], log_weights[:, 1:]
        sampled = log_weights.logsumexp(-1) - math.log(WEIGHING_DRAWS)
        # The median stands for the bound's mean, which one draw beyond a wall would ruin.
        mass = torch.where(gaussians.peaked, sampled, log_weights.median(-1).values.minimum(sampled))
        hope = torch.where(gaussians.peaked, sampled.maximum(laplace), sampled)
        if laplace.isfinite().any() and not mass.isfinite().any():  # every draw has missed a thin support
            return laplace, laplace
        return mass.nan_to_num(-math.inf, -math.inf, -math.inf), hope.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _distinct(self, fits: Fits) -> Fits:
        """Those that have mass which the ones before them do not explain: first the peaks, and the heavier first."""
        floor = torch.where(fits.peaked, NEGLIGIBLE, PATCH_SHARE).log()
        fits = fits.only((fits.hope >= fits.mass.max() + floor) | (fits.given & fits.mass.isfinite()))
        fits = fits.only(fits.mass.argsort(descending=True))
        fits = fits.only((~fits.peaked).byte().argsort(stable=True))
        z = self.context.random.normal(1, PROBES, self.dim).double()
        draws = self.potential.shifted(fits.centers, Gaussians(*fits[:3]).offsets(z))
        mixture = self._mixture(fits, fits.mass - fits.mass.max())
        parts = torch.stack([mixture.log_parts(own[None])[0] for own in draws[..., self.potential.axes]])
        kept, patches = torch.zeros_like(fits.peaked), 0
        for index, peaked in enumerate(fits.peaked.tolist()):
            explained = parts[index].masked_fill(~kept[:, None], -math.inf)
            if (parts[index, index] - explained.logsumexp(0)).median() > 1 and (peaked or patches < MOST_PATCHES):
                kept[index] = True
                patches += not peaked
            else:
                same = explained.median(-1).values.argmax()
                fits.hits[same] += fits.hits[index]
        return fits.only(kept)

    def _mixture(self, fits: Fits, log_weights: Tensor) -> Mixture:
        return Mixture.of_rows(self.free, fits.centers[:, self.potential.axes], fits.rows, log_weights)

    def _screen(self) -> tuple[Tensor, Tensor]:
        """Of many positions, those furthest above the prediction for their depth, and the highest that are above it."""
        fits, target, top = self.fits, self.target, self.fits.mass.max()
        mixture = self._mixture(fits, fits.mass - top)
        count = affordable(target, SCREEN_WORK, SCREENED) // SCREEN_CALLS
        count = max(1, min(count, 4 * SCREEN_WORK // (SCREEN_CALLS * mixture.roots.numel())))
        each = math.ceil(affordable(target, DESCENT_WORK, STARTS) / SCREEN_CALLS)
        rough = copy.copy(self.potential)
        rough.target = rough.target.but(finest=math.ceil(count / SCREEN_PIECES))
        height = mixture.log_density(mixture.centers).max()
        leads, lows, levels = [], [], []
        for band in range(SCREEN_CALLS):
            free, sources = self._screened(mixture, band, count)
            q = self._positions(free)
            actual = (-rough(q[None])[0] - top).to(q.dtype)
            parts = mixture.log_parts(free[None])[0]
            predicted, owners = parts.max(0) if len(parts) > 1 else (parts[0], None)
            excess = actual - predicted - math.log(len(parts))
            if owners is not None:
                fits.hits.add_(owners[actual.isfinite() & (owners != sources)].bincount(minlength=len(parts)))
            score = torch.where(excess > EXCESS, excess / (height - predicted + EXCESS), 0)
            best, index = score.topk(min(each, count))
            leads.append(q[index[best > RELATIVE_EXCESS]])
            if each > 1 and (score > RELATIVE_EXCESS).sum() > MISPREDICTED * count:
                some = (score > RELATIVE_EXCESS).nonzero()[::4, 0]
                leads.append(self._cut_off(rough, q[some], -(actual[some] + top))[: each // 2])
            level, index = actual.masked_fill(score <= RELATIVE_EXCESS, -math.inf).max(0)
            lows.append(q[index])
            levels.append(level)
        level, order = torch.stack(levels).sort(descending=True)
        return torch.cat(leads), torch.stack(lows)[order[level > -math.inf]]

    def _cut_off(self, potential: Potential, q: Tensor, heights: Tensor) -> Tensor:
        """Those positions from which the way to each known mode leads down at first, the steepest for its depth first.

        No point of a mode's own tail does that, however heavy the tail, unless it is curved.
        """
        axes, falls = self.potential.axes, torch.full_like(heights, math.inf)
        for center in self.fits.centers[self._relevant()][:APPROACHED_MODES]:
            nearer = potential(q.index_add(-1, axes, (center - q)[:, axes], alpha=APPROACH)[None])[0]
            falls = falls.minimum((nearer - heights) / (heights - self.best).clamp_min(EXCESS))
            kept = (falls > RELATIVE_EXCESS / 10) & nearer.isfinite()
            q, heights, falls = q[kept], heights[kept], falls[kept]
            if not len(q):
                break
        return q[falls.argsort(descending=True)[: int(falls.isfinite().sum())]]

    def _positions(self, free: Tensor) -> Tensor:
        """With those values on the unbounded axes. The rest is that of a known mode, or for half of them is random."""
        if self.free is self.parametrization:
            return free
        random, manifold, centers = self.context.random, self.target.manifold, self.fits.centers
        z = random.normal(PEAKS[1], manifold.uniform_size)
        anywhere = self.parametrization.lift(manifold.assemble(z.new_zeros(len(z), manifold.free_size), z), random)
        others = torch.cat([anywhere, centers[random.integers(len(centers), len(z))]])
        return others[random.integers(len(others), len(free))].index_copy(-1, self.potential.axes, free)

    def _screened(self, mixture: Mixture, band: int, count: int) -> tuple[Tensor, Tensor | int]:
        """Values of the unbounded axes, and the Gaussian that each was drawn around, or -1.

        A quarter of the bands lie around the origin at any scale, a quarter around the modes in their own widths,
        and half around the origin at the size of the modes' coordinates.
        """
        random, quarter = self.context.random, SCREEN_CALLS // 4
        family = min(band // quarter, 2)
        (low, high), bands = (SCALES, DEVIATIONS, MAGNITUDES)[family], quarter * (2 if family == 2 else 1)
        ratio, first = (high / low) ** (1 / bands), band - family * quarter
        z = random.normal(count, self.dim)
        if family == 0:  # parameters of one kind often lie near one another, however far from 0
            z[::4] = z[::4] * random.uniform(len(z[::4]), 1) + random.normal(len(z[::4]), 1)
        z = z * log_spaced(random, count, low * ratio**first, low * ratio ** (first + 1))
        if family == 1:
            sources = random.integers(len(self.fits.mass), count)
            return mixture.around(sources[None], z[None])[0][0], sources
        squares = mixture.centers[0].double().square() + self.fits.rows.square().sum(1)
        return z if family == 0 else z * squares.mean(0).sqrt().to(z.dtype), -1

    def needs_jumps(self) -> bool:
        """Among one mode's patches, jumps would mix its core, and hide from the verdict that its tails are slow."""
        return bool((self.fits.peaked | self.fits.given).sum() > 1)

    def outgrows_peak(self) -> bool:
        """Whether the one mode is curved or has heavy tails, so that walkers from its Gaussians would miss its ends."""
        fits = self.fits
        widths = Gaussians(*fits[:3]).log_volumes / self.dim
        beyond = fits.mass.softmax(0)[0] < EXPLAINED or widths.max() > widths[0] + math.log(BROADER)
        return bool(fits.peaked.any() and beyond and not self.needs_jumps())

    def near_a_peak(self, rank: Tensor, *size: int) -> Tensor:
        """Points ``(*size, *shape)`` around the fit of the highest ``rank``, spread along each axis as far as mass is.

        Its Gaussian will not do: one that is boundless along a line has lost the other directions to rounding.
        """
        center = self.fits.centers[rank.argmax()[None]]
        z = self.context.random.normal(1, math.prod(size), self.dim).double()
        q = self.potential.shifted(center, z * axis_widths(self.potential, center))
        q = torch.where(self.potential(q).isfinite().unsqueeze(-1), q, center)
        return self.parametrization.lower(q.view(*size, -1))[0]

    def mixture(self) -> Mixture:
        """On a flat space, the law that has been fitted."""
        weights = (1 - EVEN_SHARE) * self.fits.mass.softmax(0) + EVEN_SHARE / len(self.fits.mass)
        return self._mixture(self.fits, weights.log())

    def reference(self) -> Reference:
        """A heavy-tailed law that holds the mass in the free coordinates."""
        fits, manifold = self.fits.only(self.fits.shares > RELEVANT), self.target.manifold
        z = self.context.random.normal(1, WEIGHING_DRAWS, self.dim).double()
        x = self.parametrization.lower(self.potential.shifted(fits.centers, Gaussians(*fits[:3]).offsets(z)))[0]
        free = manifold.free(x)[0].flatten(0, 1).double()
        center = free.nanmean(0, keepdim=True)
        scale = BROADER * (free - center).square().nanmean(0, keepdim=True).sqrt()
        scale = scale.maximum(torch.finfo(x.dtype).eps * center.abs()).clamp_min(TINY)
        return Reference(manifold, center[None, None].to(x.dtype), scale[None, None].to(x.dtype), heavy=True)

    def peaks(self) -> Tensor:
        """Points ``(k, *shape)`` of the modes that matter; or if no peak does, of the heaviest Gaussian."""
        fits = self.fits
        chosen = fits.peaked & (fits.shares > (RELEVANT if self.target.manifold.flat else NEGLIGIBLE))
        return self.parametrization.lower(fits.centers[chosen if chosen.any() else fits.mass.argmax()[None]])[0]


def _along(paths: Tensor, energies: Tensor) -> Tensor:
    """The highest point of each stage of the descents, with the early stages first and the late ones thinned."""
    stages = sorted({int(1.4**power) - 1 for power in range(int(math.log(len(paths), 1.4)) + 1)})
    return torch.stack([paths[stage, energies[stage].argmin()] for stage in stages])
