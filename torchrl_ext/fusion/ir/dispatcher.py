"""Which kernels torch's dispatcher has for an op. Uses private names of torch."""

from __future__ import annotations

import functools
from typing import Any

import torch


@functools.cache
def has_device_kernel(target: Any, device_type: str) -> bool:
    """Whether the backend itself implements this overload, so that no fallback is involved."""
    return _has_kernel(target, torch._C._dispatch_key_for_device(device_type))


@functools.cache
def has_derivative(target: Any, device_type: str) -> bool:
    """Whether autograd handles the op as a whole. If not, only the ops inside it are seen."""
    keys = ("Autograd", f"Autograd{torch._C._dispatch_key_for_device(device_type)}")
    return target.namespace == "prim" or any(_has_kernel(target, key) for key in keys)


@functools.cache
def is_composite(target: Any, device_type: str) -> bool:
    """Whether the op is only a sequence of other ops on this kind of device."""
    return (
        target.namespace != "prim"
        and _has_kernel(target, "CompositeImplicitAutograd")
        and not has_device_kernel(target, device_type)
    )


def call_composite(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run that sequence as C++ has it. `target.decompose` would prefer a version in Python."""
    return target._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def call_device_kernel(
    target: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the op's kernel for a device, past every mode and past autograd."""
    key = torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device_type))
    return target.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _has_kernel(target: Any, key: str) -> bool:
    name, parsed = target.name(), torch._C._dispatch_key_parse(key)
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, parsed):
        return False
    return not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, parsed)
