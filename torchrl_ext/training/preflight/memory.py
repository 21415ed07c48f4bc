"""Refuses a run that cannot fit in memory, before it allocates any."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torchrl.envs import EnvBase

from torchrl_ext.config.off_policy import OffPolicyConfig
from torchrl_ext.config.run import Config
from torchrl_ext.devices import CPU, Device, memory
from torchrl_ext.envs.registry import Runs, where_it_runs
from torchrl_ext.errors import TooLarge
from torchrl_ext.modules.actions import choices
from torchrl_ext.modules.observations import choose_inputs, encoded_size, observed_by
from torchrl_ext.training.evaluation.evaluator import STEPS_PER_BATCH, envs_at_once

LEAST_FRAME_BYTES = 64
LEAST_SIMULATOR_BYTES = 4096  # Of one env that is a Python object.
LEAST_WORKER_BYTES = 100 << 20  # Of a process that has imported torch, beyond what all share.
BYTES_PER_WEIGHT = 16  # Itself, its gradient, and Adam's two moments.
REMEDY = "Lower env.num_envs or rollout_steps, or make the minibatches or the networks smaller."


class Need(NamedTuple):
    what: str
    size: float
    remedy: str
    on_host: bool = False
    in_process: bool = True


class Sizes(NamedTuple):
    """What depends on the env. Until that is built, the least that it can be.

    Attributes:
        observation: The bytes of all observations of a frame.
        used: The bytes of those that the networks see, as a replay buffer keeps them.
        action: The bytes of an action.
        inputs: The width of the actor's and of the critic's first layer.
        encoders: The weights of a network's CNNs.
        outputs: The width of the actor's last layer.
    """

    observation: int = 0
    used: int = 0
    action: int = 0
    inputs: tuple[int, ...] = (1, 1)
    encoders: int = 0
    outputs: int = 1


def check_memory(config: Config, device: Device, env: EnvBase | None) -> None:
    """Go by a lower bound: of the config alone, or with the env's real observations and actions."""
    needs = list(_needs(config, Sizes() if env is None else _sizes(config, env)))
    on_host = [need for need in needs if need.on_host or device == CPU]
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    machine = min(CPU.total_memory(), memory.memory_quota()) / sharers - memory.memory_held()
    whose = "this machine" if sharers == 1 else f"each of this machine's {sharers} ranks"
    _refuse(on_host, machine, f"{whose} has")
    _refuse([n for n in on_host if n.in_process], memory.memory_left_by_ulimit(), "ulimit leaves")
    if device != CPU:
        _refuse([n for n in needs if not n.on_host], device.total_memory(), f"{device} has")


def _refuse(needs: list[Need], have: float, limit: str) -> None:
    if (total := sum(need.size for need in needs)) > have:
        most = max(needs, key=lambda need: need.size)
        raise TooLarge(
            f"This run needs at least {total / 2**30:,.2f} GiB of memory, and {limit} "
            f"{max(0, have) / 2**30:,.2f} GiB. {most.what} at least {most.size / 2**30:,.2f} GiB: "
            f"{most.remedy}."
        )


def _sizes(config: Config, env: EnvBase) -> Sizes:
    def size(spec: object, itemsize: int = 16) -> int:
        return math.prod(spec.shape[1:]) * min(spec.dtype.itemsize, itemsize)  # type: ignore[attr-defined]

    observed, actions = observed_by(env), list(env.full_action_spec.values(True, True))
    seen = choose_inputs(observed, config.model)
    encoded = {
        name: encoded_size(name, observed[name], config.model) for name in {*seen[0], *seen[1]}
    }
    return Sizes(
        observation=sum(size(each.spec) for each in observed.values()),
        used=sum(size(observed[name].spec, 4) for name in encoded),
        action=sum(size(spec, 4) for spec in actions),
        inputs=tuple(sum(encoded[name][0] for name in names) for names in seen),
        encoders=sum(encoded[name][1] for name in seen[0]),
        outputs=sum(sum(choices(spec)) or math.prod(spec.shape[1:]) for spec in actions),
    )


