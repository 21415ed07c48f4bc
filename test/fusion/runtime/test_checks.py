"""Each check finds a small update that is missing or wrong, and none mistakes rounding for one."""

import threading
import warnings
from dataclasses import replace

import pytest
import torch
from support.ir import Graph, merge, program, run
from torch import nn

from torchrl_ext import fuse
from torchrl_ext.algorithms.adam import FlatAdam, flatten_
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.devices import CPU, compare
from torchrl_ext.distributed import Ranks
from torchrl_ext.fusion.audit_times import AuditTimes
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.ir.ops import Op
from torchrl_ext.fusion.runtime import checking
from torchrl_ext.fusion.runtime.launcher import Launcher
from torchrl_ext.fusion.trace import tracer
from torchrl_ext.fusion.trace.functions import Functions

aten = torch.ops.aten
MARKED = 7  # Only the bias of the first layer has this size.


class Regression:
    """SGD with a learning rate of 1e-4. It leaves no gradient behind that could show a fault."""

    def __init__(self, style):
        torch.manual_seed(0)
        self.style, self.x = style, torch.randn(16, 3)
        self.first, self.last = nn.Linear(3, MARKED), nn.Linear(MARKED, 2)
        self.parameters = [*self.first.parameters(), *self.last.parameters()]
        self.optimizer = torch.optim.SGD(self.parameters, 1e-4)
        self.flat = flatten_(self.parameters) if style == "flat" else None

    def loss(self):
        with torch.autocast("cpu", enabled=self.style == "bfloat16"):
            hidden = self.x @ self.first.weight.T + through(self.first.bias)
            return (self.last(hidden.tanh()).float() - 1).square().mean()

    def update(self):
        loss = self.loss()
        if self.flat is None:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            self.flat.sub_(1e-4 * torch.cat([each.flatten() for each in gradients]))
        return loss.detach()


def through(bias):
    """The bias's gradient passes a multiplication that no other does, and is small."""
    return bias * 0.125


def spoiled(op, factor):
    """The op, but with that gradient off by a factor."""
    is_marked = op.target is aten.mul.Tensor and op.args[1] == 0.125
    if is_marked and op.args[0].buffer.kind == "temp":
        return replace(op, args=(op.args[0], 0.125 * factor))
    return op


def messages(function, calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(calls):
            function()
    return [str(each.message) for each in caught if "torchrl_ext" in str(each.message)]


def assert_found(style, finding, calls=8, wrong_calls=0):
    """One warning names the finding, and the bias has moved as it should in nearly all calls."""
    plain, fused = Regression(style), Regression(style)
    start = plain.first.bias.detach().clone()
    messages(plain.update, calls)
    (message,) = messages(fuse(fused.update), calls)
    assert finding in message
    moved, error = plain.first.bias - start, fused.first.bias - plain.first.bias
    assert error.abs().max() <= (0.05 + wrong_calls / calls) * moved.abs().max()


STYLES = ["separate", "flat", "bfloat16"]


@pytest.mark.parametrize("factor", [0, 2])
@pytest.mark.parametrize("style", STYLES)
def test_the_check_of_a_trace(monkeypatch, style, factor):
    def verify(trace, *rest, plain=tracer.verify):
        trace.nodes = [spoiled(n, factor) if isinstance(n, Op) else n for n in trace.nodes]
        plain(trace, *rest)

    monkeypatch.setattr(tracer, "verify", verify)
    assert_found(style, "a replay of the step gives another value")


def miscompile(monkeypatch):
    def lower(self, op, invariant, plain=CppBackend.lower):
        return plain(self, spoiled(op, 0), invariant)

    monkeypatch.setattr(CppBackend, "lower", lower)


@pytest.mark.parametrize("style", STYLES)
def test_the_check_of_generated_code(monkeypatch, style):
    miscompile(monkeypatch)
    assert_found(style, "disagrees with torch")


def test_the_check_of_generated_code_knows_what_a_new_tensor_replaces(monkeypatch):
    def decay(wrap):
        state = {"weights": torch.full((MARKED,), 0.3)}

        def update():
            state["weights"] = state["weights"] - (state["weights"] * 1e-4) * 0.125

        return messages(wrap(update), 8), state["weights"]

    miscompile(monkeypatch)
    (message,), weights = decay(fuse)
    assert "disagrees with torch" in message and torch.equal(weights, decay(lambda f: f)[1])


@pytest.mark.parametrize("style", STYLES)
def test_the_audit_of_generated_code(monkeypatch, style):
    miscompile(monkeypatch)
    monkeypatch.setattr(checking, "first_difference", lambda *_: None)
    assert_found(style, "generated code disagrees with Python", wrong_calls=checking.STRIKES)


@pytest.fixture
def lost_gradient(monkeypatch):
    """While it is traced, and only then, the bias gets no gradient. The trace is true to that."""

    def losing(mode, func, types, args=(), kwargs=None, plain=Functions.__torch_function__):
        if func is torch.Tensor.mul and type(args[1]) is float and args[1] == 0.125:
            args = (args[0].detach(), 0.125)
        return plain(mode, func, types, args, kwargs)

    monkeypatch.setattr(Functions, "__torch_function__", losing)


@pytest.mark.parametrize("style", STYLES)
def test_the_audit_of_a_gradient_that_tracing_loses(lost_gradient, style):
    assert_found(style, "something that tracing cannot see")


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_the_trainer_finds_a_lost_gradient_before_any_update_counts(lost_gradient, in_a_thread):
    def train(fuse):
        model = Regression("separate")
        optimizer = FlatAdam(model.parameters, 1e-4, 0.5)

        def update():
            with torch.enable_grad():
                gradients = optimizer.gradients(model.loss() * torch.rand(()))
            return optimizer.step(torch.cat(gradients))

        updates = Updates(update, {"update": update}, Ranks(CPU), fuse, 1)
        updates.warm_up(optimizer.written(), lambda: None)
        updates.run(3)
        weights.append(optimizer.weights)

    def train_fused():
        thread = threading.Thread(target=train, args=(True,))
        if in_a_thread:
            thread.start()
            thread.join()
        else:
            thread.run()

    weights = []
    train(False)
    (message,) = messages(train_fused, 1)
    assert "the update runs unfused" in message and torch.equal(*weights)


class Attention(nn.Module):
    """The softmax cancels the bias of the keys."""

    def __init__(self):
        super().__init__()
        self.queries, self.keys = nn.Linear(4, 8), nn.Linear(4, 8)

    def forward(self, x):
        x = x.view(-1, 4, 4)
        return (self.queries(x) @ self.keys(x).mT).softmax(-1) @ x


def normalized():
    return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 2))


