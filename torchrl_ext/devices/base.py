"""The device handle. The defaults here describe a device that does its work at once."""

from __future__ import annotations

import os
import platform
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, Self

from torch import Generator, amp, bfloat16
from torch import device as TorchDevice

from torchrl_ext.errors import UsageError


class Event:
    """A mark in a device's queue of work."""

    def record(self) -> None:
        """Place the mark after the work queued so far on the device's current stream."""

    def query(self) -> bool:
        """Whether the work before the mark has finished."""
        return True

    def synchronize(self) -> None:
        """Block the host until the work before the mark has finished."""

    def wait(self) -> None:
        """Make later work on the device's current stream wait for the mark."""


class Stream:
    """A queue of work. `with stream:` sends the device's work to it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def synchronize(self) -> None:
        """Block the host until the queue is empty."""


class Device:
    """A handle on one device, the same for every backend. Get one from `resolve_device`.

    Public are the methods `activate`, `stream`, `event` and `synchronize`, and the attributes
    below. All else is the interface that a backend implements for this package, and may change.

    Attributes:
        torch: The `torch.device`.
        collective_backend: The `torch.distributed` backend through which its ranks talk.
        supports_float64: Whether tensors on it can be float64.

    Examples:
        >>> import torch
        >>> from torchrl_ext import resolve_device
        >>> device = resolve_device("auto")
        >>> with device.activate():
        ...     weights = torch.ones(3, device=device.torch)
        >>> device.synchronize()
    """

    kind: ClassVar[str]
    collective_backend: ClassVar[str] = "gloo"
    collective_advice: ClassVar[str] = (
        "Check that the nodes reach each other, and name their interface in GLOO_SOCKET_IFNAME."
    )
    supports_float64: ClassVar[bool] = True
    can_pin: ClassVar[bool] = False
    can_capture: ClassVar[bool] = False
    ray_resource: ClassVar[str | None] = None  # What Ray calls a card of this kind.
    # With device=auto, the trainer prefers the CPU below this many operations per forward pass.
    min_useful_flops: ClassVar[float] = 0
    runs_warp_and_jax: ClassVar[bool] = False  # Whether Warp and JAX can run on it.
    # By name, such as "bernoulli_", the ops that no graph can hold, and what to do about each.
    uncapturable: ClassVar[Mapping[str, str]] = {}
    inductor_options: ClassVar[Mapping[str, object]] = {}  # The settings that its code needs.

    def __init__(self, index: int | None = None) -> None:
        self.torch = TorchDevice(self.kind if index is None else f"{self.kind}:{index}")

    @classmethod
    def device_count(cls) -> int:
        """How many of this kind the process can use."""
        raise NotImplementedError

    @classmethod
    def why_absent(cls) -> str:
        """What to check when there is none of this kind."""
        return ""

    @classmethod
    def default_index(cls, share_cards: bool) -> int:
        """The index meant by a name that has none, such as "cuda"."""
        return 0

    @classmethod
    def current_index(cls) -> int:
        """The index that torch gives such a name in this thread."""
        return 0

    def activate(self) -> AbstractContextManager[object]:
        """Make this the current device inside a `with` block, for Warp and JAX too."""
        return nullcontext()

    def stream(self) -> Stream:
        """A new stream. On a device that has only one, it stands for that one."""
        return Stream()

    def event(self) -> Event:
        """A new event."""
        return Event()

    def synchronize(self) -> None:
        """Block the host until all work on this device has finished."""

    def default_generator(self) -> Generator:
        """The generator that random ops on this device use by default."""
        raise NotImplementedError

    def capture(
        self, work: Callable[[], None], stream: Any, generators: list[Generator]
    ) -> Callable[[], None]:
        """Record work on a stream without running it, and return what replays it."""
        raise NotImplementedError

    @classmethod
    def can_capture_op(cls, name: str) -> bool:
        return name not in cls.uncapturable

    @classmethod
    def owns_op(cls, op: Any) -> bool:
        """Whether an op in the namespace of this kind is a plain kernel, which can be replayed."""
        return False

    def has_inductor(self) -> bool:
        """Whether Inductor can generate code for this kind of accelerator."""
        return False

    def prepare_inductor(self) -> str | None:
        """Load what Inductor needs here. Returns what is missing, if anything."""
        return None

    def model_name(self) -> str:
        """What its maker calls it."""
        return platform.machine()

    def total_memory(self) -> int:
        """The bytes of memory that the device has."""
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def peak_memory(self) -> int:
        """The most bytes that this process has held here. For the host, all of its memory."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else 1024 * peak

    def limit_memory(self, share: float) -> None:
        """Hold torch's allocator to a share of the device's memory, where it has such a limit."""

    def supports_bfloat16(self) -> bool:
        return True

    def autocast(self, precision: str) -> Callable[[], AbstractContextManager[Any]]:
        """A function that returns a context manager, in which networks run at this precision."""
        if precision != "bfloat16":
            return nullcontext
        if not self.supports_bfloat16():
            raise UsageError(f"{self} has no bfloat16. Use precision=float32.")
        return partial(amp.autocast, self.kind, bfloat16, cache_enabled=False)

    @classmethod
    def tf32_enabled(cls) -> bool:
        """Whether float32 matrix products may round their inputs to about ten bits."""
        return False

    def matmul_precision(self, precision: str) -> AbstractContextManager[object]:
        """For "tf32", a block that allows that, where the device has it. It is for the process."""
        return self._tf32() if precision == "tf32" and not self.tf32_enabled() else nullcontext()

    def _tf32(self) -> AbstractContextManager[object]:
        return nullcontext()

    def identity(self) -> str:
        """A name for the physical card. Unlike its index, it is the same in every process."""
        return str(self)

    def collective_remedy(self, neighbours: list[str]) -> dict[str, str]:
        """Environment variables that collectives with the cards of these identities need."""
        return {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.torch == other.torch

    def __hash__(self) -> int:
        return hash(self.torch)

    def __str__(self) -> str:
        return str(self.torch)

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"


@contextmanager
def rewinding(generators: Iterable[Generator]) -> Iterator[None]:
    """On leaving, each generator is back at the state that it had on entering."""
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
