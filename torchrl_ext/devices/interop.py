"""Keeps Warp and JAX on the same device as torch. Each has a current device of its own."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torchrl_ext.devices.base import Device
from torchrl_ext.devices.cpu import CPU
from torchrl_ext.errors import UsageError

SECONDS_BEFORE_NOTICE = 15

_jax_devices: dict[Device, Any] = {}


def simulation_device(device: Device) -> Device:
    """Where a Warp or JAX simulator runs: on this device if it can, or else on the CPU."""
    return device if device.runs_warp_and_jax else CPU


def warp_scope(device: Device) -> AbstractContextManager[object]:
    """Inside, Warp allocates on this device, and works on torch's current stream."""
    warp = sys.modules["warp"]
    scope = warp.ScopedDevice(str(device))
    if device == CPU:
        return scope
    with ExitStack() as stack:
        stack.enter_context(scope)
        stack.enter_context(warp.ScopedStream(warp.stream_from_torch(device.torch)))
        return stack.pop_all()


def warp_capture(device: Device, work: Any) -> Any:
    """A Warp graph of the work. A card's default stream cannot be captured, so another is."""
    warp = sys.modules["warp"]
    device.synchronize()
    with device.stream(), warp_scope(device), warp.ScopedCapture(device=str(device)) as capture:
        work()
    return capture.graph


@contextmanager
def compiling_warp() -> Iterator[None]:
    """One notice if it takes long, in place of Warp's line for each module."""
    warp, warn = sys.modules["warp"], logging.getLogger("torchrl_ext").warning
    text = "torchrl_ext: Warp is compiling kernels. It keeps them for later runs."
    notice, level = threading.Timer(SECONDS_BEFORE_NOTICE, warn, [text]), warp.config.log_level
    warp.config.log_level = max(level, warp.LOG_WARNING)
    notice.start()
    try:
        yield
    finally:
        notice.cancel()
        warp.config.log_level = level


def follow(device: Device) -> AbstractContextManager[object]:
    """Make a card current for Warp and JAX too, where this process uses them."""
    with ExitStack() as stack:
        if "warp" in sys.modules:
            stack.enter_context(sys.modules["warp"].ScopedDevice(str(device)))
        if device in _jax_devices:
            stack.enter_context(sys.modules["jax"].default_device(_jax_devices[device]))
        return stack.pop_all()


def confine_jax(device: Device) -> None:
    """Show JAX one device, and let it take memory as needed. It works until JAX first computes."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if device == CPU:
        if not jax.config.jax_platforms:
            jax.config.update("jax_platforms", "cpu")
    elif "JAX_CUDA_VISIBLE_DEVICES" not in os.environ:
        jax.config.update("jax_cuda_visible_devices", str(device.torch.index))


def jax_device(device: Device) -> Any:
    import jax

    try:
        found = [d for d in jax.local_devices(backend=device.kind) if _is(d, device)]
    except RuntimeError:
        found = []
    if not found:
        raise UsageError(
            f"JAX cannot use {device}. Install its build for that card, such as 'jax[cuda13]', "
            "check JAX_PLATFORMS, and keep one process to one device."
        )
    return _jax_devices.setdefault(device, found[0])


def _is(theirs: Any, ours: Device) -> bool:
    return ours == CPU or theirs.local_hardware_id == ours.torch.index
