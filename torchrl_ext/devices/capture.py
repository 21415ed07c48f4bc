"""Runs the same device work again and again, as a device graph where the backend has them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchrl_ext.devices.base import Device, Stream, rewinding
from torchrl_ext.devices.compare import Pair, first_difference

TRIAL_ROUNDS = 2  # The second shows a graph that draws the same numbers at every replay.

_capture_lock = threading.Lock()  # Work of another thread on the capture stream would be captured.


class Effects(NamedTuple):
    """What some work does, so that it can be tried and taken back.

    Attributes:
        memory: All that it writes.
        results: The part of that which matters afterwards, and all that its random ops draw. Each
            has a label for messages.
        generators: Those that it draws from.
        reference: Does the same with torch's own ops, if the work has generated kernels. It shows
            how far rounding can move each result.
    """

    memory: list[Tensor]
    results: list[tuple[str, Tensor]]
    generators: list[Generator]
    reference: Callable[[], None] | None = None


class _NoGraph(Exception):
    """Says why there is no sound graph."""


class Captured:
    """Does `work` whenever it is called. The work must use only memory that stays in place.

    The first call runs it on the capture stream, so that libraries set themselves up there. The
    second captures it, and compares replays with the work itself: a backend may leave an op out of
    a graph without any error. Replays go to the device's current stream, and advance generators.

    Args:
        device: Where all of the work runs.
        work: The work.
        effects: What it does.
        on_failure: Told why, if there is no sound graph. The work then goes on running uncaptured.
    """

    def __init__(
        self,
        device: Device,
        work: Callable[[], None],
        effects: Effects,
        on_failure: Callable[[str], None],
    ) -> None:
        self._device, self._work = device, work
        self._effects, self._on_failure = effects, on_failure
        self._next: Callable[[], None] | None = None if device.can_capture else work
        self._warm = False

    def __call__(self) -> None:
        with self._device.activate():
            if self._next is None and not self._warm:
                self._warm_up()
                return
            if self._next is None:
                self._next = self._capture()
            self._next()

    def _warm_up(self) -> None:
        self._warm = True
        before, after = self._device.event(), self._device.event()
        before.record()
        try:
            with _capture_lock, _capture_stream(self._device):
                before.wait()
                try:
                    self._work()
                finally:
                    after.record()
        finally:
            after.wait()

    def _capture(self) -> Callable[[], None]:
        try:
            return self._checked_graph()
        except _NoGraph as failure:
            self._on_failure(str(failure))
        except torch.OutOfMemoryError:
            self._on_failure("it runs uncaptured, as there is not enough memory to check its graph")
        return self._work

    def _checked_graph(self) -> Callable[[], None]:
        """What replays the work, and has given the same results. It leaves all as it was."""
        memory, results, _, reference = self._effects
        originals = [tensor.clone() for tensor in memory]
        # Before the graph takes memory for its temporaries, so that they need room only once.
        expected = self._try(self._work, originals)
        replay = self._graph()
        actual = self._try(replay, originals)
        # Each result is back at its value from before the work.
        pairs = [
            Pair(label, actual[i], expected[i], before)
            for i, (label, before) in enumerate(results * TRIAL_ROUNDS)
        ]
        pair = first_difference(pairs, rerun=lambda: self._try(reference or self._work, originals))
        if pair is not None:
            raise _NoGraph(f"it runs uncaptured, as a replay differs in {pair.name}")
        return replay

    def _graph(self) -> Callable[[], None]:
        device, generators = self._device, self._effects.generators
        with rewinding(generators):
            try:
                with _capture_lock:
                    return device.capture(self._work, _capture_stream(device), generators)
            except Exception as error:
                # Ending a broken capture raises as well, so the cause is the error before that.
                cause = _first_line(error.__context__ or error)
                raise _NoGraph(f"capture failed ({cause})") from None

    def _try(self, run: Callable[[], None], originals: list[Tensor]) -> list[Tensor]:
        """The results of a few rounds from the same memory, as generators go on. All is undone."""
        memory, results, generators, _ = self._effects
        found = []
        with rewinding(generators):
            for _ in range(TRIAL_ROUNDS):
                try:
                    run()
                    found += [tensor.clone() for _, tensor in results]
                finally:  # This allocates nothing, so it works when memory has run out.
                    for tensor, original in zip(memory, originals, strict=True):
                        tensor.copy_(original)
        return found


@functools.cache
def _capture_stream(device: Device) -> Stream:
    """The one stream on which all graphs of a device are captured.

    Streams come from a small pool, and cuBLAS keeps a workspace for each. With ever new streams, a
    workspace can be freed while a graph that uses it lives on.
    """
    return device.stream()


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]
