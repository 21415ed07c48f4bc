import pytest
from support import npu

from torchrl_ext import resolve_device
from torchrl_ext.devices import CPU
from torchrl_ext.devices.resolve import available_devices


def pytest_generate_tests(metafunc):
    if "card" in metafunc.fixturenames:
        # The last card of each kind, because card 0 hides mistakes.
        real = {device.kind: str(device) for device in available_devices() if device != CPU}
        names = ["npu:1"] if metafunc.config.getoption("--simulated-npu") else list(real.values())
        chosen = metafunc.config.getoption("--card")
        metafunc.parametrize("card", [chosen] if chosen else names, indirect=True)


@pytest.fixture(autouse=True, scope="session")
def _installed(request, _isolated):
    if request.config.getoption("--simulated-npu"):
        npu.install()


@pytest.fixture(autouse=True)
def counts(request):
    if request.node.get_closest_marker("simulated") and npu.backend is None:
        pytest.skip("needs --simulated-npu")
    npu.counts.clear()
    return npu.counts


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch):
    """It would take minutes for all these tests on a real card. test_inductor.py turns it on."""
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "off")


@pytest.fixture
def card(request):
    return resolve_device(request.param)
