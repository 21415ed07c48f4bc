"""From what the user typed to a device handle."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import torch

from torchrl_ext.devices.base import Device
from torchrl_ext.devices.cpu import CPU, Cpu
from torchrl_ext.devices.cuda import Cuda
from torchrl_ext.devices.mps import Mps
from torchrl_ext.devices.npu import Npu
from torchrl_ext.devices.xpu import Xpu
from torchrl_ext.errors import UsageError, nearest

# "auto" takes the first that is present.
BACKENDS: dict[str, type[Device]] = {
    backend.kind: backend for backend in (Cuda, Npu, Xpu, Mps, Cpu)
}
_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")  # Such as M2 or M4-Pro.


def resolve_device(device: str | torch.device | Device = "auto") -> Device:
    """Turn "auto", "cpu", "cuda[:i]", "mps", "npu[:i]", "xpu[:i]" or a device into a handle.

    Without an index, a rank gets the card of its `LOCAL_RANK`, and a lone process the current
    card. Only "auto" ever falls back to the CPU.

    Args:
        device: A name, a `torch.device` or a `Device`. "auto" takes the first of CUDA, NPU, XPU,
            MPS and the CPU that is present.

    Raises:
        UsageError: The device is unknown, absent or out of range.

    Examples:
        >>> from torchrl_ext import resolve_device
        >>> resolve_device("cpu").torch
        device(type='cpu')
    """
    return resolve_for_rank(device, share_cards=False)


def resolve_for_rank(device: str | torch.device | Device, share_cards: bool) -> Device:
    if isinstance(device, Device):
        return device
    if not isinstance(device, str | torch.device):
        raise _refusal(f"A device is a string or a torch.device, not {device!r}.")
    # Parsed here, because torch.device("npu:0") raises where torch_npu is missing.
    text = str(device).strip().lower()
    if text == "auto":
        text = next(kind for kind, backend in BACKENDS.items() if backend.device_count())
    match = re.fullmatch(r"([a-z]+)(?:\s*:\s*([0-9]{1,9}))?", text)
    if match is None or match[1] not in BACKENDS:
        raise _refusal(f"Unknown device {str(device)!r}.{nearest(text, ['auto', *BACKENDS])}")
    backend = BACKENDS[match[1]]
    if not backend.device_count():
        raise _refusal(f"Device {text!r} is not available. {backend.why_absent()}")
    index = backend.default_index(share_cards) if match[2] is None else int(match[2])
    if index >= backend.device_count():
        raise _refusal(f"Device {text!r} is out of range.")
    return backend(index)


def available_devices() -> list[Device]:
    return [backend(i) for backend in BACKENDS.values() for i in range(backend.device_count())]


def hidden_cards() -> dict[str, str]:
    """The environment variables under which a process sees no card."""
    names = (getattr(backend, "visibility_variable", None) for backend in BACKENDS.values())
    return dict.fromkeys(filter(None, names), "")


def _refusal(cause: str) -> UsageError:
    return UsageError(f"{cause} Available: {', '.join(map(str, available_devices()))}.")


def precision_settings() -> tuple[object, ...]:
    """For the CPU and the accelerator: whether autocast is on, its dtype, and TF32."""
    accelerator = torch.accelerator.current_accelerator()
    on_cpu = torch.is_autocast_enabled(CPU.kind), torch.get_autocast_dtype(CPU.kind)
    if accelerator is None:
        return on_cpu
    kind = accelerator.type
    tf32 = BACKENDS.get(kind, Device).tf32_enabled()
    return *on_cpu, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), tf32


def current_index() -> int:
    """The accelerator that a name without an index means now. It initialises none."""
    accelerator = torch.accelerator.current_accelerator()
    return 0 if accelerator is None else BACKENDS.get(accelerator.type, Device).current_index()


def ray_resource_for_auto(nodes: Iterable[Mapping[str, float]]) -> str | None:
    """What device=auto reserves for a learner, given the resources of each node of a Ray cluster.

    Apple's GPU does not count. Ray offers it as one `GPU`, but all ranks of a Mac share it.
    """
    others = [node for node in nodes if not any(map(_APPLE_CHIP.fullmatch, node))]
    names = filter(None, (backend.ray_resource for backend in BACKENDS.values()))
    return next((name for name in names if any(node.get(name) for node in others)), None)
