"""What every public call does first: check its arguments, and build its target and its driver."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.functions import Function
from torchgeowalk.identity import describe, fingerprint_of
from torchgeowalk.kernels import Kernel
from torchgeowalk.manifolds import Manifold, from_geoopt
from torchgeowalk.options import Options
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Polytope, Region
from torchgeowalk.runtime.checkpoint import Checkpoint
from torchgeowalk.runtime.driver import Driver
from torchgeowalk.runtime.fingerprint import Fingerprint
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.runtime.migration import Upgrade
from torchgeowalk.runtime.precision import full_precision, require_float64
from torchgeowalk.runtime.progress import ProgressBar
from torchgeowalk.runtime.ranks import Ranks
from torchgeowalk.runtime.report import Observer
from torchgeowalk.runtime.tensorboard import TensorBoardLog
from torchgeowalk.target import Geodesics, Target
from torchgeowalk.views import View

POPULATION_COPIES = 12  # in memory at once: the walkers, their proposal, their noise and a step's temporaries
FEWEST_WALKERS = 64  # that a run picks by itself
RANK_STRIDE = 0x9E3779B1  # between the ranks' seeds: odd, so that they differ in the 32 bits that a CPU reads


@dataclass(frozen=True)
class Call:
    driver: Driver
    #: At ``beta = 1``, with positions that are points.
    target: Target
    #: The user's starts as ``(problems, n, *shape)``, each on the manifold and inside the region.
    init: Tensor | None
    #: This rank's share.
    walkers: int | None
    #: As the user gave it, with its gradients.
    region: Region | None
    fingerprint: Fingerprint | None


@contextlib.contextmanager
def open_call(
    name: str,
    space: Any,
    function: Function | None,
    options: Options,
    settings: dict[str, Any],
    *,
    upgrade: Upgrade = lambda records: {},
    earlier: Tensor | None = None,
    fingerprinted: bool = False,
) -> Iterator[Call]:
    """Inside, gradients and autocast are off.

    Args:
        name: Of the public call.
        settings: Its own options, for the log and the checkpoint. ``max_evaluations`` is the total budget.
        upgrade: Reads its checkpoints of versions 1 and 2.
        earlier: Points of an earlier result that the call goes on from, which are part of its problem.
        fingerprinted: Whether to take a fingerprint even if there is no checkpoint.
    """
    if options.kernel is not None and not isinstance(options.kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as gw.kernels.GeodesicWalk(), got {options.kernel!r}.")
    walkers = None if options.walkers is None else checks.count("walkers", options.walkers)
    init = None if options.init is None else checks.tensor("init", options.init).detach().as_subclass(Tensor)
    target = build_target(name, space, function, options, init)
    dtype, device = target.beta.dtype, target.beta.device
    require_float64(f"gw.{name}", device)
    size = POPULATION_COPIES * target.problems * (walkers or FEWEST_WALKERS) * target.manifold.size * dtype.itemsize
    require_memory(f"walkers={walkers}" + (f" with batch={target.batch}" if target.batch else ""), size, device)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(Ranks(options.process_group))
        for context in (torch.inference_mode(False), torch.no_grad(), full_precision(device)):
            stack.enter_context(context)
        budget = settings.get("max_evaluations")
        for option, total in (("walkers", walkers), ("max_evaluations", budget)):
            if total is not None and total < ranks.size:
                raise ValueError(f"{option}={total} is the total, so it must be at least the {ranks.size} ranks.")
        starts = None if init is None else _starts(target, init)
        checkpoint = None if options.checkpoint is None else Checkpoint(_own_file(options.checkpoint, ranks))
        saved = None if checkpoint is None else stack.enter_context(contextlib.closing(checkpoint)).read()
        seed = Randomness(options.seed, dtype, device).seed + ranks.rank * RANK_STRIDE
        driver = Driver(
            Randomness(saved["seed"] if saved else seed, dtype, device),
            compile=options.compile,
            budget=math.inf if budget is None else ranks.share(budget),
            max_seconds=None if options.max_seconds is None else checks.positive("max_seconds", options.max_seconds),
            ranks=ranks,
        )
        settings = {"space": repr(space), "walkers": walkers, "kernel": options.kernel, **settings}
        settings |= {"dtype": dtype, "batch": target.batch}
        fingerprint = None
        if checkpoint is not None or fingerprinted:
            fingerprint = fingerprint_of(target, earlier if starts is None else starts)
            stack.callback(fingerprint.stop_recording)
            target = fingerprint.target
        if checkpoint is not None and fingerprint is not None:
            identity = {"call": name, **settings, "space": space, "seed": options.seed, "ranks": ranks.size}
            identity["init"] = starts is not None
            texts = {key: describe(value) for key, value in identity.items()}
            checkpoint.begin(saved, driver.random.seed, texts, fingerprint, upgrade)
            driver.checkpoint = checkpoint
        observers: list[Observer] = [ProgressBar(name, ranks.rank == 0 and options.progress, budget)]
        if options.writer is not None and ranks.rank == 0:
            observers.append(TensorBoardLog(options.writer, settings | {"seed": driver.random.seed}))
        driver.observers = [stack.enter_context(contextlib.closing(observer)) for observer in observers]
        region = None if target.region is None else space
        yield Call(driver, target, starts, walkers and ranks.share(walkers), region, fingerprint)


class PlainTerms(NamedTuple):
    view: View | None
    space: Any
    function: Any
    options: Options


@contextlib.contextmanager
def in_plain_terms(
    space: Any, function: Function | None, options: Options, density: bool = True
) -> Iterator[PlainTerms]:
    """A call's problem without named or constrained parameters. A ``density`` gains their Jacobian."""
    view = View.of(space)
    if view is None:
        yield PlainTerms(None, space.flattened() if isinstance(space, Polytope) else space, function, options)
        return
    if function is not None or not density:
        checks.function("log_prob" if density else "objective", function)
    if options.init is not None and not is_dataclass(options.init):  # and so no earlier result
        options = replace(options, init=view.hide(options.init, options.dtype))
    plain = view.density(function, options.batch) if density or function is None else view.function(function)
    with view.showing_errors():
        yield PlainTerms(view, view.space(space), plain, options)