def _needs(config: Config, sizes: Sizes) -> Iterator[Need]:
    env, algo, model = config.env, config.algo, config.model
    frames, fewer = env.num_envs * config.rollout_steps, "lower env.num_envs or rollout_steps"
    # Before the step, after it, and the update's copy.
    frame = LEAST_FRAME_BYTES + 3 * (sizes.observation + sizes.action)
    state = model.recurrent_size * (1 + (model.recurrent == "lstm")) if model.recurrent else 0
    yield Need(f"A batch of {frames:,} frames takes", frames * (frame + 4 * state), fewer)

    hidden = [] if model.factory else model.hidden
    gates = {None: 0, "gru": 3, "lstm": 4}[model.recurrent] * model.recurrent_size
    cells = [gates * (width + model.recurrent_size) for width in sizes.inputs]
    firsts = [model.recurrent_size if gates else width for width in sizes.inputs]
    lasts = sizes.outputs, getattr(algo, "atoms", None) or 1
    actor, critic = (
        sum(a * b for a, b in pairwise([first, *model.hidden_of(role), last])) * (not model.factory)
        for role, first, last in zip(("actor", "critic"), firsts, lasts, strict=True)
    )
    critics = {"dqn": 0, "sac": 2, "td3": 2}.get(algo.name, 1)
    layers = actor + critics * critic + sizes.encoders * (1 if model.shared_cnn else 1 + critics)
    smaller = "lower model.hidden or model.critic_hidden, or give the env fewer inputs and options"
    yield Need("The weights and their optimiser take", BYTES_PER_WEIGHT * layers, smaller)
    yield Need(
        "The recurrent cells take", BYTES_PER_WEIGHT * sum(cells), "lower model.recurrent_size"
    )

    replays = isinstance(algo, OffPolicyConfig)
    row = 4 * (sizes.inputs[0] + sizes.outputs + 4 * lasts[1]) + 8 * (sum(hidden) + gates)
    smaller = "lower algo.batch_size" if replays else "raise algo.minibatches, or " + fewer
    yield Need("A minibatch takes", algo.minibatch_frames(frames) * row, smaller)
    if replays:
        kept = algo.buffer_frames * (2 * sizes.used + sizes.action + 6)
        remedy = "lower algo.buffer_frames" + ", or on a card set algo.buffer_on_host=true" * (
            not algo.buffer_on_host
        )
        what = f"{algo.buffer_frames:,} frames of replay buffer take"
        yield Need(what, kept, remedy, algo.buffer_on_host)
        drawn = 8 * algo.updates_per_batch(frames) * algo.batch_size
        remedy = f"lower algo.updates_per_frame or algo.batch_size, or {fewer}"
        yield Need(
            "The indices of an iteration's minibatches take", drawn, remedy, algo.buffer_on_host
        )
        windows = 2 * env.num_envs * (algo.n_step - 1) * (sizes.used + 8 * config.rollout_steps)
        yield Need("The steps that wait for their returns take", windows, "lower algo.n_step")
    else:
        if (rnd := getattr(algo, "rnd", None)) and rnd.enabled:
            widths = [sizes.inputs[1], *rnd.hidden, rnd.outputs]
            size = BYTES_PER_WEIGHT * sum(a * b for a, b in pairwise(widths)) + 4 * frames * max(
                widths
            )
            yield Need("Curiosity takes", size, "lower algo.rnd.hidden, or " + fewer)
        order = 8 * getattr(algo, "epochs", 0) * (env.num_envs if gates else frames)
        yield Need("The order of the minibatches takes", order, f"lower algo.epochs, or {fewer}")

    if where_it_runs(env.name, env.kwargs) is Runs.ON_HOST:
        objects = env.num_envs * LEAST_SIMULATOR_BYTES
        yield Need("The envs take", objects, "lower env.num_envs", True, not env.num_workers)
    workers = min(env.num_workers, env.num_envs) * LEAST_WORKER_BYTES
    yield Need("The workers take", workers, "lower env.num_workers", True, False)
    steps = 2 * STEPS_PER_BATCH * envs_at_once(config) * sizes.observation
    yield Need("A batch of the evaluation takes", steps, "lower eval.episodes")
