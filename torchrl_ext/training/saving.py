"""From a learner to the named parts of a checkpoint, and back. docs/runs.md lists them."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from torchrl_ext.deployment.saved_policy import save_policies
from torchrl_ext.deployment.statistics import REMEDY
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.collectives import gather_bytes
from torchrl_ext.envs.restoring import resume_env
from torchrl_ext.envs.scaling import out_of_reach
from torchrl_ext.envs.state import load_own_state, own_state, save_state, unsaved_in
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.modules.weights import is_action_bound
from torchrl_ext.runs.checkpoints import decode, encode

if TYPE_CHECKING:
    from torchrl_ext.training.learner import Learner


def env_state(learner: Learner) -> dict[str, Any]:
    """What other envs need in order to be like this rank's."""
    return {"state": save_state(learner.env), "settings": learner.callbacks.env_settings}


def snapshot(learner: Learner) -> dict[str, Any]:
    """A checkpoint without the ranks' own parts: enough to use the policy, but not to resume."""
    algorithm, description = learner.algorithm, learner.description
    state = own_state(algorithm.state_dict, type(algorithm).__name__)
    policies = save_policies(algorithm.agent, description)
    named = (pair for each in policies.values() for pair in each["weights"].items())
    weights = [x for name, x in named if not is_action_bound(name)]
    floats = (
        x
        for x in tree_leaves([weights, algorithm.finite_part(state)])
        if torch.is_tensor(x) and x.is_floating_point()
    )
    if not all(math.isfinite(x.sum()) for x in floats):
        raise RunError(
            f"Training diverged at {learner.frames:,} frames: the weights or their optimiser's "
            "moments are not finite. Earlier checkpoints are intact."
        )
    return {
        "frames": learner.frames,
        "iteration": learner.iteration,
        "batch_frames": learner.batch_frames,
        "eval_return": learner.eval_return,
        "policies": policies,
        "env": env_state(learner),
        "algorithm": state,
        "sources": {key: each.state for key, each in learner.sources.items()},
        "ranks": [],
    }


def checkpoint(learner: Learner) -> dict[str, Any]:
    """The state of the run. Every rank has to call it; only rank 0 gets all ranks' parts."""
    state, algorithm, device = snapshot(learner), learner.algorithm, learner.ranks.device
    own = {
        "env": state["env"],
        "callbacks": learner.callbacks.state_dict(),
        "replay": {name: each.state_dict() for name, each in algorithm.replay_buffers().items()},
        "episodes": learner.episodes.carried,
        "algorithm": algorithm.rank_state_dict(),
        "collector": None if learner.collector is None else learner.collector.episode_state(),
        "generators": {each.kind: each.default_generator().get_state() for each in (CPU, device)},
    }
    for reason, _ in unsaved_in([state["algorithm"], own["env"], own["callbacks"]]):
        message = f"{reason} Checkpoints lack it, so it starts anew if the run is resumed."
        warnings.warn(f"torchrl_ext: {message}", stacklevel=2)
    return state | {"ranks": list(map(decode, gather_bytes(learner.ranks, encode(own))))}


def check_at_start(learner: Learner) -> None:
    """Refuse a state that no checkpoint can hold, before anything is learnt that it would cost.

    A `state_dict` that raises may only need the first iteration.
    """
    algorithm, env = learner.algorithm, env_state(learner)
    save_policies(algorithm.agent, learner.description)
    states = [own_state(algorithm.state_dict, type(algorithm).__name__), env]
    for reason, is_of_its_content in unsaved_in([*states, learner.callbacks.state_dict()]):
        if is_of_its_content:
            raise UsageError(reason)
    if not learner.frames and (hidden := out_of_reach(learner.env)) is not None:
        raise UsageError(
            f"{hidden}, so no checkpoint can hold its statistics, and the policy would be of no "
            f"use without them. Put a VecNorm around the whole batch. Or else: {REMEDY}"
        )
    if (obstacle := env["state"]["scaling"]["obstacle"]) and learner.ranks.rank == 0:
        warnings.warn(
            f"torchrl_ext: load_policy and export will refuse this run, as {obstacle}. {REMEDY}",
            stacklevel=2,
        )


def restore(learner: Learner, saved: dict[str, Any], frozen: bool) -> None:
    """The parts that hold for any number of ranks, apart from the agent."""
    ranks = saved["ranks"]
    if not ranks:
        raise UsageError("This checkpoint holds only a policy. Start from it with init_from.")
    own = ranks[learner.ranks.rank % len(ranks)]
    for reason, _ in unsaved_in([saved["algorithm"], own["env"], own["callbacks"]]):
        warnings.warn(
            f"torchrl_ext: a state was not saved, and starts anew. {reason}", stacklevel=2
        )
    load_own_state(learner.algorithm.load_state_dict, saved["algorithm"])
    for name, replay in learner.algorithm.replay_buffers().items():
        replay.begin_loading([each["replay"][name] for each in ranks])
    learner.callbacks.load_state_dict(own["callbacks"])
    learner.callbacks.env_settings = dict(own["env"]["settings"])
    resume_env(learner.env, own["env"], frozen)


def restore_episodes(learner: Learner, saved: dict[str, Any]) -> None:
    """Envs go on where they were if they are fused, and the ranks and devices are as before."""
    if len(saved["ranks"]) != learner.ranks.world_size:
        return
    own, device = saved["ranks"][learner.ranks.rank], learner.ranks.device
    collector, is_on_same_kind = (
        learner.collector,
        own["generators"].keys() == {CPU.kind, device.kind},
    )
    if not is_on_same_kind or (collector is not None and own["collector"] is None):
        return
    if collector is not None and not collector.load_episode_state(own["collector"]):
        message = "torchrl_ext: the envs' saved state no longer fits, so they reset."
        warnings.warn(message, stacklevel=2)
        return
    learner.episodes.carried.copy_(own["episodes"])
    learner.algorithm.load_rank_state_dict(own["algorithm"])
    for each in (CPU, device):
        each.default_generator().set_state(own["generators"][each.kind])
