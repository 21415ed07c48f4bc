"""Runs the deterministic policy for whole episodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import EnvConfig, EvalConfig
from torchrl_ext.devices import Device
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.envs.registry import split_name
from torchrl_ext.fusion import Options, SetUp
from torchrl_ext.modules.agent import Agent, Policy
from torchrl_ext.seeds import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.episodes import Episodes

STEPS_PER_BATCH = 50


def envs_at_once(config: EnvConfig, episodes: int) -> int:
    """The user's own envs are never asked for in a number that training has not shown to work."""
    if not is_users_own(config):
        return episodes
    return max(fewest_envs(config), min(episodes, config.num_envs))


def is_users_own(config: EnvConfig) -> bool:
    return split_name(config.name)[0] in ("gym", "py")


class Evaluator:
    """Takes the first episode of each env, so that short episodes are not favoured.

    With fewer envs than episodes it takes several rounds. The run's seed determines them all.
    """

    def __init__(
        self,
        agent: Agent,
        env: EnvBase,
        config: EvalConfig,
        device: Device,
        seed: int,
        fuse: bool | str,
        steps: int = STEPS_PER_BATCH,
    ) -> None:
        self._config, self._device, self._seed, self._steps = config, device, seed, steps
        (self._count,) = env.batch_size
        policy = Policy(agent, self._count, deterministic=True)
        options = Options.decode(fuse)
        if options.compiles:  # Most evaluations are short.
            options = replace(options, set_up=SetUp.IF_REPAID).for_short_runs()
        self._collector = ResumableCollector(env, policy, device, steps, options)
        self._used = False

    def evaluate(self) -> dict[str, Any]:
        total = self._config.episodes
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
        collector, max_steps = self._collector, self._config.max_steps
        seed = derive_seed(self._seed, EVALUATION, iteration=number)
        seed_everything(seed)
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
            finished |= done.any(1)
            if finished[:most].all():
                break
            if after_step is not None:
                after_step()
        return results[:, :most]

    def close(self) -> None:
        self._collector.shutdown(close_env=False)
