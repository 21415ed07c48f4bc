"""TorchRL's `LSTMModule` and `GRUModule` in recurrent mode, in a form whose sizes are fixed.

TorchRL cuts a batch into its episodes and pads those, which gives new sizes for every batch. Here
the batch stays whole, and the state is replaced wherever an episode starts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from torchrl_ext.jit.layers import GRULayer, LSTMLayer, WholeLSTMLayer
from torchrl_ext.jit.loops import dense_clone, packed_rows

MODULE = "torchrl.modules.tensordict_module.rnn"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def forward(
    network: str, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """That of either module. `network` is the attribute that holds its LSTM or GRU."""
    data: Any = args[0] if args else None
    rnn = getattr(module, network)
    is_usual = type(data) is TensorDict and data.ndim and len(args) == 1 and not kwargs
    if not (is_usual and _pads_episodes(module) and _is_ordinary(rnn)):
        return original(module, *args, **kwargs)
    batch = data
    if data.ndim != 2:
        batch = data.unsqueeze(0) if data.ndim == 1 else data.flatten(0, -2)
    keys = module.out_keys
    x, *states = (batch.get(key, None) for key in module.in_keys[: len(keys)])
    is_init = batch["is_init"].squeeze(-1)
    if not _fits(rnn, batch.shape, x, states, is_init):
        return original(module, data)
    # TorchRL leaves other strides, and copies its inputs, only if it cuts. So this stays a guard.
    is_cut = bool(is_init[..., 1:].any())
    if not (is_cut or x.is_cpu):  # An accelerator has one kernel for the whole sequence.
        return original(module, data)

    starts = torch.cat([torch.ones_like(is_init[:, :1]), is_init[:, 1:]], 1)
    y, *finals = _run(rnn, x, states, Episodes(starts.t(), is_cut))
    results = [y.transpose(0, 1), *(each.transpose(0, 1).contiguous() for each in finals)]
    if is_cut or not _is_torchs(rnn):
        results[0] = results[0].contiguous()
    if is_cut:
        batch = batch.select(*module.in_keys, strict=False)
    for key, result in zip(keys, results, strict=True):
        batch.set(key, result)
    if is_cut:
        batch = batch.reshape(-1).apply(dense_clone).reshape(batch.shape)
    if batch is not data:
        data.update(batch.reshape(data.shape))
    return data


class Episodes:
    """Where those of a batch lie. Time is the first dimension, and `starts` is set at time 0."""

    def __init__(self, starts: Tensor, is_cut: bool) -> None:
        self.starts, self.is_cut = starts.contiguous(), is_cut
        self.ends = torch.cat([self.starts[1:], self.starts[:1]])

    def first_steps(self) -> Tensor:
        """For each step, the time of the first step of its episode."""
        times = torch.arange(len(self.starts), device=self.starts.device).unsqueeze(1)
        return torch.where(self.starts, times, 0).cummax(0).values


def _run(rnn: Any, x: Tensor, states: list[Any], episodes: Episodes) -> list[Tensor]:
    """The output, and each state where an episode ends, with zeros elsewhere. Time comes first."""
    if _is_torchs(rnn):
        rnn._update_flat_weights()  # As its own forward pass does, after weights were swapped.
    x = x.transpose(0, 1).contiguous()
    if states[0] is None:
        states = [x.new_zeros(()).expand(x.shape[1], len(x), *_state_shape(rnn))] * len(states)
    given = list(zip(*(state.transpose(0, 1).unbind(2) for state in states), strict=True))
    finals: list[list[Tensor]] = []
    for layer in range(rnn.num_layers):
        if layer and _drops(rnn):
            noise = functional.dropout(x.new_ones(x.shape).flatten(0, 1), rnn.dropout)
            x = x * (noise[packed_rows(episodes.starts)] if episodes.is_cut else noise.view_as(x))
        onward = _layer(rnn, f"l{layer}", x, episodes, given[len(finals)])
        finals.append(onward)
        if rnn.bidirectional:
            y, final = _reversed_layer(rnn, f"l{layer}_reverse", x, episodes, given[len(finals)])
            finals.append(final)
            x = torch.cat([onward[0], y], -1)
        else:
            x = onward[0]
    ends = episodes.ends[..., None, None]
    return [x, *(torch.where(ends, torch.stack(each, 2), 0) for each in zip(*finals, strict=True))]


def _layer(rnn: Any, name: str, x: Tensor, episodes: Episodes, given: Any) -> list[Tensor]:
    """The output, and for an LSTM the cell state, which holds at least where an episode ends."""
    weights = [getattr(rnn, f"weight_{kind}_{name}") for kind in ("ih", "hh")]
    for kind in ("ih", "hh"):
        bias = getattr(rnn, f"bias_{kind}_{name}") if rnn.bias else x.new_zeros(len(weights[0]))
        weights.append(bias)
    if not episodes.is_cut and _has_kernel(rnn, x):
        inputs = [x, *weights, *(each[0] for each in given)]
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        y, _, c = WholeLSTMLayer.apply(learns, *inputs)
        return [y, c.expand_as(y)]
    projected = functional.linear(x, *weights[::2])
    layer: Any = LSTMLayer if rnn.mode == "LSTM" else GRULayer
    results = layer.apply(projected, *weights[1::2], episodes.starts.unsqueeze(-1), *given)
    return list(results[: len(given)])


def _has_kernel(rnn: Any, x: Tensor) -> bool:
    """Whether torch gives a whole sequence to oneDNN, which no loop over ops keeps up with."""
    library: Any = torch.backends.mkldnn
    is_lstm = type(rnn) is nn.LSTM and x.dtype is torch.float32
    return is_lstm and library.is_available() and library.enabled


def _reversed_layer(
    rnn: Any, name: str, x: Tensor, episodes: Episodes, given: Any
) -> tuple[Tensor, list[Tensor]]:
    """The output, and at each step the states in which its episode's first step is left."""
    first = episodes.first_steps().unsqueeze(-1).expand_as(given[0])
    given = [each.gather(0, first).flip(0) for each in given]
    backwards = Episodes(episodes.ends.flip(0), episodes.is_cut)
    states = [each.flip(0) for each in _layer(rnn, name, x.flip(0), backwards, given)]
    return states[0], [each.gather(0, first) for each in states]


