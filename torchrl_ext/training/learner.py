"""What one rank owns: its envs, its copy of the algorithm, and its collector."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class, algorithm_for
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.saved_team import describe_groups, saved_policy
from torchrl_ext.devices import CPU
from torchrl_ext.devices.host_copies import Download
from torchrl_ext.distributed.collectives import check_equal
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.first_lengths import randomize_first_lengths
from torchrl_ext.envs.from_config import build_env
from torchrl_ext.envs.registry import WorkerFactory
from torchrl_ext.envs.state import load_own_state
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.seeds import ENVS, WEIGHTS, derive_seed, keeping_generators, seed_everything
from torchrl_ext.training import saving
from torchrl_ext.training.callbacks import Callbacks
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.info_means import InfoMeans
from torchrl_ext.training.preflight.device_choice import choose_device
from torchrl_ext.training.preflight.memory import check_memory
from torchrl_ext.training.signals import StopRequest
from torchrl_ext.training.sources import Source, is_frozen, take_over_env

COUNTED = ("frames", "iteration", "episodes", "episode_return", "episode_length")


class Learner:
    """One rank's share of a run, fresh or from a checkpoint.

    Args:
        config: The run's.
        ranks: This rank.
        checkpoint: The state of one to resume. Its replay buffers are loaded afterwards.
        initial: The checkpoint of `init_from`.
        sources: The run that each of the algorithm's `source_keys` names.
        start_workers: Starts env workers.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        checkpoint: dict[str, Any] | None = None,
        initial: dict[str, Any] | None = None,
        sources: dict[str, Any] | None = None,
        start_workers: WorkerFactory = spawn,
    ) -> None:
        self.config, self.ranks = config, ranks
        self.frames = checkpoint["frames"] if checkpoint else 0
        self.iteration = checkpoint["iteration"] if checkpoint else 0
        self.eval_return = checkpoint["eval_return"] if checkpoint else None
        if checkpoint and config.total_frames <= self.frames - checkpoint["batch_frames"]:
            raise UsageError(
                f"This run already has {self.frames:,} frames; "
                "total_frames can be raised, not lowered."
            )
        collects = algorithm_class(config.algo).collects
        self._rank_frames = config.env.num_envs * config.rollout_steps
        if not collects:
            self._rank_frames = config.algo.iteration_frames
        self.batch_frames = self._rank_frames * ranks.world_size
        left = max(0, -(-(config.total_frames - self.frames) // self.batch_frames))
        self.last_frame = self.frames + left * self.batch_frames
        self._iterations = self.iteration + left
        updates_per_batch = config.algo.updates_per_batch(self._rank_frames)
        self._total_updates = int(self._iterations * updates_per_batch)

        work, episodes = config.workload, config.eval.episodes
        device, self._device_reason = choose_device(config.device, work, ranks.device, checkpoint)
        ranks.device = device
        check_memory(work, episodes, ranks.device, None)
        seed = derive_seed(config.seed, ENVS, ranks.rank, self.iteration)
        seed_everything(derive_seed(config.seed, ENVS, ranks.rank))  # What an env draws when built.
        options: dict[str, Any] = {"for_training": collects}
        if collects:
            options |= {"num_workers": config.env.num_workers, "start_workers": start_workers}
        self.env = self.make_env(config.env.num_envs, seed, **options)
        self.collector: ResumableCollector | None = None
        try:
            check_memory(work, episodes, ranks.device, self.env)
            self._build_algorithm(checkpoint, initial, sources or {})
            self._begin_episodes(seed, checkpoint)
        except BaseException:
            self.env.close(raise_if_closed=False)
            raise

    def make_env(self, num_envs: int, seed: int, **options: Any) -> EnvBase:
        config = self.config
        env = build_env(config.env, num_envs, self.ranks.device, seed, **options)
        return algorithm_class(config.algo).prepare_env(env, config.model)

    def _build_algorithm(
        self, checkpoint: dict[str, Any] | None, initial: dict[str, Any] | None, sources: Any
    ) -> None:
        config, ranks, env = self.config, self.ranks, self.env
        self.description = describe_groups(env)
        labels = {key: f"{key} {getattr(config.algo, key)}" for key in sources}
        self.sources = {
            key: Source(saved, env, ranks.device, labels[key]) for key, saved in sources.items()
        }
        earlier = checkpoint or initial
        policy = saved_policy(earlier, env) if earlier else None
        inputs = policy.inputs_for(env, config.model, is_new=not checkpoint) if policy else None
        load_weights: Callable[[Agent], None] = lambda _: None  # noqa: E731
        if policy and checkpoint:
            load_weights = partial(policy.resume, env=env)
        elif policy and initial:
            problem = f"The weights of {config.init_from} do not fit"
            given, is_clone = initial["given"], initial["is_clone"]
            load_weights = partial(
                policy.start, env=env, given=given, problem=problem, is_clone=is_clone
            )
        torch.manual_seed(derive_seed(config.seed, WEIGHTS))
        self.algorithm = algorithm = algorithm_for(config.algo, env).for_run(
            env,
            config.algo,
            config.model,
            ranks,
            total_updates=self._total_updates,
            fuse=config.fuse,
            autocast=ranks.device.autocast(config.precision),
            inputs=inputs,
            sources={key: source.agent for key, source in self.sources.items()},
            load_weights=load_weights,
            rollout_steps=config.rollout_steps,
            iterations=self._iterations,
        )
        if ranks.rank == 0:
            for warning in algorithm.start_warnings(self.last_frame, self.batch_frames):
                warnings.warn(f"torchrl_ext: {warning}", stacklevel=2)
        self.callbacks = Callbacks(config.callbacks, env, ranks)
        load_weights(algorithm.agent)
        if checkpoint:
            saving.restore(self, checkpoint, is_frozen(sources))
            return
        taken = {labels[key]: saved for key, saved in sources.items()}
        if initial:
            if initial["is_clone"]:
                algorithm.start_from_clone()
            else:
                load = partial(algorithm.load_initial_state, given=frozenset(initial["given"]))
                load_own_state(load, initial["algorithm"])
            taken = {f"policy of {config.init_from}": initial} | taken
        if taken:
            self.callbacks.env_settings = take_over_env(env, taken, is_frozen(sources))
        for replay in algorithm.replay_buffers().values():
            replay.add_demonstrations()

    def _begin_episodes(self, seed: int, checkpoint: dict[str, Any] | None) -> None:
        config, ranks, env = self.config, self.ranks, self.env
        if self.algorithm.collects:
            policy = self.algorithm.collector_policy(env)
            frames = self._iterations * self._rank_frames
            self.collector = ResumableCollector(
                env, policy, ranks.device, config.rollout_steps, config.fuse, frames
            )
        self.episodes = Episodes(config.env.num_envs, ranks.device.torch)
        if ranks.device != CPU:
            self.episodes.use_graph(ranks, config.fuse, self._total_updates)
        self._infos = InfoMeans(env, ranks)
        seed_everything(seed)
        if self.collector is not None:
            self.collector.restart(seed)
            if config.env.random_first_lengths:
                randomize_first_lengths(env)
                self.episodes.skip_running()
        if checkpoint:
            saving.restore_episodes(self, checkpoint)
        with keeping_generators(ranks.device.default_generator()):
            saving.check_at_start(self)

    @property
    def finished(self) -> bool:
        return self.frames >= self.last_frame or self.is_good_enough or self.callbacks.stopped

    @property
    def is_good_enough(self) -> bool:
        target, reached = self.config.eval.stop_return, self.eval_return
        return target is not None and reached is not None and reached >= target

    def is_due(self, every: int) -> bool:
        """Whether the last iteration has passed a multiple of so many frames, or ended the run."""
        return self.finished or bool(every and self.frames % every < self.batch_frames)

    def iterate(self, request: StopRequest) -> tuple[dict[str, Any], int]:
        """Collect and learn once.

        Args:
            request: Holds the signal that asks this rank to stop, if one has come.

        Returns:
            A row of metrics over all ranks, and the signal on which all ranks must now stop.
        """
        started = time.perf_counter()
        with self.ranks.device.matmul_precision(self.config.precision):
            collector = self.collector
            batch = TensorDict() if collector is None else collector.rollout()
            collected = time.perf_counter()
            # These come first, so that they have arrived when the update has read its metrics.
            totals = torch.zeros(3) if collector is None else self.episodes.totals(batch)
            episodes = Download(totals, CPU if collector is None else self.ranks.device)
            self._infos.measure(batch)
            metrics = self.algorithm.learn_from(batch, self.frames / self.last_frame)
        odd = [name for name, value in metrics.items() if not math.isfinite(value or 0)]
        if odd:
            raise RunError(
                f"Training diverged at {self.frames:,} frames: {odd[0]} is {metrics[odd[0]]}. "
                "Earlier checkpoints are intact. Try a lower algo.lr, in another run_dir."
            )
        counts = torch.cat([torch.tensor(request.flags()), episodes.result()])
        infos, (*received, returns, lengths, count) = self._infos.pool(counts)
        self.frames, self.iteration = self.frames + self.batch_frames, self.iteration + 1
        if self.ranks.world_size > 1 and self.iteration % self.config.distributed.check_every == 0:
            self.check_agreement()
        ended = time.perf_counter()
        row: dict[str, Any] = {
            "frames": self.frames,
            "iteration": self.iteration,
            "episodes": int(count),
            "episode_return": returns / count if count else None,
            "episode_length": lengths / count if count else None,
            **{name: value for name, value in metrics.items() if name not in COUNTED},
            **{f"info/{name}": mean for name, mean in infos.items()},
            "frames_per_second": self.batch_frames / (ended - started),
            "collect_seconds": collected - started,
            "learn_seconds": ended - collected,
        }
        self.callbacks.call(row, batch)
        return row, request.of_any_rank(received)

    def describe(self) -> tuple[str, list[str]]:
        """Where it runs, and lines about the model."""
        ranks, algorithm = self.ranks, self.algorithm
        reason = f" (auto: {self._device_reason})" if self._device_reason else ""
        path = "no" if self.collector is None else self.collector.plan.path
        where = f"{ranks.world_size} x {ranks.device}{reason}, {path} collector"
        return where, algorithm.agent.describe(algorithm.count_trained_weights())

    def summary(self) -> dict[str, Any]:
        update = self.algorithm.update_plan()
        collection = None if self.collector is None else self.collector.plan
        return {
            "frames": self.frames,
            "world_size": self.ranks.world_size,
            "device": str(self.ranks.device),
            "collector_path": collection and collection.path,
            "collector_reason": collection and collection.reason,
            "update_path": update.path,
            "update_reason": update.reason,
            "weights_sha256": self.check_agreement(),
        }

    def check_agreement(self) -> str:
        """Stop unless all ranks hold the same weights and statistics. Returns their digest."""
        state = self.algorithm.agent.state_dict().values()
        return check_equal(self.ranks, list(filter(torch.is_tensor, state)), "weights")

    def stop_collecting(self) -> None:
        if self.collector is not None:
            self.collector.shutdown(close_env=False)

    def close(self) -> None:
        self.stop_collecting()
        self.env.close(raise_if_closed=False)
        for replay in self.algorithm.replay_buffers().values():
            replay.release()
