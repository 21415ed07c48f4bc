"""Ascend's ops that the CPU lacks, or that reach their gradient by another way."""

import torch

aten = torch.ops.aten


def lstm_cell(x, hx, w_ih, w_hh, b_ih=None, b_hh=None):
    """As in torch_npu: it has no backward of its own, and calls an old-style op that has one."""
    return torch.ops.npu.npu_lstm_cell(x, w_ih.t(), w_hh.t(), *hx, b_ih, b_hh)[:2]


class OldStyleLstmCell(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w_ih, w_hh, hidden, before, b_ih=None, b_hh=None):
        with torch._C._AutoDispatchBelowAutograd():
            results = torch.ops.npu.npu_lstm_cell(x, w_ih, w_hh, hidden, before, b_ih, b_hh)
        context.save_for_backward(x, w_ih, w_hh, hidden, before, *results[1:])
        context.mark_non_differentiable(results[2])
        return results

    @staticmethod
    def backward(context, d_hidden, d_cell, _):
        found = torch.ops.npu.npu_lstm_cell_backward(d_hidden, d_cell, *context.saved_tensors)
        wanted = zip((*found, found[-1]), context.needs_input_grad, strict=False)
        return tuple(gradient if needed else None for gradient, needed in wanted)


def old_style_lstm(x, w_ih, w_hh, hidden, before, b_ih=None, b_hh=None):
    return fused_lstm(x @ w_ih, hidden @ w_hh, before, b_ih, b_hh)


def old_style_lstm_backward(d_hidden, d_cell, x, w_ih, w_hh, hidden, before, cell, gates):
    d_gates, d_before, d_bias = fused_lstm_backward(d_hidden, d_cell, before, cell, gates, True)
    return d_gates @ w_ih.T, x.T @ d_gates, hidden.T @ d_gates, d_gates @ w_hh.T, d_before, d_bias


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


def gru_from_plain_ops(from_input, from_hidden, hidden, b_ih=None, b_hh=None):
    """As in torch_npu: no kernel, but ops that autograd sees, and no workspace."""
    if b_ih is not None:
        from_input, from_hidden = from_input + b_ih, from_hidden + b_hh
    (ir, iz, new), (hr, hz, hn) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (new + r * hn).tanh()
    return n + z * (hidden - n), hidden.new_empty(0)


# The ops of torch_npu's own namespace. Those of the LSTM keep fewer tensors than the real ones.
OWN_OPS = {
    "npu_gather_backward(Tensor grad, int[] size, int dim, Tensor index, bool sparse_grad)"
    " -> Tensor": gather_backward,
    "npu_lstm_cell(Tensor x, Tensor w_ih, Tensor w_hh, Tensor hidden, Tensor before,"
    " Tensor? b_ih=None, Tensor? b_hh=None) -> (Tensor, Tensor, Tensor)": old_style_lstm,
    "npu_lstm_cell_backward(Tensor d_hidden, Tensor d_cell, Tensor x, Tensor w_ih, Tensor w_hh,"
    " Tensor hidden, Tensor before, Tensor cell, Tensor gates)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)": old_style_lstm_backward,
}


def install(run):
    """`run(op, *args)` launches an op. Returns the libraries, which have to be kept."""

    def convolution_backward(grad, x, weight, *options):
        return run(aten.convolution_backward.default, grad, x, weight, weight.shape[:1], *options)

    globals()["__name__"] = "torch.npu.ops"  # A part of torch, as npu.py is.
    own, kernels = torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")
    for schema, function in OWN_OPS.items():
        own.impl(own.define(schema), function, "CPU")
    own.impl("npu_lstm_cell", OldStyleLstmCell.apply, "AutogradPrivateUse1")
    # Ascend has these two kernels, although its `lstm_cell` does not use them.
    kernels.impl("_thnn_fused_lstm_cell", fused_lstm, "CPU")
    kernels.impl("_thnn_fused_lstm_cell_backward_impl", fused_lstm_backward, "CPU")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_thnn_fused_gru_cell", gru_from_plain_ops, key)
    kernels.impl("lstm_cell", lstm_cell, "PrivateUse1")
    kernels.impl("lstm_cell", torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    kernels.impl("gather", lambda *args, **_: Gather.apply(*args), "AutogradPrivateUse1")
    kernels.impl(
        "convolution_overrideable", lambda *a: run(aten.convolution.default, *a), "PrivateUse1"
    )
    kernels.impl("convolution_backward_overrideable", convolution_backward, "PrivateUse1")
    return own, kernels