def _pads_episodes(module: Any) -> bool:
    return module.recurrent_mode and getattr(module, "recurrent_backend", "pad") in ("pad", "auto")


def _is_ordinary(rnn: Any) -> bool:
    """Whether calling it would do no more than `_run` does."""
    library = sys.modules[MODULE]
    if type(rnn) not in (nn.LSTM, nn.GRU, library.LSTM, library.GRU):
        return False
    if rnn.proj_size or "forward" in vars(rnn) or any(getattr(rnn, name) for name in _HOOKS):
        return False
    # In Python, TorchRL draws for the padding too, so the batch decides how many numbers it draws.
    return _is_torchs(rnn) or not _drops(rnn)


def _fits(rnn: Any, shape: torch.Size, x: Any, states: list[Any], is_init: Tensor) -> bool:
    """Whether the batch is a sound one, of several steps, in full precision."""
    if not isinstance(x, Tensor) or x.shape != (*shape, rnn.input_size) or not x.numel():
        return False
    if x.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled(x.device.type):
        return False
    shapes = {getattr(each, "shape", None) for each in states}
    has_states = shapes in ({None}, {(*shape, *_state_shape(rnn))})
    return has_states and is_init.shape == shape and is_init.dtype is torch.bool and shape[1] > 1


def _state_shape(rnn: Any) -> tuple[int, int]:
    return rnn.num_layers * (2 if rnn.bidirectional else 1), rnn.hidden_size


def _is_torchs(rnn: Any) -> bool:
    return type(rnn) in (nn.LSTM, nn.GRU)


def _drops(rnn: Any) -> bool:
    return bool(rnn.training and rnn.dropout and rnn.num_layers > 1)
