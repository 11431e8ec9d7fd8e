from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.manifolds import Manifold
from torchgeowalk.regions.base import Region


class Sublevel(Region):
    """``{x : function(x) <= level}``.

    The function's values lead walkers into the region, however small it is, and its gradient, if it has one, lets them
    reflect from the boundary.

    Args:
        manifold: Any of ours.
        function: From points ``(n, *shape)`` to real ``(n,)``. Where it is NaN, the point is outside.
        level: A number, or a tensor of one number, which may require gradients.

    Example:
        >>> import torch
        >>> from torchgeowalk import Sphere
        >>> Sublevel(Sphere(3), lambda x: x[:, 0], 0.5).contains(torch.eye(3))
        tensor([False,  True,  True])
    """

    has_levels, has_oracle = True, False

    def __init__(self, manifold: Manifold, function: Function, level: float | Tensor = 0) -> None:
        self._attach(manifold)
        checks.function("function", function)
        checks.number("level", level)
        self.function, self.level = function, level.reshape(()) if isinstance(level, Tensor) else level
        self.given = (function, level)

    def levels(self, x: Tensor) -> Tensor:
        values = call("Sublevel's function", self.function, x, self.manifold.ndim, self.batch)
        if not values.is_floating_point():
            raise TypeError(f"Sublevel's function must return real numbers, got {values.dtype}. See gw.Region.")
        return (values - self.level).to(x.real.dtype).unsqueeze(-1)
