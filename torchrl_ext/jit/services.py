"""Objects that a graph cannot hold, but that Python can call for it, in the middle of a step.

While Python runs a fused function, their classes report these calls and refuse any other use. Other
threads get the classes' own behaviour.
"""

from __future__ import annotations

import builtins
import functools
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.parallel import DistributedDataParallel

from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.fusion import Unfusable, Witness, is_library, locate, stack_of, torch_settings
from torchrl_ext.jit import texts
from torchrl_ext.jit.arguments import Call
from torchrl_ext.jit.methods import Answers, Method, called_from
from torchrl_ext.switches import SharedSwitch


class Interface(NamedTuple):
    """The members of a class that a function may use."""

    methods: tuple[str, ...]
    logs: bool = False
    constants: tuple[str, ...] = ()


# By module and class, so that none has to be imported.
INTERFACES = {
    ("torchrl.data", "ReplayBuffer"): Interface(
        ("sample", "add", "extend", "update_priority", "update_tensordict_priority"),
    ),
    (Ranks.__module__, "Ranks"): Interface(
        ("average_", "broadcast_", "sum"), constants=("rank", "world_size", "device")
    ),
    ("torchrl.record.loggers.common", "Logger"): Interface(
        ("log_scalar", "log_metrics", "log_histogram"), logs=True
    ),
    ("torch.utils.tensorboard.writer", "SummaryWriter"): Interface(
        ("add_scalar", "add_scalars", "add_histogram"), logs=True
    ),
    ("logging", "Logger"): Interface(
        ("debug", "info", "warning", "error", "critical", "log"),
        logs=True,
    ),
    ("tqdm.std", "tqdm"): Interface(("update", "set_postfix", "set_description"), logs=True),
}
FUNCTIONS = ((builtins, "print"), (warnings, "warn"))


class _Run(NamedTuple):
    """The function that a thread is running. With a `call`, it is a rehearsal."""

    services: Services
    witness: Witness | None
    call: Callable[..., TensorDictBase] | None
    context: dict[str, object]

    def refuse(self, reason: str) -> None:
        if self.call is not None:
            raise Unfusable(reason)
        if self.witness is not None:
            self.witness.refuse(reason)


class _Thread(threading.local):
    run: _Run | None = None


_thread = _Thread()


class Services:
    """The services of one function.

    Attributes:
        answers: The calls that must not be made again.
        takes_timers: Whether the clock is one. If not, a function is split where it reads that.
    """

    def __init__(self, takes_timers: bool) -> None:
        self.answers, self.takes_timers = Answers(), takes_timers
        self._methods: dict[Hashable, Method] = {}

    @contextmanager
    def reported(
        self, witness: Witness | None = None, call: Callable[..., TensorDictBase] | None = None
    ) -> Iterator[None]:
        """Around the real function, or around a rehearsal whose callbacks go through `call`."""
        outer, _thread.run = _thread.run, _Run(self, witness, call, _context())
        try:
            with _REPORTING:
                yield
        finally:
            _thread.run = outer

    def method(self, service: Any, name: str, function: Any, logs: bool, level: int) -> Method:
        """The method, as the line that is `level` frames above the caller's calls it."""
        frame = _caller()
        for _ in range(level):
            if frame.f_back is not None and frame.f_back.f_code is not Call.make.__code__:
                frame = frame.f_back
        code = frame.f_code
        site = code.co_filename, code.co_name, frame.f_lineno, id(frame.f_globals)
        if (key := (id(service), name, site, torch.is_grad_enabled())) not in self._methods:
            function = called_from(frame, function)
            self._methods[key] = Method(service, name, function, logs, key[-1], self.answers)
        return self._methods[key]


def is_service(value: object) -> bool:
    kind: Any = type(value)
    if issubclass(kind, DistributedDataParallel):
        raise Unfusable(
            "DistributedDataParallel exchanges gradients where no trace sees it. Use the bare "
            "module, and average its gradients with Ranks.average_()"
        )
    return interface_of(kind) is not None


