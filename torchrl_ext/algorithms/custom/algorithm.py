"""The class that the user's own algorithms derive from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.adam import clipped
from torchrl_ext.algorithms.custom import frames as networks
from torchrl_ext.algorithms.custom import state as attributes
from torchrl_ext.algorithms.custom.frames import Prediction
from torchrl_ext.algorithms.custom.weights import Adam
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.own_actor import OwnAgent, Sizes

if TYPE_CHECKING:
    from torchrl_ext.algorithms.custom.buffer import ReplayBuffer
    from torchrl_ext.algorithms.custom.driver import Driver

Metrics = Mapping[str, Any] | None


class Estimates(NamedTuple):
    advantage: Tensor
    target: Tensor


class Algorithm:
    """An algorithm of your own, for `algo.name=py:FILE:CLASS`. Define `setup` and `update`.

    The annotated attributes of an inner class `Config` become its `algo` keys. The trainer collects
    with its `Actor`, or if it has none, with an actor and a critic from the `model` keys. Read
    frames with `observe`, `outputs`, `predict`, `value` and `advantages`. Learn with `adam` and
    `step`, on the minibatches of `fit` or of a `replay_buffer`. Checkpoints hold what `state_dict`
    returns, for `load_state_dict`. One that `extends` a built-in algorithm has `reward` or `loss`.

    Attributes:
        extends: The name of a built-in algorithm to add to, or None.
        config: The values of its keys.
        agent: All that acts, and any built-in critic, as one module.
        actor: The instance of its `Actor`.
        sizes: Those of the env's observations and actions.
        device: The `torch.device` that batches lie on.
        ranks: This process's place among the ranks.
        progress: The share of `total_frames` that was done before this batch.

    Examples:
        >>> import torch
        >>> from torchrl_ext import Algorithm, train
        >>> class Greedy(Algorithm):
        ...     class Config:
        ...         lr: float = 1e-2
        ...     def setup(self):
        ...         self.optimizer = torch.optim.Adam(self.agent.parameters(), self.config.lr)
        ...     def update(self, batch):
        ...         reward = batch["next", "reward"].squeeze(-1)
        ...         loss = -(self.predict(batch).log_prob * reward).mean()
        ...         self.step(self.optimizer, loss)
        ...         return {"policy_loss": loss}
        >>> summary = train("ppo", {"algo.name": Greedy, "total_frames": 2048})
    """

    class Config:
        pass

    extends: str | None = None
    config: Any
    agent: Any
    ranks: Ranks
    progress = 0.0
    _driver: Driver
    _optimizer_steps: Tensor  # On the device, so that a graph needs nothing of the host.

    # Unlike a property, each of these gives way to an attribute of the user's with its name.
    @cached_property
    def actor(self) -> nn.Module:
        if not isinstance(self.agent, OwnAgent):
            raise AttributeError(f"{type(self).__name__} has no Actor. Use self.agent.actor.")
        return self.agent.actor.body

    @cached_property
    def sizes(self) -> Sizes:
        return self._driver.sizes

    @cached_property
    def device(self) -> torch.device:
        return self.ranks.device.torch

    def setup(self) -> None:
        """Make optimisers, buffers and any further networks. It is called once, on every rank."""

    def update(self, batch: TensorDictBase) -> Metrics:
        """Learn from this rank's [envs, steps] frames. Returns metrics, by name."""
        if self.extends is None:
            raise UsageError(f"{type(self).__name__} needs a method update(self, batch).")
        return None

    def reward(self, batch: TensorDictBase) -> Tensor:
        """With `extends`: each frame's reward to learn from. Logged returns stay the env's."""
        return batch.get(("next", "reward"))

    def loss(self, frames: TensorDictBase) -> Tensor:
        """With `extends`: a number that is added to the loss of each minibatch."""
        return torch.zeros((), device=self.device)

    def observe(
        self, frames: TensorDictBase, role: Literal["critic", "actor"] = "critic"
    ) -> Tensor:
        """The observations that a critic or the actor sees: scaled, encoded and side by side."""
        return networks.observe(self.agent, frames, role)

    def outputs(self, frames: TensorDictBase) -> Tensor:
        """The actor's outputs for each frame, with gradients."""
        return networks.outputs(self.agent, frames)

    def predict(self, frames: TensorDictBase) -> Prediction:
        """What the built-in actor and critic now make of some frames, with gradients.

        Returns:
            The `log_prob` of each frame's action, the mean `entropy`, and each frame's `value`.
        """
        return networks.predict(self.agent, frames)

    def value(self, frames: TensorDictBase) -> Tensor:
        """The critic's value of each frame's observations, such as those of `batch["next"]`."""
        return networks.value(self.agent, frames)

    @torch.no_grad()
    def advantages(
        self,
        batch: TensorDictBase,
        gamma: float,
        gae_lambda: float,
        value: Tensor | None = None,
        next_value: Tensor | None = None,
    ) -> Estimates:
        """Generalised advantage estimates. Time limits bootstrap, and terminations do not.

        Args:
            batch: Frames as [envs, steps], with the rewards to learn from.
            gamma: The discount.
            gae_lambda: The trade of bias against variance.
            value: That of each frame. By default it is the built-in critic's.
            next_value: Likewise that of each next state.

        Returns:
            Each frame's `advantage`, and the lambda-return that is its `target`.
        """
        after = batch.get("next")
        if value is None:
            value = networks.value(self.agent, batch)
        if next_value is None:
            next_value = networks.value(self.agent, after)
        named = {"value": value, "next_value": next_value}
        named |= {name: after.get(name) for name in ("reward", "terminated", "done")}
        columns = {name: networks.one_each(x, batch, name).detach() for name, x in named.items()}
        return Estimates(*self._driver.estimate(columns, gamma, gae_lambda))

    def adam(self, weights: Any, lr: float, eps: float = 1e-8) -> Adam:
        """In `setup`: Adam for `step`, which on a GPU needs fewer launches than torch's.

        Set its `lr` to change the learning rate.

        Args:
            weights: A network, or a list of networks and tensors.
            lr: The learning rate.
            eps: What it adds to each gradient's scale.
        """
        return self._driver.adam(weights, lr, eps)

    def step(
        self,
        optimizer: torch.optim.Optimizer | Adam,
        loss: Tensor,
        max_grad_norm: float | None = None,
    ) -> None:
        """Take a step on the mean of all ranks' gradients. Every rank has to call it alike.

        Weights that the loss does not depend on stay as they are.
        """
        weights = [each for each in attributes.held_by(optimizer) if each.requires_grad]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        reached = [each is not None for each in gradients]
        if not any(reached):
            raise UsageError("The loss for step does not depend on any weight of its optimiser.")
        with torch.no_grad():
            pairs = zip(weights, gradients, strict=True)
            parts = [torch.zeros_like(w) if each is None else each for w, each in pairs]
            flat = self.ranks.average_(torch.cat([each.reshape(-1) for each in parts]))
            if max_grad_norm is not None:
                flat = clipped(flat, max_grad_norm)
            self._optimizer_steps += 1
            if isinstance(optimizer, Adam):
                optimizer.apply(flat, reached)
                return
        pieces = flat.split([each.numel() for each in weights])
        for each, piece, has_one in zip(weights, pieces, reached, strict=True):
            each.grad = piece.view_as(each).to(each.dtype) if has_one else None
        optimizer.step()

    def fit(
        self,
        function: Callable[[TensorDictBase], Metrics],
        frames: TensorDictBase,
        epochs: int = 1,
        minibatches: int = 1,
    ) -> dict[str, float]:
        """Call a function on shuffled minibatches of the frames, as one fused loop.

        A minibatch is flat, but for a recurrent actor it holds whole rows of [envs, steps] frames.

        Returns:
            The mean of each metric that the function has returned, on all ranks.
        """
        return self._driver.fitter.fit(function, frames, epochs, minibatches)

    def replay_buffer(self, **keys: Any) -> ReplayBuffer:
        """In `setup`: a buffer for this rank, which checkpoints hold.

        Args:
            keys: The replay keys of the built-in algorithms, such as `buffer_frames`, `batch_size`,
                `n_step` with `gamma`, `prioritized`, `hindsight` and `demonstrations`.
        """
        return self._driver.replay_buffer(keys)

    def state_dict(self) -> dict[str, Any]:
        """By default: its numbers, tensors, networks and optimisers, also in lists and dicts.

        That of rank 0 is saved, and all ranks load it. The agent is saved anyway.
        """
        return attributes.save(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on resuming."""
        attributes.load(self, state)
