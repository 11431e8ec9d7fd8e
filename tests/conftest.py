import collections
import inspect

import devices
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="torch's default device during the tests, such as cuda")
    parser.addoption("--cases", type=int, help="run only so many cases of each parametrized test")
    parser.addoption("--in-turns", action="store_true", help="run each test's first case before any second case")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs --device cuda, on a card or a stand-in")
    config.addinivalue_line("markers", "card: needs --device cuda on a real card")
    config.addinivalue_line("markers", "no_standin: uses sparse tensors or streams, which a stand-in lacks")
    config.addinivalue_line("markers", "cpu: concerns the CPU alone, so it is skipped with any other --device")
    device = config.getoption("--device")
    devices.use(device)  # before collection, since test modules make tensors as they are imported
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device {device}: torch {torch.__version__} sees no CUDA device.")


@pytest.fixture(autouse=True)
def approx_reads_devices(monkeypatch):
    """``pytest.approx`` reads a tensor through NumPy, which refuses one on a device, and it has no public hook."""
    if torch.get_default_device().type != "cpu":
        module = inspect.getmodule(pytest.approx)
        read = module._as_numpy_array
        monkeypatch.setattr(module, "_as_numpy_array", lambda x: devices.host(x) if torch.is_tensor(x) else read(x))


def pytest_report_header(config):
    return f"device: {config.getoption('--device')}" + (" (a stand-in, not a GPU)" if devices.is_standin() else "")


def pytest_collection_modifyitems(config, items):
    seen, turn = collections.Counter(), {}
    for item in items:
        function = item.nodeid.partition("[")[0]
        turn[item] = seen[function]
        seen[function] += 1
    if most := config.getoption("--cases"):
        config.hook.pytest_deselected(items=[item for item in items if turn[item] >= most])
        items[:] = [item for item in items if turn[item] < most]
    if config.getoption("--in-turns"):
        items.sort(key=lambda item: (item.path, turn[item]))


def pytest_runtest_setup(item):
    kind = torch.device(item.config.getoption("--device")).type
    if item.get_closest_marker("cpu") and kind != "cpu":
        pytest.skip("concerns the CPU alone")
    if item.get_closest_marker("cuda") and kind != "cuda":
        pytest.skip("needs --device cuda")
    if item.get_closest_marker("no_standin") and kind == "cuda" and devices.is_standin():
        pytest.skip("uses what a stand-in lacks")
    if item.get_closest_marker("card") and (kind != "cuda" or devices.is_standin()):
        pytest.skip("needs --device cuda on a real card")
