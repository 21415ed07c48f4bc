"""Where a test runs.

| Marker           | Real accelerators | CUDA stand-in | Simulated NPU |
|------------------|-------------------|---------------|---------------|
| none             | yes               | yes           |               |
| `also_simulated` | yes               | yes           | yes           |
| `stand_in`       |                   | yes           |               |
| `simulated`      |                   |               | yes           |

Only the simulated NPU delays copies and streams, lacks float64, and has Ascend's and MPS's faults.
"""

import pytest
from support import cuda, npu

from torchrl_ext import resolve_device
from torchrl_ext.devices import CPU
from torchrl_ext.devices.resolve import available_devices
from torchrl_ext.fusion.ir import dispatcher


def pytest_generate_tests(metafunc):
    if "card" in metafunc.fixturenames:
        # The last card of each kind, because card 0 hides mistakes.
        real = {device.kind: str(device) for device in available_devices() if device != CPU}
        names = ["npu:1"] if metafunc.config.getoption("--simulated-npu") else list(real.values())
        chosen = metafunc.config.getoption("--card")
        metafunc.parametrize("card", [chosen] if chosen else names, indirect=True)


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if item.config.getoption("--simulated-npu"):
        if not marks & {"simulated", "also_simulated"}:
            pytest.skip("the CUDA stand-in runs it")
    elif "simulated" in marks:
        pytest.skip("needs --simulated-npu")
    elif "stand_in" in marks and not cuda.ACTIVE:
        pytest.skip("needs the CUDA stand-in: make test-cuda")


def pytest_terminal_summary(terminalreporter):
    if cuda.ACTIVE:
        terminalreporter.write_line("No GPU was used: CUDA torch ran on a stand-in runtime.")


@pytest.fixture(autouse=True, scope="session")
def _installed(request, _isolated):
    if request.config.getoption("--simulated-npu"):
        npu.install()


@pytest.fixture(autouse=True)
def counts():
    """Launches, replays and so on, since its last `clear()`. None where nothing counts them."""
    if cuda.ACTIVE:
        from support.cuda.runtime import Counts

        return Counts()
    npu.counts.clear()
    return None if npu.backend is None else npu.counts


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch):
    """It would take minutes for all these tests. test_inductor.py turns it on."""
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "off")


@pytest.fixture
def hidden_gradient(card, monkeypatch):
    """Tracing loses the gradient of the simulated NPU's `lstm_cell`, and the trainer uses that."""
    monkeypatch.setattr(dispatcher, "has_derivative", lambda *_: True)
    monkeypatch.setattr(type(card), "uncapturable", {})
    monkeypatch.setattr(npu, "OLD_STYLE", set())


@pytest.fixture
def card(request):
    return resolve_device(request.param)
