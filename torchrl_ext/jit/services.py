"""Objects that a graph cannot hold, but that Python can call for it.

A replay buffer or the ranks are called in the middle of a step, as host callbacks. A call to a
logger or to `print` is put off until the step is over. While Python runs a step, each such object
is of a subclass that reports these calls, and refuses any other use.
"""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torchrl_ext.distributed.collectives import bind_sum
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.fusion import (
    HostCallback,
    Key,
    RecordedCall,
    Shortcut,
    Unfusable,
    UnguardedCall,
    locate,
    quiet_subclass,
)
from torchrl_ext.jit.numbers import Number, current
from torchrl_ext.jit.pytree import Flattener, Structure, Unflattener
from torchrl_ext.jit.stand_ins import Defer

Call = Callable[[HostCallback, TensorDictBase], TensorDictBase]


class Interface(NamedTuple):
    """The members of a class that a step may use."""

    callbacks: tuple[str, ...] = ()
    deferred: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()


# By package and class, so that none has to be imported.
INTERFACES = {
    ("torchrl", "ReplayBuffer"): Interface(
        ("sample", "add", "extend", "update_priority", "update_tensordict_priority")
    ),
    ("torchrl_ext", "Ranks"): Interface(
        ("average_", "broadcast_", "sum"), constants=("rank", "world_size", "device")
    ),
    ("torchrl", "Logger"): Interface(deferred=("log_scalar", "log_metrics", "log_histogram")),
    ("torch", "SummaryWriter"): Interface(deferred=("add_scalar", "add_scalars", "add_histogram")),
    ("logging", "Logger"): Interface(deferred=("debug", "info", "warning", "error", "log")),
    ("tqdm", "tqdm"): Interface(deferred=("update", "set_postfix", "set_description")),
}


@functools.lru_cache(maxsize=1024)
def interface_of(kind: type) -> Interface | None:
    names = ((str(cls.__module__).partition(".")[0], cls.__name__) for cls in kind.__mro__)
    return next((INTERFACES[name] for name in names if name in INTERFACES), None)


class _Thread(threading.local):
    services: Services | None = None  # Those of the step that this thread is running.


_thread, _lock = _Thread(), threading.Lock()
_users: dict[int, int] = {}  # How many steps watch each object, by its id.


class Services:
    """The services of one function.

    Attributes:
        pending: Calls made by a step that was then taken back. They must not be made again.
    """

    def __init__(self, defer: Defer) -> None:
        self.pending: deque[RecordedCall] = deque()
        self._defer = defer
        self._found: dict[int, Any] = {id(logging.root): logging.root}
        self._methods: dict[tuple[int, str], _Method] = {}
        self._watching: list[Any] | None = None
        self._call: Call | None = None

    def seals(self, value: object) -> bool:
        """Whether it is a service. A trace may be the first to find one."""
        kind: Any = type(value)
        if issubclass(kind, DistributedDataParallel):
            raise Unfusable(
                "DistributedDataParallel exchanges gradients where no trace sees it. Use the bare "
                "module, and average its gradients with Ranks.average_()"
            )
        if interface_of(kind) is None:
            return False
        if id(value) not in self._found:
            self._found[id(value)] = value
            if self._watching is not None:
                self._watch(value)
        return True

    @contextmanager
    def watched(self, call: Call | None) -> Iterator[None]:
        """Around a step. Without `call`, around a plain call that only has to answer `pending`."""
        self._watching, self._call = [], call
        outer, _thread.services = _thread.services, self
        try:
            for each in list(self._found.values()):
                self._watch(each)
            yield
        finally:
            watching, self._watching, _thread.services = self._watching, None, outer
            for each in watching:
                _count_user(each, -1)

    def look_up(self, service: Any, name: str, plain: Callable[[], Any]) -> Any:
        """What the step gets when it asks a service for an attribute."""
        kind: Any = type(service)
        interface = interface_of(kind)
        assert interface is not None
        if name in interface.callbacks and (self._call or self.pending):
            key = id(service), name
            method = self._methods.get(key) or self._methods.setdefault(key, _Method(service, name))
            return functools.partial(self._call_back, method)
        if self._call is None or name in (*interface.constants, "__class__") or is_importing():
            return plain()
        if name in interface.deferred:
            return lambda *args, **kwargs: self._defer(service, name, args, kwargs)
        if sys._getframe(2).f_globals is vars(logging):  # Another logger looks at its parent.
            return plain()
        raise Unfusable(
            f"{locate(sys._getframe())} uses {name!r} of a {kind.__name__}. Call only its "
            f"{', '.join(interface.callbacks or interface.deferred)}, and do the rest outside"
        )

    def print(self, *args: Any, **kwargs: Any) -> None:
        file = kwargs.pop("file", None)
        if file not in (None, sys.stdout, sys.stderr):
            raise Unfusable(f"{locate(sys._getframe())} prints to a file. Do that outside")
        self._defer(_Console, "error" if file is sys.stderr else "output", args, kwargs)

    def _watch(self, service: Any) -> None:
        assert self._watching is not None
        _count_user(service, 1)
        self._watching.append(service)

    def _call_back(self, method: _Method, *args: Any, **kwargs: Any) -> Any:
        alone = isinstance(method.service, Ranks) and method.service.world_size == 1
        if alone or not (self._call or self.pending):
            with _unwatched():
                return getattr(method.service, method.name)(*args, **kwargs)
        if self._call is None:
            known = self.pending.popleft()
            result = known.repeat(method, known.given)
        else:
            given = method.pack((args, kwargs))
            method.check("is given")
            result = self._call(method, given)
            method.check("returns")
        value = method.unpack(result, traced=self._call is not None)
        if isinstance(method.service, Ranks) and method.name.endswith("_"):
            return (*args, *kwargs.values())[0].copy_(value)
        return value


