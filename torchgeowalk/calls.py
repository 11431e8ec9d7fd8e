"""What every public call does first: check its arguments, and build its target and engine."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.engine import Engine
from torchgeowalk.functions import Function
from torchgeowalk.kernels import Kernel
from torchgeowalk.manifolds import Manifold, from_geoopt
from torchgeowalk.options import Options, check_names
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Region
from torchgeowalk.runtime.checkpoint import Checkpoint, read
from torchgeowalk.runtime.memory import keep_temporaries, require_memory
from torchgeowalk.runtime.progress import ProgressBar
from torchgeowalk.runtime.ranks import Ranks
from torchgeowalk.runtime.report import Observer
from torchgeowalk.runtime.tensorboard import TensorBoardLog
from torchgeowalk.target import Geodesics, Target


@dataclass(frozen=True)
class Call:
    engine: Engine
    #: At ``beta = 1``, with positions that are points.
    target: Target
    #: The user's starts as ``(problems, n, *shape)``, each on the manifold and inside the region.
    init: Tensor | None
    walkers: int | None
    #: As the user gave it, with its gradients.
    region: Region | None
    team: Ranks


@contextlib.contextmanager
def open_call(
    name: str, space: Any, function: Function | None, options: Options, settings: dict[str, Any]
) -> Iterator[Call]:
    """Inside, gradients and autocast are off. ``settings`` are the call's own options, for the log."""
    check_names(name, options, settings)
    seed, walkers, batch = options.get("seed"), options.get("walkers"), options.get("batch")
    kernel, checkpoint, max_seconds = options.get("kernel"), options.get("checkpoint"), options.get("max_seconds")
    sampling = name != "anneal"
    batch = None if batch is None else checks.count("batch", batch)
    if function is not None or not sampling:
        checks.function("log_prob" if sampling else "objective", function)
    if kernel is not None and not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as gw.kernels.GeodesicWalk(), got {kernel!r}.")
    given = options.get("init")
    init = None if given is None else checks.tensor("init", given).detach().as_subclass(Tensor)
    manifold, region = resolve_space(space, init)
    dtype, device = _placement(options, manifold, region)
    walkers = None if walkers is None else checks.count("walkers", walkers)
    # The population, its proposal, their noise and the temporaries of a step.
    require_memory(
        f"walkers={walkers}" + (f" with batch={batch}" if batch else ""),
        12 * (batch or 1) * (walkers or 64) * manifold.size * dtype.itemsize,
        device,
    )
    max_seconds = None if max_seconds is None else checks.positive("max_seconds", max_seconds)
    keep_temporaries()
    region = region and region.prepared(dtype, device, batch)
    beta = torch.ones(batch or 1, 1, 1, dtype=dtype, device=device)
    target = Target(manifold, region, function, sampling, batch, Geodesics(manifold), beta)
    with contextlib.ExitStack() as stack:
        team = stack.enter_context(Ranks(options.get("process_group")))
        for context in (torch.inference_mode(False), torch.no_grad(), full_precision(device)):
            stack.enter_context(context)
        starts = None if init is None else _starts(target, init)
        if walkers is not None and walkers < team.size:
            raise ValueError(f"walkers={walkers} is the total, so it must be at least the {team.size} ranks.")
        if team.size > 1 and isinstance(checkpoint, str | os.PathLike):
            checkpoint = f"{checkpoint}.rank{team.rank}"
        described = {"space": space, "walkers": walkers, "kernel": kernel, "dtype": dtype, "batch": batch, **settings}
        saved = None if checkpoint is None else read(checkpoint)
        random = Randomness(seed, dtype, device)
        random = Randomness(saved["seed"] if saved else random.seed + team.rank * 0x9E3779B1, dtype, device)
        engine = Engine(random, options.get("compile", "auto"), max_seconds)
        call = Call(engine, target, starts, walkers and team.share(walkers), space if region else None, team)
        if checkpoint is not None:
            identity = {**described, "call": name, "seed": seed, "ranks": team.size, "init": starts is not None}
            texts = {key: repr(value) for key, value in identity.items()}
            journal = Checkpoint(checkpoint, saved, texts, engine, target, {"call": call, "kernel": kernel})
            engine.journal = stack.enter_context(contextlib.closing(journal))
        progress, writer = options.get("progress"), options.get("writer")
        observers: list[Observer] = [ProgressBar(name, team.rank == 0 and progress, settings.get("max_evaluations"))]
        if writer is not None and team.rank == 0:
            observers.append(TensorBoardLog(writer, {**described, "space": repr(space), "seed": random.seed}))
        for observer in observers:
            engine.observers.append(stack.enter_context(contextlib.closing(observer)))
        yield call


def _placement(options: Options, manifold: Manifold, region: Region | None) -> tuple[torch.dtype, torch.device]:
    """As given; or else those of ``init``, the region's tensors or the manifold's; or else torch's defaults."""
    like = checks.stated(options.get("init"))
    like = region.like if like is None and region is not None else like
    dtype = options.get("dtype") or (manifold.dtype if like is None else like.dtype) or torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype) or dtype.to_real() not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float32 or torch.float64, got {dtype}. Pass dtype=torch.float32.")
    device = options.get("device") or (manifold.device if like is None else like.device) or torch.get_default_device()
    return dtype.to_real(), torch.empty(0, device=device).device  # which names the card, if "cuda" does not


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Autocast and TF32 off: either would take points off their manifold by a part in a thousand."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


def resolve_space(space: Any, init: Tensor | None) -> tuple[Manifold, Region | None]:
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
