import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

STARTUP = Path(__file__).parent / "support" / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
# Inductor reads this when it is imported. Otherwise each process starts several more, to probe the
# CPU's vector units. Its CPU target is tested only in place of a GPU, so scalar code will do.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

pytest.register_assert_rewrite("support.twins")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    # It changes torch for good, so these tests then need a process of their own.
    parser.addoption("--simulated-npu", action="store_true", help="for test/accelerators")
    parser.addoption("--card", help="run test/accelerators on this one, as in cuda:0")
    parser.addoption("--extras", default="", help="run only the tests of these, as in newton,ray")
    parser.addoption("--arm", help="a compiler for Arm, whose kernels then run under qemu")
    parser.addoption("--search", type=float, help="minutes to spend on random programs")
    parser.addoption("--search-seed", type=int, default=0, help="the first seed of that search")
    parser.addoption("--soak", type=int, default=6, help="faults for test_soak.py")


def pytest_collection_modifyitems(config, items):
    """The tests of a heavy extra run only when it is named. Then its absence is a failure."""
    named = set(config.getoption("--extras").split(",")) - {""} or {None}
    needs = {item: getattr(item.get_closest_marker("extra"), "args", [None])[0] for item in items}
    config.hook.pytest_deselected(items=[item for item in items if needs[item] not in named])
    items[:] = [item for item in items if needs[item] in named]


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    """One thread, loopback only, and a kernel cache that starts empty and that workers share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "TORCHRL_EXT_CACHE", os.environ.get("TORCHRL_EXT_CACHE", str(shared / "cache"))
        )
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(name, os.path.join(os.environ["TORCHRL_EXT_CACHE"], name))
        patch.setenv("XDG_STATE_HOME", str(shared / "state"))  # For the key that signs runs.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        # A batched env raises torch's threads to this whenever it is freed, which changes rounding.
        patch.setattr("torchrl._THREAD_POOL_INIT", 1)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Also under nohup, runs hear of it.
        yield
        signal.signal(signal.SIGHUP, hangup)


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_curves(request, monkeypatch):
    """Drawing them takes five times as long as a toy run. Other processes still draw theirs."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr("torchrl_ext.training.writer.draw_curves", lambda *_: None)
