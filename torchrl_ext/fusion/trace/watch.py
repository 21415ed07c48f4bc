"""Watches the Python that runs during a trace, for anything that a replay would leave out."""

from __future__ import annotations

import io
import itertools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from torchrl_ext import upstream
from torchrl_ext.fusion.errors import Site, Stack
from torchrl_ext.fusion.ir.ops import UNKNOWN_LINE, SourceLine
from torchrl_ext.fusion.state.kinds import is_library, is_ours
from torchrl_ext.fusion.state.pins import Code
from torchrl_ext.fusion.state.samplers import sampler_state, set_sampler_state
from torchrl_ext.fusion.state.settings import visible_code
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.work import Work, is_step_code, profiled

pop_mode = upstream.find("torch.overrides:_pop_mode_temporarily")

# From the carry to the row that is to be stored, and the next carry.
Step = Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]]

# The libraries whose lines say more about an op than torch's own do.
_TELLING_MODULES = (
    *("torchrl.", "tensordict.", "torchrl_ext.envs.", "torchrl_ext.algorithms."),
    *("torchrl_ext.modules.", "torchrl_ext.collectors.step"),
)
# Built-in functions of the libraries that read or change the world outside the step.
_IMPURE_MODULES = {
    *("time", "posix", "nt", "io", "_io", "_socket", "select", "_queue", "_random", "mmap"),
    *("_sqlite3", "_posixsubprocess", "_signal", "_ctypes", "_lsprof"),
    *("resource", "atexit", "fcntl", "syslog"),
}
# A replay would run without these settings of torch, and a trace that stops would leave them on.
_SETTINGS = {
    *("_set_default_dtype", "_set_default_tensor_type", "_set_deterministic_algorithms"),
    *("_set_float32_matmul_precision", "set_num_threads", "set_anomaly_enabled"),
    *("set_flush_denormal", "_push_saved_tensors_default_hooks"),
}
_IMPURE_NAMES = {"print", "input", "now", "today", "utcnow", "start_new_thread", "tofile"}
# These read a tensor's values without going through the dispatcher.
ESCAPES = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__reduce_ex__"),
    *("apply_", "map_", "map2_"),
}
# These do their work only once in a process. The second sets up `vmap`.
_IMPORTS = ("_find_and_load", "lazy_load_decompositions")
# A function's warnings are repeated only if it looks `warn` up in its module, and the names that
# a string's code uses may lie in any scope.
_UNSEEN = {("_warnings", "warn"), ("builtins", "eval"), ("builtins", "exec")}
MOVES_WEIGHTS = (
    "moves a recurrent network's weights, as flatten_parameters() does. Call that only once, "
    "beforehand, or give TorchRL's module python_based=True"
)
HIDDEN_DROPOUT = (
    "has dropout inside a recurrent network, whose random state is hidden. Stack single layers, "
    "with nn.Dropout between them"
)
_HARMLESS_NAMES = {"getpid", "fspath"}
_GENERATOR_CALLS = {"manual_seed", "seed", "get_state", "set_state", "initial_seed"}


class Refuse(Protocol):
    def __call__(self, reason: str, about: str | None = None) -> None: ...


