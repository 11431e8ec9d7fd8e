"""An experiment's results, and their Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """One column for each dimension. A row may stop short."""

    dims: Sequence[int]
    rows: Mapping[str, Sequence[float | str]]
    notes: str = ""

    def __str__(self) -> str:
        lines = [["n", *map(str, self.dims)], ["---"] * (len(self.dims) + 1)]
        for name, row in self.rows.items():
            lines.append([name, *map(_cell, row), *[""] * (len(self.dims) - len(row))])
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{table}\n\n{self.notes}".strip()


def _cell(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.3g}".replace("e+0", "e").replace("e+", "e")
