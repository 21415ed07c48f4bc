"""Evaluates a learner's policy: at the end, and if asked while it trains."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, closing
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.deployment.trained_run import restore_env
from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.errors import UsageError
from torchrl_ext.seeds import EVALUATION, derive_seed, keeping_generators, seed_everything
from torchrl_ext.training import events, saving
from torchrl_ext.training.evaluation import video
from torchrl_ext.training.evaluation.evaluator import (
    STEPS_PER_BATCH,
    Evaluator,
    envs_at_once,
    is_users_own,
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
        self._config, self._stack = learner.config.eval, ExitStack()
        self._count = envs_at_once(learner.config.env, self._config.episodes)
        self._evaluator: Evaluator | None = None
        self._camera: EnvBase | None = None
        if self._config.every_frames:
            with ExitStack() as self._stack, self._undisturbed():
                self._build_beside_training()
                self._stack = self._stack.pop_all()

    def evaluate(self) -> events.Evaluated:
        learner, film = self._learner, None
        result = json.dumps(self._evaluate_apart()).encode()
        result = json.loads(broadcast_bytes(learner.ranks, result))
        if self._camera is not None:
            with self._undisturbed():
                restore_env(self._camera, saving.env_state(learner), frozen=True)
                film = video.film(self._evaluator_for(self._camera, steps=1), self._camera, ".gif")
        learner.eval_return = result["eval_return"]
        row = {"frames": learner.frames, **result}
        return events.Evaluated(row, saving.snapshot(learner), film)

    def conclude(self) -> dict[str, Any]:
        """The last evaluation. The learner cannot go on after it."""
        if self._evaluator is not None:
            return self._evaluate_apart()
        learner, trained = self._learner, self._learner.config.env
        state = saving.env_state(learner)
        if is_users_own(trained) and self._count == trained.num_envs:  # It may exist only once.
            learner.collector.shutdown(close_env=False)
            env = learner.env
        else:
            learner.close()
            env = self._build(self._count)
        restore_env(env, state, frozen=True)
        with closing(self._evaluator_for(env)) as evaluator:
            return evaluator.evaluate()

    def close(self) -> None:
        self._stack.close()

    def _evaluate_apart(self) -> dict[str, Any]:
        assert self._evaluator is not None
        with self._undisturbed():
            restore_env(self._env, saving.env_state(self._learner), frozen=True)
            return self._evaluator.evaluate()

    def _build_beside_training(self) -> None:
        try:
            self._env = self._build(self._count)
        except Exception as error:
            raise UsageError(
                "eval.every_frames needs further envs beside those that train, and they cannot be "
                "built. Leave it out, and use `torchrl-ext eval` on checkpoints. "
                f"The cause: {error!r}"
            ) from error
        self._evaluator = self._stack.enter_context(closing(self._evaluator_for(self._env)))
        if self._config.video and self._learner.ranks.rank == 0:
            video.check_format(".gif")
            self._camera = self._build(fewest_envs(self._learner.config.env), rendering=True)
            self._camera.reset()
            video.picture(self._camera)

    def _build(self, count: int, rendering: bool = False) -> EnvBase:
        os.chdir(self._folder)
        seed = derive_seed(self._learner.config.seed, EVALUATION)
        seed_everything(seed)
        env = self._learner.make_env(count, seed, rendering=rendering)
        self._stack.callback(env.close, raise_if_closed=False)
        return env

    def _evaluator_for(self, env: EnvBase, steps: int = STEPS_PER_BATCH) -> Evaluator:
        learner, run = self._learner, self._learner.config
        agent, device = learner.algorithm.agent, learner.ranks.device
        return Evaluator(agent, env, self._config, device, run.seed, run.fuse, steps)

    def _undisturbed(self) -> Any:
        return keeping_generators(self._learner.ranks.device.default_generator())
