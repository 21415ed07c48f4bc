"""Sets up an algorithm of the user's, calls it, and keeps its ranks equal."""

from __future__ import annotations

import copy
import inspect
import math
import types
import warnings
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.custom import state as attributes
from torchrl_ext.algorithms.custom import wrappers
from torchrl_ext.algorithms.custom.algorithm import Algorithm
from torchrl_ext.algorithms.custom.buffer import ReplayBuffer
from torchrl_ext.algorithms.custom.fitting import Fitter
from torchrl_ext.algorithms.custom.loops import (
    calls_for,
)
from torchrl_ext.algorithms.custom.metrics import as_metrics, means, pooled
from torchrl_ext.algorithms.custom.precision import follow_precision
from torchrl_ext.algorithms.custom.weights import Adam, move_, tensors_of
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.algorithms.returns import advantages
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.config.schema import assign
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.functions import load_function
from torchrl_ext.fusion import MIN_STEPS, Options, Plan, SetUp
from torchrl_ext.jit import Calls, Machinery
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.own_actor import OwnAgent, sizes_of


def users_class(name: str) -> Any:
    return load_function(name[len("py:") :])


def _estimates(
    columns: dict[str, Tensor], gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    columns = columns | {"reward": columns["reward"].float()}
    found = advantages(**columns, gamma=gamma, gae_lambda=gae_lambda)
    return found, found + columns["value"]


def _warn_of_idle_methods(own: Algorithm) -> None:
    classes = set(type(own).__mro__) - set(Algorithm.__mro__)
    members = {name: each for kind in classes for name, each in vars(kind).items()}
    methods = [inspect.unwrap(each) for each in members.values() if inspect.isfunction(each)]
    used = {name for each in methods for name in _names_in(each.__code__)}
    for name in {"reward", "loss"} & members.keys() - used:
        warnings.warn(
            f"torchrl_ext: only a class with `extends` has its {name} called for it, and "
            f"{type(own).__name__} has none.",
            stacklevel=2,
        )


def _layers_of(agent: Agent) -> str:
    return repr([getattr(agent.actor, name, None) for name in ("encoders", "cell", "body")])


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


class Driver(Machinery):
    """What is fused is each function that `update` gives to a `fit`, or with none, `update` itself.

    So the first update runs as it is written, and shows which it is.

    Attributes:
        own: The user's object.
        weights: Its networks and trained tensors beside the agent, as `setup` has made them.
        first: Its attributes after `setup`, and `first_keys` the values of its config.
        buffers: Its replay buffers, by name.
    """

    def __init__(self, config: Any, agent: Agent, ranks: Ranks, run: RunContext) -> None:
        own = users_class(config.name)()
        if not isinstance(own, Algorithm):
            raise UsageError(f"{config.name} has to be a subclass of torchrl_ext.Algorithm.")
        self.own, self._agent, self._ranks, self._run = own, agent, ranks, run
        self.sizes = sizes_of(agent, run.model)
        self.buffers: dict[str, Buffer] = {}
        self.fitter = Fitter(agent, ranks, run)
        self._whole: Calls | None = None
        self._adams: list[Adam] = []
        self._steps = 0
        self._estimator: Calls | None = None
        options = Options.decode(run.fuse)
        if ranks.device != CPU and options.traces:  # Its many small ops cost a CPU little.
            self._estimator = Calls("advantages", {}, options, run.iterations)
            self._estimator.warns = False
        self._has_run, self._in_setup = False, True
        with suppress(UsageError):  # If `setup` changes the agent, they fit only after it.
            run.load_weights(agent)
        # What it changes in its config is no setting of the run.
        own.config = agent.actor.body.config if isinstance(agent, OwnAgent) else copy.copy(config)
        vars(own.config).update(copy.deepcopy(vars(config)))
        own.agent, own.ranks, own._driver = agent, ranks, self
        own._optimizer_steps = torch.zeros((), dtype=torch.int64, device=ranks.device.torch)
        layers = _layers_of(agent)
        own.setup()
        self._in_setup = False
        if getattr(own.agent, "_orig_mod", own.agent) is not agent:
            raise UsageError("setup has replaced self.agent, which collects. Use another name.")
        if _layers_of(agent) != layers:
            raise UsageError(
                "setup has changed the layers of self.agent.actor, and a trained policy is loaded "
                "without setup. Build them in an Actor, or with model.factory."
            )
        own.agent = agent  # It has no `forward`, so torch.compile had nothing to compile.
        self.first, self.first_keys = dict(vars(own)), copy.deepcopy(vars(own.config))
        if own.extends is None:
            _warn_of_idle_methods(own)
        self.weights = list(attributes.weights_in(own).values())
        move_([agent, *self.weights], ranks.device.torch)
        follow_precision(self.weights, agent)
        self._synchronize()

    @property
    def plan(self) -> Plan:
        return self.fitter.plan if self._whole is None else self._whole.plan

    def parameters(self) -> list[Tensor]:
        """Those of `weights` that the agent does not have."""
        known = set(map(id, self._agent.parameters()))
        return [each for each in tensors_of(self.weights) if id(each) not in known]

    def update(self, batch: TensorDictBase) -> tuple[dict[str, float | None], int]:
        """Call the user's. Returns its metrics over all ranks, and its steps of an optimiser."""
        own, name = self.own, f"{type(self.own).__name__}.update"
        with torch.enable_grad():
            if self._whole is None:
                row = wrappers.update(own, batch, name)
            else:
                row = self._whole.call(wrappers.update, (own, batch, name), {})
        total = int(own._optimizer_steps)
        steps, self._steps = total - self._steps, total
        for each in self._adams:
            each.check_memory()
        if self.fitter.is_used or self.buffers:
            self._whole = None
        elif not self._has_run and type(own).update is not Algorithm.update:
            self._whole = self._whole_calls(steps)
        self._has_run = True
        if self._ranks.world_size > 1 and not total and self._has_gradients():
            warnings.warn(
                f"torchrl_ext: {name} does not call self.step, so its gradients are not averaged, "
                "and only rank 0's frames are learnt from.",
                stacklevel=2,
            )
        metrics = pooled(as_metrics(means([row], name), name), self._ranks)
        self._synchronize()
        return metrics, steps

    def estimate(self, columns: dict[str, Tensor], *rates: float) -> tuple[Tensor, Tensor]:
        if self._estimator is None:
            return _estimates(columns, *rates)
        return self._estimator.call(_estimates, (columns, *rates), {})

    def adam(self, weights: Any, lr: float, eps: float) -> Adam:
        if not self._in_setup:
            raise UsageError(
                "Call adam in setup. For an optimiser that is made later, use torch's."
            )
        weights = [weights] if isinstance(weights, nn.Module | Tensor) else list(weights)
        move_(weights, self._ranks.device.torch)
        self._adams.append(Adam(tensors_of(weights), lr, eps))
        return self._adams[-1]

    def replay_buffer(self, keys: dict[str, Any]) -> ReplayBuffer:
        if not self._in_setup:
            raise UsageError("Call replay_buffer in setup, so that a resumed run finds its buffer.")
        if self._agent.actor.hidden_state_size:
            raise UsageError(
                "A replay buffer holds single steps, so its actor cannot be recurrent."
            )
        config = ReplayConfig()
        for name in vars(config).keys() & vars(self.own.config).keys() - keys.keys():
            assign(config, name, getattr(self.own.config, name))
        for name, value in keys.items():
            assign(config, name, value)
        shape = torch.Size([self._run.env.batch_size[0], self._run.rollout_steps])
        config.check_replay(shape.numel())
        buffer = Buffer(self._agent, self._run.env, config, self._ranks)
        self.buffers[f"own_{len(self.buffers)}"] = buffer
        return ReplayBuffer(buffer, self._agent, config, self.fitter, shape)

    def rank_state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, buffer in self.buffers.items()
            for key, tensor in buffer.rank_state_dict().items()
        }

    def load_initial_state(self, state: dict[str, Any]) -> None:
        own = self.own
        if type(own).load_state_dict is not Algorithm.load_state_dict:
            # Only the user can read this state. All that is not learnt is then taken back.
            fresh = copy.deepcopy(attributes.save(own))
            own.load_state_dict(state)
            state = copy.deepcopy(attributes.save(own))
            attributes.load(own, fresh)
        attributes.load_learnt(own, state)
        vars(own.config).update(copy.deepcopy(self.first_keys))  # An Actor has loaded its own.

    def refuse_divergence(self) -> None:
        """A metric may be anything, so only weights tell."""
        weights = [*self._agent.parameters(), *self.parameters()]
        with torch.no_grad():
            total = torch.cat([each.flatten() for each in weights]).sum()
        if not math.isfinite(total):
            raise RunError(
                f"Training diverged: after {type(self.own).__name__}.update, some weights are not "
                "finite. Earlier checkpoints are intact. Try a lower learning rate, in "
                "another run_dir."
            )

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in tensors_of([self._agent, *self.weights]))

    def _whole_calls(self, steps: int) -> Calls | None:
        options = Options.decode(self._run.fuse)
        if not options.insists:
            if not options.traces or max(1, steps) * self._run.iterations < MIN_STEPS:
                return None
            options = Options(set_up=SetUp.IF_AFFORDABLE)
        return calls_for("update", {"self": self.own}, options, self._run.iterations)

    @torch.no_grad()
    def _synchronize(self) -> None:
        """Ranks round differently, and a BatchNorm sees only its own rank's frames."""
        if self._ranks.world_size == 1:
            return
        modules = [self._agent.actor, *(x for x in self.weights if isinstance(x, nn.Module))]
        tensors = [*self._agent.parameters(), *self.parameters(), *nn.ModuleList(modules).buffers()]
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            adopt_rank_zero(self._ranks, [each.data for each in tensors if each.dtype is dtype])
