"""The Inductor back end for real, on Inductor's CPU target, and its Triton code for a card."""

import json

import pytest
import torch
from support.compare import check_against_stock
from support.envs import Counted, LateBranch, linear_policy
from support.graphs import fused_rows
from support.launch import ROOT, finish, start

from torchrl_ext import SyncDataCollector, UsageError, make_env, train
from torchrl_ext.devices import CPU
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend
from torchrl_ext.training.preflight.selftest import Case, check_update

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:torchrl_ext")]


@pytest.fixture(autouse=True)
def bound(monkeypatch):
    """The kernels that Inductor has compiled and that were run."""
    kernels, bind = [], InductorBackend.bind
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "cpu")
    monkeypatch.setattr(InductorBackend, "bind", lambda *a: kernels.append(a[1]) or bind(*a))
    return kernels


@pytest.mark.parametrize("cls", [LateBranch, Counted])
def test_resets_new_outcomes_and_changes_between_batches_give_stocks_data(cls, bound):
    def between(collector, index):
        collector.env.limit = collector.env.limit + index % 2
        for weights in collector.policy.parameters():
            weights.detach().mul_(0.5)

    ours, _ = check_against_stock(lambda: (cls(), linear_policy()), "fused", between=between)
    assert bound and "Inductor" not in ours.plan.reason


def test_a_copy_of_state_has_the_value_from_before_the_state_changes(bound):
    def rows(compile):
        first, second = state = [torch.zeros(3), torch.ones(3)]

        def function():
            before = first.clone()
            first.copy_(second)
            second.add_(before).add_(1)
            return [before, first * 1, second.clone()]

        return fused_rows(lambda *_: function(), state, steps=8, compile=compile)

    loop, actual = rows(compile=True)
    assert bound and not loop.builder.notes
    torch.testing.assert_close(actual, rows(compile=False)[1])
    assert [row[0][0] for row in actual] == [0, 1, 2, 4, 7, 12, 20, 33]


def test_equal_values_have_no_variance(bound):
    def spreads(x):
        return [x.std(-1), *torch.var_mean(x, -1), torch.layer_norm(x, (7,))]

    _, rows = fused_rows(spreads, [x := torch.full((2, 7), 1234.567)])
    assert bound
    torch.testing.assert_close(rows[-1], spreads(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        Case("ppo", "lstm", False),
        Case("sac", "mlp", False),
        Case("td3", "mlp", False),
        Case("dqn", "cnn", True),
    ],
    ids=str,
)
def test_each_algorithms_update_equals_the_plain_one(case, bound):
    check_update(CPU, case, inductor=True)
    assert bound


def test_cartpole_is_solved(tmp_path, bound):
    summary = train(
        "ppo/cartpole",
        {"env.name": "torch:CartPole", "fuse": True, "device": "cpu", "run_dir": tmp_path},
    )
    assert summary["eval_return"] >= 475 and len(bound) >= 2
    assert summary["collector_reason"] == "the whole step runs as one graph"


SCRIPT = """
import json, torch, torch._inductor.config as config
from torch._dynamo.utils import counters
before = config.get_config_copy()
from support.graphs import fused_rows
from torchrl_ext.fusion.backends.inductor import backend
backend.SECONDS_BEFORE_NOTICE = 0
_, rows = fused_rows(lambda x: [(x * 12345).neg()], [torch.ones(3)])
print(json.dumps([rows[-1][0].tolist(), config.get_config_copy() == before, counters["inductor"]]))
"""


def test_processes_share_the_cache_on_disk_and_inductors_settings_stay(tmp_path):
    outputs = [finish(each) for each in [start(tmp_path, "-c", SCRIPT) for _ in range(2)]]
    outputs.append(finish(start(tmp_path, "-c", SCRIPT)))
    for output in outputs:
        values, same, counters = json.loads(output.splitlines()[-1])
        assert values == [-12345] * 3 and same and output.count("compiling with Inductor") == 1
    assert counters.get("fxgraph_cache_hit") == 1 and "fxgraph_cache_miss" not in counters


def test_launches_stay_few_and_every_kernel_compiles_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    output = finish(start(tmp_path, ROOT / "benchmarks/kernel_launches.py", "--json", "--compile"))
    limits = {"cartpole": 22, "pendulum": 22, "wide": 24, "ppo_update": 50, "sac_update": 115}
    counts = json.loads(output.splitlines()[-1])
    assert counts.keys() == limits.keys()
    assert all(5 < counts[name] <= limit for name, limit in limits.items()), counts


def test_rows_are_kept_without_index_copy_where_nothing_is_captured(monkeypatch):
    """On MPS with torch 2.11, it would run over the whole output at each step."""
    monkeypatch.setattr(InductorBackend, "compile", lambda _, graph, inputs: graph)
    monkeypatch.setattr("torchrl_ext.fusion.backends.inductor.backend._compiled", {})
    monkeypatch.setattr(torch.Tensor, "index_copy_", None)
    count = torch.zeros(3)
    loop, rows = fused_rows(lambda _: [count.add_(1) * 2], [count], steps=20)
    assert not loop.builder.notes and loop.builder._device_graphs
    assert [row[0][0] for row in rows] == list(range(2, 42, 2))


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHRL_EXT_INDUCTOR", "yes")
    with pytest.raises(UsageError, match="must be auto, on, off or cpu, not 'yes'"):
        SyncDataCollector(make_env("torch:CartPole"), frames_per_batch=4, fuse=True)