NOISY = {
    "a bias before batch norm": (normalized, 0),
    "a bias before softmax": (Attention, 0),
    "saturated units": (lambda: nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 2)), 60),
}


@pytest.mark.parametrize("name", NOISY)
def test_adam_on_a_gradient_that_is_only_rounding_raises_no_alarm(monkeypatch, name):
    measured, unexplained = [], compare._unexplained
    monkeypatch.setattr(compare, "_unexplained", lambda *a: measured.append(1) or unexplained(*a))
    monkeypatch.setattr(AuditTimes, "is_due", lambda *_: True)
    torch.manual_seed(0)
    make, mean = NOISY[name]
    network = make()
    optimizer = torch.optim.Adam(network.parameters())

    @fuse
    def update(x):
        optimizer.zero_grad()
        (100 * (network(x).flatten(1)[:, :2] - x[:, :2]).square().mean()).backward()
        optimizer.step()

    assert messages(lambda: update(mean + (1 + mean / 4) * torch.randn(64, 16)), 8) == []
    assert update.plan.path == "fused" and update.plan.compiled
    assert measured or name == "saturated units"  # There it depends on the CPU's tanh.


def test_a_check_that_runs_out_of_memory_keeps_torchs_results_and_tries_again(monkeypatch):
    tries = []

    def first_difference(*args):
        tries.append(1)
        if len(tries) <= checking.STRIKES + 1:
            raise torch.OutOfMemoryError("out of memory")
        return compare.first_difference(*args)

    monkeypatch.setattr(checking, "first_difference", first_difference)
    total = torch.zeros(3)
    add = fuse(lambda: total.add_(1).sum())
    assert messages(add, 8) == [] and add.plan.compiled
    assert total.eq(8).all() and len(tries) > checking.STRIKES + 1


def test_the_reference_of_a_capture_does_what_the_generated_kernels_do():
    g = Graph(state := {"x": torch.ones(3)})
    g.in_place(aten.add_.Tensor, g.x, g.op(aten.cumprod.default, g.op(aten.exp.default, g.x), 0))
    tree = merge(g.trace(g.x))
    built = program(tree, CppBackend())
    run(built, tree, state, 1)
    expected = state["x"].clone()
    state["x"].fill_(1)
    runs = list(built._plan.schedule.runs())
    Launcher(runs, built.memory, {}, None)._interpret()
    assert [each.backend.name for each in runs] == ["cpp", "eager", "cpp"]
    torch.testing.assert_close(state["x"], expected)
