"""Refuses a run that cannot fit in memory, before it allocates any."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_for
from torchrl_ext.algorithms.memory import SMALLER_BATCH, Need
from torchrl_ext.algorithms.multi_agent.team import agents_of
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import EnvConfig, Workload
from torchrl_ext.devices import CPU, Device, memory
from torchrl_ext.envs.registry import Runs, where_it_runs
from torchrl_ext.errors import TooLarge
from torchrl_ext.functions import name_function
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.inputs import observed_by
from torchrl_ext.training.evaluation.evaluator import STEPS_PER_BATCH, envs_at_once

LEAST_FRAME_BYTES = 64
LEAST_SIMULATOR_BYTES = 4096  # Of one env that is a Python object.
LEAST_WORKER_BYTES = 100 << 20  # Of a process that has imported torch, beyond what all share.
REMEDY = "Lower env.num_envs or rollout_steps, or make the minibatches or the networks smaller."


def check_memory(work: Workload, eval_episodes: int, device: Device, env: EnvBase | None) -> None:
    """Go by a lower bound: of the config alone, or with the env's real specs and the networks."""
    frames, observation, frame = work.env.num_envs * work.rollout_steps, 0, 0
    needs = list(_simulator_needs(work.env))
    if env is not None:
        agent, learning = _learning_needs(env, work.algo, work.model, work.rollout_steps)
        needs += learning
        observation = _bytes(each.spec for each in observed_by(env).values())
        action = _bytes(env.full_action_spec.values(True, True))
        hidden = sum(each.actor.hidden_state_size for each in agents_of(agent).values())
        # Before the step, after it, and the update's copy.
        frame = 3 * (observation + action) + 4 * hidden
    size = frames * (LEAST_FRAME_BYTES + frame)
    needs.append(Need(f"A batch of {frames:,} frames takes", size, SMALLER_BATCH))
    size = 2 * STEPS_PER_BATCH * envs_at_once(work.env, eval_episodes) * observation
    needs.append(Need("A batch of the evaluation takes", size, "lower eval.episodes"))

    on_host = [need for need in needs if need.on_host or device == CPU]
    share, sharers = memory.memory_of_a_rank()
    machine = share - memory.memory_held()
    whose = "this machine" if sharers == 1 else f"each of this machine's {sharers} ranks"
    _refuse(on_host, machine, f"{whose} has")
    _refuse([n for n in on_host if n.in_process], memory.memory_left_by_ulimit(), "ulimit leaves")
    if device != CPU:
        _refuse([n for n in needs if not n.on_host], device.total_memory(), f"{device} has")


def _refuse(needs: list[Need], have: float, limit: str) -> None:
    total = sum(need.size for need in needs)
    if total > have:
        most = max(needs, key=lambda need: need.size)
        raise TooLarge(
            f"This run needs at least {total / 2**30:,.2f} GiB of memory, and {limit} "
            f"{max(0, have) / 2**30:,.2f} GiB. {most.what} at least {most.size / 2**30:,.2f} GiB: "
            f"{most.remedy}."
        )


def _simulator_needs(config: EnvConfig) -> Iterator[Need]:
    if where_it_runs(config.name, config.kwargs) is Runs.ON_HOST and not config.compile:
        size, here = config.num_envs * LEAST_SIMULATOR_BYTES, not config.num_workers
        yield Need("The envs take", size, "lower env.num_envs", on_host=True, in_process=here)
    size = min(config.num_workers, config.num_envs) * LEAST_WORKER_BYTES
    yield Need("The workers take", size, "lower env.num_workers", on_host=True, in_process=False)


def _learning_needs(
    env: EnvBase, algo: Any, model: ModelConfig, steps: int
) -> tuple[Agent, list[Need]]:
    """The algorithm counts on its real networks, built on the meta device, which has no memory."""
    if model.factory is not None:  # The user's code may load weights, or keep what it has made.
        model = replace(model, factory=name_function(_Weightless))
    kind = algorithm_for(algo, env)
    _ = env.specs  # An env without a device would make them on the meta device, and keep them.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        agent = kind.make_agent(env, algo, model)
        return agent, list(kind.memory_needs(agent, algo, model, env.batch_size[0], steps))


def _bytes(specs: Iterable[Any]) -> int:
    return sum(math.prod(spec.shape[1:]) * spec.dtype.itemsize for spec in specs)


class _Weightless(nn.Module):
    """Takes the place of a network of the user's."""

    def __init__(self, role: str, shapes: object, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.zeros(len(inputs[0]), self.outputs)
