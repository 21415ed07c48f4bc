"""For each rule by which a snapshot skips something, the skipped thing changes."""

import collections
import dataclasses
import enum
import functools
import inspect
import logging
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.twins import compare
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_ext import fuse
from torchrl_ext.fusion import Options
from torchrl_ext.fusion.state import skips


@pytest.fixture(autouse=True)
def _uncompiled(monkeypatch):
    monkeypatch.setattr("torchrl_ext.jit.calls.OPTIONS", Options(compiles=False))


def around(build, refusal=None):
    """`build(patch)` gives a function and a change. The function is called before and after."""

    def script(wrap):
        with pytest.MonkeyPatch.context() as patch:
            function, change = build(patch)
            function = wrap(function)
            results = [function(x) for x in torch.randn(5, 2)]
            assert refusal or "one graph" in getattr(
                getattr(function, "plan", None), "reason", "one graph"
            )
            undo = change()
            results += [function(x) for x in torch.randn(5, 2)]
            getattr(undo, "remove", int)()
        return results

    compare(script, refusal)


def test_each_rule_has_a_test():
    functions = {
        name for name, each in vars(skips).items() if inspect.isfunction(inspect.unwrap(each))
    }
    assert {f"test_{name}" for name in functions - {"is_number"}} <= globals().keys()


def test_unmentioned_attribute():
    def late(held, x):
        return x * held.gain

    def script(wrap):
        held = types.SimpleNamespace(gain=0.0)
        scale = wrap(lambda x, i: late(held, x) if i > 5 and i % 2 else x + 1)
        return [setattr(held, "gain", i / 2) or scale(torch.ones(2), i) for i in range(14)]

    compare(script)


@pytest.mark.parametrize("name", ["gain", "table", "function"])
def test_unnamed_global(name):
    changed = {"gain": 3.0, "table": {"gain": 3.0}, "function": torch.cos}

    def build(patch):
        package = types.ModuleType("package")
        package.__file__ = "/lib/site-packages/package.py"
        vars(package).update(gain=1.0, table={"gain": 1.0}, function=torch.sin)
        patch.setitem(sys.modules, "package", package)

        def function(x):
            gain, table, apply = (
                getattr(package, n.lower()) for n in ("GAIN", "TABLE", "FUNCTION")
            )
            return apply(x) * gain + table["gain"]

        if name == "table":
            return function, lambda: package.table.update(changed[name])
        return function, lambda: setattr(package, name, changed[name])

    around(build)


