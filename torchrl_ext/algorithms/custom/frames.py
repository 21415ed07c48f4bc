"""The agent's networks on TensorDicts of frames, as the user's algorithm handles them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.frames import OUTCOMES
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import ActorCritic, Agent
from torchrl_ext.modules.own_actor import side_by_side

# Frames of a recurrent agent have each network's hidden state before them. One whose place is 1
# more than that of the frame to its left continues it, unless an episode begins there.
HIDDEN_STATE = {"actor": "actor_state_before", "critic": "critic_state_before"}
PLACE = "place_in_batch"


class Prediction(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    value: Tensor


def observe(agent: Agent, frames: TensorDictBase, role: str) -> Tensor:
    if role not in ("actor", "critic"):
        raise UsageError(f"The role is 'actor' or 'critic', not {role!r}.")
    names = getattr(agent.observations.inputs, role)
    joined = side_by_side(agent.preprocess(_read(agent, frames, names)), names)
    return joined.reshape(*frames.shape, joined.shape[1])


def outputs(agent: Agent, frames: TensorDictBase) -> Tensor:
    found = _run(agent, "actor", agent.preprocess(_read(agent, frames, agent.actor.names)), frames)
    return found.reshape(*frames.shape, found.shape[1])


def value(agent: Any, frames: TensorDictBase) -> Tensor:
    _require_critic(agent)
    inputs = agent.preprocess(_read(agent, frames, agent.critic.names))
    return _run(agent, "critic", inputs, frames).reshape(frames.shape)


def predict(agent: Agent, frames: TensorDictBase) -> Prediction:
    _require_critic(agent)
    raw, head = _read(agent, frames, agent.observations.names), agent.head
    inputs = agent.preprocess(raw)
    found = agent.masked(_run(agent, "actor", inputs, frames), raw)
    log_prob = head.log_prob(found, _sample(agent, frames)).reshape(frames.shape)
    values = _run(agent, "critic", inputs, frames).reshape(frames.shape)
    return Prediction(log_prob, head.entropy(found), values)


def one_each(values: Any, frames: TensorDictBase, name: str) -> Tensor:
    """In the shape of the frames. It may have come with a last dimension of 1."""
    if not torch.is_tensor(values) or values.shape not in (frames.shape, (*frames.shape, 1)):
        given = list(values.shape) if torch.is_tensor(values) else f"a {type(values).__name__}"
        raise UsageError(
            f"The {name} has to be a tensor with one number for each frame, "
            f"{list(frames.shape)}, and is {given}."
        )
    return values.reshape(frames.shape)


def as_frames(agent: Agent, data: Data) -> TensorDictBase:
    """A minibatch of a replay buffer or of PPO, with the keys that a collector's batch has."""
    keys, found = agent.observations.keys, dict[Any, Tensor]()
    shape = data["starts"].shape if "starts" in data else data["sample"].shape[:1]
    for key, values in data.items():
        where, _, name = ("now", ".", key[1]) if isinstance(key, tuple) else key.partition(".")
        if name:
            found[keys[name] if where == "now" else ("next", keys[name])] = values
        elif key in OUTCOMES:
            found["next", key] = values
        elif key in HIDDEN_STATE:  # PPO has only the first of each row, and an episode's is 0.
            later = values.new_zeros(shape[0], shape[1] - 1, values.shape[1])
            found[HIDDEN_STATE[key]] = torch.cat([values[:, None], later], 1)
            found[HIDDEN_STATE[key]].masked_fill_(data["starts"][..., None], 0)
        elif key == "starts":
            found["is_init"] = values[..., None]
            found[PLACE] = torch.arange(shape[1], device=values.device).expand(shape)
        else:
            found.setdefault(agent.keys.get(key, key), values)
    for key, action in agent.head.action(data["sample"].flatten(0, -2)).items():
        found[key] = action.unflatten(0, shape)
    return TensorDict(found, shape)


def _entry(frames: TensorDictBase, key: Any) -> Tensor:
    if not isinstance(frames, TensorDictBase):
        raise UsageError(f"Frames are a TensorDict, and this is a {type(frames).__name__}.")
    found = frames.get(key, None)
    if found is None:
        raise UsageError(f"These frames lack {key!r}. They have {list(frames.keys())}.")
    return found


def _read(agent: Agent, frames: TensorDictBase, names: list[str]) -> dict[str, Tensor]:
    observations, raw = agent.observations, {}
    for name in names:
        values, shape = _entry(frames, observations.keys[name]), observations.raw[name].shape
        if values.numel() != frames.numel() * shape.numel():
            raise UsageError(
                f"In frames with a batch_size of {list(frames.shape)}, the observation {name!r} "
                f"is {list(values.shape)}. Each frame needs one of {list(shape)}."
            )
        raw[name] = values.reshape(frames.numel(), *shape)
    return raw


def _sample(agent: Agent, frames: TensorDictBase) -> Tensor:
    """That of each frame's action. One that was clipped to the env's bounds came from beyond."""
    head, count = agent.head, frames.numel()
    drawn = frames.get(agent.keys["sample"], None)
    if drawn is not None and all(frames.get(key, None) is None for key in agent.action_keys):
        return drawn.reshape(count, -1)
    actions = {key: _entry(frames, key).reshape(count, -1) for key in agent.action_keys}
    sample = head.sample_of(actions)
    if drawn is None or not sample.is_floating_point():
        return sample
    drawn = drawn.reshape(count, -1)
    is_same = torch.isclose(head.sample_of(head.action(drawn)), sample, rtol=1e-5, atol=1e-5)
    return torch.where(is_same, drawn, sample)


def _run(agent: Agent, role: str, inputs: dict[str, Tensor], frames: TensorDictBase) -> Tensor:
    """A network's outputs, flat. A recurrent one goes along the rows of [envs, steps] frames."""
    network = getattr(agent, role)
    with agent.autocast():
        if not network.hidden_state_size:
            return network(inputs, None)[0]
        recorded = _entry(frames, HIDDEN_STATE[role])
        if frames.ndim != 2 or frames.get(PLACE, None) is None:
            return network(inputs, recorded.reshape(frames.numel(), -1))[0]
        place, starts = frames.get(PLACE), _entry(frames, "is_init").reshape(frames.shape)
        continues = (place == place.roll(1, 1) + 1) & ~starts
        steps = {name: inputs[name].unflatten(0, frames.shape).unbind(1) for name in network.names}
        state, found = recorded[:, 0], []
        for step in range(frames.shape[1]):
            state = torch.where(continues[:, step, None], state, recorded[:, step])
            output, state = network({name: each[step] for name, each in steps.items()}, state)
            found.append(output)
        return torch.stack(found, 1).flatten(0, 1)


def _require_critic(agent: Agent) -> None:
    if not isinstance(agent, ActorCritic):
        raise UsageError(
            "predict, value and the default values of advantages need PPO's actor and critic, "
            "which this algorithm does not have. Use outputs(frames), and networks of your own on "
            "observe(frames)."
        )
