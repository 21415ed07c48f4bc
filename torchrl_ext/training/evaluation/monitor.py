"""Evaluates a learner's policy: at the end, and if asked while it trains."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.envs.multi_agent import vmas
from torchrl_ext.envs.restoring import restore_env
from torchrl_ext.errors import UsageError
from torchrl_ext.seeds import EVALUATION, derive_seed, keeping_generators, seed_everything
from torchrl_ext.training import events, saving
from torchrl_ext.training.evaluation import video
from torchrl_ext.training.evaluation.best import Best
from torchrl_ext.training.evaluation.evaluator import (
    STEPS_PER_BATCH,
    Evaluator,
    envs_at_once,
    is_users_own,
)
from torchrl_ext.training.evaluation.teams import check_opponent, make_evaluator
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest


class _Abandoned(Exception):
    """A signal has come, and the run has to save."""


class Monitor:
    """Evaluations during training have envs of their own, and leave all generators as they were.

    Every rank evaluates, so that none waits for another. The result of rank 0 counts. One that
    fails is left out with a warning, and the next gets new envs.

    Args:
        learner: Has the policy.
        folder: The working directory that the run began in. An env may leave it.
        best: What `best.pt` holds, if the run has one.
        opponent: The checkpoint of `eval.opponent`.
        request: Notes signals.

    Attributes:
        has_worked: Whether an evaluation has come to its end in this launch.
    """

    def __init__(
        self,
        learner: Learner,
        folder: str,
        best: dict[str, Any] | None,
        opponent: dict[str, Any] | None,
        request: StopRequest,
    ) -> None:
        self._learner, self._folder, self._request = learner, folder, request
        self._config, self._stack = learner.config.eval, ExitStack()
        self._count = envs_at_once(learner.config.env, self._config.episodes)
        self._best, self._opponent = Best(learner, best), opponent
        check_opponent(opponent, learner.env)
        self._evaluator: Evaluator | None = None
        self._camera: EnvBase | None = None
        self._last: dict[str, Any] = {}
        self.has_worked = False
        if self._config.every_frames:
            with ExitStack() as self._stack, self._undisturbed():
                self._build_beside_training()
                self._stack = self._stack.pop_all()

    @property
    def is_due(self) -> bool:
        return bool(self._config.every_frames) and self._learner.is_due(self._config.every_frames)

    def evaluate(self) -> Iterator[events.Evaluated]:
        learner, result, state, film = self._learner, None, None, None
        with self._undisturbed():
            try:
                result = self._score(saving.env_state(learner))
                is_best = self._best.is_beaten_by(result, self._score)
            except _Abandoned:
                result = None
            except (Exception, SystemExit) as error:
                result = None
                self._give_up(error)
            if result is not None:
                state = self._best.keep(result) if is_best else None
                film = self._film()
        result = json.loads(broadcast_bytes(learner.ranks, json.dumps(result).encode()))
        if result is not None:
            learner.eval_return = None if "eval_diverged" in result else result["eval_return"]
            self._last, self.has_worked = {"frames": learner.frames, **result}, True
            yield events.Evaluated(self._last, state, film)

    def conclude(self) -> dict[str, Any]:
        """The last evaluation, and the best return. The learner cannot go on after it."""
        learner = self._learner
        if self._last.get("frames") == learner.frames:
            return self._last | self._best.summary()
        state, trained = saving.env_state(learner), learner.config.env
        if self._config.every_frames:
            self._request = StopRequest()  # The run is saved, so there is no hurry.
            return self._score(state) | self._best.summary()
        if is_users_own(trained) and self._count == trained.num_envs:  # It may exist only once.
            learner.stop_collecting()
            env = learner.env
        else:
            learner.close()
            env = self._build(self._count)
        restore_env(env, state, trained.num_envs, frozen=True)
        with closing(self._evaluator_for(env)) as evaluator:
            return evaluator.evaluate() | self._best.summary()

    def close(self) -> None:
        self._stack.close()

    def _score(self, saved_env: dict[str, Any]) -> dict[str, Any]:
        """Of the agent's present weights, in envs that are made like these."""
        if self._evaluator is None:
            self._env = self._build(self._count)
            self._evaluator = self._stack.enter_context(closing(self._evaluator_for(self._env)))
        restore_env(self._env, saved_env, self._learner.config.env.num_envs, frozen=True)
        return self._evaluator.evaluate(self._heed_signals)

    def _heed_signals(self) -> None:
        if self._request.number:
            raise _Abandoned

    def _give_up(self, error: BaseException) -> None:
        warnings.warn(
            f"torchrl_ext: the evaluation at {self._learner.frames:,} frames failed with "
            f"{error!r}. Training goes on.",
            stacklevel=2,
        )
        self._evaluator = self._camera = None
        with suppress(Exception):
            self._stack.close()

    def _film(self) -> bytes | None:
        learner = self._learner
        if not self._config.video or learner.ranks.rank:
            return None
        try:
            if self._camera is None:
                self._camera = self._build_camera()
            camera = self._camera
            restore_env(camera, saving.env_state(learner), learner.config.env.num_envs, frozen=True)
            return video.film(self._evaluator_for(camera, 1), camera, ".gif", self._heed_signals)
        except _Abandoned:
            return None
        except (Exception, SystemExit) as error:
            warnings.warn(f"torchrl_ext: a video is lost to {error!r}.", stacklevel=2)
            return None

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
            self._camera = self._build_camera()

    def _build_camera(self) -> EnvBase:
        camera = self._build(fewest_envs(self._learner.config.env), rendering=True)
        camera.reset()
        video.picture(camera)
        return camera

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
        arguments = self._config, device, run.seed, run.fuse, steps
        return make_evaluator(agent, env, *arguments, opponent=self._opponent)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        generator = self._learner.ranks.device.default_generator()
        with keeping_generators(generator), vmas.keeping_generator():
            yield
