"""Runs the deterministic policy for whole episodes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.envs.registry import split_name
from torchrl_ext.fusion import Options, SetUp
from torchrl_ext.modules.agent import Agent, Policy
from torchrl_ext.seeds import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.preflight.device_choice import choose_device

STEPS_PER_BATCH = 50


def envs_at_once(config: Config) -> int:
    """The user's own envs are never asked for in a number that training has not shown to work."""
    env, episodes = config.env, config.eval.episodes
    if not _is_users_own(config):
        return episodes
    return max(fewest_envs(env), min(episodes, env.num_envs))


def suits_training_envs(config: Config) -> bool:
    """Whether the last evaluation can use those, which a simulator that exists only once needs."""
    return _is_users_own(config) and envs_at_once(config) == config.env.num_envs


def _is_users_own(config: Config) -> bool:
    as_before = config.version == 1 and config.env.num_envs > 1
    return split_name(config.env.name)[0] in ("gym", "py") and not as_before


def evaluate_run(run: TrainedRun) -> dict[str, Any]:
    """Evaluate a checkpoint, on the device that its config names."""
    run.refuse_code()
    device, _ = choose_device(run.config, resolve_device(run.config.device))
    seed_everything(seed := derive_seed(run.config.seed, EVALUATION))
    with device.activate(), closing(run.env(envs_at_once(run.config), device, seed)) as env:
        return evaluate(run.agent(env, device), env, run.config, device)


def evaluate(agent: Agent, env: EnvBase, config: Config, device: Device) -> dict[str, Any]:
    with closing(Evaluator(agent, env, config, device)) as evaluator:
        return evaluator.evaluate()


class Evaluator:
    """Takes the first episode of each env, so that short episodes are not favoured.

    With fewer envs than episodes it takes several rounds. The run's seed determines them all.
    """

    def __init__(
        self,
        agent: Agent,
        env: EnvBase,
        config: Config,
        device: Device,
        steps: int = STEPS_PER_BATCH,
    ) -> None:
        self._config, self._device, self._steps = config, device, steps
        (self._count,) = env.batch_size
        policy = Policy(agent, self._count, deterministic=True)
        fuse = Options.decode(config.fuse)
        if fuse.compiles:  # Most evaluations are short.
            fuse = replace(fuse, set_up=SetUp.IF_REPAID).for_short_runs()
        self._collector, self._used = ResumableCollector(env, policy, device, steps, fuse), False

    def evaluate(self) -> dict[str, Any]:
        total = self._config.eval.episodes
        starts = enumerate(range(0, total, self._count))
        returns, lengths = torch.cat([self.play(i, total - done) for i, done in starts], 1)
        return {
            "eval_return": float(returns.mean()),
            "eval_return_std": float(returns.std(correction=0)),
            "eval_return_min": float(returns.min()),
            "eval_return_max": float(returns.max()),
            "eval_length": float(lengths.mean()),
            "eval_episodes": total,
        }

    def play(
        self, number: int, most: int, after_step: Callable[[], None] | None = None
    ) -> torch.Tensor:
        """The return and the length of an episode in each of the first `most` envs, as rows."""
        collector, max_steps = self._collector, self._config.eval.max_steps
        seed_everything(seed := derive_seed(self._config.seed, EVALUATION, iteration=number))
        collector.set_seed(seed)
        if self._used:
            collector.reset()
        self._used, episodes = True, Episodes(self._count, self._device.torch)
        finished, results = torch.zeros(self._count, dtype=torch.bool), torch.zeros(2, self._count)
        for taken in range(0, max_steps, self._steps):
            sums, done = (tensor.cpu() for tensor in episodes.advance(collector.rollout()))
            done = done.clone()
            done[:, max_steps - taken - 1 :] = True
            first = done & (done.cumsum(1) == 1) & ~finished[:, None]
            results += (sums * first).sum(2)
            if (finished := finished | done.any(1))[:most].all():
                break
            if after_step is not None:
                after_step()
        return results[:, :most]

    def close(self) -> None:
        self._collector.shutdown(close_env=False)
