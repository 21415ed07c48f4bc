"""Runs the deterministic policy for whole episodes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, FrameSkipTransform

from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import EnvConfig, EvalConfig
from torchrl_ext.devices import Device
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.envs.registry import split_name
from torchrl_ext.envs.unwrapping import innermost, transforms_of
from torchrl_ext.fusion import Options, SetUp
from torchrl_ext.modules.agent import Agent, Policy
from torchrl_ext.seeds import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.evaluation.recording import Recorder

STEPS_PER_BATCH = 50
DEFAULT_STEPS = EvalConfig().max_steps  # A user who sets another limit knows of it.
FIGURES = ("eval_return", "eval_return_std", "eval_return_min", "eval_return_max", "eval_length")

# From the next batch: the return, the length and any further sums so far, each as [envs, steps],
# and where episodes end.
Summing = Callable[[TensorDictBase], tuple[torch.Tensor, torch.Tensor]]


def envs_at_once(config: EnvConfig, episodes: int) -> int:
    """The user's own envs are never asked for in a number that training has not shown to work."""
    if not is_users_own(config):
        return episodes
    return max(fewest_envs(config), min(episodes, config.num_envs))


def is_users_own(config: EnvConfig) -> bool:
    return split_name(config.name)[0] in ("gym", "py", "pettingzoo")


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
        (self._count,), self._simulator = env.batch_size, innermost(env)
        skips = (each for each in transforms_of(env) if isinstance(each, FrameSkipTransform))
        self._frame_skip = math.prod(each.frame_skip for each in skips)
        policy = self._make_policy(agent, env)
        options = Options.decode(fuse)
        if options.compiles:  # Most evaluations are short.
            options = replace(options, set_up=SetUp.IF_REPAID).for_short_runs()
        self._collector = ResumableCollector(env, policy, device, steps, options)
        self._used = False

    def evaluate(
        self, between: Callable[[], None] = lambda: None, recorder: Recorder | None = None
    ) -> dict[str, Any]:
        """Episodes in which the physics diverged have no return, and are only counted.

        Args:
            between: Is called between batches of steps.
            recorder: Is given the episodes.
        """
        total = self._config.episodes
        rounds = []
        for number, done in enumerate(range(0, total, self._count)):
            between()
            rounds.append(self.play(number, total - done, between, recorder))
        played = torch.cat(rounds, 1)
        returns, lengths, cut = played[:3, played[3] == 0]
        if cut.any() and self._config.max_steps == DEFAULT_STEPS:
            warnings.warn(
                f"torchrl_ext: eval.max_steps={self._config.max_steps} cuts episodes of the "
                "evaluation short, so its returns are not those of whole episodes. Set it.",
                stacklevel=2,
            )
        result: dict[str, Any] = dict.fromkeys(FIGURES)
        if len(returns):
            figures = returns.mean(), returns.std(correction=0), returns.min(), returns.max()
            result = dict(zip(FIGURES, map(float, (*figures, lengths.mean())), strict=True))
        result["eval_episodes"] = len(returns)
        result |= self._further_figures(played[4:])
        if len(returns) < total:
            result["eval_diverged"] = total - len(returns)
            message = "the physics diverged in episodes of the evaluation, which are left out."
            warnings.warn(f"torchrl_ext: {message}", stacklevel=2)
        return result

    def play(
        self,
        number: int,
        most: int,
        after_step: Callable[[], None] | None = None,
        recorder: Recorder | None = None,
    ) -> torch.Tensor:
        """An episode in each of the first `most` envs.

        Returns:
            As rows: the return, the length, whether it was cut short, whether it diverged, and any
            further sums.
        """
        collector, max_steps = self._collector, self._config.max_steps
        seed = derive_seed(self._seed, EVALUATION, iteration=number)
        seed_everything(seed)
        collector.set_seed(seed)
        if self._used:
            collector.reset()
        self._used, advance = True, self._begin_round(number * self._count)
        finished, cut = torch.zeros(2, self._count, dtype=torch.bool)
        totals = torch.zeros(())
        for taken in range(0, max_steps, self._steps):
            batch = collector.rollout()
            if recorder is not None:
                recorder.take(batch, (~finished[:most]).nonzero()[:, 0].tolist())
            sums, ended = (tensor.cpu() for tensor in advance(batch))
            done = ended.clone()
            done[:, max_steps - taken - 1 :] = True
            first = done & (done.cumsum(1) == 1) & ~finished[:, None]
            totals = totals + sums.where(first, 0).sum(2)
            cut |= (first & ~ended).any(1)
            finished |= done.any(1)
            if finished[:most].all():
                break
            if after_step is not None:
                after_step()
        results = torch.stack([*totals[:2], cut.float(), torch.zeros(self._count), *totals[2:]])
        if hasattr(type(self._simulator), "steps_to_divergence"):
            steps = self._simulator.steps_to_divergence().cpu()
            results[3] = (steps > 0) & (steps <= results[1] * self._frame_skip)
        if recorder is not None:
            recorder.end_round(*results[1:4, :most])
        return results[:, :most]

    def close(self) -> None:
        self._collector.shutdown(close_env=False)

    def _make_policy(self, agent: Any, env: EnvBase) -> Any:
        return Policy(agent, self._count, deterministic=True)

    def _begin_round(self, first: int) -> Summing:
        """The first env is about to play the episode of this number."""
        return Episodes(self._count, self._device.torch).advance

    def _further_figures(self, sums: torch.Tensor) -> dict[str, Any]:
        """From the further sums of all episodes, as [sums, episodes]."""
        return {}
