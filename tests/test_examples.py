import re
import subprocess
from pathlib import Path

import devices
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLES = Path(__file__).parent.parent / "examples"
SHORT = {
    "bayesian_pca.py": ["--ranks", "1"],
    "directions.py": ["--steps", "10"],
    "language_model.py": ["--model", "random", "--steps", "30"],
    "molecules.py": ["--molecules", "3"],
    "pose_uncertainty.py": ["--steps", "20"],
    "rotated_tree.py": ["--fits", "160"],
}


def run(name, folder, request):
    command = devices.python(EXAMPLES / name, "--device", request.config.getoption("--device"), default_device=False)
    result = subprocess.run(command + SHORT.get(name, []), cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0 and "ConvergenceWarning" not in result.stderr, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"ica.py"}))
def test_it_runs_and_saves_what_it_says(name, tmp_path, request):
    output = run(name, tmp_path, request)
    assert output and all(any(tmp_path.rglob(Path(picture).name)) for picture in re.findall(r"\S+\.png", output))


def test_the_demo(tmp_path, request):
    output = run("ica.py", tmp_path, request)
    assert float(re.search(r"([\d.]+) after", output)[1]) > 0.99
    log = EventAccumulator(str(tmp_path / re.search(r"tensorboard --logdir (\S+)", output)[1])).Reload()
    assert {"temperature", "objective/best"} <= set(log.Tags()["scalars"])
