"""Test the paper's claims in dimensions 2 to 200. Costs are counted in steps, so they are the same on any machine."""

import argparse
from pathlib import Path

from reproduction import EXPERIMENTS, conduct

parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; all by default")
parser.add_argument("--quick", action="store_true", help="three small dimensions, to check that everything runs")
parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), help="where the plots and tables go")
arguments = parser.parse_args()
if unknown := set(arguments.experiments) - set(EXPERIMENTS):
    parser.error(f"unknown experiments: {', '.join(unknown)}")
dims = [2, 3, 5] if arguments.quick else [2, 3, 5, 10, 20, 50, 100, 200]
for name in arguments.experiments or EXPERIMENTS:
    print(f"# {name}\n\n{conduct(name, dims, arguments.out)}\n", flush=True)
print(f"Plots and tables are in {arguments.out}")
