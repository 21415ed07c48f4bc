"""Inductor for the simulated card: it compiles for the CPU, and the card launches the result."""

import torch

from support import npu
from torchrl_ext.devices.npu import Npu
from torchrl_ext.fusion.backends.inductor import choice
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend


class OnTheHost(InductorBackend):
    def __init__(self, device):
        super().__init__(device)
        self.target = torch.device("cpu")

    def bind(self, kernel, tensor):
        compiled = super().bind(kernel, lambda view: npu._host(tensor(view)))

        def call(touch):
            for argument in compiled.args:
                touch(argument)
            npu.counts["compiled calls"] += 1
            compiled()

        return lambda: npu._launch(self.device.torch.index, call)


def install(set_attribute=setattr):
    set_attribute(Npu, "has_inductor", lambda self: True)
    set_attribute(Npu, "prepare_inductor", lambda self: None)
    set_attribute(choice, "InductorBackend", OnTheHost)
