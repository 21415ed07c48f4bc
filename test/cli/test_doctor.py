import sys
from types import ModuleType

import pytest
from support.launch import finish, start, torchrun

from torchrl_ext import upstream
from torchrl_ext.cli import main
from torchrl_ext.devices import CPU, traps
from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.errors import CompileError
from torchrl_ext.training.preflight import selftest

pytestmark = pytest.mark.slow


def test_the_cpu_passes_and_a_torchrl_without_its_extension_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl._torchrl", None)
    assert main(["doctor", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "cpu: compiled step against the plain one: ok" in output
    assert "cpu: PPO update against the CPU: ok" in output
    assert "C++ extension does not load" in output and "PrioritizedSampler" in output


def test_an_extension_that_loads_is_not_mentioned(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl._torchrl", ModuleType("_torchrl"))
    assert upstream.extension_problem() is None


def test_a_step_that_cannot_be_compiled_fails(monkeypatch):
    def load(sources):
        raise CompileError("g++ failed", "cpp")

    monkeypatch.setattr(compiler, "load", load)
    monkeypatch.setattr("torchrl_ext.fusion.builder._told_about_compiler", False)
    with pytest.raises(RuntimeError, match=r"g\+\+ failed"):
        selftest.check_step(CPU)


def test_a_step_with_other_data_fails(monkeypatch):
    def collector(device, fuse, make=selftest._collector):
        made = make(device, fuse)
        made.env.max_episode_steps += fuse
        return made

    monkeypatch.setattr(selftest, "_collector", collector)
    with pytest.raises(RuntimeError, match="of a batch differs"):
        selftest.check_step(CPU)


def test_torch_npu_without_cann_is_explained_although_torch_cannot_be_imported(tmp_path):
    """A stand-in package, which torch loads through its entry point as it does the real one."""
    (info := tmp_path / "torch_npu-2.13.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 2.13.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text(
        "raise ImportError('libhccl.so: cannot open shared object file')"
    )
    output = finish(start(tmp_path, "-m", "torchrl_ext", "doctor"), status=1)
    assert "CANN toolkit is not found" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("versions", "advice"),
    [
        ({"torch": "2.13.0+cpu", "torch-npu": "2.11.0"}, "needs the CPU build of torch 2.11"),
        ({"torch": "2.13.0+cpu"}, "CPU-only build"),
    ],
)
def test_known_traps(monkeypatch, versions, advice):
    monkeypatch.setattr(traps, "installed", versions.get)
    monkeypatch.setattr(traps.shutil, "which", lambda name: name)
    (found,) = traps.explain(None)
    assert advice in found


@pytest.mark.parametrize(
    ("variables", "forbids"),
    [
        ({"TASK_QUEUE_ENABLE": "2"}, True),
        ({"TASK_QUEUE_ENABLE": "1"}, False),
        ({"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}, False),
        ({"PYTORCH_NPU_ALLOC_CONF": "pin_memory_expandable_segments:True"}, True),
    ],
)
def test_settings_that_forbid_capture_on_ascend(monkeypatch, variables, forbids):
    monkeypatch.setattr(traps, "installed", {"torch": "2.13.0+cpu", "torch-npu": "2.13.0"}.get)
    monkeypatch.setattr(traps.os, "environ", variables)
    assert ["forbids graph capture" in each for each in traps.explain(None)] == [True] * forbids


def test_collectives_under_torchrun(tmp_path):
    output = finish(torchrun(tmp_path, "-m", "torchrl_ext", "doctor", "--device", "cpu"))
    assert output.count("collectives over gloo: ok") == 2
