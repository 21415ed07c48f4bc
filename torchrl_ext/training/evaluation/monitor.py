"""Evaluates a learner's policy: at the end, and if asked while it trains."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, closing
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.deployment.trained_run import match_training
from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.envs.from_config import build_env, with_episode_starts
from torchrl_ext.errors import UsageError
from torchrl_ext.seeds import EVALUATION, derive_seed, keeping_generators, seed_everything
from torchrl_ext.training import events
from torchrl_ext.training.evaluation import video
from torchrl_ext.training.evaluation.evaluator import (
    Evaluator,
    envs_at_once,
    evaluate,
    suits_training_envs,
)
from torchrl_ext.training.learner import Learner


class Monitor:
    """Evaluations during training have envs of their own, and leave all generators as they were.

    Every rank evaluates, so that none waits for another. The result of rank 0 counts.

    Args:
        learner: Has the policy.
        folder: The working directory that the run began in. An env may leave it.
    """

    def __init__(self, learner: Learner, folder: str) -> None:
        self._learner, self._folder = learner, folder
        self._config, self._device = learner.config, learner.ranks.device
        self._agent, self._stack = learner.algorithm.agent, ExitStack()
        self._evaluator: Evaluator | None = None
        self._camera: EnvBase | None = None
        if self._config.eval.every_frames:
            with ExitStack() as self._stack, self._undisturbed():
                self._build_beside_training()
                self._stack = self._stack.pop_all()

    def evaluate(self) -> events.Evaluated:
        learner, film = self._learner, None
        result = json.dumps(self._evaluate_apart()).encode()
        result = json.loads(broadcast_bytes(learner.ranks, result))
        if self._camera is not None:
            with self._undisturbed():
                match_training(self._camera, learner.env_state())
                film = video.film(self._agent, self._camera, self._config, self._device, ".gif")
        learner.note_evaluation(result["eval_return"])
        return events.Evaluated({"frames": learner.frames, **result}, learner.snapshot(), film)

    def conclude(self) -> dict[str, Any]:
        """The last evaluation. The learner cannot go on after it."""
        learner, config, device = self._learner, self._config, self._device
        if self._evaluator is not None:
            return self._evaluate_apart()
        state = learner.env_state()
        if suits_training_envs(config):
            learner.collector.shutdown(close_env=False)
            env = learner.env
        else:
            learner.close()
            env = self._build(envs_at_once(config))
        match_training(env, state)
        return evaluate(self._agent, env, config, device)

    def close(self) -> None:
        self._stack.close()

    def _evaluate_apart(self) -> dict[str, Any]:
        assert self._evaluator is not None
        with self._undisturbed():
            match_training(self._env, self._learner.env_state())
            return self._evaluator.evaluate()

    def _build_beside_training(self) -> None:
        config = self._config
        try:
            self._env = self._build(envs_at_once(config))
        except Exception as error:
            raise UsageError(
                "eval.every_frames needs further envs beside those that train, and they cannot be "
                "built. Leave it out, and use `torchrl-ext eval` on checkpoints. "
                f"The cause: {error!r}"
            ) from error
        evaluator = Evaluator(self._agent, self._env, config, self._device)
        self._evaluator = self._stack.enter_context(closing(evaluator))
        if config.eval.video and self._learner.ranks.rank == 0:
            video.check_format(".gif")
            count, options = video.camera_settings(config)
            self._camera = self._build(count, **options)
            self._camera.reset()
            video.picture(self._camera)

    def _build(self, count: int, **options: Any) -> EnvBase:
        os.chdir(self._folder)
        seed_everything(seed := derive_seed(self._config.seed, EVALUATION))
        env = build_env(self._config.env, count, self._device, seed, **options)
        if self._config.model.recurrent or self._config.algo.name == "distill":
            env = with_episode_starts(env)
        self._stack.callback(env.close, raise_if_closed=False)
        return env

    def _undisturbed(self) -> Any:
        return keeping_generators(self._device.default_generator())
