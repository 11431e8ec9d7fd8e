"""A pytest plugin that writes down each event at once, so that a run that is killed loses nothing."""

import json
from typing import Any

#: In the working directory that pytest starts in.
EVENTS = "events.jsonl"


class Recorder:
    def __init__(self, path: Any) -> None:
        self.path = path

    def write(self, test: str, outcome: str, detail: str = "") -> None:
        with open(self.path, "a") as file:
            print(json.dumps([test, outcome, detail]), file=file)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.write(report.nodeid, report.outcome, report.longreprtext)

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self.write(item.nodeid, "not reached")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(nodeid, "stopped")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.write(report.nodeid, report.outcome, report.longreprtext if report.failed else "")


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(Recorder(config.invocation_params.dir / EVENTS))
