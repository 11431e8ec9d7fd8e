"""Widening the law from which tempering starts, when the walkers show it to be too narrow."""

from dataclasses import replace

from torchgeowalk.smc import Population
from torchgeowalk.smc.initialization import has_flat_ends
from torchgeowalk.target import Reference, Target

DRAGGED = 5  # deviations of the reference law: tempering further across it than this is slow
WIDENING = 30  # so that a few restarts reach any scale
CLIPPED = 2  # deviations, beyond which a Gaussian starves the target's tails


def wider_reference(population: Population, hot: Target, arrived: bool) -> Reference | None:
    """A law to start again from, if there is a need. ``arrived`` says that the walkers are at the target."""
    reference, target = hot.reference, population.target
    if not isinstance(reference, Reference) or not has_flat_ends(target) or target.function is None:
        return None
    x = population.state.point
    z = ((target.manifold.free(x)[0] - reference.center) / reference.scale).flatten(1, 2)
    if (z.mean(1).abs() > DRAGGED).any():
        return replace(Reference.around(target.manifold, x.flatten(1, 2)), scale=WIDENING * reference.scale)
    # Walkers may be slow to fill clipped tails while all else looks well mixed. A wider Gaussian would starve the core
    # instead, as in the neck of a funnel.
    if arrived and not reference.heavy and z.abs().max() > CLIPPED:
        widening = z.abs().median(1).values.clamp_min(1)[:, None, None]
        return replace(reference, scale=reference.scale * widening, heavy=True)
    return None
