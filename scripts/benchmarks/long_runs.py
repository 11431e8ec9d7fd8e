"""Two ranks beside one, the cost of checkpoints, and memory over a million steps."""

import functools
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

import torchgeowalk as gw
from benchmarks.harness import Options, Row, timed
from problems import laws


def rank(index: int, ranks: int, store: str, thin: int) -> tuple[float, bool]:
    """Evaluations a second of all ranks together, each with one thread and 2048 walkers."""
    space, log_prob, statistic, truth = laws.bingham(torch.float32)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=index, world_size=ranks)
    group = torch.distributed.group.WORLD
    seconds, draws = timed(
        lambda: gw.sample(space, log_prob, walkers=2048 * ranks, draws=50, thin=thin, seed=0, process_group=group)
    )
    torch.distributed.destroy_process_group()
    return draws.evaluations / seconds, bool(laws.errors(draws.mean(statistic), truth).abs() < 4)


def run(options: Options) -> Iterator[Row]:
    space, log_prob, statistic, truth = laws.bingham(torch.float32)
    scale = 50 if options.quick else 1
    with tempfile.TemporaryDirectory() as folder:
        if options.wants(name := "two ranks") and options.device == "cpu":
            results = []
            for ranks in (1, 2):
                with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
                    futures = [
                        pool.submit(rank, index, ranks, f"{folder}/{ranks}", 150 // scale) for index in range(ranks)
                    ]
                    results.append(futures[0].result())
            (one, _), (two, correct) = results
            yield Row(name, "M evaluations/s", two / 1e6, {"one rank": one / 1e6}, 1.8, correct=correct)
        if options.wants(name := "a run with checkpoints"):
            times: dict[bool, list[float]] = {False: [], True: []}
            for index in range(6):
                path = Path(folder, f"{index}.pt") if index % 2 else None
                call = functools.partial(gw.sample, space, log_prob, draws=250, thin=25, seed=0, checkpoint=path)
                times[bool(path)].append(timed(call)[0])
            yield Row(name, "s", min(times[True]), {"without": min(times[False])}, 1 / 1.02, lower_is_better=True)
    if options.wants(name := "memory over a million steps"):
        process, sizes, calls = psutil.Process(), [], [0]

        def watched(x: torch.Tensor) -> torch.Tensor:
            calls[0] += 1
            if calls[0] % (50_000 // scale) == 0:
                sizes.append(process.memory_info().rss / 2**20)
            return log_prob(x)

        draws = gw.sample(
            space,
            watched,
            kernel=gw.kernels.GeodesicWalk(),
            walkers=64,
            draws=1000,
            thin=1000 // scale,
            seed=0,
            compile=False,
        )
        correct = bool(laws.errors(draws.mean(statistic), truth).abs() < 4)
        yield Row(name, "MiB of growth", max(sizes) - sizes[0], {}, correct=correct, note=f"from {sizes[0]:.0f} MiB")
