"""A built-in algorithm to which a class of the user's adds a reward, a loss or an update."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.algorithms.custom import state as attributes
from torchrl_ext.algorithms.custom.algorithm import Algorithm
from torchrl_ext.algorithms.custom.driver import Driver
from torchrl_ext.algorithms.custom.frames import as_frames, one_each
from torchrl_ext.algorithms.custom.policy import completed
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.envs.state import load_own_state, own_state
from torchrl_ext.errors import RunError, UsageError


@cache
def extended(built_in: Any) -> type[AlgorithmBase]:
    return type(f"Extended{built_in.__name__}", (Extended, built_in), {})


class Extended(AlgorithmBase):
    """It comes before a built-in class. Its policy is that one's, and loads as such."""

    added_loss: UsersLoss | None

    @classmethod
    def weights_kind(cls, config: Any) -> str:
        built_in = copy.copy(config)
        built_in.name = config.extends
        return super().weights_kind(built_in)

    def begin_run(self, run: RunContext) -> None:
        self.driver = Driver(self.config, self.agent, self.ranks, run)
        kind = type(self.driver.own)
        self._has_reward = kind.reward is not Algorithm.reward
        for key in ("hindsight", "demonstrations"):
            if self._has_reward and getattr(self.config, key, None):
                raise UsageError(
                    f"The rewards of algo.{key} do not go through {kind.__name__}.reward, so the "
                    "two do not go together. Give the env that reward."
                )
        if kind.loss is not Algorithm.loss:
            self.added_loss = UsersLoss(self.driver, self.config.lr)
        super().begin_run(run)

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        own, frames = self.driver.own, completed(batch, self.agent)
        own.progress = progress
        if self._has_reward:
            batch = batch.copy().set(("next", "reward"), self._reward(frames))
        metrics = super().learn_from(batch, progress)
        if self.added_loss is not None:
            metrics["added_loss"] = self.added_loss.finish()
        logged, _ = self.driver.update(frames)
        if taken := logged.keys() & metrics.keys():
            raise UsageError(
                f"{self.config.extends} has a metric {min(taken)!r} itself. Give that of "
                f"{type(own).__name__}.update another name."
            )
        self.driver.refuse_divergence()
        return metrics | logged

    def count_trained_weights(self) -> int:
        further = (each.numel() for each in self.driver.parameters())
        return super().count_trained_weights() + sum(further)

    def state_dict(self) -> dict[str, Any]:
        own, state = self.driver.own, super().state_dict()
        state["own"] = own_state(own.state_dict, type(own).__name__)
        if self.added_loss is not None and self.added_loss.optimizer is not None:
            state["own_optimizer"] = self.added_loss.optimizer.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        load_own_state(self.driver.own.load_state_dict, state["own"])
        if self.added_loss is not None and self.added_loss.optimizer is not None:
            self.added_loss.optimizer.load_state_dict(state["own_optimizer"])

    def finite_part(self, state: dict[str, Any]) -> Any:
        return state | {"own": None}

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        super().load_initial_state(state, given)
        if "own" in state:
            load_own_state(self.driver.load_initial_state, state["own"])

    def rank_state_dict(self) -> dict[str, Tensor]:
        return super().rank_state_dict() | self.driver.rank_state_dict()

    def replay_buffers(self) -> dict[str, Buffer]:
        return super().replay_buffers() | self.driver.buffers

    @torch.no_grad()
    def _reward(self, frames: TensorDictBase) -> Tensor:
        own, paid = self.driver.own, frames.get(("next", "reward"))
        name = f"{type(own).__name__}.reward"
        given = frames.copy().set(("next", "reward"), paid.clone())  # It may add in place.
        reward = one_each(own.reward(given), frames, f"result of {name}").to(paid.dtype)
        if not reward.isfinite().all():
            raise RunError(f"{name} gave NaN or an infinity. Earlier checkpoints are intact.")
        return reward.reshape(paid.shape)


class UsersLoss:
    """The user's `loss`, inside the built-in update.

    Attributes:
        optimizer: Trains those of the user's weights that no optimiser of theirs has.
    """

    def __init__(self, driver: Driver, lr: float) -> None:
        self._own = own = driver.own
        held = {id(x) for each in attributes.optimizers_in(own) for x in attributes.held_by(each)}
        free: Any = [x for x in driver.parameters() if x.requires_grad and id(x) not in held]
        self.optimizer = FlatAdam(free, lr, None) if free else None
        self._totals = torch.zeros(2, device=own.ranks.device.torch)  # The sum, and the count.

    def added_to(
        self, gradients: Sequence[Tensor], weights: Sequence[Tensor], data: Data
    ) -> list[Tensor]:
        own, free = self._own, self.optimizer.parameters if self.optimizer else []
        loss = own.loss(as_frames(own.agent, data))
        if not torch.is_tensor(loss) or loss.numel() != 1:
            raise UsageError(f"{type(own).__name__}.loss has to return a tensor of one number.")
        with torch.no_grad():
            self._totals += torch.stack(
                [loss.float().reshape(()), torch.ones_like(self._totals[1])]
            )
        if not loss.requires_grad:
            return list(gradients)
        found = torch.autograd.grad(loss, [*weights, *free], materialize_grads=True)
        flat = [each.reshape(-1) for each in found]
        if self.optimizer is not None:
            with torch.no_grad():
                self.optimizer.step(own.ranks.average_(torch.cat(flat[len(weights) :])))
        return [first + second for first, second in zip(gradients, flat, strict=False)]

    def remember(self) -> Callable[[], None]:
        state = copy.deepcopy(attributes.save(self._own))
        tensors = [self._totals, *(self.optimizer.written() if self.optimizer else ())]
        values = [tensor.clone() for tensor in tensors]

        def undo() -> None:
            attributes.load(self._own, copy.deepcopy(state))
            torch._foreach_copy_(tensors, values)

        return undo

    def finish(self) -> float | None:
        """After an iteration's updates: the mean of the loss over them and over the ranks."""
        ranks = self._own.ranks
        total, count = ranks.sum(self._totals.cpu().clone()).tolist()
        self._totals.zero_()
        if self.optimizer is not None:
            adopt_rank_zero(ranks, [x for x in self.optimizer.written() if x.is_floating_point()])
        return total / count if count else None
