"""Recording one step, and verifying the record."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch
from support.ir import names
from tensordict import TensorDict

from torchrl_ext.fusion import Snapshot, Unfusable
from torchrl_ext.fusion.ir.ops import Guard, Op
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.verify import verify
from torchrl_ext.fusion.trace.watch import call_step, locate


def record(function, env):
    recorder = Recorder(Snapshot.of({"env": env}, lambda _: False))
    results = recorder.run(lambda carry: (TensorDict(out=function(env)), carry), TensorDict())
    return recorder, (recorder.snapshot.again(), *results)


def advance(env):
    env.total.add_(1)
    env.x = env.x.t()[0] + torch.rand(2)
    return env.x * 2 if env.x.sum() > 0 else env.x


@pytest.fixture
def env():
    return SimpleNamespace(x=torch.ones(2, 2), total=torch.zeros(()))


def test_ops_guards_writes_and_rebinding_are_recorded_and_views_are_not(env):
    recorder, results = record(advance, env)
    trace = recorder.finish(*results)
    ops = [node for node in trace.nodes if isinstance(node, Op)]
    assert names(ops) == ["add_", "rand", "add", "sum", "gt", "mul"]
    assert ops[0].writes == (trace.layout.slots[1],) and ops[2].args[0].stride == (2,)
    assert [op.rng is not None for op in ops] == [False, True, False, False, False, False]
    assert [node.outcome for node in trace.nodes if isinstance(node, Guard)] == [True]
    assert trace.rebound == {0}
    assert str(ops[0].where) == f"test_recorder.py:{advance.__code__.co_firstlineno + 1}"


def test_undo_puts_back_objects_values_and_generators(env):
    x, state = env.x, torch.get_rng_state()
    record(advance, env)[0].undo()
    assert env.x is x and env.total == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda env: torch.tensor(env.x.tolist()), "out of torch with tolist"),
        (lambda env: env.x * time.time(), "calls time.time"),
    ],
)
def test_what_a_replay_would_leave_out_is_refused_with_its_line(env, function, reason):
    recorder, results = record(function, env)
    with pytest.raises(Unfusable, match=rf"test_recorder.py:\d+ .*{reason}"):
        recorder.finish(*results)


def test_an_op_whose_gradient_comes_from_inside_keeps_it_while_it_is_traced(env):
    def gradient(env):
        with torch.enable_grad():
            x = env.x.detach().requires_grad_()
            return torch.autograd.grad((torch.ops.recorded.cube(x) + x).sum(), x)[0]

    with torch.library._scoped_library("recorded", "DEF") as library:
        library.define("cube(Tensor x) -> Tensor")
        library.impl("cube", lambda x: x * x * x, "CPU")
        library.impl("cube", torch.library.fallthrough_kernel, "Autograd")
        recorder, (_, row, _) = record(gradient, env)
    assert (row["out"] == 4).all() and "a custom op" in recorder.refusal


def test_the_code_that_calls_a_step_is_never_taken_for_its_source():
    assert locate(sys._getframe()).path == __file__
    assert str(call_step(lambda _: locate(sys._getframe(1)), None)) == "the step"


@pytest.mark.parametrize(("name", "reason"), [("mul", "another value for 'out'"), ("gt", "branch")])
def test_a_trace_that_lacks_an_op_fails_verification(env, name, reason):
    recorder, results = record(advance, env)
    trace = recorder.finish(*results)
    verify(trace, recorder, *results)
    (op,) = (node for node in trace.nodes if isinstance(node, Op) and names([node]) == [name])
    op.target, op.args = torch.ops.aten.zeros_like.default, op.args[:1]
    with pytest.raises(Unfusable, match=reason):
        verify(trace, recorder, *results)
