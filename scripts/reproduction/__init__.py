"""Experiments on the claims of Goyal and Shetty (2019)."""

from pathlib import Path

from matplotlib.figure import Figure

from reproduction import inequalities, mixing
from reproduction.tables import Table

EXPERIMENTS = {
    "mixing": mixing.run,
    "gap": inequalities.gap,
    "overlap": inequalities.overlap,
    "concavity": inequalities.concavity,
    "boundary": inequalities.boundary,
}


def conduct(name: str, dims: list[int], folder: Path) -> Table:
    """Run one experiment, and save its plot and its table."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    ax = figure.add_subplot(xscale="log", xlabel="dimension n")
    table = EXPERIMENTS[name](dims, ax)
    ax.set_xlim(0.85 * dims[0], 1.15 * dims[-1])
    ax.set_xticks(dims, [str(n) for n in dims])
    ax.set_xticks([], minor=True)
    ax.legend(frameon=False, fontsize=8)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"theory-{name}.png", dpi=110)
    (folder / f"theory-{name}.md").write_text(f"{table}\n", encoding="utf-8")
    return table
