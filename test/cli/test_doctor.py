import pytest
from support.launch import finish, start, torchrun

from torchrl_ext.cli import main
from torchrl_ext.devices import traps

pytestmark = pytest.mark.slow


def test_the_cpu_passes(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "cpu: PPO update against the CPU: ok" in capsys.readouterr().out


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


def test_collectives_under_torchrun(tmp_path):
    output = finish(torchrun(tmp_path, "-m", "torchrl_ext", "doctor", "--device", "cpu"))
    assert output.count("collectives over gloo: ok") == 2
