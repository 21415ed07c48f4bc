"""What accelerators with numbered cards and streams have in common."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, ClassVar, Self

import torch
from torch import Generator

from torchrl_ext.devices.base import Device, Event, Stream
from torchrl_ext.errors import UsageError
from torchrl_ext.switches import NO_GARBAGE_COLLECTION

# Other threads, such as the watchdog of collectives, may use the card during a capture.
THIS_THREAD_ONLY = {"capture_error_mode": "thread_local"}

_failed_graphs: list[object] = []


class Accelerator(Device):
    """A backend whose `torch.<kind>` module has the shape of `torch.cuda`.

    Every call names its card, because most of them otherwise act on the current one.
    """

    can_pin = can_capture = True
    ray_resource = "GPU"
    visibility_variable: ClassVar[str]
    graph_class: ClassVar[str]
    capture_options: ClassVar[dict[str, str]] = {}

    @classmethod
    def _module(cls) -> Any:
        return getattr(torch, cls.kind, None)

    @classmethod
    def device_count(cls) -> int:
        module = cls._module()
        return module.device_count() if module is not None and module.is_available() else 0

    @classmethod
    def why_absent(cls) -> str:
        return f"Check that torch was built for it, the driver, and {cls.visibility_variable}."

    @classmethod
    def default_index(cls, share_cards: bool) -> int:
        if "LOCAL_RANK" not in os.environ:
            return cls._module().current_device()
        rank, count = int(os.environ["LOCAL_RANK"]), cls.device_count()
        if count == 1 and cls.visibility_variable in os.environ:
            return 0  # The launcher shows each rank only its own card.
        if rank >= count and not share_cards:
            raise UsageError(
                f"Local rank {rank} has no card: this node has {count} of kind {cls.kind!r}. "
                f"Start at most {count} ranks on it, or set distributed.share_cards=true."
            )
        return rank % count

    @classmethod
    def current_index(cls) -> int:
        return cls._module().current_device() if cls._module().is_initialized() else 0

    def activate(self) -> AbstractContextManager[object]:
        return self._module().device(self.torch.index)

    def stream(self) -> Stream:
        return AcceleratorStream(self)

    def event(self) -> Event:
        return AcceleratorEvent(self)

    def synchronize(self) -> None:
        self._module().synchronize(self.torch)

    def _current_stream(self) -> Any:
        return self._module().current_stream(self.torch)

    def capture(
        self, work: Callable[[], None], stream: Any, generators: list[Generator]
    ) -> Callable[[], None]:
        with suppress(torch.OutOfMemoryError):
            return self._capture(work, stream, generators)
        gc.collect()  # Programs that were replaced lie in cycles, with their graphs' memory.
        return self._capture(work, stream, generators)

    def _capture(
        self, work: Callable[[], None], stream: Any, generators: list[Generator]
    ) -> Callable[[], None]:
        # A graph has memory of its own, and during a capture the allocator can release no other.
        self._module().empty_cache()
        graph = getattr(self._module(), self.graph_class)()
        try:
            self._record(graph, work, stream, generators)
        except BaseException:
            # Before torch 2.13, a failed capture leaves its generators refusing to draw until
            # another capture of them ends well, and the allocator with a pointer to the graph.
            _failed_graphs.append(graph)
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # It is empty.
                empty = getattr(self._module(), self.graph_class)()
                self._record(empty, lambda: None, stream, generators)
            with suppress(RuntimeError):
                graph.reset()
            raise
        return graph.replay

    def _record(
        self, graph: Any, work: Callable[[], None], stream: Any, generators: list[Generator]
    ) -> None:
        with warnings.catch_warnings(action="ignore"):  # Newer versions find them by themselves.
            for generator in generators:
                if generator is not self.default_generator():
                    graph.register_generator_state(generator)
        # Not the `graph` context, which synchronises the current card and, if the capture fails,
        # leaves its stream current. Garbage may hold an old graph, whose end breaks a capture.
        with NO_GARBAGE_COLLECTION, self._alone(), stream:
            self._capture_into(graph, work)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """No replay runs beside the start of a capture.

        All graphs read a generator's offset from one tensor, which a capture zeroes on its own
        stream. A replay that was still running would draw the first numbers of the seed again.
        """
        self.synchronize()
        yield
        self.synchronize()

    def _capture_into(self, graph: Any, work: Callable[[], None]) -> None:
        graph.capture_begin(**self.capture_options)
        try:
            work()
        finally:
            graph.capture_end()

    def has_inductor(self) -> bool:
        return True

    def prepare_inductor(self) -> str | None:
        usable = import_module("torch.utils._triton").has_triton()
        return None if usable else "Triton is not installed, or does not support this card"

    def model_name(self) -> str:
        return self._module().get_device_properties(self.torch.index).name

    def total_memory(self) -> int:
        return self._module().get_device_properties(self.torch.index).total_memory

    def peak_memory(self) -> int:
        return self._module().max_memory_reserved(self.torch.index)

    def limit_memory(self, share: float) -> None:
        self._module().set_per_process_memory_fraction(float(share), self.torch.index)

    def supports_bfloat16(self) -> bool:
        with self.activate():
            return self._module().is_bf16_supported()

    def identity(self) -> str:
        visible = os.environ.get(self.visibility_variable)
        return visible.split(",")[self.torch.index].strip() if visible else str(self.torch.index)

    def default_generator(self) -> Generator:
        self._module().init()
        return self._module().default_generators[self.torch.index]


class AcceleratorStream(Stream):
    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._stream = device._module().Stream(device.torch)
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        stack = ExitStack()
        stack.enter_context(self._device._module().stream(self._stream))
        self._entered.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    def synchronize(self) -> None:
        self._stream.synchronize()


class AcceleratorEvent(Event):
    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._event = device._module().Event()

    def record(self) -> None:
        self._event.record(self._device._current_stream())

    def query(self) -> bool:
        return self._event.query()

    def synchronize(self) -> None:
        self._event.synchronize()

    def wait(self) -> None:
        self._event.wait(self._device._current_stream())