@functools.lru_cache(maxsize=1024)
def interface_of(kind: type) -> Interface | None:
    return next((interface for cls, interface in _classes() if cls in kind.__mro__), None)


def is_rehearsing() -> bool:
    return _thread.run is not None and _thread.run.call is not None and not _is_importing()


def takes_timers() -> bool:
    return _thread.run is not None and _thread.run.services.takes_timers and not _is_importing()


def is_inside_function() -> bool:
    """Whether this thread is running a fused function, and watching it."""
    return _thread.run is not None


def leave_to_python(reason: str) -> None:
    """For code of ours whose effects no trace sees: a function that calls it is not replayed."""
    if _thread.run is not None:
        _thread.run.refuse(reason)


def _classes() -> Iterator[tuple[type, Interface]]:
    for (module, name), interface in INTERFACES.items():
        if (cls := vars(sys.modules.get(module, sys)).get(name)) is not None:
            yield cls, interface


def _context() -> dict[str, object]:
    """What a call can see of the `with` blocks around it, by the kind of call."""
    streams = id(sys.stdout), id(sys.stderr), id(warnings.filters)
    numpy = np.geterr(), np.geterrcall(), np.get_printoptions()
    return {
        "logs": streams,
        "values": (streams, torch_settings(), numpy),
        "other": torch_settings(),
    }


