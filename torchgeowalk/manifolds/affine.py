"""A flat space or a sphere that lies in an affine subspace of the user's coordinates."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.isometric import Coordinates, Isometric
from torchgeowalk.manifolds.linalg import Constant


class _Affine(Coordinates):
    def __init__(self, ambient: Manifold, origin: Tensor, axes: Tensor, inverse: Tensor) -> None:
        self.flatten, self.unflatten = ambient.flatten, ambient.unflatten
        self.origin, self.axes, self.inverse = Constant(origin), Constant(axes), Constant(inverse)

    def up(self, x: Tensor) -> Tensor:
        return (self.flatten(x) - self.origin.like(x)) @ self.inverse.like(x)

    def down(self, y: Tensor) -> Tensor:
        return self.unflatten(torch.nn.functional.linear(y, self.axes.like(y), self.origin.like(y)))

    def push_up(self, x: Tensor, u: Tensor) -> Tensor:
        return self.flatten(u) @ self.inverse.like(u)

    def push_down(self, y: Tensor, w: Tensor) -> Tensor:
        return self.unflatten(w @ self.axes.like(w).mT)

    def pull(self, y: Tensor, gradient: Tensor) -> Tensor:
        return self.flatten(gradient) @ self.axes.like(gradient)


class Section(Isometric):
    """The points ``origin + axes @ y`` of ``ambient``, for ``y`` in ``base``. It is where a ``Polytope`` lies.

    Its volume is the one that ``ambient`` induces. Its distances are those of ``y``, scaled to give that volume, so a
    step that is isotropic here follows the ``axes``. Its ``sources`` are tensors that it depends on in a way that has
    no derivative here.
    """

    coordinates: _Affine

    def __init__(self, ambient: Manifold, base: Manifold, origin: Tensor, axes: Tensor) -> None:
        sizes = axes.norm(dim=1, keepdim=True)
        varying = sizes[:, 0].nonzero()[:, 0]
        sizes = torch.where(sizes > 0, sizes, 1)
        # Householder's QR keeps each row's digits if the largest come first; rows may differ by any factor.
        triangle = torch.linalg.qr(axes[sizes[:, 0].argsort(descending=True)], mode="r")[1]
        scale = math.exp(triangle.diagonal().abs().log().mean())
        coordinates = _Affine(ambient, origin, axes, torch.linalg.pinv(axes / sizes, rtol=0).mT / sizes)
        label = f"a section of {ambient} in {base.dim} dimensions"
        super().__init__(label, base, ambient.shape, coordinates, scale, None)
        self.sources, self.ambient = (), (ambient,)
        self.varying, self.sizes = varying.tolist(), Constant(sizes[:, 0])
        self.antipodal = base.antipodal and not origin.any()

    def learnable(self) -> list[Tensor]:
        return [source for source in self.sources if source.requires_grad]

    def features(self, x: Tensor) -> Tensor:
        """The user's own coordinates, in their deviations. Ours are mixtures, in which a slow one would be diluted."""
        return ((self.flatten(x) - self.coordinates.origin.like(x)) / self.sizes.like(x))[..., self.varying]

    def blur(self, x: Tensor) -> Tensor:
        """For each coordinate, a bound on its rounding error as a sum over the axes, whatever the order of that."""
        reach = self.features(x).square().mean(-1, keepdim=True).sqrt() * math.sqrt(self.dim)
        return 2 * torch.finfo(x.dtype).eps * (self.coordinates.origin.like(x).abs() + reach * self.sizes.like(x))

    def magnitude(self, x: Tensor) -> Tensor:
        return self.scale * (self.flatten(x).abs() @ self.coordinates.inverse.like(x).abs()).amax(-1)