PATCHES = {
    "a function that the user names": lambda p: p.setattr(torch, "sin", torch.cos),
    "one that a library names": lambda p: p.setattr(F, "relu", lambda x, inplace: x - 1),
    "a built-in one": lambda p: p.setattr(F, "linear", lambda x, *_: x * 3),
    "a method": lambda p: p.setattr(nn.Linear, "forward", lambda self, x: -x),
    "an inherited method": lambda p: p.setattr(nn.ReLU, "__call__", lambda self, x: x * 5),
    "a method of a passing object": lambda p: p.setattr(
        torch.distributions.Normal, "log_prob", lambda self, x: x
    ),
    "a method of tensors": lambda p: p.setattr(
        torch.Tensor, "__mul__", lambda x, y: x + y, raising=False
    ),
    "one of Python's own": lambda p: p.setattr("builtins.abs", lambda x: x.square()),
    "its defaults": lambda p: p.setattr(F.leaky_relu, "__defaults__", (0.5, False)),
    "a constant": lambda p: p.setattr(np, "pi", 3.0),
    "a hook on modules": lambda p: nn.modules.module.register_module_forward_hook(
        lambda module, args, output: output + 1
    ),
    "a hook on optimisers": lambda p: register_optimizer_step_post_hook(
        lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.mul_(0.5)
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_library_code(name):
    def build(patch):
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        optimizer = torch.optim.SGD(model.parameters())

        @torch.no_grad()
        def function(x):
            optimizer.step()
            x = F.leaky_relu(x)
            return torch.distributions.Normal(model(abs(torch.sin(x))), 1.0).log_prob(
                x * np.pi
            ) + model(x)

        return function, lambda: PATCHES[name](patch)

    around(build)


def test_a_flag_of_a_backend():
    def build(patch):
        change = lambda: patch.setattr(torch.backends.cudnn, "benchmark", True)  # noqa: E731
        return lambda x: x * (1 + torch.backends.cudnn.benchmark), change

    around(build)


@pytest.mark.parametrize("owner", [nn.Module, torch.Tensor])
def test_data_that_a_class_of_a_library_hands_down(owner):
    def build(patch):
        holder = nn.Tanh() if owner is nn.Module else torch.ones(1)
        patch.setattr(owner, "gains", (1.0,), raising=False)
        return lambda x: x * holder.gains[0], lambda: setattr(owner, "gains", (2.0,))

    around(build)


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("owner", [nn.Linear, F])
def test_a_count_that_is_kept_in_a_library(owner, is_new):
    def in_class(x):
        nn.Linear.calls = getattr(nn.Linear, "calls", 0) + 1
        return x * nn.Linear.calls

    def in_module(x):
        nn.functional.calls = getattr(nn.functional, "calls", 0) + 1
        return x * nn.functional.calls

    def script(wrap):
        if not is_new:
            owner.calls = 0
        try:
            return list(map(wrap(in_module if owner is F else in_class), torch.ones(8, 2)))
        finally:
            del owner.calls

    compare(script)


def test_class_plumbing():
    def build(patch):
        kind = type("Settings", (), {"__gain__": 1.0})
        return lambda x: x * kind.__gain__, lambda: setattr(kind, "__gain__", 2.0)

    around(build)


def test_class_plumbing_of_a_dataclass():
    def build(patch):
        held = dataclasses.make_dataclass("Held", ["gain"])(1.0)
        return lambda x: x * held.gain, lambda: setattr(held, "gain", 2.0)

    around(build)


def test_machinery():
    def script(wrap):
        log, said = logging.Logger("update", logging.ERROR), []
        log.addHandler(handler := logging.Handler())
        handler.emit = lambda record: said.append(record.getMessage())
        update = wrap(lambda i: log.info("step %d", i))
        for i in range(10):
            log.disabled, log.level = False, logging.ERROR if i < 6 else logging.INFO
            log._cache.clear()
            update(i)
        return said

    compare(script)


def test_opaque():
    def build(patch):
        table = np.zeros(skips.MAX_ARRAY_BYTES)
        return lambda x: x + table[0], lambda: table.fill(1)

    around(build, "whose state is hidden")


def test_sealed():
    def build(patch):
        buffer = ReplayBuffer(storage=LazyTensorStorage(4), batch_size=1)
        buffer.extend(torch.zeros(4, 2))
        return lambda x: x + buffer.sample(), lambda: buffer.extend(torch.ones(4, 2))

    around(build)


@pytest.mark.parametrize("value", [3, 2.5, np.float64(2), None, torch.ones(2), 1 << 70])
def test_followed(value):
    def script(wrap):
        held, results = {"gain": 0.0}, []
        scale = wrap(lambda: held["gain"] if held["gain"] is None else held["gain"] // 2)
        for i in range(12):
            held["gain"] = value if 5 < i < 9 else i / 2
            results.append(scale())
        return results

    compare(script)


@pytest.mark.parametrize("other", [{"a": 1, "b": [2]}, None, [3]])
def test_kept(other):
    def script(wrap):
        held, results = types.SimpleNamespace(last={"sum": torch.zeros(())}), []

        @wrap
        def note(x):
            was_a_dict, held.last = isinstance(held.last, dict), {"sum": x.sum()}
            return x * was_a_dict

        for i in range(12):
            held.last = other if i == 8 else held.last
            results.append((note(torch.randn(2)), held.last))
        return results

    compare(script)


@pytest.mark.parametrize("what", ["__dict__", "__class__"])
def test_a_module_whose_insides_are_replaced(what):
    def build(patch):
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).requires_grad_(False)
        if what == "__class__":
            return model, lambda: setattr(model[1], what, nn.Sigmoid)
        return model, lambda: setattr(model[0], what, vars(nn.Linear(2, 2).requires_grad_(False)))

    around(build)


def test_an_attribute_that_only_a_format_names():
    def script(wrap):
        held = types.SimpleNamespace(stage="a")
        name = wrap(lambda: "{0.stage}".format(held))  # noqa: UP030, UP032
        return [setattr(held, "stage", "abc"[i // 3]) or name() for i in range(9)]

    compare(script)


@pytest.mark.parametrize("refilled", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_that_is_cleared(size, refilled):
    def build(patch):
        gains = [1.0]
        gain = functools.lru_cache(size)(lambda: gains.pop() if gains else 3.0)
        gain()
        return lambda x: x * gain(), lambda: gain.cache_clear() or (refilled and gain())

    around(build)


@pytest.mark.parametrize("size", [None, 1, 8])
def test_the_object_that_a_cache_gives(size):
    def build(patch):
        @functools.lru_cache(size)
        def settings(name):
            return types.SimpleNamespace(gain=1.0)

        return lambda x: x * settings("a").gain, lambda: setattr(settings("a"), "gain", 2.0)

    around(build)


@pytest.mark.parametrize("size", [None, 128])
def test_an_old_object_in_a_large_cache(size):
    def build(patch):
        settings = functools.lru_cache(size)(lambda i: types.SimpleNamespace(gain=1.0))
        first, *_ = map(settings, range(100))

        def function(x):
            gains = [settings(i).gain for i in range(100)]
            return x * gains[0]

        return function, lambda: setattr(first, "gain", 2.0)

    around(build)


SWITCHES = {
    "tf32": (
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
    ),
    "attention": (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    "warn only": (
        torch.is_deterministic_algorithms_warn_only_enabled,
        lambda on: torch.use_deterministic_algorithms(False, warn_only=on),
    ),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_that_torch_keeps_natively(name):
    read, write = SWITCHES[name]
    was = read()

    def build(patch):
        undo = types.SimpleNamespace(remove=lambda: write(was))
        return lambda x: x * (2 if read() else 3), lambda: write(not was) or undo

    around(build)


def test_the_dtype_that_autocast_takes_by_default():
    def build(patch):
        def function(x):
            with torch.autocast("cpu"):
                return x[None] @ x[:, None]

        undo = types.SimpleNamespace(remove=lambda: torch.set_autocast_dtype("cpu", torch.bfloat16))
        return function, lambda: torch.set_autocast_dtype("cpu", torch.float16) or undo

    around(build)


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_count_in_the_object_that_a_cache_gives(is_filled):
    def script(wrap):
        @functools.cache
        def stats():
            return types.SimpleNamespace(calls=0)

        def function(x):
            stats().calls += 1
            return x * stats().calls

        if is_filled:
            stats()
        return list(map(wrap(function), torch.ones(8, 2))), stats().calls

    compare(script)


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.StrEnum])
def test_the_class_of_an_enum(base):
    def build(patch):
        mode = base("Mode", "A").A
        type(mode).gains = gains = {"a": 1.0}
        return lambda x: x * mode.gains["a"], lambda: gains.update(a=2.0)

    around(build)


@pytest.mark.parametrize("size", [None, 4, 64])
def test_a_cache_that_others_fill_costs_no_trace(size):
    gain = functools.lru_cache(size)(lambda i: i + 1.0)
    scale = fuse(lambda x: x * gain(0))
    for i in range(60):
        assert scale(torch.ones(1)) * (i + 1) == gain(i)
    assert "one graph" in scale.plan.reason


def test_the_factory_of_a_defaultdict():
    def build(patch):
        gains = collections.defaultdict(lambda: 1.0)
        change = lambda: setattr(gains, "default_factory", lambda: 2.0)  # noqa: E731
        return lambda x: x * gains["a"] * gains.pop("a"), change

    around(build)


def test_an_attribute_that_is_renamed():
    def build(patch):
        held = types.SimpleNamespace(gain=2.0)
        rename = lambda: vars(held).update(other=vars(held).pop("gain"))  # noqa: E731
        return lambda x: x * getattr(held, "gain", 1.0), rename

    around(build)
