"""Test the paper's claims in dimensions 2 to 200. Costs are counted in steps, so they are the same on any machine."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from reproduction import inequalities, mixing

EXPERIMENTS = {
    "mixing": mixing.run,
    "gap": inequalities.gap,
    "overlap": inequalities.overlap,
    "concavity": inequalities.concavity,
    "boundary": inequalities.boundary,
}

parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; all by default")
parser.add_argument("--quick", action="store_true", help="three small dimensions, to check that everything runs")
parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), help="where the plots and tables go")
arguments = parser.parse_args()
if unknown := set(arguments.experiments) - set(EXPERIMENTS):
    parser.error(f"unknown experiments: {', '.join(unknown)}")
arguments.out.mkdir(parents=True, exist_ok=True)
dims = [2, 3, 5] if arguments.quick else [2, 3, 5, 10, 20, 50, 100, 200]
for name in arguments.experiments or EXPERIMENTS:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    ax = figure.add_subplot(xscale="log", xlabel="dimension n")
    text = EXPERIMENTS[name](dims, ax)
    ax.set_xlim(0.85 * dims[0], 1.15 * dims[-1])
    ax.set_xticks(dims, [str(n) for n in dims])
    ax.set_xticks([], minor=True)
    ax.legend(frameon=False, fontsize=8)
    figure.savefig(arguments.out / f"theory-{name}.png", dpi=110)
    (arguments.out / f"theory-{name}.md").write_text(text + "\n", encoding="utf-8")
    print(f"# {name}\n\n{text}\n", flush=True)
print(f"Plots and tables are in {arguments.out}")
