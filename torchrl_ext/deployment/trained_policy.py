"""A trained policy for a plain loop."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.deployment.actor import DeployedPolicy
from torchrl_ext.devices import Device
from torchrl_ext.envs.conversion import as_array, take
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent


class TrainedPolicy:
    """What `load_policy` returns. Use `__call__` at each step, and `reset` at each new episode.

    A recurrent policy keeps a hidden state for each env from call to call.

    Examples:
        >>> import gymnasium
        >>> from torchrl_ext import load_policy, train
        >>> summary = train("ppo/cartpole", {"total_frames": 512, "model.recurrent": "gru"})
        >>> policy, envs = load_policy(summary["run_dir"]), gymnasium.make_vec("CartPole-v1", 4)
        >>> observations, _ = envs.reset(seed=0)
        >>> observations, _, terminated, truncated, _ = envs.step(policy(observations))
        >>> policy.reset(terminated | truncated)
    """

    def __init__(self, agent: Agent, env: EnvBase, epsilon: float, device: Device) -> None:
        self._agent, self._device = agent.requires_grad_(False), device
        self._policy = DeployedPolicy(agent, env, epsilon)
        self._hidden_state: Tensor | None = None

    def __call__(self, observation: Any, *, sample: bool = False, action_masks: Any = None) -> Any:
        """The action, as the env takes it: in torch if the observation is, and else in NumPy.

        Args:
            observation: As the env gives it, or a batch of them as a vector env does.
            sample: Draw the action as training does, from torch's generator.
            action_masks: What the env's `action_masks()` returns, or one for each env of a batch.
                A policy that was trained with that method needs it.

        Raises:
            UsageError: An entry is missing, has the wrong shape, or is not finite. Or the masks
                are missing, of the wrong size, or given to a policy that was trained without.
        """
        given = self._policy.read(observation)
        tensors, count = self._batch(given)
        masks, state = self._masks(action_masks, count or 1), self._state(count or 1)
        action, self._hidden_state = self._act(given, tensors, state, sample, masks)
        return action if count is not None else self._policy.single(take(action, 0))

    def reset(self, done: Any = None) -> None:
        """Forget the hidden state: of all envs, or of those for which `done` is true."""
        if done is None or self._hidden_state is None:
            self._hidden_state = None
            return
        mask = torch.as_tensor(done, device=self._device.torch).reshape(-1, 1) != 0
        if len(mask) != len(self._hidden_state):
            raise UsageError(f"done has {len(mask)} entries, for {len(self._hidden_state)} envs.")
        self._hidden_state = self._hidden_state.masked_fill(mask, 0)

    def _act(self, given: dict[str, Any], *arguments: Any) -> tuple[Any, Tensor | None]:
        """A batch of actions, where the `given` observations lie, and the next hidden state."""
        home = next((x.device for x in given.values() if isinstance(x, Tensor)), None)
        with self._device.activate(), torch.no_grad():
            parts, hidden_state = self._policy.act(*arguments)
        moved = {k: x.cpu().numpy() if home is None else x.to(home) for k, x in parts.items()}
        return self._policy.encoded(moved), hidden_state

    def _state(self, count: int) -> Tensor | None:
        if self._hidden_state is None:
            return self._agent.initial_hidden_states(count).get("actor")
        if len(self._hidden_state) != count:
            raise UsageError(
                f"The policy remembers {len(self._hidden_state)} envs, and was given {count}. "
                "Call policy.reset() first."
            )
        return self._hidden_state

    def _masks(self, given: Any, count: int) -> Tensor | None:
        size = self._policy.mask_size
        if given is None and not size:
            return None
        if given is None:
            raise UsageError(
                "This policy was trained with the env's action_masks(). Call it as "
                "policy(observation, action_masks=env.get_wrapper_attr('action_masks')()), or for "
                "a vector env with action_masks=envs.call('action_masks')."
            )
        if not size:
            raise UsageError(
                "This policy was trained without the env's action_masks(). Leave action_masks out."
            )
        if not isinstance(given, Tensor):
            given = torch.tensor(as_array(given, "action_masks") != 0)
        if given.numel() != count * size or (count > 1 and len(given) != count):
            raise UsageError(
                f"action_masks has the shape {tuple(given.shape)}. The policy takes {size} entries "
                f"for each observation, and was given {count}."
            )
        return (given != 0).reshape(count, size).to(self._device.torch)

    def _batch(self, given: dict[str, Any]) -> tuple[dict[str, Tensor], int | None]:
        """The entries as a batch on the device, and its size if they came as one."""
        tensors, counts = {}, dict[str, int | None]()
        for name, values in given.items():
            if not isinstance(values, Tensor):
                values = torch.from_numpy(as_array(values, "an observation").astype(np.float64))
            shape = self._agent.observations.raw[name].shape
            if values.shape == shape or (values.ndim == 0 and shape.numel() == 1):
                counts[name] = None
            elif values.shape[1:] == shape and len(values):
                counts[name] = len(values)
            else:
                raise UsageError(
                    f"The observation {name!r} has the shape {tuple(values.shape)}. The policy "
                    f"takes {tuple(shape)}, or a batch of those."
                )
            if not values.isfinite().all():
                raise UsageError(f"The observation {name!r} holds NaN or an infinity.")
            values = values if self._device.supports_float64 else values.float()
            tensors[name] = values.detach().reshape(-1, *shape).to(self._device.torch)
        if len(set(counts.values())) > 1:
            raise UsageError(f"The entries of the observation are batched differently: {counts}.")
        return tensors, next(iter(counts.values()))
