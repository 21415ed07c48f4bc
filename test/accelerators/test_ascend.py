"""What is particular to Ascend, on the simulated NPU."""

import gc
import sys
from types import ModuleType

import pytest
import torch
from hardware_suite import rates, usage
from support import npu_inductor
from support.compare import assert_same, collect
from support.envs import Steady
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.modules import LSTMCell

from torchrl_ext import SyncDataCollector, fuse, train
from torchrl_ext.devices import npu as npu_device
from torchrl_ext.fusion.backends.inductor import backend
from torchrl_ext.fusion.ir import dispatcher
from torchrl_ext.training.preflight import selftest

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.simulated,
    pytest.mark.filterwarnings("error:torchrl_ext"),
]
WHOLE = "the whole step runs as one graph"


class Recurrent(nn.Module):
    def __init__(self, cell_class):
        super().__init__()
        self.cell, self.head = cell_class(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x, self.cell(x))[0].tanh()).tanh()


@pytest.mark.parametrize("backward", [False, True])
def test_the_simulation_refuses_the_lstm_cell_in_a_capture(card, backward):
    cell, x = nn.LSTMCell(3, 4).to(card.torch), torch.ones(2, 3, device=card.torch)
    loss = cell(x)[0].sum()
    work = loss.backward if backward else lambda: cell(x)
    with card.activate(), pytest.raises(RuntimeError, match="npu_lstm_cell.* is an aclop"):
        card.capture(work, card.stream(), [])


def test_the_trainers_lstm_is_captured_whole(card, tmp_path, counts):
    settings = {"env.name": "torch:CartPole", "env.num_envs": 2, "rollout_steps": 4, "fuse": True}
    settings |= {"model": {"recurrent": "lstm", "recurrent_size": 4, "hidden": [4]}}
    settings |= {"algo": {"epochs": 1, "minibatches": 1}, "eval": {"episodes": 1, "max_steps": 1}}
    summary = train("ppo", {**settings, "total_frames": 16, "device": "npu:1", "run_dir": tmp_path})
    assert summary["collector_reason"] == WHOLE and counts["replays"]


@pytest.mark.parametrize("cell_class", [nn.LSTMCell, LSTMCell], ids=["torch", "torchrl"])
def test_a_users_lstm_policy_is_right_and_only_torchs_cell_cuts_its_graph(card, counts, cell_class):
    def run(cls, device, **options):
        def build():
            policy = TensorDictModule(Recurrent(cell_class), ["observation"], ["action"])
            return Steady(5, device), policy

        return collect(cls, build, 2, 6, device=device, **options)

    _, expected = run(Collector, "cpu")
    ours, actual = run(SyncDataCollector, card.torch, fuse=True)
    assert_same(actual[-1].to("cpu", non_blocking=False), expected[-1])
    assert counts["replays"] >= 6 and "failed" not in ours.plan.reason
    if cell_class is LSTMCell:
        assert ours.plan.reason == WHOLE
    else:
        assert "lstm_cell" in ours.plan.reason and "torchrl.modules" in ours.plan.reason


def descend(device, wrap):
    torch.manual_seed(0)
    network, x = Recurrent(nn.LSTMCell).to(device), torch.randn(4, 3).to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.5)

    @wrap
    def update(x):
        optimizer.zero_grad()
        (network(x) - 1).square().mean().backward()
        optimizer.step()

    for _ in range(8):
        update(x)
    return update, [weights.detach().cpu() for weights in network.parameters()]


def test_a_users_lstm_update_is_right_and_replayed_around_the_cell(card, counts):
    with card.activate():
        update, weights = descend(card.torch, fuse)
    torch.testing.assert_close(weights, descend("cpu", lambda update: update)[1])
    assert update.plan.path == "fused" and counts["replays"]
    assert "npu_lstm_cell_backward" in update.plan.reason and "failed" not in update.plan.reason


def test_a_gradient_that_tracing_loses_inside_the_cell_is_caught(card, monkeypatch):
    monkeypatch.setattr(dispatcher, "has_derivative", lambda *_: True)
    with card.activate(), pytest.warns(UserWarning, match="torchrl_ext"):
        update, weights = descend(card.torch, fuse)
    assert update.plan.path == "stock"
    torch.testing.assert_close(weights, descend("cpu", lambda update: update)[1])


def test_a_task_queue_that_forbids_capture_is_named_and_costs_no_data(card, monkeypatch, counts):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="capture failed .*TASK_QUEUE_ENABLE = 2"):
        selftest.check_step(card)  # Its message is `plan.reason`.
    actual = selftest._collect(selftest._collector(card, fuse=True))
    expected = selftest._collect(selftest._collector(selftest.CPU, fuse=False))
    assert_same(actual.to("cpu", non_blocking=False), expected)
    assert not counts["captures"]


@pytest.mark.parametrize("vendor", ["nvidia", "ascend"])
def test_only_ascends_triton_is_taken_for_it(card, monkeypatch, tmp_path, vendor):
    (tmp_path / vendor).mkdir()
    (tmp_path / vendor / "__init__.py").touch()
    for name in ("triton", "triton.backends", "torch_npu", "torch_npu._inductor"):
        module = ModuleType(name)
        module.__path__, module.__spec__ = [str(tmp_path)], npu_device.__spec__
        monkeypatch.setitem(sys.modules, name, module)
    missing = card.prepare_inductor()
    assert missing is None if vendor == "ascend" else "install triton-ascend" in missing


@pytest.fixture
def fx_graphs_as_inductor(monkeypatch, _without_inductor):
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "auto")
    npu_inductor.install(monkeypatch.setattr)
    monkeypatch.setattr(backend, "_compiled", {})
    monkeypatch.setattr(backend.InductorBackend, "compile", lambda _, graph, inputs: graph)


@pytest.mark.usefixtures("fx_graphs_as_inductor")
def test_doctor_checks_a_step_both_with_and_without_inductor(card, counts):
    selftest.check_step(card)
    assert counts["replays"] and not counts["compiled calls"]
    selftest.inductor_checks_of(card, [])["compiled step, with Inductor"]()
    assert counts["compiled calls"]


@pytest.mark.usefixtures("fx_graphs_as_inductor")
def test_each_rate_of_the_hardware_script_is_from_the_back_end_that_it_names(card, monkeypatch):
    def row():
        ours = rates.ppo_row(card, 2)["ours"]
        return {"ours": ours, "TorchRL": None, "JAX": None}

    for name, value in {"STEPS": 2, "EPOCHS": 1, "MINIBATCHES": 1}.items():
        monkeypatch.setattr(f"measuring.train_loop.{name}", value)
    monkeypatch.setattr(rates, "on_jax", lambda *_: None)
    # Each unfinished run keeps the device current until it is collected, in no fixed order.
    with card.activate():
        ran = rates.compare(card, True, row())["ran"]
        gc.collect()
    assert {name: list(each["programs"]) for name, each in ran.items()} == {
        "ours": ["inductor"],
        "ours, without Inductor": ["eager"],
    }


@pytest.mark.usefixtures("fx_graphs_as_inductor")
def test_a_row_of_the_hardware_script_fails_on_another_back_end(card):
    with pytest.raises(RuntimeError, match="should run on the inductor back end.*eager"):
        usage.prove(lambda: selftest.check_step(card), card, inductor=True)
