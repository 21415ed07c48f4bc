"""What cannot be fused runs as it is written, once, with a reason."""

import math
import random
import time

import numpy as np
import pytest
import torch
from support.twins import Learner, batches, compare
from tensordict import TensorDict, lazy_stack

pytestmark = pytest.mark.usefixtures("uncompiled")


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.tensor(gradient.tolist())


def through_leaky(learner, x):
    Leaky.apply(learner.loss(x)).backward()


def toggle(learner, x):
    learner.flags.add(len(learner.flags))


def append_and_read(learner, x):
    learner.history.append(x.sum().item())
    return learner.history[-1]


HABITS = {
    "test_refusals.py:": lambda learner, x: float(x.sum()),
    "Use item() in place of float()": lambda learner, x: math.exp(x.sum().item()),
    "out of torch with numpy()": lambda learner, x: x.numpy().sum().item(),
    "out of torch with tolist()": through_leaky,
    "calls time.": lambda learner, x: time.time() > 0,
    "random": lambda learner, x: x * random.random(),
    "which is Python state": toggle,
    "which it also appends to": append_and_read,
    "needs the value of a number": lambda learner, x: f"{x.sum().item():.1f}".startswith("-"),
    "keeps giving new sizes": lambda learner, x: torch.arange(999.0)[torch.rand(999) < 0.5].sum(),
    "asks for the exact type": lambda learner, x: type(x.sum().item()) in (int, float),
    "asks for the exact type of": lambda learner, x: type(x.sum().item()) is float and x[0, 0] > 9,
    "formats a number": lambda learner, x: len(f"{x.sum().item():.1f}"),
    "a function": lambda learner, x: learner.spread(x),
}


@pytest.mark.parametrize("reason", HABITS)
def test_a_habit_is_named_and_each_update_happens_once(reason, looks):
    def script(wrap):
        random.seed(0)
        looks.clear()
        learner = Learner()
        learner.flags, learner.history = set(), []
        learner.spread = lambda x: lambda: x
        update = wrap(lambda x: (learner.update(x), HABITS[reason](learner, x)))
        results = [r() if callable(r := update(x)[1]) else r for x in batches(16)]
        assert looks.count("trace") <= (14 if "sizes" in reason else 7)
        return results, learner.state(), learner.flags, learner.history

    compare(script, reason)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda i: np.full(3, str(i)), "ndarray"),
        (lambda i: lazy_stack([TensorDict(a=torch.ones(1) * i)] * 2), "LazyStackedTensorDict"),
        (lambda i: torch.ones(i + 1), "shapes or kinds"),
    ],
)
def test_arguments_that_a_graph_cannot_take(make, reason):
    def script(wrap):
        length = wrap(lambda value: len(value))
        return [length(make(i)) for i in range(12)]

    compare(script, reason)


def test_state_that_is_replaced_before_every_call_is_soon_left_to_python(looks):
    def script(wrap):
        holder = {}
        read = wrap(lambda: holder["batch"][0] * 2)
        return [holder.update(batch=[x]) or read() for x in batches(400)]

    compare(script, "holder['batch'] keeps changing", and_split=False)
    assert len(looks) < 50


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("at", [0, 5])
def test_an_error_is_the_users_and_fusion_goes_on(at):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x):
            learner.update(x.nan_to_num())
            if x.isnan().any():
                raise FloatingPointError("bad batch")

        for i, x in enumerate(batches(10)):
            if i == at:
                with pytest.raises(FloatingPointError, match="bad batch"):
                    update(x * torch.nan)
            update(x)
        return learner.state()

    compare(script)


def test_a_late_fault_leaves_the_weights_stepped_once(monkeypatch):
    monkeypatch.undo()  # Only generated code goes without backups.

    def script(wrap):
        learner, table = Learner(), torch.arange(4.0)
        update = wrap(lambda x, index: (learner.update(x), table[index]))
        for x in batches(5):
            update(x, torch.tensor([1]))
        with pytest.raises(IndexError):
            update(x, torch.tensor([9]))
        return update(x, torch.tensor([2])), learner.state()

    assert compare(script)[0].plan.compiled


@pytest.mark.parametrize(
    "mode",
    [
        torch.autograd.detect_anomaly,
        torch.overrides.BaseTorchFunctionMode,
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.round, lambda x: x),
    ],
)
def test_a_mode_that_has_to_see_the_ops_does(mode):
    def script(wrap):
        update = wrap((learner := Learner()).update)
        losses = list(map(update, batches(4)))
        with mode():
            return losses, list(map(update, batches(4))), learner.state()

    compare(script, "called under a mode")
