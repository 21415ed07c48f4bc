"""The Inductor back end on accelerators."""

import pytest
import torch
from support import cuda
from support.compare import assert_same, collect
from support.envs import LateBranch, Steady, linear_policy
from support.runs import learnt
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.modules import MLP

from torchrl_ext import SyncDataCollector, fuse, make_env, train
from torchrl_ext.fusion.backends.inductor import backend, choice

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]
WHOLE = "the whole step runs as one graph"


@pytest.fixture(autouse=True)
def _with_inductor(monkeypatch, _without_inductor):
    monkeypatch.delenv("TORCHRL_EXT_INDUCTOR")
    monkeypatch.setenv("CUDA_STAND_IN_VALUES", "torch")  # Those who want Triton's ask for it.
    monkeypatch.setattr(backend, "_compiled", {})


@pytest.fixture
def interpreted(monkeypatch):
    """On the stand-in, the kernels that Triton's interpreter has run from now on."""
    if not cuda.ACTIVE:
        return None
    from support.cuda import interpreter

    monkeypatch.delenv("CUDA_STAND_IN_VALUES")
    interpreter.interpreted.clear()
    return interpreter.interpreted


@pytest.fixture
def compiler(monkeypatch):
    """Replaces Inductor by a function from an FX graph to what runs it. Returns the graphs."""

    def replace(function):
        def compile(self, graph, inputs):
            graphs.append(graph)
            return function(graph)

        monkeypatch.setattr(backend.InductorBackend, "compile", compile)
        return graphs

    graphs = []
    return replace


def against_stock(cls, card, between=None, batches=3, steps=16, **options):
    def run(collector, device, **options):
        def build():
            return cls(5, device), linear_policy()

        return collect(collector, build, batches, steps, between, device=device, **options)

    _, expected = run(Collector, "cpu")
    ours, actual = run(SyncDataCollector, card.torch, **{"fuse": True, **options})
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine.to("cpu", non_blocking=False), theirs)
    return ours


def test_resets_a_late_branch_and_changes_between_batches_give_stocks_data(
    card, counts, interpreted
):
    def between(collector, index):
        collector.env.table = collector.env.table * 2
        for weights in collector.policy.parameters():
            weights.detach().mul_(0.5)

    assert against_stock(LateBranch, card, between).plan.reason == WHOLE
    assert counts is None or (interpreted and counts["replays"])


def test_a_policy_beside_a_simulator_is_compiled_and_captured(card, counts):
    def build():
        policy = TensorDictModule(MLP(3, 1, num_cells=[8]), ["observation"], ["action"])
        return make_env("Pendulum-v1", 3, seed=0), policy

    options = {"policy_device": card, "env_device": "cpu", "storing_device": "cpu", "fuse": True}
    _, expected = collect(Collector, build, 2, 8, device="cpu")
    ours, actual = collect(SyncDataCollector, build, 2, 8, **options)
    assert_same(actual[-1], expected[-1], 1e-3)
    assert "Inductor" not in ours.plan.reason
    assert backend._compiled and (counts is None or counts["replays"] >= 10)


def fail(*_):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (fail, "compiling failed (RuntimeError: no such kernel)"),
        (lambda graph: fail, "cannot be launched (RuntimeError('no such kernel'))"),
        (lambda graph: lambda *tensors: [each.fill_(1) for each in tensors[-3:]], "disagrees"),
    ],
)
def test_code_that_fails_costs_no_data_and_is_not_tried_again(card, compiler, fault, reason):
    graphs = compiler(fault)
    ours = against_stock(Steady, card)
    assert "without Inductor" in ours.plan.reason and reason in ours.plan.reason
    assert ours.plan.path == "fused" and len(graphs) <= 2


def test_without_triton_torchs_kernels_run_and_the_reason_says_so(card, compiler, monkeypatch):
    graphs = compiler(fail)
    monkeypatch.setattr(type(card), "prepare_inductor", lambda self: "Triton is not installed")
    assert against_stock(Steady, card, batches=1).plan.reason.endswith("Triton is not installed")
    assert not graphs


@pytest.mark.parametrize(("steps", "compiled"), [(9_990, False), (10_000, True)])
def test_auto_compiles_only_a_run_that_repays_it(card, compiler, monkeypatch, steps, compiled):
    for name in ("STEPS_WITH_CAPTURE", "STEPS_WITHOUT_CAPTURE"):
        monkeypatch.setattr(choice, name, 10_000)
    graphs = compiler(lambda graph: graph)
    ours = against_stock(Steady, card, batches=1, steps=10, fuse="auto", total_frames=5 * steps)
    assert ours.plan.compiled and bool(graphs) == compiled


def many_ops(x):
    return sum((x * i).sin() for i in range(8))


def test_a_function_is_compiled_once_it_has_been_called_often(card, compiler, monkeypatch):
    for name in ("STEPS_WITH_CAPTURE", "STEPS_WITHOUT_CAPTURE"):
        monkeypatch.setattr(choice, name, 100)
    graphs, x = compiler(lambda graph: graph), torch.rand(8, device=card.torch)
    function = fuse(many_ops)
    first = [function(x) for _ in range(15)]
    assert function.plan.compiled and not graphs
    later = [function(x) for _ in range(60)]
    assert graphs and torch.allclose(torch.stack(first + later), first[0])


def wrong_for_large_values(graph):
    def run(*tensors):
        floats = [each for each in tensors if each.is_floating_point()]
        error = torch.stack([each.max() for each in floats[:1]]).gt(50).sum()
        graph(*tensors)
        for each in floats[1:]:
            each.add_(error)

    return run


def test_an_audit_finds_code_that_is_wrong_only_for_later_values(card, compiler, monkeypatch):
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "on")
    compiler(wrong_for_large_values)
    x = torch.rand(8, device=card.torch)
    function = fuse(many_ops)
    for _ in range(8):
        function(x)
    with pytest.warns(UserWarning, match="generated code disagrees with Python"):
        results = [function(x + 100) for _ in range(40)]
    torch.testing.assert_close(results[-1], many_ops(x + 100))
    assert not function.plan.compiled


SMALL = {
    **{"env.name": "torch:Pendulum", "env.num_envs": 4, "rollout_steps": 8, "model.hidden": [8]},
    **{"algo.epochs": 2, "algo.minibatches": 2, "algo.lr_schedule": "constant", "fuse": True},
    **{"eval.episodes": 1, "eval.max_steps": 2},
}


def test_a_bfloat16_run_resumes_where_it_was(card, tmp_path):
    def weights(name, *totals):
        for total in totals:
            more = {"total_frames": total, "run_dir": tmp_path / name, "precision": "bfloat16"}
            summary = train("ppo", {**SMALL, **more, "device": str(card)})
        assert summary["collector_reason"] == WHOLE and backend._compiled
        return learnt(tmp_path / name)

    torch.testing.assert_close(
        weights("parts", 64, 128), weights("whole", 128), atol=1e-4, rtol=1e-2
    )