def _report(
    run: _Run, service: Any, name: str, function: Any, logs: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """A call of the function's to a service."""
    if isinstance(service, Ranks) and service.world_size == 1:
        with _unreported(None):
            return function(*args, **kwargs)
    level = 1
    if service is warnings or isinstance(service, logging.Logger):
        level = args[2] if service is warnings and args[2:] else kwargs.pop("stacklevel", 1)
        args = args[:2] if service is warnings else args
    if service is builtins and kwargs.get("file") is sys.stderr:
        del kwargs["file"]
        name, function = "print to stderr", _print_error
    elif service is builtins and kwargs.get("file") is sys.stdout:
        del kwargs["file"]
    if run.call is not None:
        method = run.services.answers.expected(service, name)
        with _unreported(None):
            value, marks = method.for_rehearsal(run.call, args, kwargs)
        texts.note_logged(marks, sys._getframe())
        return value
    with _unreported(run.witness):
        method = run.services.method(service, name, function, logs, level - 1)
        if obstacle := _inside_a_block(run, method):
            run.refuse(obstacle)
        if kwargs.get("exc_info") or kwargs.get("stack_info"):
            run.refuse(f"{locate(sys._getframe())} logs a traceback, which a graph cannot repeat")
        method.obstacle = None
        try:
            return method.for_function(args, kwargs)
        finally:
            if method.obstacle:
                run.refuse(method.obstacle)


def call_on_values(service: Any, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that sees only its arguments, or a generator's, as a graph's callback."""
    if (run := _thread.run) is None:
        return function(*args, **kwargs)
    if run.call is not None:
        method = run.services.answers.expected(service, name)
        with _unreported(None):
            return method.for_rehearsal(run.call, args, kwargs)[0]
    with _unreported(run.witness), run.witness.sampling() if run.witness else nullcontext():
        method = run.services.method(service, name, function, False, 0)
        method.obstacle, method.is_pure, method.stack = None, True, stack_of(sys._getframe(1))
        try:
            return method.for_function(args, kwargs)
        finally:
            if obstacle := method.obstacle or _inside_a_block(run, method):
                run.refuse(obstacle)


def _inside_a_block(run: _Run, method: Method) -> str | None:
    kind = "values" if method.is_pure else "logs" if method.logs else "other"
    if _context()[kind] == run.context[kind]:
        return None
    return (
        f"{locate(sys._getframe())} calls {method} inside a `with` block that a replay "
        "would leave out. Call it before or after the block"
    )


def _print_error(*args: Any, **kwargs: Any) -> None:
    print(*args, **kwargs, file=sys.stderr)


@contextmanager
def _unreported(witness: Witness | None) -> Iterator[None]:
    run, _thread.run = _thread.run, None
    if witness is not None:
        witness.paused = True
    try:
        yield
    finally:
        _thread.run = run
        if witness is not None:
            witness.paused = False


def _caller() -> types.FrameType:
    """The innermost frame that is neither ours nor of the module `logging`."""
    frame = sys._getframe()
    while frame.f_back is not None and any(frame.f_globals is each for each in _GO_BETWEENS):
        frame = frame.f_back
    return frame


_GO_BETWEENS = (globals(), vars(logging))


def _is_importing() -> bool:
    """What an import logs happens once, and is no part of the function."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Call.make.__code__:
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return frame is None


def _is_used(service: Any, name: str) -> bool:
    """Whether the function itself asks a service for this attribute."""
    if name == "__class__" or _is_importing():
        return False
    if not isinstance(service, logging.Logger):
        return True
    if is_library(_caller().f_globals.get("__name__")):
        return False  # If a library's own message is written, the watch sees that.
    by_logging = sys._getframe(2).f_globals is vars(logging)
    return not by_logging or name in (*INTERFACES["logging", "Logger"].methods, "isEnabledFor")


def _refuse_use(run: _Run, service: Any, name: str, interface: Interface) -> None:
    frame = _caller()
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__")):
        if frame.f_locals.get("self") is service and hasattr(type(service), frame.f_code.co_name):
            name = frame.f_code.co_name  # Such as `__len__`, and not what that uses.
        frame = frame.f_back
    run.refuse(
        f"{locate(sys._getframe())} uses {name!r} of a {type(service).__name__}. Call only its "
        f"{', '.join(interface.methods)}, and do the rest outside"
    )


def _reporting_members(cls: Any, interface: Interface) -> dict[str, Any]:
    get, assign = cls.__getattribute__, cls.__setattr__

    def __getattribute__(service: Any, name: str) -> Any:
        if (run := _thread.run) is None or name in interface.constants:
            return get(service, name)
        if _is_used(service, name):
            if name in interface.methods:
                function = functools.partial(call_method, name, service)
                function = get(service, name) if interface.logs else function
                return functools.partial(_report, run, service, name, function, interface.logs)
            _refuse_use(run, service, name, interface)
        return get(service, name)

    def __setattr__(service: Any, name: str, value: Any) -> None:
        if (run := _thread.run) is not None and _is_used(service, name):
            _refuse_use(run, service, name, interface)
        assign(service, name, value)

    return {"__getattribute__": __getattribute__, "__setattr__": __setattr__}


def call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _reporting_function(module: Any, name: str) -> Callable[..., Any]:
    function = getattr(module, name)

    def reporting(*args: Any, **kwargs: Any) -> Any:
        run = _thread.run
        if run is not None and not _is_importing() and not _is_silenced(module, run):
            return _report(run, module, name, function, True, *args, **kwargs)
        if module is warnings and not args[2:]:  # This frame is one more.
            kwargs["stacklevel"] = max(1, kwargs.get("stacklevel", 1)) + 1
        with _unreported(run and run.witness):
            return function(*args, **kwargs)

    return reporting


def _is_silenced(module: Any, run: _Run) -> bool:
    """Whether the function itself has switched warnings off around one."""
    if module is not warnings or _context()["logs"] == run.context["logs"] or not warnings.filters:
        return False
    return warnings.filters[0][0] == "ignore"


def _start_reporting(stack: ExitStack) -> None:
    for cls, interface in _classes():
        for name, member in _reporting_members(cls, interface).items():
            if name in vars(cls):
                stack.callback(setattr, cls, name, vars(cls)[name])
            else:
                stack.callback(delattr, cls, name)
            setattr(cls, name, member)
    for module, name in FUNCTIONS:
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, _reporting_function(module, name))


_REPORTING = SharedSwitch(_start_reporting)
