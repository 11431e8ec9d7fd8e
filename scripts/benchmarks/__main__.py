"""Run the benchmarks, and fail if any answer of ours is wrong."""

import argparse
import importlib
import sys

from benchmarks.harness import Options

TOPICS = ["walk", "manifolds", "sampling", "volume", "minimising", "optimizers", "long_runs", "sweep"]
#: Those that run on an accelerator.
PORTABLE = ["walk", "sampling"]

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)}; all by default")
parser.add_argument("--only", default="", help="run only the rows whose names contain this")
parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything runs")
parser.add_argument("--device", default="cpu", help="cuda runs the walk and the smooth densities there, beside JAX")
arguments = parser.parse_args()
if unknown := set(arguments.topics) - set(TOPICS):
    parser.error(f"unknown topics: {', '.join(unknown)}")
options, correct = Options(arguments.quick, arguments.only, arguments.device), True
for topic in arguments.topics or (TOPICS if options.device == "cpu" else PORTABLE):
    print(f"# {topic}", flush=True)
    for row in importlib.import_module(f"benchmarks.{topic}").run(options):
        print(row, flush=True)
        correct &= row.correct
sys.exit(not correct)
