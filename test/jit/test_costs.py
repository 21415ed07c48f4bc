"""What a function may cost beside the plain one. All of this goes by counts."""

import platform
import subprocess
import sys
import types

import pytest
import torch
from support.twins import Learner, batches, compare

from torchrl_ext import fuse
from torchrl_ext.fusion.trace.buffers import Buffers


def test_a_function_smaller_than_a_replay_is_left_to_python():
    def script(wrap):
        return list(map(wrap(lambda x: x + 1), batches(400)))

    compare(script, "a replay costs more than the plain call")


def test_map_still_fuses_a_function_whose_single_calls_are_left():
    add = fuse(lambda x: (x + 1) * 2 - x)
    with pytest.warns(UserWarning, match="costs more"):
        list(map(add, batches(400)))
    rows = torch.randn(64, 3)
    for _ in range(2):
        torch.testing.assert_close(torch.stack(add.map(rows)), rows + 2)
    assert add.plan.path == "fused"


def test_many_small_arguments_are_left_to_python():
    def script(wrap):
        mean = wrap(lambda rows: torch.stack([row[0] for row in rows]).mean())
        return [mean([(x, 1, 0.5) for x in batches(128)]) for _ in range(120)]

    compare(script, "moving its arguments costs more")


def test_a_shape_that_keeps_changing_is_traced_only_a_few_times(looks):
    def script(wrap):
        learner, agent = Learner(), types.SimpleNamespace()
        update = wrap(lambda index: learner.update(agent.data[index]))
        for i in range(120):
            if i % 20 == 0:
                agent.data = torch.randn(9 + i, 3)
            update(torch.randint(9, (4,)))
        return learner.state()

    compare(script, "the shape of", and_split=False)
    assert looks.count("trace") == 3


def test_many_branches_are_traced_only_within_the_allowance(looks, uncompiled):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x):
            for row in range(7):
                x = x * 2 if x[row, 0] > 0 else x
            return learner.update(x)

        return list(map(update, batches(80, 7))), learner.state()

    compare(script, "costs more than it has saved")
    assert looks.count("trace") < 20


@pytest.mark.parametrize("length", [100, 400])
def test_a_trace_beyond_the_allowance_is_cut_short_and_made_once_it_is_paid_for(
    length, monkeypatch, uncompiled
):
    monkeypatch.setattr("torchrl_ext.fusion.ledger.ALLOWANCE", 30_000)
    total = torch.zeros(())

    @fuse
    def count():
        for _ in range(length):
            total.add_(1)

    with pytest.warns(UserWarning, match="costs more than it has saved"):
        count()
    assert total == length and count.plan.path == "stock"
    monkeypatch.setattr("torchrl_ext.fusion.ledger.INVESTMENT", 1000)
    count.repeat(500)
    assert total == 501 * length and count.plan.path == "fused"


def test_compiling_waits_for_savings(monkeypatch):
    monkeypatch.setattr("torchrl_ext.fusion.ledger.ALLOWANCE", 400_000)
    learner, (x,) = Learner(), batches(1)
    update = fuse(lambda x: learner.update(x * sum(abs(each) for each in range(-500, 500)) / 1e5))
    compiled = [(update(x), update.plan)[1] for _ in range(3000)]
    assert {plan.path for plan in compiled} == {"fused"}
    assert not compiled[10].compiled and compiled[-1].compiled


def equal_rate(learner):
    learner.optimizer.param_groups[0]["lr"] = float("0.001")


def equal_tuple(learner):
    learner.optimizer.param_groups[0]["betas"] = tuple(map(float, ["0.9", "0.999"]))


def equal_list(learner):
    learner.gains = [float("1.5"), 2]


def new_tensor(learner):
    learner.shift = torch.randn(3)


def unread_object(learner):
    learner.journal = {"last": torch.randn(3)}


@pytest.mark.parametrize("change", [equal_rate, equal_tuple, equal_list, new_tensor, unread_object])
def test_what_makes_no_difference_sets_off_no_walk(change, looks):
    def script(wrap):
        learner = Learner()
        new_tensor(learner), equal_list(learner), unread_object(learner)
        update = wrap(lambda x: learner.update(x * learner.gains[0] + learner.shift))
        for i, x in enumerate(batches(20)):
            if i == 6:
                looks.clear()
            change(learner)
            update(x)
        return learner.state()

    compare(script)
    assert not looks


def test_an_equal_list_is_watched_in_the_place_of_the_old_one():
    def script(wrap):
        own, results = types.SimpleNamespace(gains=[1.5]), []
        scale = wrap(lambda x: x * own.gains[0])
        for i, x in enumerate(batches(12)):
            own.gains = list(own.gains)
            results.append(scale(x))
            own.gains[0] += i == 8
        return results

    compare(script)


def test_large_written_state_is_refused_before_it_is_copied(monkeypatch, looks):
    monkeypatch.setattr("torchrl_ext.jit.audit.MAX_WRITTEN_BYTES", 1000)

    def script(wrap):
        table = torch.zeros(100, 3)
        return list(map(wrap(lambda x: table[:5].add_(x).sum()), batches(3)))

    compare(script, "ten times that memory")
    assert not looks


def test_a_trace_keeps_no_more_temporaries_than_the_plain_call(monkeypatch, uncompiled):
    create, made, most = Buffers.create, [], []

    def spy(self, tensor, kind):
        made.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        most.append(sum(not each.expired() for each in made))
        return create(self, tensor, kind)

    def iterate(values):
        for _ in range(30):
            values = 1 + 0.9 * values
        return values.max()

    monkeypatch.setattr(Buffers, "create", spy)
    compare(lambda wrap: wrap(iterate)(torch.rand(100)))
    assert len(made) > 60 and max(most) <= 4


PEAK_OF_A_TRACE = """
import torch
from torchrl_ext import fuse
from torchrl_ext.devices.memory import memory_held

@fuse
def iterate(values):
    for _ in range(60):
        values = 1 + 0.9 * values
    return values.max()

values, before = torch.rand(1_000_000), memory_held("VmHWM")
iterate(values)
print(iterate.plan.path, (memory_held("VmHWM") - before) >> 20)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_the_pages_of_480_mib_of_freed_temporaries_are_not_kept():
    path, grown = subprocess.check_output([sys.executable, "-c", PEAK_OF_A_TRACE]).split()
    assert path == b"fused" and int(grown) < 150