class Watch:
    """Follows calls with a profile function while it is entered.

    It refuses calls that reach outside Python and torch, such as reading the clock, and draws from
    the generators of NumPy and Python ("samplers"). Before any function runs for the first time,
    what it names joins the snapshot.

    Args:
        snapshot: The state before the step.
        refuse: Called with the reason when the step does what cannot be replayed.

    Attributes:
        work: Gains the calls so far.
        codes: The code that has run, but for the tracer's own.
        builtins: The names of the built-in functions that it has called.
        on_growth: Called when more has joined the snapshot, before the step uses that.
    """

    def __init__(self, snapshot: Snapshot, refuse: Refuse) -> None:
        self.paused = False
        self._snapshot = snapshot
        self._refuse = refuse
        self.work = Work()
        self.codes: dict[tuple[types.CodeType, int], Code] = {}
        self.builtins: set[str] = set()
        self.on_growth: Callable[[], None] = lambda: None
        self._seen: dict[tuple[types.CodeType, int], bool] = {}  # Whether each is the step's.
        self._unmasked: ExitStack | None = None
        self._importing = 0
        self._samplers: dict[str, tuple[Any, Any]] = {}
        self._profiling = ExitStack()

    def __enter__(self) -> Self:
        self.resample()
        self._check_hidden()
        self.paused = True
        self._profiling.enter_context(profiled(self._on_event))
        self.paused = False
        return self

    def __exit__(self, *error: object) -> None:
        self.paused = True
        self._profiling.close()
        self.paused = False

    def resample(self) -> None:
        """Take the present state of the NumPy and Python generators as the one to keep."""
        self._samplers.clear()
        self._note_samplers()

    def check_samplers(self) -> None:
        for path, (sampler, state) in self._samplers.items():
            if not _equal(sampler_state(sampler), state) and not self._may_be_a_threads(path):
                self._refuse(
                    f"the step draws random numbers from {path}, which is not torch's", path
                )

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Around a callback, which may draw from them."""
        self.check_samplers()
        try:
            yield
        finally:
            self.resample()

    def restore_samplers(self) -> None:
        for sampler, state in self._samplers.values():
            set_sampler_state(sampler, state)

    def _may_be_a_threads(self, path: str) -> bool:
        """Whether a draw from a global generator was more likely that of another thread."""
        is_named = path in self._snapshot.samplers or "random" in self._snapshot.names.by_user
        return self._snapshot.with_gradients and threading.active_count() > 1 and not is_named

    def _note_samplers(self) -> None:
        found = {"numpy.random": np.random, "random": random, **self._snapshot.samplers}
        for path in found.keys() - self._samplers.keys():
            self._samplers[path] = (found[path], sampler_state(found[path]))

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self.paused:
            return
        if self._unmasked is not None:
            self._unmasked.close()
            self._unmasked = None
        code = frame.f_code
        if code.co_name in _IMPORTS and event in ("call", "return"):
            self._importing += 1 if event == "call" else -1
            if not self._importing and "name" in code.co_varnames[: code.co_argcount]:
                self._snapshot.include_imports([frame.f_locals["name"]])
                self.on_growth()
        elif not self._importing:
            if event == "c_call":
                self._on_builtin(frame, argument)
            elif event == "call":
                if (counts := self._seen.get(key := (code, id(frame.f_globals)))) is None:
                    counts = self._seen[key] = is_step_code(frame)
                    self._on_code(frame)
                if counts and (caller := frame.f_back) is not None:  # Not one that we have made.
                    self.work.calls += self._seen.get((caller.f_code, id(caller.f_globals)), True)

    def _on_code(self, frame: types.FrameType) -> None:
        if is_ours(frame.f_globals.get("__name__")):
            return
        self.codes[frame.f_code, id(frame.f_globals)] = frame.f_code, frame.f_globals
        if self._snapshot.include(frame.f_code, frame.f_globals):
            self.on_growth()
            self._note_samplers()
            self._check_hidden()

    def _check_hidden(self) -> None:
        if found := self._snapshot.hidden.in_reach(self._snapshot.names):
            path, kind = found
            where = locate(sys._getframe())
            self._refuse(f"{where} uses {path} (a {kind}), whose state is hidden", path)

    def _on_builtin(self, frame: types.FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        caller = frame.f_globals.get("__name__") or ""
        self.builtins.add(name)
        if type(owner) is io.StringIO and "antlr4" in caller.split("."):
            return  # OmegaConf's parser joins texts in a buffer of its own.
        if name.startswith("_has_torch_function") and caller.startswith("torch.nn.modules."):
            # Attention takes its fast path, with other results, only if it sees no mode of ours.
            self._unmasked = ExitStack()
            while torch._C._len_torch_function_stack():
                self._unmasked.enter_context(pop_mode())
        elif name in ESCAPES and issubclass(type(owner), torch.Tensor) and not is_library(caller):
            if not torch._C._len_torch_function_stack():  # As in a hook that `backward` calls.
                self._refuse(f"{locate(frame)} takes values out of torch with {name}()")
        elif function is id and not is_library(caller):
            self._refuse(f"{locate(frame)} calls id(), which a graph cannot follow")
        module = function.__module__ or _defining_module(owner, name)
        if (
            name in _IMPURE_NAMES
            or (name in _SETTINGS and self._snapshot.with_gradients)
            or (
                (module, name) in _UNSEEN
                and self._snapshot.with_gradients
                and not is_library(caller)
            )
            or (module in _IMPURE_MODULES and name not in _HARMLESS_NAMES)
            or (name in _GENERATOR_CALLS and isinstance(owner, torch.Generator))
            or not is_library(module or "builtins")
        ) and not _is_warning(frame):
            clock = module == "time"  # Says more than the library function that reads it.
            called = (not clock and _entry_point(frame)) or f"{module}.{name}"
            self._refuse(f"{locate(frame)} calls {called}(), which a graph cannot repeat")


def call_step(step: Step, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """Call a step. Walks up the stack stop at this frame, as what lies above is no part of it."""
    return step(carry)


def call_watched(function: Callable[[], Any], on_event: Callable[..., object]) -> Any:
    """Call a function as a step, under a profile function."""
    step: Any = lambda _: function()  # noqa: E731
    with visible_code(), profiled(on_event):
        return call_step(step, step)


def stack_of(frame: types.FrameType | None) -> Stack:
    """The step's frames, down to this one."""
    frames = []
    while frame is not None and not _is_outermost(frame):
        frames.append((frame, frame.f_lasti))
        frame = frame.f_back
    return _sites(reversed(frames))