class _Method(HostCallback):
    """A method as a function over TensorDicts. Their one key says how to read the leaves."""

    def __init__(self, service: Any, name: str) -> None:
        self.service, self.name = service, name
        self._structures: dict[Structure, int] = {}
        self._objects: list[Any] = []

    def __str__(self) -> str:
        return f"{type(self.service).__name__}.{self.name}"

    def pack(self, value: Any) -> TensorDictBase:
        flat = Flattener()
        index = self._structures.setdefault(flat.add(value), len(self._structures))
        self._objects = flat.objects
        leaves = (each.tensor if type(each) is Number else each.detach() for each in flat.leaves)
        return TensorDict({str(index): TensorDict({str(i): t for i, t in enumerate(leaves)})})

    def unpack(self, data: TensorDictBase, traced: bool = False) -> Any:
        ((index, entries),) = data.items()
        leaves = [entries.get(str(i)) for i in range(len(entries.keys()))]
        return Unflattener(leaves, self._objects).build(list(self._structures)[int(index)])

    def check(self, verb: str) -> None:
        if self._objects:
            raise Unfusable(
                f"{self} {verb} a {type(self._objects[0]).__name__}. Keep to tensors and "
                "TensorDicts, or call it outside the function"
            )

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        with _unwatched(), torch._C.DisableTorchFunction():
            args, kwargs = self.unpack(data)
            return self.pack(getattr(self.service, self.name)(*args, **kwargs))

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError("A function has no dry runs.")

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        if not isinstance(ranks := self.service, Ranks) or self.name != "average_":
            return None
        (source,), (target,) = inputs.values(), outputs.values()
        add_up = bind_sum(ranks, source, target)

        def average() -> None:
            add_up()
            target.div_(ranks.world_size)

        return UnguardedCall(average)


class _Console:
    """`sys.stdout` may be another object at each call."""

    @staticmethod
    def output(*args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    @staticmethod
    def error(*args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs, file=sys.stderr)


@contextmanager
def _unwatched() -> Iterator[None]:
    services, texts, _thread.services, current.texts = _thread.services, current.texts, None, None
    try:
        yield
    finally:
        _thread.services, current.texts = services, texts


def _count_user(service: Any, change: int) -> None:
    """The first step to watch an object changes it, and the last puts it back."""
    with _lock:
        before = _users.pop(id(service), 0)
        if before + change:
            _users[id(service)] = before + change
        if before and before + change:
            return
        kind: Any = type(service)
        object.__setattr__(service, "__class__", kind.__bases__[1] if before else _watched(kind))


def deferred_print(*args: Any, **kwargs: Any) -> None:
    assert _thread.services is not None
    _thread.services.print(*args, **kwargs)


def call_function(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the user's function. `is_importing` looks up the stack as far as this frame."""
    return function(*args, **kwargs)


def is_importing() -> bool:
    """What an import logs happens once, and is no part of the step."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda code: code is not call_function.__code__, codes)
    return any(code.co_name == "_find_and_load" for code in inside)


@functools.cache
def _watched(kind: Any) -> type:
    def __getattribute__(service: Any, name: str) -> Any:
        plain = functools.partial(kind.__getattribute__, service, name)
        services = _thread.services
        return plain() if services is None else services.look_up(service, name, plain)

    members = {"__getattribute__": __getattribute__, "__module__": kind.__module__}
    return quiet_subclass(kind, {**members, "__slots__": ()})
