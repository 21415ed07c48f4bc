"""The networks of actors and critics."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from itertools import pairwise, repeat

import torch
from torch import Tensor, nn

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.devices import Device
from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.errors import UsageError, check_call
from torchrl_ext.functions import load_function
from torchrl_ext.modules.layers import BatchRenorm, cnn, initialised
from torchrl_ext.modules.observations import Observations

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


class Network(nn.Module):
    """Maps preprocessed observations to `outputs` numbers, through an optional recurrent cell.

    With an `action_size`, it takes an "action" as its last input.

    Attributes:
        hidden_state_size: The width of the cell's state, which for an LSTM is h and c joined;
            0 without one.
    """

    def __init__(
        self,
        role: str,
        observations: Observations,
        outputs: int,
        gain: float,
        config: ModelConfig,
        action_size: int = 0,
    ) -> None:
        super().__init__()
        names = observations.inputs.actor if role == "actor" else observations.inputs.critic
        shapes = {name: observations.shapes[name] for name in names}
        self.action_name = unused("action", observations.names) if action_size else None
        if self.action_name is not None:
            shapes[self.action_name] = (action_size,)
        self.names = list(shapes)
        self.cell: nn.Module | None = None
        self.encoders: nn.ModuleList | None = None
        self.hidden_state_size = 0
        if config.factory is not None:
            self.body = _users_network(config.factory, role, shapes, outputs)
            return
        self.encoders = nn.ModuleList(
            cnn(shape) if name in observations.images else Flatten()
            for name, shape in shapes.items()
        )
        width = self._encode({name: torch.zeros(1, *s) for name, s in shapes.items()}).shape[1]
        if config.recurrent is not None:
            lstm = config.recurrent == "lstm"
            self.cell = (nn.LSTMCell if lstm else nn.GRUCell)(width, config.recurrent_size)
            width = config.recurrent_size
            self.hidden_state_size = 2 * width if lstm else width
        layers: list[nn.Module] = []
        widths = [width, *config.hidden_of(role)]
        orthogonal = config.init == "orthogonal"
        for fan_in, size in pairwise(widths):
            layer, activation = nn.Linear(fan_in, size), ACTIVATIONS[config.activation]()
            layers += [initialised(layer) if orthogonal else layer, activation]
        last = nn.Linear(widths[-1], outputs)
        self.body = nn.Sequential(*layers, initialised(last, gain) if orthogonal else last)

    def add_batch_renorm(self, warm_up: int) -> None:
        """Normalise the input of each linear layer of the built-in body."""
        layers: list[nn.Module] = []
        for layer in self.body.children():
            if isinstance(layer, nn.Linear):
                layers.append(BatchRenorm(layer.in_features, warm_up))
            layers.append(layer)
        self.body = nn.Sequential(*layers)

    def forward(
        self, inputs: Mapping[str, Tensor], hidden_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """One step for a batch. Returns the outputs and the next hidden state."""
        if self.encoders is None:
            return self.body(*(inputs[name] for name in self.names)).float(), None
        features = self._encode(inputs)
        if hidden_state is not None:
            features, hidden_state = self._recur(features, hidden_state)
        return self.body(features).float(), hidden_state

    def unroll(
        self,
        inputs: Mapping[str, Tensor],
        hidden_state: Tensor,
        starts: Tensor,
        anew: Iterable[Tensor | float] = repeat(0.0),
    ) -> Tensor:
        """The outputs for whole sequences, flat as [envs * steps].

        At each of the [envs, steps] `starts`, the hidden state becomes that step's item of `anew`.
        """
        hidden = []
        features = self._encode(inputs).unflatten(0, starts.shape)
        for step, start, state in zip(features.unbind(1), starts.unbind(1), anew, strict=False):
            hidden_state = torch.where(start.unsqueeze(-1), state, hidden_state)
            output, hidden_state = self._recur(step, hidden_state)
            hidden.append(output)
        return self.body(torch.stack(hidden, 1).flatten(0, 1)).float()

    def _encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        assert self.encoders is not None
        parts = [
            encoder(inputs[name]) for name, encoder in zip(self.names, self.encoders, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _recur(self, features: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.cell, nn.GRUCell):
            hidden = self.cell(features, hidden_state).float()
            return hidden, hidden
        assert isinstance(self.cell, nn.LSTMCell)
        hidden, state = _step_lstm(self.cell, features, *hidden_state.chunk(2, -1))
        return hidden, torch.cat([hidden, state], -1).float()


def _step_lstm(
    cell: nn.LSTMCell, features: Tensor, hidden: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The cell's own kernel, or plain ops on a device whose graphs cannot hold that kernel."""
    if BACKENDS.get(features.device.type, Device).can_capture_op("lstm_cell"):
        return cell(features, (hidden, state))
    gates = nn.functional.linear(features, cell.weight_ih, cell.bias_ih)
    gates = gates + nn.functional.linear(hidden, cell.weight_hh, cell.bias_hh)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
    state = forget_gate.sigmoid() * state + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * state.tanh(), state


def unused(name: str, taken: Container[str]) -> str:
    """The name, lengthened until it is not taken."""
    return unused(f"{name}_", taken) if name in taken else name


class Flatten(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.unsqueeze(1) if values.ndim == 1 else values.flatten(1)


def _users_network(
    name: str, role: str, shapes: dict[str, tuple[int, ...]], outputs: int
) -> nn.Module:
    factory = load_function(name)
    check_call(f"model.factory {name}", factory, role, shapes, outputs)
    network = factory(role, shapes, outputs)
    if not isinstance(network, nn.Module):
        raise UsageError(f"model.factory returned a {type(network).__name__}, not an nn.Module.")
    # Dropout or batch statistics would make the update see another policy than the one that acted.
    shape = tuple(network.eval()(*(torch.zeros(2, *shape) for shape in shapes.values())).shape)
    if shape != (2, outputs):
        raise UsageError(
            f"The {role} of model.factory gives {shape} for a batch of 2, not {(2, outputs)}."
        )
    return network
