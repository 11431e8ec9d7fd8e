import os
import subprocess
import sys
import warnings

import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.runtime.compiler import Compiler

WALK = gw.kernels.GeodesicWalk()


@pytest.mark.parametrize(
    ("law", "kernel"), [(laws.tilted_cap, WALK), (laws.bingham, None), (laws.tilted_rotations, WALK)]
)
def test_compiled_runs_are_right(law, kernel):
    space, log_prob, statistic, truth = law(torch.float32)
    with warnings.catch_warnings(action="error"):  # it would warn if it ran eagerly
        draws = gw.sample(space, log_prob, kernel=kernel, compile=True, thin=1, seed=0)
    laws.assert_right(draws.mean(statistic), truth)


def test_a_function_that_cannot_be_traced():
    with pytest.warns(UserWarning, match="runs eagerly"):
        draws = gw.sample(
            gw.Sphere(3), lambda x: torch.tensor([50 * z for z in x[:, 2].tolist()]), compile=True, walkers=128, seed=0
        )
    laws.assert_right(draws.mean(lambda x: x[:, 2]), 0.98)


@pytest.mark.cpu
def test_with_no_compiler(tmp_path):
    code = "import torchgeowalk as gw; assert gw.sample(gw.Sphere(3), lambda x: x[:, 2], compile=True).converged"
    environment = {**os.environ, "CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert "runs eagerly" in result.stderr


def test_auto_decides_from_counts():
    compiler = Compiler("auto")
    compiler.expect(compiler.estimate(10**3, 10**4))
    assert not compiler.active
    compiler.expect(compiler.estimate(10**7, 10**4))
    assert compiler.active
