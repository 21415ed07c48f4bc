"""A path that costs more than it saves is mended or left. All of this goes by counts."""

import pytest
import torch
from support.compare import check_against_stock
from support.envs import Drift, Ticking, actor, drift, linear_policy
from torch import nn

from torchrl_ext.fusion import ledger
from torchrl_ext.fusion.backends.cpp import matmul

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


def test_sizes_that_hardly_ever_repeat_are_left_to_python():
    def push(env, action):
        for _ in range(2):
            index = (torch.rand(len(action)) < 0.5).nonzero().flatten()
            env.state = env.state.index_put((index,), torch.rand(len(index), 3))

    ours, _ = check_against_stock(
        lambda: (drift(999, push=push), None), "split", 1, 200, fuse="auto"
    )
    assert "test_costs.py:" in ours.plan.reason and "costs more than it saves" in ours.plan.reason


@pytest.mark.parametrize("fuse", ["auto", True])
def test_traces_beyond_the_allowance_wait_in_a_run_with_no_end(fuse, monkeypatch):
    monkeypatch.setattr(ledger, "ALLOWANCE", 80_000)
    plans = []

    def between(collector, index):
        plans.append(getattr(collector, "plan", None))

    check_against_stock(lambda: (drift(), linear_policy()), "fused", 20, 50, between, fuse)
    first = plans[20]
    assert (first.path == "stock") == ("waits for step" in first.reason) == (fuse == "auto")


def test_objects_that_take_longer_to_watch_than_the_step_to_run(monkeypatch):
    monkeypatch.setattr(ledger, "ALLOWANCE", 1e8)  # So that its first traces do not wait.

    class Looks(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.table[0]

    def build():
        network = Looks(3, 3)
        network.table = [0.5] * 40_000
        return Ticking(), actor(network)

    ours, _ = check_against_stock(build, "stock", 20, 32, fuse="auto")
    assert "watching its Python objects costs more" in ours.plan.reason


@pytest.mark.parametrize(("steps", "packed"), [(1, False), (32, True)])
def test_wide_weights_are_packed_only_for_batches_that_repay_it(steps, packed, monkeypatch):
    def spy(call, matrix, *sizes):
        result = pack(call, matrix, *sizes)
        shapes.append(matrix.size)
        return result

    def build():
        return Drift(8), actor(
            nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 3))
        )

    shapes, pack = [], matmul._pack
    monkeypatch.setattr(matmul, "_pack", spy)
    check_against_stock(build, "fused", 4, steps)
    assert ((256, 256) in shapes) == packed


WRITES = {
    "index": lambda table, i, x: table.index_put_((i, i % 3), x[:, 0], accumulate=True),
    "mask": lambda table, i, x: table[:8].index_put_((table[:8, 0] > 0,), x[0]),
    "index_add": lambda table, i, x: table.index_add_(0, i, x),
    "scatter": lambda table, i, x: table.scatter_add_(0, i[:, None], x),
    "put": lambda table, i, x: table.put_(i, x[:, 0], accumulate=True),
    "slice": lambda table, i, x: table[1:6].add_(x),
}


def test_a_large_table_has_no_backup_and_a_step_that_wrote_it_is_still_taken_back():
    def push(env, action):
        env.clock += 1
        for write in WRITES.values():
            write(env.table, env.age, action)
        env.state = 0.01 * env.table[:5] + (1 if env.clock == 17 else 0)

    def build():
        env = drift(push=push)
        env.table, env.clock = torch.zeros(1 << 18, 3), torch.zeros(())
        return env, linear_policy()

    ours, stock = check_against_stock(build, "fused", 2)
    torch.testing.assert_close(ours.env.table, stock.env.table, rtol=1e-4, atol=1e-4)
    assert max(ours._planner._loop.builder._program._plan.sizes.values()) < 1 << 16
