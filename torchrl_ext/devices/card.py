"""What accelerators with numbered cards and streams have in common."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, Self

import torch
from torch import Generator

from torchrl_ext.devices.base import Device, Event, Stream
from torchrl_ext.errors import UsageError

# Other threads, such as the watchdog of collectives, may use the card during a capture.
THIS_THREAD_ONLY = {"capture_error_mode": "thread_local"}


class Card(Device):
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
    def _count(cls) -> int:
        module = cls._module()
        return module.device_count() if module is not None and module.is_available() else 0

    @classmethod
    def _why_absent(cls) -> str:
        return f"Check that torch was built for it, the driver, and {cls.visibility_variable}."

    @classmethod
    def _default_index(cls, share_cards: bool) -> int:
        if "LOCAL_RANK" not in os.environ:
            return cls._module().current_device()
        rank, count = int(os.environ["LOCAL_RANK"]), cls._count()
        if count == 1 and cls.visibility_variable in os.environ:
            return 0  # The launcher shows each rank only its own card.
        if rank >= count and not share_cards:
            raise UsageError(
                f"Local rank {rank} has no card: this node has {count} of kind {cls.kind!r}. "
                f"Start at most {count} ranks on it, or set distributed.share_cards=true."
            )
        return rank % count

    def activate(self) -> AbstractContextManager[object]:
        return self._module().device(self.torch.index)

    def stream(self) -> Stream:
        return CardStream(self)

    def event(self) -> Event:
        return CardEvent(self)

    def synchronize(self) -> None:
        self._module().synchronize(self.torch)

    def _current_stream(self) -> Any:
        return self._module().current_stream(self.torch)

    def _capture(
        self, work: Callable[[], None], stream: Any, generators: list[Generator]
    ) -> Callable[[], None]:
        graph = getattr(self._module(), self.graph_class)()
        with warnings.catch_warnings(action="ignore"):  # Newer versions find them by themselves.
            for generator in generators:
                if generator is not self._generator():
                    graph.register_generator_state(generator)
        # Not the `graph` context, which synchronises the current card and, if the capture fails,
        # leaves its stream current.
        with stream:
            graph.capture_begin(**self.capture_options)
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def _total_memory(self) -> int:
        return self._module().get_device_properties(self.torch.index).total_memory

    def _peak_memory(self) -> int:
        return self._module().max_memory_reserved(self.torch.index)

    def _limit_memory(self, share: float) -> None:
        self._module().set_per_process_memory_fraction(float(share), self.torch.index)

    def _supports_bfloat16(self) -> bool:
        with self.activate():
            return self._module().is_bf16_supported()

    def _identity(self) -> str:
        visible = os.environ.get(self.visibility_variable)
        return visible.split(",")[self.torch.index].strip() if visible else str(self.torch.index)

    def _generator(self) -> Generator:
        self._module().init()
        return self._module().default_generators[self.torch.index]


class CardStream(Stream):
    def __init__(self, card: Card) -> None:
        self._card = card
        self._stream = card._module().Stream(card.torch)
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        stack = ExitStack()
        stack.enter_context(self._card._module().stream(self._stream))
        self._entered.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    def synchronize(self) -> None:
        self._stream.synchronize()


class CardEvent(Event):
    def __init__(self, card: Card) -> None:
        self._card = card
        self._event = card._module().Event()

    def record(self) -> None:
        self._event.record(self._card._current_stream())

    def query(self) -> bool:
        return self._event.query()

    def synchronize(self) -> None:
        self._event.synchronize()

    def wait(self) -> None:
        self._event.wait(self._card._current_stream())
