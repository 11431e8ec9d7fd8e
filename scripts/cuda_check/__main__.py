"""Run the tests, the examples and short benchmarks on a CUDA card within a time limit, and write one report.

It needs torch and no network. Missing packages come from a folder of wheels, which --fetch fills on another machine.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from cuda_check import jobs, wheels
from cuda_check.jobs import Job
from cuda_check.report import Report

ROOT = Path(__file__).resolve().parents[2]
#: The share of the time after which the tests and examples stop. The benchmarks then have the card to themselves.
TESTING = 0.62
#: Seconds that a job gets if there is time: enough for a few cold compiles.
LEAST = 90
#: Seconds kept for writing the report and clearing up.
CLOSING = 5
#: The tests that say most about a device go first, then the examples, then the other tests.
FIRST = ["test_graphs.py", "test_devices.py", "test_compiling.py", "test_capture.py", "test_known_laws.py"]
#: These run no test on the device, or are run here by themselves.
LEFT_OUT = ["test_examples.py", "test_reproduction.py", "test_check_cuda.py"]
#: Arguments that keep an example offline.
OFFLINE = {"language_model.py": ["--model", "random"]}
#: A topic and its rows, most wanted first.
BENCHMARKS = [
    ("walk", "S^9, 65536 walkers"),
    ("sampling", "Bingham on S^49"),
    ("volume", "ordered cone, d = 20"),
    ("optimizers", "Langevin time, plain step"),
    ("minimising", "Thomson 100"),
    ("walk", "SO(10)"),
    ("volume", "a batch of problems"),
    ("optimizers", "Langevin time, frames step"),
    ("sampling", "matrix Fisher"),
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-cuda", description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels; those that are installed already are ignored")
    parser.add_argument(
        "--fetch",
        nargs="*",
        metavar="PACKAGE",
        help="only fill --wheels, for x86-64 Linux: with these packages alone, or with all that the check uses",
    )
    parser.add_argument("--python-version", default="3.12", help="of the machine that --fetch is for (default 3.12)")
    parser.add_argument("--report", type=Path, default=Path("runs/cuda.md"), help="default runs/cuda.md")
    parser.add_argument("--seconds", type=float, default=530, help="the limit for everything (default 530)")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that share the card")
    parser.add_argument("--only", default="", help="run only the files and benchmarks whose names contain this")
    parser.add_argument("--standin", type=Path, help="a module that makes a CPU build of torch show a cuda device")
    arguments = parser.parse_args()
    if arguments.fetch is not None and not arguments.wheels:
        parser.error("--fetch needs --wheels, the folder to fill")
    if arguments.fetch is None and arguments.wheels and not arguments.wheels.is_dir():
        parser.error(f"--wheels {arguments.wheels} is no folder; fill it first with --fetch")
    if arguments.jobs < 1 or arguments.seconds <= 0:
        parser.error("--jobs and --seconds must be positive")
    return arguments


def plan(arguments: argparse.Namespace, scratch: Path) -> Report:
    def job(name: str, *command: str | Path) -> Job:
        python = [sys.executable, ROOT / "tests" / "devices.py", "cpu"]
        return Job(name, [str(part) for part in (*python, *command)], Path(tempfile.mkdtemp(dir=scratch), "job"))

    def wanted(candidates: list[Job]) -> list[Job]:
        return [candidate for candidate in candidates if arguments.only in candidate.name]

    files = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if path.name not in LEFT_OUT)
    files.sort(key=lambda path: FIRST.index(path.name) if path.name in FIRST else len(FIRST))
    pytest = [
        "-m",
        "pytest",
        "--device",
        "cuda",
        "--in-turns",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-p",
        "cuda_check.recorder",
    ]
    tests = [job(str(path.relative_to(ROOT)), *pytest, path) for path in files]
    examples = [
        job(f"examples/{path.name}", path, "--device", "cuda", *OFFLINE.get(path.name, []))
        for path in sorted((ROOT / "examples").glob("*.py"))
    ]
    options = ["--device", "cuda", *(["--quick"] if arguments.standin else [])]
    benchmarks = [
        job(f"benchmark {topic}, {rows}", "-m", "benchmarks", topic, "--only", rows, *options)
        for topic, rows in BENCHMARKS
    ]
    machine = job("versions and card", "-m", "cuda_check.machine")
    return Report(arguments.report, machine, wanted(tests), wanted(examples), wanted(benchmarks))


def check(arguments: argparse.Namespace, report: Report, site: Path, start: float) -> None:
    path = [str(ROOT), str(ROOT / "scripts"), *os.environ.get("PYTHONPATH", "").split(os.pathsep), str(site)]
    alone = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(part) for part in path if part)}
    alone |= {"PYTHONUNBUFFERED": "1", "MPLBACKEND": "Agg", "HF_HUB_OFFLINE": "1"}
    if arguments.standin:
        alone["CUDA_STANDIN"] = str(arguments.standin.resolve())
        report.notes.append("**The device is a stand-in, not a GPU. No graph is captured, and no timing counts.**")
    if arguments.wheels:
        report.notes.append(f"Taken from wheels: {', '.join(wheels.unpack(arguments.wheels, site)) or 'nothing'}.")
    report.write()
    end = start + arguments.seconds - CLOSING
    jobs.run([report.machine], 1, min(end, time.monotonic() + LEAST), LEAST, alone, report.write)
    if report.machine.status != "passed":
        report.notes.append(f"Nothing could be run: {report.machine.output.strip().rpartition(os.linesep)[2]}")
        return
    together = alone | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    first = [job for job in report.tests if Path(job.name).name in FIRST]
    queue = [*first, *report.examples, *report.tests[len(first) :]]
    halfway = start + TESTING * arguments.seconds if report.benchmarks else end
    jobs.run(queue, arguments.jobs, halfway, LEAST, together, report.write)
    jobs.run(report.benchmarks, 1, end, LEAST, alone, report.write)


def main() -> int:
    start, arguments = time.monotonic(), parse()
    if arguments.fetch is not None:
        wheels.fetch(arguments.wheels, arguments.fetch, arguments.python_version)
        return 0
    arguments.standin = arguments.standin or (Path(path) if (path := os.environ.get("CUDA_STANDIN")) else None)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        report, finished = plan(arguments, Path(scratch)), False
        try:
            check(arguments, report, Path(scratch, "site"), start)
            finished = True
        except (Exception, KeyboardInterrupt):
            report.notes.append(f"**The check itself was cut short.**\n\n```\n{traceback.format_exc()}```")
        report.notes.append(f"It took {time.monotonic() - start:.0f} of {arguments.seconds:g} seconds.")
        report.write()
        print(f"{report.summary}\n\nThe report is {arguments.report}")
        return 0 if finished and not report.failed else 1


if __name__ == "__main__":
    sys.exit(main())
