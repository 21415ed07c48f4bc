"""Ascend cards. torch loads torch_npu by itself, and `torch.npu` exists only after that."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchrl_ext.devices.accelerator import THIS_THREAD_ONLY, Accelerator

# They take their seed on the host, which a capture forbids. `exponential_` does so on newer cards.
SEEDED_ON_HOST = (
    *("bernoulli", "bernoulli_", "exponential", "exponential_"),
    *("randperm", "_npu_dropout"),
)
# They exist only as old-style ("aclop") kernels, which torch_npu refuses in a capture. `nn.LSTM`
# and `nn.GRU` come down to them where CANN lacks the newer kernels.
OLD_STYLE_RECURRENT = (
    *("lstm_cell", "npu_lstm_cell", "npu_lstm_cell_backward", "npu_gru", "npu_gru_backward"),
    *("npu_lstm", "npu_lstm_backward", "npu_lstm_data", "npu_lstm_data_backward"),
)
UNCAPTURABLE = {
    **dict.fromkeys(SEEDED_ON_HOST, "It could be computed from torch.rand instead"),
    **dict.fromkeys(OLD_STYLE_RECURRENT, "The cells of torchrl.modules can be captured"),
}
# An op of torch_npu with such an argument is a collective, which must not be run twice.
GROUP_ARGUMENTS = {"hcom", "group", "group_ep", "group_tp"}


class Npu(Accelerator):
    kind = "npu"
    collective_backend = "hccl"
    collective_advice = "Check the cards with npu-smi info, and set HCCL_IF_IP across nodes."
    ray_resource = "NPU"
    supports_float64 = False
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    graph_class = "NPUGraph"
    capture_options = THIS_THREAD_ONLY
    uncapturable = UNCAPTURABLE

    @classmethod
    def why_absent(cls) -> str:
        if cls._module() is None:
            return "torch_npu is not loaded; install Ascend's CANN toolkit, then the npu extra."
        return f"Check the driver (npu-smi info) and {cls.visibility_variable}."

    def has_inductor(self) -> bool:
        return "torch_npu" in sys.modules and find_spec("torch_npu._inductor") is not None

    def prepare_inductor(self) -> str | None:
        if find_spec("triton") is None:
            return "triton-ascend is not installed"
        # Ascend's Triton and NVIDIA's are two packages, and both are imported as `triton`.
        if find_spec("triton.backends.ascend") is None:
            return "the installed Triton has no Ascend back end; install triton-ascend in its place"
        import_module("torch_npu._inductor")  # It registers its code generator.
        return None

    @classmethod
    def owns_op(cls, op: Any) -> bool:
        names = {a.name for a in op._schema.arguments if "str" in str(a.type)}
        return not names & GROUP_ARGUMENTS

    @classmethod
    def tf32_enabled(cls) -> bool:
        return cls._module().matmul.allow_hf32  # Ascend's equal of TF32.

    @contextmanager
    def _tf32(self) -> Iterator[None]:
        self._module().matmul.allow_hf32 = True
        try:
            yield
        finally:
            self._module().matmul.allow_hf32 = False
