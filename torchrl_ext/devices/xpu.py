"""Intel cards."""

from torchrl_ext.devices.accelerator import Accelerator


class Xpu(Accelerator):
    kind = "xpu"
    collective_backend = "xccl"
    supports_float64 = False  # Only data-centre cards have it.
    visibility_variable = "ZE_AFFINITY_MASK"
    graph_class = "XPUGraph"
