"""Results as Markdown."""

from collections.abc import Mapping, Sequence


def table(dims: Sequence[int], rows: Mapping[str, Sequence[float | str]]) -> str:
    """One column for each dimension. A row may stop short."""
    lines = [["n", *map(str, dims)], ["---"] * (len(dims) + 1)]
    for name, row in rows.items():
        cells = [
            cell if isinstance(cell, str) else f"{cell:.3g}".replace("e+0", "e").replace("e+", "e") for cell in row
        ]
        lines.append([name, *cells, *[""] * (len(dims) - len(row))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
