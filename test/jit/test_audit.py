"""The audit finds a fault in each part of the wrapper, before any call is wrong."""

import logging
import math
import sys
import types
import warnings

import pytest
import torch
from support.twins import Learner, assert_same, batches, compare
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives.value import GAE

from torchrl_ext import fuse
from torchrl_ext.fusion.state.pins import Pins
from torchrl_ext.jit import arguments, ending, followed, methods, numbers, operands, substitutes
from torchrl_ext.jit.pytree import NUMBER, TEXT, Unflattener

pytestmark = pytest.mark.usefixtures("uncompiled")


def script(wrap):
    """An update that goes through every part. Its steps are far smaller than its weights."""
    learner, log = Learner(torch.optim.SGD, lr=1e-4), logging.Logger("update")
    log.addHandler(handler := logging.Handler())
    handler.emit = lambda record, said=(said := []): said.append(record.getMessage())
    run = types.SimpleNamespace(step=0, history=[], state={"last": torch.zeros(3)}, kept={})
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), batch_size=2)
    buffer.extend(torch.randn(8, 3))
    estimate = GAE(gamma=0.9, lmbda=0.9, value_network=None, vectorized=False)

    @wrap
    def update(x, info, scale):
        run.step += 1
        x.mul_(0.5)
        loss = learner.loss(torch.cat([x, buffer.sample()])) * scale
        loss.backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()
        run.history.append(loss.item())
        run.state = {"last": x[0] + run.state["last"].sum() * 0 + 1}
        run.kept = {"row": x[1] * 2}
        following = {"reward": x[:, :1], "done": x[:, :1] > 9, "state_value": x[:, 1:2]}
        data = TensorDict(state_value=x[:, 2:], next=following, batch_size=len(x))
        info["advantage"] = estimate(data)["advantage"]
        info["is dense"] = x.is_contiguous()
        log.warning(f"step {run.step:03d}")
        return loss, run.state["last"][1:]

    left = []
    for i in range(10):
        x, info = torch.randn(3, 4).t(), {}
        loss, part = update(x, info, 1 + i / 8)
        part += 1
        versions = [x._version, learner.model[0].bias._version]
        left += [x, info, loss, loss.requires_grad, run.state, run.kept, versions]
    changes = [1e4 * (each - each.round(decimals=2)) for each in learner.model.parameters()]
    return left, run.step, run.history, said, [each.round(decimals=1) for each in changes]


def wrapping(owner, name, change):
    """A fault that calls `change(plain, *args)` in place of a function."""
    plain = getattr(owner, name)
    return owner, name, lambda *args, **kwargs: change(plain, *args, **kwargs)


def skipping(owner, name, result=None):
    return owner, name, lambda *args, **kwargs: result


def on_tag(tag, change):
    def build(plain, self, structure):
        return change(plain(self, structure)) if structure[0] == tag else plain(self, structure)

    return wrapping(Unflattener, "build", build)


def stale_load(plain, copies, *given):
    plain(copies, *given)
    copies.tensors[0].mul_(0.9)


def halved_operands(plain, stem, args, kwargs):
    plain(stem, args, kwargs)
    args[-1] = args[-1] * 0.5


def halved_answers(plain, *args, traced):
    value = plain(*args, traced=traced)
    return value * 0.5 if traced and value is not None else value


def lose_the_last_kept(plain, stand_ins, after):
    assigned = plain(stand_ins, after)
    stand_ins.appended[:] = [each for each in stand_ins.appended if "kept" not in each[0]]
    return assigned


FAULTS = {
    "loading arguments": wrapping(arguments.Copies, "load", stale_load),
    "their strides": wrapping(arguments, "_allocate", lambda f, leaf: f(leaf).contiguous()),
    "writing them back": skipping(ending.Finish, "write_arguments"),
    "edits to them": skipping(ending, "apply_edits"),
    "version counts": skipping(ending, "_raise_versions"),
    "histories of results": (ending, "with_history", lambda tensor, *_: tensor),
    "memory of results": wrapping(ending.Finish, "_tensor", lambda f, *args: f(*args).clone()),
    "numbers in results": on_tag(NUMBER, lambda n: n * 1.01 if type(n) is float else n),
    "texts": on_tag(TEXT, lambda text: text + "0"),
    "storing numbers": skipping(followed.Followed, "store", True),
    "arithmetic": wrapping(numbers, "_operand", lambda f, value, dtype: f(value, dtype) * 2),
    "operands": wrapping(operands, "_make_operands", halved_operands),
    "appending": skipping(followed.Log, "append"),
    "replaced objects": skipping(sys.modules["torchrl_ext.fusion.state.renewal"], "renew"),
    "kept objects": wrapping(followed.StandIns, "withdraw", lose_the_last_kept),
    "answers of a buffer": wrapping(methods.Method, "_deliver", halved_answers),
    "substitutes": wrapping(substitutes, "scan", lambda f, *args: f(*args) * 1.01),
}


