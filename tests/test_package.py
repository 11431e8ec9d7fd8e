"""The package as a whole: its layers, its import, and every example in its docstrings and manual."""

import ast
import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchgeowalk

ROOT = Path(__file__).parent.parent
MODULES = [module.name for module in pkgutil.walk_packages(torchgeowalk.__path__, "torchgeowalk.")]
#: A module imports only from its own layer and those before it.
LAYERS = [
    {"_compat", "_geoopt", "checks", "functions", "numerics", "randomness"},
    {"runtime"},
    {"manifolds", "verdict"},
    {"regions"},
    {"target", "views"},
    {"kernels", "schedules"},
    {"smc", "options", "identity"},
    {"gradients"},
    {"calls"},
    {"minimize"},
    {"sampling"},
    {"distributions"},
    {"volume", "optim", "theory", "testing", "plot"},
]


@pytest.mark.parametrize("name", MODULES)
def test_imports_point_one_way(name):
    def layer(module):
        return next(index for index, members in enumerate(LAYERS) if module.split(".")[1] in members)

    for node in ast.walk(ast.parse(Path(importlib.util.find_spec(name).origin).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchgeowalk"):
            assert all(layer(f"{node.module}.{alias.name}") <= layer(name) for alias in node.names), node.module


def test_the_import_is_quiet():
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", "import torchgeowalk"], capture_output=True, check=True
    )
    assert not result.stdout and not result.stderr


class OnAnyDevice(doctest.OutputChecker):
    def check_output(self, want, got, flags):
        return super().check_output(want, re.sub(r",\s+device='[^']*'", "", got), flags)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    runner = doctest.DocTestRunner(OnAnyDevice())
    for example in doctest.DocTestFinder().find(importlib.import_module(name)):
        assert not runner.run(example).failed


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
