"""Searches for a minimum. Their moves follow geodesics, and need not be reversible.

A search holds independent islands, and advances one stage at a time on an ``Objective``::

    objective = Objective(engine, target, home=x)        # x: any one point inside the region
    search = Recombination.start(manifold, x[None], walkers, step)      # a start for each island
    while True:
        points, values = search.stage(objective, scale=None, limit=None)    # (islands, walkers, ...)
        engine.report("recombine", search.temperature, values=values)
        if search.finished().all():
            search = Recombination.start(manifold, x[None], 2 * walkers, step)      # a restart

``search.state`` is a dict of tensors and plain numbers, which a stage replaces and never edits in place.
``Recombination(manifold, state)`` resumes bit for bit, given the same ``engine.random``. ``Tempering`` is driven in the
same way. ``Recombination`` compares values only within a stage, so the objective may change between stages;
``Tempering`` needs ``rescore=True`` for that.

Steps are coordinates in the frame of ``manifold.walk``, of which there are ``manifold.noise_size``. ``step`` is the
first deviation of each. ``scale``, a number or ``(noise_size,)``, multiplies them for one stage. ``limit`` caps their
root mean square, before ``scale``; ``search.step`` reads it.
"""

from torchgeowalk.search.descent import Descent, descend
from torchgeowalk.search.objective import Finished, Objective
from torchgeowalk.search.recombination import Recombination
from torchgeowalk.search.tempering import Tempering

__all__ = ["Descent", "Finished", "Objective", "Recombination", "Tempering", "descend"]
