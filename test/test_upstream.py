"""The private names of torch and TorchRL that the package uses."""

import pytest
import workloads
from support.compare import check_against_stock
from support.launch import finish, start
from support.troubles import SMALL
from torchrl.collectors import Collector

from torchrl_ext import upstream

pytestmark = pytest.mark.slow


def build():
    return workloads.cartpole(3), workloads.discrete_policy()


def test_every_name_is_still_there():
    collector = Collector(*build(), frames_per_batch=3, auto_register_policy_transforms=False)
    assert upstream.obstacle(collector) is None


def test_without_an_attribute_the_collector_is_stock_and_says_so(monkeypatch):
    monkeypatch.setattr(upstream, "COLLECTOR_ATTRIBUTES", ("_renamed",))
    with pytest.warns(UserWarning, match="stock path.*lacks Collector._renamed"):
        ours, _ = check_against_stock(build, "stock")
    ours.shutdown()
    assert "_renamed" in ours.plan.reason


def test_without_a_name_the_package_imports_and_trains(tmp_path):
    script = f"""
import torch.overrides, torchrl.collectors
class Renamed(type(torch.overrides)):
    # As after a renaming: others cannot get at the name, and torch's own calls still work.
    _pop_mode_temporarily = property()
torch.overrides.__class__ = Renamed
from torchrl_ext import train
settings = {{**{SMALL}, "env.name": "torch:CartPole", "total_frames": 80, "fuse": True}}
print(train("ppo", settings)["collector_path"])
"""
    output = finish(start(tmp_path, "-c", script))
    assert output.endswith("stock\n") and "the update runs unfused" in output


def test_without_torchscript_the_collector_still_fuses(tmp_path):
    script = """
import torch, torchrl.collectors
for name in ("ScriptModule", "ScriptFunction", "_jit_debug_module_iterators"):
    vars(torch._C).pop(name, None)
from torchrl_ext import SyncDataCollector, make_env
collector = SyncDataCollector(make_env("torch:CartPole", 2), frames_per_batch=20, fuse=True)
next(iter(collector))
print(collector.plan.path)
"""
    assert finish(start(tmp_path, "-c", script)).endswith("fused\n")
