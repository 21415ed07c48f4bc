"""The global switches of torch, tensordict and TorchRL that change what a step computes."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from tensordict.nn import composite_lp_aggregate, skip_existing
from tensordict.nn.probabilistic import interaction_type

from torchrl_ext.devices import CPU
from torchrl_ext.devices.resolve import current_index, precision_settings
from torchrl_ext.switches import NO_GARBAGE_COLLECTION, SharedSwitch


def torch_settings() -> Hashable:
    """Their present values. When these change, traces are thrown away."""
    return (
        torch.get_default_dtype(),
        _default_device(),
        current_index(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_inference_mode_enabled(),
        torch.distributions.Distribution._validate_args,
        precision_settings(),
        interaction_type(),
        composite_lp_aggregate(nowarn=True),
        skip_existing(),
        _recurrent_mode(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )


def _recurrent_mode() -> object:
    """Importing TorchRL would change torch's settings in a program that does not use it."""
    read = getattr(sys.modules.get("torchrl.modules"), "recurrent_mode", None)
    return None if read is None else read()


def _default_device() -> torch.device:
    """Any other than the CPU is a function mode, and counting those is far quicker."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else CPU.torch


@contextmanager
def visible_code() -> Iterator[None]:
    """Inside, a profile function sees all of a step's Python, and no other."""
    with (
        _NO_TORCH_COMPILE,
        NO_GARBAGE_COLLECTION,  # The finalisers that it runs are no part of a step.
        # A GPU's backward pass would otherwise run in a thread with no profile function.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@contextmanager
def visible_ops() -> Iterator[None]:
    """The same, and autocast's cache hides no op from a trace."""
    cached = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        with visible_code():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _bypass_torch_compile(stack: ExitStack) -> None:
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    # Dispatch modes set globals by which `torch.compile` decides to do nothing.
    module = vars(sys.modules["torch.utils._python_dispatch"])
    flags = {name: value for name, value in module.items() if name.startswith("_is_in_")}
    stack.callback(module.update, flags)
    if tell := module.get("set_is_in_mode_without_ignore_compile_internals"):
        stack.callback(tell, flags.get(_COMPILE_FLAG, False))


_COMPILE_FLAG = "_is_in_any_mode_without_ignore_compile_internals"
_NO_TORCH_COMPILE = SharedSwitch(_bypass_torch_compile)
