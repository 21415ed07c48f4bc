"""Runs a function of tensors as a fused loop."""

from unittest import mock

import torch
from tensordict import TensorDict

from torchrl_ext.fusion import FusedLoop, Ledger, Options, OutputBuffer
from torchrl_ext.fusion.backends.cpp import backend


def make_loop(step, roots, compile=True):
    options = Options(compiles=compile)
    return FusedLoop("test", step, roots, options, Ledger(options))


def fused_rows(function, inputs, steps=4, compile=True):
    """The loop, and `function(*inputs)` as each step computed it. The last steps are replays."""

    def step(carry):
        results = function(*(tensor.clone() for tensor in inputs))
        return TensorDict({f"{i:03}": result for i, result in enumerate(results)}), carry

    loop = make_loop(step, {"inputs": inputs, "function": function}, compile)
    output = OutputBuffer(steps)
    with torch.no_grad(), mock.patch.object(backend, "STEPS_TO_HOIST", 0):  # As in a long run.
        loop.run(TensorDict(), output)
    assert loop.refusal is None, loop.refusal
    return loop, [[column[step] for column in output.columns] for step in range(steps)]