def test_without_a_fault_it_is_fused():
    assert "one graph" in compare(script)[0].plan.reason


@pytest.mark.parametrize("part", FAULTS)
def test_a_fault_is_found_in(part, monkeypatch):
    monkeypatch.setattr(*FAULTS[part])
    compare(script, "No call was affected", and_split=False)


def test_a_later_audit_finds_a_change_that_no_guard_sees(monkeypatch):
    monkeypatch.setattr(Pins, "changed", lambda *_: None)
    monkeypatch.setattr(math, "scale", "1", raising=False)
    scaled, x = fuse(lambda x: x * int(math.scale)), torch.ones(2)
    scaled(x)
    monkeypatch.setattr(math, "scale", "3")
    with pytest.warns(UserWarning, match="cannot see. In call 3[0-9].* by 2. All from call 0 on"):
        results = [scaled(x) for _ in range(40)]
    assert_same(results[-5:], [3 * x] * 5)


def test_audits_make_each_call_to_a_service_once_and_change_no_bit(monkeypatch, capsys):
    def train():
        torch.manual_seed(0)
        learner, buffer = Learner(), ReplayBuffer(storage=LazyTensorStorage(8), batch_size=2)
        buffer.extend(torch.randn(8, 3))
        fuse(lambda: print(learner.update(buffer.sample()).item())).repeat(12)
        return [*learner.model.parameters(), torch.rand(1)], capsys.readouterr().out

    weights, printed = train()
    monkeypatch.setattr("torchrl_ext.fusion.audit_times.AuditTimes.steps_left", lambda *_: 0)
    audited, printed_too = train()
    assert all(map(torch.equal, weights, audited))
    assert printed == printed_too and printed.count("\n") == 12


def test_an_error_of_ours_does_not_reach_the_caller(monkeypatch):
    monkeypatch.setattr(ending.Finish, "results", lambda *_, **__: 1 / 0)

    def train(wrap):
        return list(map(wrap((learner := Learner()).update), batches(4))), learner.state()

    compare(train, "tracing failed")


def test_what_cannot_be_undone_is_never_run_twice(tmp_path):
    def train(wrap):
        learner, path = Learner(), tmp_path / f"{wrap.__name__}.txt"

        @wrap
        def update(x, i):
            try:
                learner.update(x)
                if i % 7 == 6:
                    torch.save(learner.model.state_dict(), path.with_suffix(".pt"))
            finally:
                if i % 7 == 6:
                    with open(path, "a") as file:
                        file.write(f"{i}\n")

        path.write_text("")
        for i, x in enumerate(batches(15)):
            update(x, i)
        return path.read_text(), torch.load(path.with_suffix(".pt")), learner.state()

    compare(train, "which a graph cannot repeat")


@pytest.mark.parametrize("through_data", [False, True])
def test_a_tensor_too_large_to_save_at_first_is_written_once(monkeypatch, through_data):
    monkeypatch.setattr("torchrl_ext.fusion.state.moment.MAX_SAVED_BYTES", 16)

    def count(wrap):
        table = torch.zeros(64)
        add = wrap(lambda: (table.data if through_data else table).add_(1).sum())
        return [add() for _ in range(5)]

    assert "one graph" in compare(count)[0].plan.reason


def test_a_warning_that_is_an_error_stops_the_call_where_it_is_given():
    def train(wrap):
        learner, run = Learner(), types.SimpleNamespace(before=0, after=0)

        @wrap
        def update(x):
            run.before += 1
            warnings.warn("high", stacklevel=1)
            learner.update(x)
            run.after += 1

        for i, x in enumerate(batches(9)):
            with warnings.catch_warnings():
                warnings.simplefilter("error" if i == 6 else "ignore")
                try:
                    update(x)
                except UserWarning:
                    run.before += 100
        return vars(run), learner.state()

    compare(train)
