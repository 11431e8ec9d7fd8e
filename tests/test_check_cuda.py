"""scripts/check-cuda keeps to its time, and reports whatever happens. None of this needs a card."""

import os
import subprocess
import sys
import time
import zipfile

import devices
import pytest
import torch

from cuda_check import jobs, wheels
from cuda_check.jobs import Job
from cuda_check.report import Report

pytestmark = pytest.mark.cpu

SUITE = """
import os, signal
def test_good(): assert True
def test_bad(): assert 1 + 1 == 3
def test_fatal(): os.kill(os.getpid(), signal.SIGKILL)
def test_late(): assert True
"""


def test_every_ending_is_reported(tmp_path, monkeypatch):
    def job(name, *arguments):
        return Job(name, [sys.executable, *map(str, arguments)], tmp_path / name)

    (tmp_path / "test_suite.py").write_text(SUITE)
    suite = job("suite", "-m", "pytest", "-p", "cuda_check.recorder", tmp_path / "test_suite.py")
    good, hung, late = job("good", "-c", "print('42 ESS/s')"), job("hung", "-c", "while True: pass"), job("late", "-V")
    report = Report(tmp_path / "report.md", good, [suite], [hung], [late])
    environment = {**os.environ, "PYTHONPATH": str(devices.ROOT / "scripts"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    jobs.run([good, suite], 2, time.monotonic() + 100, 100, environment, report.write)
    monkeypatch.setattr(jobs, "STARTUP", 0.5)
    jobs.run([hung, late], 1, time.monotonic() + 1, 1, environment, report.write)
    assert [each.status for each in (good, suite, hung, late)] == [
        "passed",
        "crashed (signal 9)",
        "stopped",
        "not reached",
    ]
    assert report.totals == {"passed": 1, "failed": 1, "stopped": 1, "not reached": 1} and report.failed
    text = report.path.read_text()
    assert "42 ESS/s" in text and "1 + 1 == 3" in text and "test_fatal`: stopped" in text


def test_wheels_never_replace_what_is_installed(tmp_path):
    for name in ("torch", "pytest", "absent_package"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    assert wheels.unpack(tmp_path, tmp_path / "site") == ["absent_package 1.0"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["absent_package"]


def test_with_no_card_the_report_says_so(tmp_path):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "CUDA_STANDIN": ""}
    command = [devices.ROOT / "scripts" / "check-cuda", "--report", tmp_path / "report.md"]
    assert subprocess.run(command, env=environment).returncode == 1
    text = (tmp_path / "report.md").read_text()
    assert "Nothing could be run: torch sees no CUDA device." in text and torch.__version__ in text
