"""An LSTM layer and a GRU layer whose state restarts within a batch, with their gradients.

`LSTMLayer` and `GRULayer` take the inputs times their weights, the state's weights and bias, and
then `starts` and the given states as in `loops.py`. Their first results are each step's states.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion import Unfusable
from torchrl_ext.jit import loops


class _Layer(torch.autograd.Function):
    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        _, weight, _, *rest = inputs
        context.mark_non_differentiable(*output[-2:])
        context.save_for_backward(weight, *rest, *output)

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[int | None, ...], *inputs: Tensor) -> Any:
        """One loop for each member, as of a loss with several critics."""
        members = []
        for i in range(info.batch_size):
            pairs = zip(inputs, in_dims, strict=True)
            members.append(cls.apply(*(x if dim is None else x.select(dim, i) for x, dim in pairs)))
        return tuple(map(torch.stack, zip(*members, strict=True))), 0


class LSTMLayer(_Layer):
    @staticmethod
    def forward(
        projected: Tensor, weight: Tensor, bias: Tensor, starts: Tensor, h: Tensor, c: Tensor
    ) -> tuple[Tensor, ...]:
        return loops.lstm_loop(projected + bias, weight, starts, h, c)

    @staticmethod
    def backward(context: Any, grad_hs: Tensor, grad_cs: Tensor, *_: Tensor) -> tuple[Any, ...]:
        weight, starts, given_h, given_c, hs, cs, gates, candidates = _saved(context)
        i, f, _g, o = gates.chunk(4, -1)
        goes_on, squashed = (~starts).to(hs.dtype), cs.tanh()
        by_gates = [
            candidates * i * (1 - i),
            _incoming(starts, given_c, cs) * f * (1 - f),
            i * (1 - candidates * candidates),
            squashed * o * (1 - o),
        ]
        h_by_c = o * (1 - squashed * squashed)
        grad_gates, grad_h, grad_c = loops.lstm_loop_backward(
            grad_hs, grad_cs, weight, goes_on, h_by_c, f * goes_on, torch.cat(by_gates, -1)
        )
        of_weights = _weight_gradients(grad_gates, _incoming(starts, given_h, hs))
        of_states = torch.where(starts, grad_h, 0), torch.where(starts, grad_c * f, 0)
        return grad_gates, *of_weights, None, *of_states


class WholeLSTMLayer(torch.autograd.Function):
    """For a batch with no restart: from x, the four weights, h and c, to the output, h and c."""

    @staticmethod
    def forward(context: Any, learns: bool, x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *results, workspace = loops.whole_lstm(x, rest[:4], *rest[4:], learns)
        context.save_for_backward(workspace, x, *rest, *results)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        workspace, *tensors = _saved(context)
        return None, *loops.whole_lstm_backward([*tensors, *gradients], workspace)


class GRULayer(_Layer):
    @staticmethod
    def forward(
        projected: Tensor, weight: Tensor, bias: Tensor, starts: Tensor, h: Tensor
    ) -> tuple[Tensor, ...]:
        return loops.gru_loop(projected, weight, bias, starts, h)

    @staticmethod
    def backward(context: Any, grad_hs: Tensor, *_: Tensor) -> tuple[Any, ...]:
        weight, starts, given_h, hs, gates, candidates = _saved(context)
        r, z, of_state = gates.chunk(3, -1)
        incoming = _incoming(starts, given_h, hs)
        by_candidate = (1 - z) * (1 - candidates * candidates)
        by_gates = [
            by_candidate * of_state * r * (1 - r),
            (incoming - candidates) * z * (1 - z),
            by_candidate * r,
        ]
        grad_gates, grad_h, grad_hs = loops.gru_loop_backward(
            grad_hs, weight, (~starts).to(hs.dtype), z, torch.cat(by_gates, -1)
        )
        grad_projected = torch.cat([*grad_gates.chunk(3, -1)[:2], grad_hs * by_candidate], -1)
        of_weights = _weight_gradients(grad_gates, incoming)
        return grad_projected, *of_weights, None, torch.where(starts, grad_h, 0)


def _saved(context: Any) -> tuple[Tensor, ...]:
    """For a backward pass, unless that is to be differentiated in turn: the loops cannot be."""
    if torch.is_grad_enabled():
        raise Unfusable(
            "it takes a gradient through a recurrent module with create_graph=True. Compute that "
            "outside the function"
        )
    return context.saved_tensors


def _incoming(starts: Tensor, given: Tensor, states: Tensor) -> Tensor:
    """The state with which each step begins."""
    return torch.where(starts, given, torch.cat([given[:1], states[:-1]]))


def _weight_gradients(grad_gates: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
    rows = grad_gates.flatten(0, 1)
    return rows.t() @ incoming.flatten(0, 1), rows.sum(0)
