"""Run the benchmarks, and fail if any answer of ours is wrong."""

import argparse
import contextlib
import importlib
import os
import sys

import torch

from benchmarks.harness import Options

TOPICS = [
    "walk",
    "manifolds",
    "sampling",
    "posteriors",
    "polytopes",
    "volume",
    "distributions",
    "minimising",
    "optimizers",
    "long_runs",
    "sweep",
]
#: These pass ``device=`` as a user would. The others run with the device as torch's default.
NAME_THEIR_DEVICE = ["walk", "sampling", "posteriors", "sweep"]

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)}; all by default")
parser.add_argument("--only", default="", help="run only the rows whose names contain this")
parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything runs")
parser.add_argument("--ours-only", action="store_true", help="print our own figures, and neither import nor run a peer")
parser.add_argument(
    "--device", default="cpu", choices=["cpu", "cuda"], help="on cuda, peers that would run on the CPU are left out"
)
arguments = parser.parse_args()
if unknown := set(arguments.topics) - set(TOPICS):
    parser.error(f"unknown topics: {', '.join(unknown)}")
if arguments.device == "cuda" and not torch.cuda.is_available():
    parser.error(f"--device cuda: torch {torch.__version__} sees no CUDA device")
if arguments.device == "cpu":
    os.environ["JAX_PLATFORMS"] = "cpu"  # or a JAX that has a card would take it
else:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it would leave torch a quarter of the card
options = Options(arguments.quick, arguments.only, arguments.device, peers=not arguments.ours_only)
answers = []
for topic in arguments.topics or TOPICS:
    print(f"# {topic}" + ("" if options.device == "cpu" else f", on {torch.cuda.get_device_name()}"), flush=True)
    module = importlib.import_module(f"benchmarks.{topic}")
    with contextlib.nullcontext() if topic in NAME_THEIR_DEVICE else options.default_device():
        for row in module.run(options):
            print(row, flush=True)
            answers.append(row.correct)
if not answers:
    sys.exit(f"No row on {options.device} has {options.only!r} in its name.")
sys.exit(not all(answers))