def build_target(name: str, space: Any, function: Function | None, options: Options, init: Tensor | None) -> Target:
    sampling = name != "anneal"
    batch = None if options.batch is None else checks.count("batch", options.batch)
    if function is not None or not sampling:
        checks.function("log_prob" if sampling else "objective", function)
    manifold, region = resolve_space(space, init)
    dtype, device = _placement(options, manifold, region)
    region = region and region.prepared(dtype, device, batch)
    manifold = manifold.current() if region is None else region.manifold
    require_memory(f"batch={batch}", (batch or 1) * dtype.itemsize, device)
    beta = torch.ones(batch or 1, 1, 1, dtype=dtype, device=device)
    return Target(manifold, region, function, sampling, batch, Geodesics(manifold), beta)


def _own_file(path: Any, ranks: Ranks) -> Any:
    return f"{path}.rank{ranks.rank}" if ranks.size > 1 and isinstance(path, str | os.PathLike) else path


def _placement(options: Options, manifold: Manifold, region: Region | None) -> tuple[torch.dtype, torch.device]:
    """As given; or else those of ``init``, the region's tensors or the manifold's; or else torch's defaults."""
    like = checks.stated(options.init)
    if like is None and region is not None:
        like = region.like
    source = manifold if like is None else like
    dtype = options.dtype or source.dtype or torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype) or dtype.to_real() not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, got {dtype}. Pass dtype=torch.float32.")
    device = options.device or source.device or torch.get_default_device()
    return dtype.to_real(), torch.empty(0, device=device).device  # which names the card, if "cuda" does not


def resolve_space(space: Any, init: Tensor | None) -> tuple[Manifold, Region | None]:
    if View.of(space) is not None:
        raise TypeError(
            f"{space} has named or constrained parameters, which work with gw.sample, gw.anneal, gw.log_normalizer and "
            f"gw.log_volume. Here, use a space without them."
        )
    if isinstance(space, Region):
        return space.manifold, space
    if isinstance(space, Manifold):
        return space, None
    if not isinstance(space, geoopt.Manifold):
        raise TypeError(f"space must be a manifold such as gw.Sphere(3), or a region of one; got {space!r}.")
    if init is None:
        raise ValueError(
            f"geoopt's {space} does not know the shape of its points. Give one point as init, or pass "
            f"gw.from_geoopt(manifold, shape)."
        )
    return from_geoopt(space, tuple(init.shape), init), None


def _starts(target: Target, init: Tensor) -> Tensor:
    manifold = target.manifold
    if init.is_complex() and not manifold.is_complex:
        raise TypeError(f"init is complex, but the points of {manifold} are real.")
    x = manifold.accept("init", manifold.cast(init, target.beta.dtype, target.beta.device).clone())
    own = target.batch is not None and x.ndim > manifold.ndim
    if own and len(x) != target.batch:
        raise ValueError(f"With batch={target.batch}, init must be one point or lead with that axis; got {x.shape}.")
    if not x.numel():
        raise ValueError("init holds no points. Give at least one, or leave it out.")
    starts = x.reshape(len(x) if own else 1, -1, *manifold.shape).expand(target.problems, -1, *manifold.shape)
    inside = target.inside(starts)
    if not inside.all():
        problem, start = (~inside).nonzero()[0].tolist()
        index = [problem] * own + [start] * (starts.shape[1] > 1)
        raise ValueError(
            f"init{index or ''} = {checks.show(starts[problem, start])} is outside {target.region}. "
            f"Give points inside, or leave init out."
        )
    return starts
