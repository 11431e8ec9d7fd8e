"""The progress bar."""

from tqdm import tqdm

from torchgeowalk.runtime.report import Report


class ProgressBar:
    """By default it appears after a second, and only on a terminal; ``True`` shows it anywhere, at once."""

    def __init__(self, name: str, progress: bool | None, total: int | None) -> None:
        disable = None if progress is None else not progress
        self.bar = tqdm(
            desc=name, total=total, unit=" evals", unit_scale=True, disable=disable, delay=0 if progress else 1
        )

    def __call__(self, report: Report) -> None:
        # tqdm says whether it drew, so the device is read only as often as the bar is.
        if self.bar.update(report.evaluations - self.bar.n):
            best = "" if report.best is None else f", best {float(report.best.min()):.7g}"
            self.bar.set_postfix_str(report.phase + best)

    def close(self) -> None:
        self.bar.close()
