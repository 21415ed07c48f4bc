"""Runs the deterministic policy on fresh envs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import Config
from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.modules.agent import Agent, Policy
from torchrl_ext.training.device_choice import choose_device
from torchrl_ext.training.envs import build_env
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.seeds import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.trained import TrainedRun

STEPS_PER_BATCH = 50


def evaluate_run(run: TrainedRun) -> dict[str, Any]:
    """Evaluate a run's newest checkpoint, on the device that its config names."""
    device, _ = choose_device(run.config, resolve_device(run.config.device))
    with device.activate():
        return evaluate_fresh(lambda env: run.agent(env, device), run.config, device)


def evaluate_fresh(
    agent_for: Callable[[EnvBase], Agent], config: Config, device: Device
) -> dict[str, Any]:
    """Evaluate on `eval.episodes` new envs, which the run's seed determines."""
    seed_everything(seed := derive_seed(config.seed, EVALUATION))
    env = build_env(config, config.eval.episodes, device, seed)
    return evaluate(agent_for(env), env, config, device, seed)


def evaluate(
    agent: Agent,
    env: EnvBase,
    config: Config,
    device: Device,
    seed: int,
    after_step: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Statistics of the first episode of each env, so that short episodes are not favoured."""
    (count,) = env.batch_size
    steps = STEPS_PER_BATCH if after_step is None else 1
    policy = Policy(agent, count, deterministic=True)
    fuse = "auto" if config.fuse is True else config.fuse
    collector = ResumableCollector(env, policy, device, steps, fuse=fuse)
    episodes, finished = Episodes(count, device.torch), torch.zeros(count, dtype=torch.bool)
    results = torch.zeros(2, count)
    with closing(env):
        collector.set_seed(seed)
        for taken in range(0, config.eval.max_steps, steps):
            sums, done = (tensor.cpu() for tensor in episodes.advance(collector.rollout()))
            done = done.clone()
            done[:, config.eval.max_steps - taken - 1 :] = True
            first = done & (done.cumsum(1) == 1) & ~finished[:, None]
            results += (sums * first).sum(2)
            if (finished := finished | done.any(1)).all():
                break
            if after_step is not None:
                after_step()
        collector.shutdown(close_env=False)
    return {
        "eval_return": float(results[0].mean()),
        "eval_return_std": float(results[0].std(correction=0)),
        "eval_return_min": float(results[0].min()),
        "eval_return_max": float(results[0].max()),
        "eval_length": float(results[1].mean()),
        "eval_episodes": count,
    }
