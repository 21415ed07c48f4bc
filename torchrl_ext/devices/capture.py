"""Runs the same device work again and again, as a device graph where the backend has them."""

from __future__ import annotations

from collections.abc import Callable

from torch import Generator

from torchrl_ext.devices.base import Device


class Captured:
    """Does `work` whenever it is called. The work must use only memory that stays in place.

    The first call runs it on the capture stream, so that libraries set themselves up there. The
    second captures it. Replays go to the device's current stream, and advance the generators.

    Args:
        device: Where all of the work runs.
        work: The work.
        generators: Those that it draws from.
        on_failure: Told why, if capture fails. The work then goes on running uncaptured.
    """

    def __init__(
        self,
        device: Device,
        work: Callable[[], None],
        generators: list[Generator],
        on_failure: Callable[[str], None],
    ) -> None:
        self._device, self._work = device, work
        self._generators, self._on_failure = generators, on_failure
        self._next: Callable[[], None] | None = None if device.can_capture else work
        self._stream = device.stream()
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
            with self._stream:
                before.wait()
                try:
                    self._work()
                finally:
                    after.record()
        finally:
            after.wait()

    def _capture(self) -> Callable[[], None]:
        states = [generator.get_state() for generator in self._generators]
        try:
            return self._device.capture(self._work, self._stream, self._generators)
        except Exception as error:
            cause = error.__context__ or error  # Ending a broken capture raises as well.
            self._on_failure(f"capture failed ({str(cause).strip().splitlines()[0]})")
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            return self._work