def stack_of_error(error: BaseException) -> Stack:
    """The step's frames that an error has passed through."""
    frames: list[tuple[types.FrameType, int]] | None = None
    entry = error.__traceback__
    while entry is not None:
        if frames is not None:
            frames.append((entry.tb_frame, entry.tb_lasti))
        elif _is_outermost(entry.tb_frame):
            frames = []
        entry = entry.tb_next
    return _sites(frames or ())


def _sites(frames: Iterable[tuple[types.FrameType, int]]) -> Stack:
    own = itertools.dropwhile(lambda each: is_ours(each[0].f_globals.get("__name__")), frames)
    return tuple(Site(f.f_code, offset, str(f.f_globals.get("__name__"))) for f, offset in own)


def locate(frame: types.FrameType | None) -> SourceLine:
    """The innermost line of user code on the stack or, failing that, of a library above torch."""
    fallback = None
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if _is_outermost(frame):
            break
        if not is_library(module):
            fallback = frame
            break
        if fallback is None and module.startswith(_TELLING_MODULES):
            fallback = frame
        frame = frame.f_back
    if fallback is None:
        return UNKNOWN_LINE
    return SourceLine(path=fallback.f_code.co_filename, number=fallback.f_lineno)


def _entry_point(frame: types.FrameType | None) -> str | None:
    """The public library function through which user code came to this frame."""
    entry = None
    while frame is not None and not _is_outermost(frame):
        if not is_library(module := frame.f_globals.get("__name__")):
            return entry
        if "._" not in (name := f"{module}.{frame.f_code.co_name}"):
            entry = name
        frame = frame.f_back
    return None


def _is_outermost(frame: types.FrameType) -> bool:
    return frame.f_code is call_step.__code__


def _defining_module(owner: object, name: str) -> str | None:
    kind = owner if isinstance(owner, type) else type(owner)
    return next((cls.__module__ for cls in reversed(kind.__mro__) if name in vars(cls)), None)


def _is_warning(frame: types.FrameType | None) -> bool:
    """Whether a warning is being shown, which is no effect of the step itself."""
    while frame is not None and frame.f_code.co_name != "_showwarnmsg":
        frame = frame.f_back
    return frame is not None


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return all(_equal(value, right[key]) for key, value in left.items())
    return bool(np.array_equal(left, right) if isinstance(left, np.ndarray) else left == right)
