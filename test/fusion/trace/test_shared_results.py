"""Ops whose results share a storage, alias an argument, are missing, or have unwritten bytes.

cuDNN's recurrent ops do all of that. Here they get CPU kernels that lay their results out alike.
"""

import itertools

import pytest
import torch
from support.twins import compare
from torch import nn

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Op
from torchrl_ext.fusion.runtime import launcher
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.trace import tracer

aten = torch.ops.aten
SIZES = [(4, 3), (4, 4), (4,), (4,)]
GAP = 2  # Elements after each weight's gradient that belong to none.


def parts(flat, gap=0):
    counts = [torch.Size(size).numel() for size in SIZES]
    pieces = flat.split([count + gap for count in counts])
    return [piece[:n].view(size) for piece, n, size in zip(pieces, counts, SIZES, strict=True)]


@pytest.fixture(autouse=True)
def kernels():
    """One step of a tanh RNN. Its backward op spoils the reserve, as cuDNN's may."""
    litter = itertools.count()

    def forward(x, weights, stride, flat, hidden, *_):
        flat = torch.cat([each.flatten() for each in weights]) if flat is None else flat
        from_input, from_hidden, *biases = parts(flat)
        out = (x @ from_input.T + hidden @ from_hidden.T + sum(biases)).tanh()
        reserve = torch.full((out.nbytes + 16,), next(litter) % 256, dtype=torch.uint8)
        reserve[:-16] = (1 - out.square()).flatten().view(torch.uint8)
        return out, out.clone(), out.new_empty(0), reserve, flat

    def backward(x, weights, stride, flat, hidden, cell, out, gradient, *rest):
        reserve = rest[-2]
        inner = gradient[0] * reserve[:-16].view(torch.float32).view(-1, 4)
        reserve.zero_()
        gradients = parts(torch.full((len(flat) + 4 * GAP,), float(next(litter))), GAP)
        values = inner.T @ x[0], inner.T @ hidden[0], inner.sum(0), inner.sum(0)
        torch._foreach_copy_(gradients, values)
        return (inner @ parts(flat)[0])[None], None, None, gradients

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", forward, "CPU")
        library.impl("_cudnn_rnn_backward", backward, "CPU")
        yield


class Recurrent(nn.Module):
    def __init__(self, flattened):
        super().__init__()
        flat = torch.randn(36) / 2
        self.flat = flat if flattened else None
        self.weights = nn.ParameterList(p if flattened else p.clone() for p in parts(flat))

    def forward(self, x):
        hidden = x.new_full((1, len(x), 4), 0.5)
        options = (1, 4, 0, 1, False, 0.0, True, False, [], None)
        weights = list(self.weights)
        return torch._cudnn_rnn(x[None], weights, 4, self.flat, hidden, None, *options)[0]


def descend(wrap, flattened=True, clear="first", select=lambda x: x, twice=False):
    network = Recurrent(flattened)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)

    @wrap
    def update(x):
        loss = (network(select(x)) - 1).square().mean()
        if clear == "first":
            optimizer.zero_grad()
        if twice:
            loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        if clear == "last":
            optimizer.zero_grad()
        return loss.detach()

    losses = [update(torch.randn(5, 3)) for _ in range(12)]
    return losses, [(weight.detach(), weight.grad) for weight in network.parameters()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flattened": False},
        {"clear": "last"},
        {"clear": "never"},
        {"twice": True},
        {"select": lambda x: x if x.sum() > 0 else x * 2},
        {"select": lambda x: x[x[:, 0] >= x[0, 0]]},
    ],
    ids=["flat", "scattered", "cleared last", "accumulated", "twice", "branches", "sizes"],
)
def test_every_weight_moves_as_in_the_plain_update(options):
    (update,) = compare(lambda wrap: descend(wrap, **options))
    assert update.plan.compiled


def test_each_result_is_recorded(monkeypatch):
    traces, verify = [], tracer.verify
    monkeypatch.setattr(tracer, "verify", lambda *args: traces.append(args[0]) or verify(*args))
    compare(descend)
    ops = {node.target: node for node in traces[-1].nodes if isinstance(node, Op)}
    forward, backward = ops[aten._cudnn_rnn.default], ops[aten._cudnn_rnn_backward.default]
    *_, reserve, flat = forward.results
    assert flat is None and not forward.results_share_a_buffer
    assert backward.results[1:3] == (None, None) and backward.results_share_a_buffer
    assert [view.size for view in backward.results[3:]] == SIZES
    assert schemas.workspaces(forward) == schemas.workspaces(backward) == {reserve}


def test_a_capture_would_not_be_judged_by_the_reserve(monkeypatch):
    programs, assemble = [], Program._assemble
    monkeypatch.setattr(Program, "_assemble", lambda self: programs.append(self) or assemble(self))
    compare(descend)
    memory = programs[-1].memory
    results = [
        result
        for run in memory.plan.schedule.runs()
        for result in launcher._effects([run], memory).results
        if "_cudnn_rnn" in result[0]
    ]
    assert len(results) > 4 and all(tensor.dtype is torch.float32 for _, tensor in results)
