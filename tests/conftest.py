import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="torch's default device during the tests, such as cuda")


@pytest.fixture(autouse=True, scope="session")
def default_device(request):
    if (device := request.config.getoption("--device")) != "cpu":
        torch.set_default_device(device)
