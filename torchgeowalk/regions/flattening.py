"""A polytope of a linear ``LevelSet`` is one with equalities, and gets the same presolve."""

from typing import Any

from torchgeowalk.manifolds import Euclidean, LevelSet
from torchgeowalk.manifolds.level_set import Flat
from torchgeowalk.regions.polytope import Polytope


def with_equalities(space: Any) -> Any:
    """The same set, with its equations as they now are. Any other space is returned as it is."""
    if not (isinstance(space, Polytope) and isinstance(space.manifold, LevelSet)):
        return space
    flat = space.manifold.current()
    if not isinstance(flat, Flat) or flat.learnable():
        return space
    (A, b, _, _, lower, upper), (A_eq, b_eq) = space.given, flat.equalities
    body = Polytope(Euclidean(flat.size), A, b, A_eq=A_eq, b_eq=b_eq, lower=lower, upper=upper)
    body.like = space.like
    return body
