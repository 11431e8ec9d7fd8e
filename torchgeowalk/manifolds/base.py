"""What a geoopt manifold must add to be walked on."""

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds.momentum import GeodesicMomentum, Momentum
from torchgeowalk.randomness import Randomness

if TYPE_CHECKING:
    from torchgeowalk.manifolds.parametrization import Parametrization

_TYPING_ERROR = 1e-3  # of each entry: enough for a point typed to three or four decimals
_FREE_SCALE = 10.0  # wide enough that the reference law covers a target in ordinary units


def requiring_gradients(*values: object) -> list[Tensor]:
    """Those of the values that are tensors and require gradients, each once."""
    return list({id(value): value for value in values if isinstance(value, Tensor) and value.requires_grad}.values())


class Block(NamedTuple):
    """``count`` like factors in a row, each with so many ``coordinates`` of a step and ``entries`` of a flat point."""

    count: int  # type: ignore[assignment]
    coordinates: int
    entries: int
    #: Whether a step only adds to those entries.
    flat: bool


class Manifold(geoopt.Manifold):
    """A ``geoopt.Manifold`` that knows its size. Points are ``(..., *shape)``, with any leading batch axes.

    A subclass sets ``shape`` and ``dim`` and writes ``projx``, ``proju`` and ``geodesic``. A compact one adds
    ``log_volume`` and ``uniform``. The other defaults suit a metric induced by the coordinates; for any other metric
    override ``inner``, ``egrad2rgrad``, ``gaussian`` and ``components``. ``gw.testing.check_manifold`` tests it all.

    ``geodesic`` is the one way to step that must be written. ``expmap`` and ``retr`` default to its end. The algorithms
    call ``flow``, ``walk`` and ``retract``, which are those three with a fixed cost, the last two from coordinates.

    Attributes:
        shape: Of one point.
        dim: The number of real dimensions.
        log_volume: Of the Riemannian volume: ``inf`` if that is infinite, ``None`` if it is not known.
        curvature: Lower and upper bounds on the sectional curvature, or ``None``.
        injectivity_radius: The length up to which every geodesic is the shortest path, or ``None``.
        has_distance: Whether ``dist`` has a closed form.
        quotient: Whether one point has many representatives; see ``regauge``.
        cannot_sample: Why walks cannot be made exact here, or ``None`` if they can.

    Example:
        >>> class Line(Manifold):
        ...     shape, dim = (1,), 1
        ...     def projx(self, x): return x
        ...     def proju(self, x, u): return u
        ...     def geodesic(self, x, v, bound): return x + v, v
        >>> Line().expmap(torch.ones(1), torch.ones(1))
        tensor([2.])

    References:
        Kochurov, Karimov and Kozlukov (2020), Geoopt: Riemannian optimization in PyTorch, arXiv:2005.02819.
    """

    shape: tuple[int, ...]
    dim: int
    is_complex = False
    log_volume: float | None = None
    curvature: tuple[float, float] | None = None
    injectivity_radius: float | None = None
    #: The step beyond which a walk gains nothing, per coordinate.
    longest_step = math.inf
    #: The length up to which ``flow`` follows a geodesic. Finite where ``geodesic`` needs a bound.
    reach = math.inf
    #: Whether ``flow`` follows true geodesics, as opposed to a corrected integrator.
    exact = True
    cannot_sample: str | None = None
    #: Whether ``-x`` is another point, and negation an isometry.
    antipodal = False
    quotient = False
    #: Whether this is all of a vector space, with the coordinates' own metric, so that points add as tensors do.
    flat = False
    has_distance = False
    #: How many coordinates in a point are repeated units, such as the factors of a ``Power``.
    factors = 1

    # Layout

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many real numbers hold a point."""
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    @property
    def noise_size(self) -> int:
        """How many standard normals make a tangent Gaussian."""
        return self.size

    @property
    def uniform_size(self) -> int:
        """How many standard normals ``uniform``, ``assemble`` and ``regauge`` take."""
        return self.size

    @property
    def compact(self) -> bool:
        return self.log_volume is not None and self.log_volume < math.inf

    @property
    def volume(self) -> float | None:
        if self.log_volume is None:
            return None
        return math.exp(self.log_volume) if self.log_volume < math.log(sys.float_info.max) else math.inf

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.shape))})"

    def flatten(self, x: Tensor) -> Tensor:
        """``(..., *shape)`` as real ``(..., size)``."""
        leading = x.shape[: x.ndim - len(self.shape)]
        return (torch.view_as_real(x.resolve_conj()) if self.is_complex else x).reshape(*leading, self.size)

    def unflatten(self, flat: Tensor) -> Tensor:
        if self.is_complex:
            flat = torch.complex(flat[..., 0::2], flat[..., 1::2])
        return flat.reshape(flat.shape[:-1] + self.shape)

    def per_point(self, values: Tensor) -> Tensor:
        """One value for each point, with axes added to broadcast against the points."""
        return values[(..., *[None] * len(self.shape))]

    def cast(self, x: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return x.to(dtype.to_complex() if self.is_complex else dtype).to(device)

    def magnitude(self, x: Tensor) -> Tensor:
        """Of each point: a length, whose product with the dtype's epsilon is about the point's rounding error."""
        return self.flatten(x).abs().amax(-1)

    def blocks(self) -> list[Block]:
        """The factors that a point is made of, in order. The rows of a flat matrix count as factors."""
        count = self.shape[0] if self.flat and self.ndim > 1 else self.factors
        return [Block(count, self.noise_size // count, self.size // count, self.flat)]

    def coordinate_periods(self) -> dict[int, float]:
        """The period of each entry of ``flatten(x)`` that wraps, by its index. Its range is centred on 0."""
        return {}

    # Metrics that change

    def current(self) -> "Manifold":
        """This manifold, fixed at the present values of any curvature or scale that it follows.

        A fixed manifold reads nothing from the device as it steps. It returns itself until one of those values changes.
        """
        return self

    def learnable(self) -> list[Tensor]:
        """The tensors that require gradients, and on which the metric or the set of points depends."""
        attributes = [value for module in self.modules() for value in vars(module).values()]
        return requiring_gradients(*self.parameters(), *self.buffers(), *attributes)

    # geoopt's interface

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        flat = self.flatten(u)
        return self._kept((flat * (flat if v is None else self.flatten(v))).sum(-1), keepdim)

    def _kept(self, values: Tensor, keepdim: bool) -> Tensor:
        return self.per_point(values) if keepdim else values

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        x, u = torch.broadcast_tensors(x, u)
        bound = math.inf if self.reach == math.inf else float(self.norm(x, u).detach().nan_to_num(0, 0).max())
        return self.geodesic(x, u, bound)[0]

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        raise NotImplementedError(f"{self} has no closed-form distance.")

    def random(self, *size: Any, dtype: Any = None, device: Any = None, seed: int | None = None) -> Tensor:
        """Uniform points, or on a space of infinite volume points near the origin.

        Args:
            size: Of the result. As in geoopt, it ends with the shape of a point. Without it there is one point.
            dtype: Real or complex; by default torch's.
            device: By default torch's.
            seed: For a private generator. By default one is drawn from torch's.

        Returns:
            A ``geoopt.ManifoldTensor`` of shape ``size``.
        """
        leading, dtype, device = self._layout(size, dtype, device)
        random = Randomness(seed, dtype, device)
        if self.has_reference:
            spread = torch.tensor(self.free_scales(), dtype=dtype, device=device).clamp_max(1)
            free = spread * random.normal(*leading, self.free_size)
            x = self.assemble(free, random.normal(*leading, self.uniform_size))
        else:
            start = self.base_point(dtype, device).expand(*leading, *self.shape)
            x = self.walk(start, random.normal(*leading, self.noise_size) * (0.5 / math.sqrt(self.dim)))[0]
        return geoopt.ManifoldTensor(x.detach(), manifold=self)

    def origin(self, *size: Any, dtype: Any = None, device: Any = None, seed: int | None = None) -> Tensor:
        leading, dtype, device = self._layout(size, dtype, device)
        return geoopt.ManifoldTensor(self.base_point(dtype, device).expand(leading + self.shape).clone(), manifold=self)

    def _layout(self, size: Any, dtype: Any, device: Any) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
        size = tuple(geoopt.utils.size2shape(*size)) if size else self.shape
        self._assert_check_shape(size, "size")
        dtype = (dtype or self.dtype or torch.get_default_dtype()).to_real()
        return size[: len(size) - len(self.shape)], dtype, torch.device(device or torch.get_default_device())

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) >= len(self.shape) and tuple(shape[len(shape) - len(self.shape) :]) == self.shape:
            return True, None
        return False, f"{name} has shape {tuple(shape)}, which must end with {self.shape}, a point of {self}."

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> tuple[bool, str | None]:
        ok = torch.allclose(x, self.projx(x), atol=atol, rtol=rtol)
        return ok, None if ok else f"x differs from its projection on {self}"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        ok = torch.allclose(u, self.proju(x, u), atol=atol, rtol=rtol)
        return ok, None if ok else "u differs from its projection on the tangent space"

    def accept(self, name: str, x: Tensor) -> Tensor:
        """The user's points, with rounding error projected away. Any that is further off raises an error."""
        self._assert_check_shape(x.shape, name)
        if x.is_complex() and not self.is_complex:
            raise TypeError(f"{name} is complex, but the points of {self} are real.")
        x = self.cast(x, x.dtype.to_real(), x.device)
        projected = self.projx(x.detach())
        flat = self.flatten(x.detach())
        change, size = self.flatten(projected.detach()) - flat, flat.abs().amax(-1).clamp_min(1)
        error = change.abs().amax(-1)
        # In a wide matrix even a reflection changes each entry by little, so the whole change is bounded too.
        bad = ~((error <= _TYPING_ERROR * size) & (change.norm(dim=-1) <= size))
        if not x.is_meta and bad.any():
            index = bad.nonzero()[0].tolist()
            raise ValueError(
                f"{name}{index or ''} = {checks.show(x[tuple(index)])} is not on {self}. "
                f"If the nearest point will do, project it first with manifold.projx({name})."
            )
        # Points that are right already keep their bits, so that one on a region's boundary stays inside.
        close = error <= 2 * torch.finfo(flat.dtype).eps * flat.abs().amax(-1)
        return x + torch.where(self.per_point(close), 0, projected - x.detach())

    # Walking

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        """A linear map that turns standard normals ``(..., noise_size)`` into an isotropic tangent vector at ``x``."""
        return self.proju(x, self.unflatten(z))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The adjoint of ``gaussian``: a Euclidean gradient as the slopes along each of its inputs."""
        return self.flatten(self.proju(x, gradient))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        """The point and the velocity after unit time. The caller promises that no ``v`` is longer than ``bound``."""
        raise NotImplementedError

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        """A reversible map of (point, velocity), and the log of the factor by which it changes Liouville measure.

        It is the geodesic flow, for unit time or until it has covered ``reach``. That time depends only on the
        speed, which the flow conserves, so stopping early keeps the map reversible.
        """
        if self.reach == math.inf:
            return *self.geodesic(x, v, math.inf), 0.0
        time = self.time_in_reach(x, v)
        y, w = self.geodesic(x, time * v, self.reach)
        return y, w / time, 0.0

    def time_in_reach(self, x: Tensor, v: Tensor) -> Tensor:
        """How long ``flow`` follows each ``v``, with axes to broadcast against it."""
        return (self.inner(x, v, keepdim=True) / self.reach**2).clamp_min(1).rsqrt()

    @property
    def unrestricted(self) -> bool:
        """Whether ``expmap`` and ``retr`` take a step of any length, at a fixed cost and with no correction."""
        return self.exact and self.reach == math.inf

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        """The paper's step, ``expmap(x, gaussian(x, c))``, and the change of measure. It stops where ``flow`` does."""
        v = self.gaussian(x, c)
        if self.unrestricted:
            return self.expmap(x, v), 0.0
        y, _, log_jacobian = self.flow(x, v)
        return y, log_jacobian

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        """A minimiser's step, ``retr(x, gaussian(x, c))``. It need agree with ``walk`` only to first order in ``c``."""
        return self.retr(x, self.gaussian(x, c)) if self.unrestricted else self.walk(x, c)[0]

    def distortion(self, x: Tensor, error: Tensor) -> Tensor:
        """How much the dtype distorts the geometry at walkers ``(..., n, *shape)``: 1 or more is entirely.

        ``error`` is a random change of ``x``, of the size of its rounding.
        """
        if self.curvature is None or self.curvature[0] >= 0:
            return torch.zeros_like(self.flatten(x)[..., 0])
        return self.norm(x, self.projx(x + error) - x) * math.sqrt(-self.curvature[0])

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor | None:
        """The points at the fractions ``t`` of a short path from ``x`` to ``y``, which is a geodesic if one is known.

        ``t`` broadcasts against the batch axes. A pair that no path joins gives NaN, and a manifold that knows no paths
        gives ``None``.
        """
        try:
            v = self.logmap(x, y)
        except NotImplementedError:
            return None
        return self.expmap(x, self.per_point(t) * v)

    def uniform(self, z: Tensor) -> Tensor:
        """Standard normals ``(..., uniform_size)`` as uniform points."""
        raise NotImplementedError

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        random = Randomness(0, dtype, device)
        if self.has_reference:
            return self.assemble(0 * random.normal(self.free_size), random.normal(self.uniform_size))
        return self.projx(self.unflatten(random.normal(self.size)))

    def features(self, x: Tensor) -> Tensor:
        """Real statistics ``(..., k)`` that are continuous on the manifold and the same for every representative."""
        return self.flatten(x)

    def regauge(self, x: Tensor, z: Tensor) -> Tensor:
        """A random representative of the same point, from standard normals ``(..., uniform_size)``."""
        return x

    def momentum(self) -> Momentum:
        """How an optimizer steps here: by ``retr_transp``, unless that must read a step's length from the device."""
        return Momentum(self) if self.reach == math.inf else GeodesicMomentum(self)

    def parametrization(self) -> "Parametrization | None":
        """A group over this manifold, in which the shape of a target can be learned."""
        return None

    # A reference law: uniform in the compact directions, and Gaussian in the coordinates of the others.

    @property
    def has_reference(self) -> bool:
        """Whether ``assemble`` exists, so that the reference law has exact draws."""
        return self.compact

    @property
    def free_size(self) -> int:
        return 0 if self.compact else self.size

    def free_scales(self) -> list[float]:
        """How widely the reference law spreads each free coordinate."""
        return [_FREE_SCALE] * self.free_size

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """The unbounded coordinates, and the log density of volume against d(those) x (uniform law of the rest)."""
        if self.compact:
            return self.flatten(x)[..., :0], self.log_volume or 0.0
        return self.flatten(x), 0.0

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        """The point with these free coordinates, uniform otherwise, from standard normals ``(..., uniform_size)``."""
        return self.uniform(z)
