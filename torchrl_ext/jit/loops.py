"""The loops over time of an LSTM layer and of a GRU layer, each as one op.

A trace pays for each op that it records, so 128 steps of cells would cost more than set-up may.
These hold only what depends on the step before. All else is traced, for all steps at once.

Time is the first dimension. Where `starts` is set, which it is at time 0, the state is taken from
the given tensors. `goes_on` is its negation, in the dtype of the gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion import OWN_OPS

_LIBRARY = torch.library.Library(OWN_OPS, "FRAGMENT")
_ONE_LSTM_LAYER = {
    "mode": 2,
    "num_layers": 1,
    "has_biases": True,
    "reverse": False,
    "bidirectional": False,
    "batch_first": False,
}


def _op(loop: Callable[..., Any]) -> Any:
    _LIBRARY.define(loop.__name__ + torch.library.infer_schema(loop, mutates_args=()))
    _LIBRARY.impl(loop.__name__, loop, "CompositeExplicitAutograd")
    return getattr(getattr(torch.ops, OWN_OPS), loop.__name__).default


def dense_clone(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _steps(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*map(Tensor.unbind, tensors), strict=True))


@_op
def lstm_loop(
    projected: Tensor, weight: Tensor, starts: Tensor, given_h: Tensor, given_c: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives the hidden states, the cell states, the gates and the candidates."""
    gates, weight = dense_clone(projected), weight.t().contiguous()
    hs, cs, candidates = (projected.new_empty(given_h.shape) for _ in range(3))
    h, c = given_h[0], given_c[0]
    steps = _steps(starts, given_h, given_c, hs, cs, candidates, gates, *gates.chunk(4, -1))
    for start, first_h, first_c, new_h, new_c, candidate, all_gates, i, f, g, o in steps:
        all_gates.addmm_(torch.where(start, first_h, h), weight)
        candidate.copy_(g).tanh_()
        all_gates.sigmoid_()
        c = torch.where(start, first_c, c, out=new_c).mul_(f).addcmul_(i, candidate)
        h = torch.tanh(c, out=new_h).mul_(o)
    return hs, cs, gates, candidates


@_op
def lstm_loop_backward(
    grad_hs: Tensor,
    grad_cs: Tensor,
    weight: Tensor,
    goes_on: Tensor,
    h_by_c: Tensor,
    c_by_last_c: Tensor,
    by_gates: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the gradients of the gates' inputs, of each step's incoming h, and of its new c.

    `h_by_c` is the derivative of h by c, and so on. `by_gates` has those of c by the first three
    gates, and that of h by the last.
    """
    grad_hs, grad_cs, grad_gates = map(dense_clone, (grad_hs, grad_cs, by_gates))
    grad_incoming = torch.empty_like(grad_hs)
    per_gate = grad_gates.unflatten(-1, (4, -1))
    parts = grad_gates, per_gate[..., :3, :], per_gate[..., 3, :], grad_cs.unsqueeze(-2)
    steps = _steps(grad_hs, grad_cs, grad_incoming, goes_on, h_by_c, c_by_last_c, *parts)
    later: tuple[Tensor, ...] = ()
    for dh, dc, incoming, keep, dh_dc, dc_dc, gates, of_c, of_h, wide_dc in reversed(steps):
        if later:
            dh.addcmul_(*later[:2])
            dc.addcmul_(*later[2:])
        dc.addcmul_(dh, dh_dc)
        of_c.mul_(wide_dc)
        of_h.mul_(dh)
        later = torch.mm(gates, weight, out=incoming), keep, dc, dc_dc
    return grad_gates, grad_incoming, grad_cs


@_op
def whole_lstm(
    x: Tensor, weights: list[Tensor], h: Tensor, c: Tensor, learns: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """oneDNN's layer, for batches with no restart. Gives the output, h, c and a workspace.

    It makes that, for its backward pass, only while gradients are enabled, as in no replay.
    """
    inputs = [each.detach().contiguous() for each in (x, *weights, h, c)]
    with torch.set_grad_enabled(learns):
        y, h, c, workspace = torch.ops.aten.mkldnn_rnn_layer(
            *inputs, batch_sizes=[], hidden_size=h.shape[-1], train=learns, **_ONE_LSTM_LAYER
        )
    return y, h, c, workspace if learns else x.new_empty(1, dtype=torch.uint8)


@_op
def whole_lstm_backward(tensors: list[Tensor], workspace: Tensor) -> list[Tensor]:
    """From the inputs, the results and their gradients, gives the gradients of the inputs."""
    gradients = torch.ops.aten.mkldnn_rnn_layer_backward(
        *map(Tensor.contiguous, tensors),
        batch_sizes=[],
        hidden_size=tensors[-1].shape[-1],
        train=True,
        workspace=workspace,
        **_ONE_LSTM_LAYER,
    )
    return [dense_clone(each).view_as(like) for each, like in zip(gradients, tensors, strict=False)]


@_op
def gru_loop(
    projected: Tensor, weight: Tensor, bias: Tensor, starts: Tensor, given_h: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the hidden states, the gates and the candidates.

    The gates are the reset gate, the update gate, and what the state adds to the candidate.
    """
    size, weight = given_h.shape[-1], weight.t().contiguous()
    gates = dense_clone(bias.expand_as(projected))
    both = gates[..., : 2 * size].add_(projected[..., : 2 * size])
    candidates = dense_clone(projected[..., 2 * size :])
    hs, h = torch.empty_like(candidates), given_h[0]
    steps = _steps(starts, given_h, hs, candidates, gates, both, *gates.chunk(3, -1))
    for start, first_h, new_h, candidate, all_gates, two_gates, r, z, of_state in steps:
        h = torch.where(start, first_h, h)
        all_gates.addmm_(h, weight)
        two_gates.sigmoid_()
        h = torch.lerp(candidate.addcmul_(r, of_state).tanh_(), h, z, out=new_h)
    return hs, gates, candidates


@_op
def gru_loop_backward(
    grad_hs: Tensor, weight: Tensor, goes_on: Tensor, update: Tensor, by_gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the gradients of the gates' inputs, and of each step's incoming and new state."""
    grad_hs, grad_gates = dense_clone(grad_hs), dense_clone(by_gates)
    grad_incoming = torch.empty_like(grad_hs)
    parts = grad_gates, grad_gates.unflatten(-1, (3, -1)), grad_hs.unsqueeze(-2)
    steps = _steps(grad_hs, grad_incoming, goes_on, update, *parts)
    later: tuple[Tensor, ...] = ()
    for dh, incoming, keep, z, gates, per_gate, wide_dh in reversed(steps):
        if later:
            dh.addcmul_(*later)
        per_gate.mul_(wide_dh)
        later = torch.mul(dh, z, out=incoming).addmm_(gates, weight), keep
    return grad_gates, grad_incoming, grad_hs


@_op
def packed_rows(starts: Tensor) -> Tensor:
    """The row that each step has when the episodes are packed, in which order dropout draws.

    It is an op so that sizes may vary inside it: only torch's own packing breaks ties as that does.
    """
    flat = starts.t().flatten()
    steps = torch.arange(len(flat), device=flat.device)
    episodes = list(steps.tensor_split(steps[flat][1:].tolist()))
    packed = torch.nn.utils.rnn.pack_sequence(episodes, enforce_sorted=False).data
    return packed.argsort().view(starts.t().shape).t().contiguous()
