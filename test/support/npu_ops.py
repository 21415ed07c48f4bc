"""The simulated card's ops that the CPU lacks, or that reach their gradient by another way."""

import math

import torch

aten = torch.ops.aten


def lstm_cell(x, hx, w_ih, w_hh, b_ih=None, b_hh=None):
    """As in torch_npu: a kernel of the card with no backward, which has ops with one inside."""
    return aten._thnn_fused_lstm_cell(x @ w_ih.t(), hx[0] @ w_hh.t(), hx[1], b_ih, b_hh)[:2]


class Gather(torch.autograd.Function):
    """As in torch_npu: the backward is an op outside aten."""

    @staticmethod
    def forward(context, source, dim, index):
        context.arguments = source.shape, dim, index, False
        with torch._C._AutoDispatchBelowAutograd():
            return aten.gather(source, dim, index)

    @staticmethod
    def backward(context, grad):
        return torch.ops.npu.npu_gather_backward(grad, *context.arguments), None, None


def gather_backward(grad, size, dim, index, sparse_grad):
    return grad.new_zeros(size).scatter_add_(dim, index, grad)


def fused_lstm(from_input, from_hidden, cell, b_ih=None, b_hh=None):
    i, f, g, o = (from_input + from_hidden + (0 if b_ih is None else b_ih + b_hh)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def fused_lstm_backward(d_hidden, d_cell, before, cell, workspace, has_bias):
    (i, f, g, o), squashed = workspace.chunk(4, 1), cell.tanh()
    d_hidden, d_cell = (torch.zeros_like(cell) if d is None else d for d in (d_hidden, d_cell))
    d_cell = d_cell + d_hidden * o * (1 - squashed**2)
    parts = [g * i * (1 - i), before * f * (1 - f), i * (1 - g**2)]
    d_gates = torch.cat([*(d_cell * part for part in parts), d_hidden * squashed * o * (1 - o)], 1)
    return d_gates, d_cell * f, d_gates.sum(0) if has_bias else None


def fused_gru(from_input, from_hidden, hidden, b_ih=None, b_hh=None):
    if b_ih is not None:
        from_input, from_hidden = from_input + b_ih, from_hidden + b_hh
    (ir, iz, new), (hr, hz, hn) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (new + r * hn).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hn], 1)


def fused_gru_backward(grad, workspace, has_bias):
    r, z, n, hidden, hn = workspace.chunk(5, 1)
    d_n = grad * (1 - z) * (1 - n**2)
    d_r, d_z = d_n * hn * r * (1 - r), grad * (hidden - n) * z * (1 - z)
    d_input, d_hidden = torch.cat([d_r, d_z, d_n], 1), torch.cat([d_r, d_z, d_n * r], 1)
    biases = [d.sum(0) if has_bias else None for d in (d_input, d_hidden)]
    return d_input, d_hidden, grad * z, *biases


def _attention_weights(query, key):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1)


def attention(query, key, value, *options, **more):
    """CUDA's efficient kernel, without a mask or dropout. `_run` leaves the last two on the CPU."""
    seed, offset = torch.tensor(0), torch.tensor(0)
    return _attention_weights(query, key) @ value, torch.zeros(query.shape[:-1]), seed, offset


def attention_backward(grad, query, key, value, *options, **more):
    weights, d_weights = _attention_weights(query, key), grad @ value.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    d_scores = d_scores / math.sqrt(query.shape[-1])
    return d_scores @ key, d_scores.mT @ query, weights.mT @ grad, None


ON_THE_HOST = {
    "_thnn_fused_lstm_cell": fused_lstm,
    "_thnn_fused_lstm_cell_backward_impl": fused_lstm_backward,
    "_thnn_fused_gru_cell": fused_gru,
    "_thnn_fused_gru_cell_backward": fused_gru_backward,
    "_scaled_dot_product_efficient_attention": attention,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
}


def install(run):
    """`run(op, *args)` launches an op. Returns the libraries, which have to be kept."""

    def convolution_backward(grad, x, weight, *options):
        return run(aten.convolution_backward.default, grad, x, weight, weight.shape[:1], *options)

    globals()["__name__"] = "torch.npu.ops"  # A part of torch, as npu.py is.
    own, kernels = torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")
    own.define(
        "npu_gather_backward(Tensor grad, int[] size, int dim, Tensor index, bool sparse_grad)"
        " -> Tensor"
    )
    own.impl("npu_gather_backward", gather_backward, "CPU")
    for name, function in ON_THE_HOST.items():
        kernels.impl(name, function, "CPU")
    kernels.impl("lstm_cell", lstm_cell, "PrivateUse1")
    kernels.impl("lstm_cell", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    kernels.impl("gather", lambda *args, **_: Gather.apply(*args), "AutogradPrivateUse1")
    kernels.impl(
        "convolution_overrideable", lambda *a: run(aten.convolution.default, *a), "PrivateUse1"
    )
    kernels.impl("convolution_backward_overrideable", convolution_backward, "PrivateUse1")
    return own, kernels
