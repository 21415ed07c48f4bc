"""What one rank owns: its envs, its copy of the algorithm, and its collector."""

from __future__ import annotations

import math
import re
import time
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import Trainable, algorithm_class
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.off_policy import OffPolicyConfig
from torchrl_ext.config.run import Config
from torchrl_ext.deployment import env_description as interface
from torchrl_ext.devices import CPU
from torchrl_ext.devices.host_copies import Download
from torchrl_ext.distributed.collectives import check_equal, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.first_lengths import randomize_first_lengths
from torchrl_ext.envs.from_config import build_env, with_episode_starts
from torchrl_ext.envs.registry import WorkerFactory
from torchrl_ext.envs.state import load_state, save_state
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.modules.weights import load_weights
from torchrl_ext.runs import checkpoints
from torchrl_ext.seeds import ENVS, WEIGHTS, derive_seed, seed_everything
from torchrl_ext.training.callbacks import Callbacks
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.info_means import InfoMeans
from torchrl_ext.training.preflight import memory as limits
from torchrl_ext.training.preflight.device_choice import choose_device
from torchrl_ext.training.signals import SIGNALS, StopRequest

BOUNDS = r"head\.(numbers\.)?(low|high|centre|reach)"
COUNTED = ("frames", "iteration", "episodes", "episode_return", "episode_length")


class Learner:
    """One rank's share of a run, fresh or from a checkpoint.

    Args:
        config: The run's.
        ranks: This rank.
        checkpoint: The state of one to resume. Its replay buffers are loaded afterwards.
        start_workers: Starts env workers.
        weights: The algorithm's state in the checkpoint of `init_from`.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        checkpoint: dict[str, Any] | None,
        start_workers: WorkerFactory = spawn,
        weights: dict[str, Any] | None = None,
    ) -> None:
        self.config, self.ranks = config, ranks
        self.frames = checkpoint["frames"] if checkpoint else 0
        self.iteration = checkpoint["iteration"] if checkpoint else 0
        self._eval_return = checkpoint["eval_return"] if checkpoint else None
        if checkpoint and config.total_frames <= self.frames - checkpoint["batch_frames"]:
            raise UsageError(
                f"This run already has {self.frames:,} frames; "
                "total_frames can be raised, not lowered."
            )
        rank_frames = config.env.num_envs * config.rollout_steps
        self.batch_frames = rank_frames * ranks.world_size
        left = max(0, -(-(config.total_frames - self.frames) // self.batch_frames))
        self.last_frame = self.frames + left * self.batch_frames

        ranks.device, self._device_reason = choose_device(config, ranks.device, checkpoint)
        limits.check_memory(config, ranks.device, None)
        seed = derive_seed(config.seed, ENVS, ranks.rank, self.iteration)
        seed_everything(derive_seed(config.seed, ENVS, ranks.rank))  # What an env draws when built.
        self.env: EnvBase = build_env(
            config.env,
            config.env.num_envs,
            ranks.device,
            seed,
            config.env.num_workers,
            start_workers,
        )
        if config.model.recurrent or config.algo.name == "distill":
            self.env = with_episode_starts(self.env)
        try:
            self._set_up(self.iteration + left, seed, checkpoint, weights)
        except BaseException:
            self.env.close(raise_if_closed=False)
            raise

    def _set_up(
        self,
        iterations: int,
        seed: int,
        checkpoint: dict[str, Any] | None,
        weights: dict[str, Any] | None,
    ) -> None:
        config, ranks = self.config, self.ranks
        rank_frames = self.batch_frames // ranks.world_size
        limits.check_memory(config, ranks.device, self.env)
        if ranks.rank == 0:
            self._warn_of_no_updates()
        torch.manual_seed(derive_seed(config.seed, WEIGHTS))
        total_updates = int(iterations * config.algo.updates_per_batch(rank_frames))
        self.algorithm: Trainable = algorithm_class(config.algo.name)(
            self.env,
            config.algo,
            config.model,
            ranks,
            total_updates=total_updates,
            fuse=config.fuse,
            autocast=ranks.device.autocast(config.precision),
        )
        self._interface = interface.describe(self.env, self.algorithm.agent)
        self.callbacks = Callbacks(config.callbacks, self.env, ranks)
        if checkpoint:
            self._restore(checkpoint)
        elif weights:
            self._start_from(weights)
        self.collector = ResumableCollector(
            self.env,
            self.algorithm.policy,
            ranks.device,
            config.rollout_steps,
            config.fuse,
            total_frames=iterations * rank_frames,
        )
        self._episodes = Episodes(config.env.num_envs, ranks.device.torch)
        if ranks.device != CPU:
            self._episodes.use_graph(ranks, config.fuse, total_updates)
        self._infos = InfoMeans(self.env, ranks)
        seed_everything(seed)
        self.collector.restart(seed)
        if config.env.random_first_lengths:
            randomize_first_lengths(self.env)
        if checkpoint:
            self._resume_episodes(checkpoint)

    @property
    def finished(self) -> bool:
        target, reached = self.config.eval.stop_return, self._eval_return
        good_enough = target is not None and reached is not None and reached >= target
        return self.frames >= self.last_frame or good_enough or self.callbacks.stopped

    def is_due(self, every: int) -> bool:
        """Whether the last iteration has passed a multiple of so many frames, or ended the run."""
        return self.finished or bool(every and self.frames % every < self.batch_frames)

    def note_evaluation(self, eval_return: float) -> None:
        self._eval_return = eval_return

    def iterate(self, request: StopRequest) -> tuple[dict[str, Any], int]:
        """Collect and learn once.

        Args:
            request: Holds the signal that asks this rank to stop, if one has come.

        Returns:
            A row of metrics over all ranks, and the signal on which all ranks must now stop.
        """
        started = time.perf_counter()
        with self.ranks.device.matmul_precision(self.config.precision):
            batch = self.collector.rollout()
            collected = time.perf_counter()
            # These come first, so that they have arrived when the update has read its metrics.
            episodes = Download(self._episodes.totals(batch), self.ranks.device)
            self._infos.measure(batch)
            metrics = self.algorithm.update(batch, self.frames / self.last_frame)
        if odd := [name for name, value in metrics.items() if not math.isfinite(value or 0)]:
            raise RunError(
                f"Training diverged at {self.frames:,} frames: {odd[0]} is {metrics[odd[0]]}. "
                "Earlier checkpoints are intact. Try a lower algo.lr, in another run_dir."
            )
        signals = torch.tensor([request.number == number for number in SIGNALS])
        counts = torch.cat([signals, episodes.result()])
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
        return row, max((n for n, ranks in zip(SIGNALS, received, strict=True) if ranks), default=0)

    def describe(self) -> tuple[str, list[str]]:
        """Where it runs, and lines about the model."""
        ranks, algorithm = self.ranks, self.algorithm
        reason = f" (auto: {self._device_reason})" if self._device_reason else ""
        where = f"{ranks.world_size} x {ranks.device}{reason}, {self.collector.plan.path} collector"
        return where, algorithm.agent.describe(algorithm.count_weights())

    def summary(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "world_size": self.ranks.world_size,
            "device": str(self.ranks.device),
            "collector_path": self.collector.plan.path,
            "collector_reason": self.collector.plan.reason,
            "update_path": self.algorithm.plan.path,
            "update_reason": self.algorithm.plan.reason,
            "weights_sha256": self.check_agreement(),
        }

    def check_agreement(self) -> str:
        """Stop unless all ranks hold the same weights and statistics. Returns their digest."""
        return check_equal(self.ranks, list(self.algorithm.agent.state_dict().values()), "weights")

    def env_state(self) -> dict[str, Any]:
        """What other envs need in order to be like this rank's."""
        return {"env_state": save_state(self.env), "env_settings": self.callbacks.env_settings}

    def snapshot(self) -> dict[str, Any]:
        """A checkpoint of this rank alone: enough to use the policy, but not to resume."""
        state = self.algorithm.state_dict()
        learnt = tree_leaves(_without_bounds(state))
        sums = [x.sum() for x in learnt if torch.is_tensor(x) and x.is_floating_point()]
        if not all(map(math.isfinite, sums)):
            raise RunError(
                f"Training diverged at {self.frames:,} frames: the weights or their optimiser's "
                "moments are not finite. Earlier checkpoints are intact."
            )
        return {
            "frames": self.frames,
            "iteration": self.iteration,
            "batch_frames": self.batch_frames,
            "algorithm": state,
            "interface": self._interface,
            "eval_return": self._eval_return,
            "ranks": [self.env_state()],
        }

    def checkpoint(self) -> dict[str, Any]:
        """The state of the run. Every rank has to call it; only rank 0 gets all ranks' parts."""
        state, device, replay = self.snapshot(), self.ranks.device, self.algorithm.replay
        own = {
            **state["ranks"][0],
            "envs": checkpoints.to_stored_names(self.collector.save()),
            "carried": self._carried(),
            "experience": {} if replay is None else replay.state(),
            "callbacks": self.callbacks.state(),
            "generators": {
                "cpu": torch.get_rng_state(),
                device.kind: device.default_generator().get_state(),
            },
        }
        parts = gather_bytes(self.ranks, checkpoints.encode(own))
        return {**state, "ranks": [checkpoints.decode(part) for part in parts]}

    def close(self) -> None:
        self.collector.shutdown(close_env=False)
        self.env.close(raise_if_closed=False)
        if self.algorithm.replay is not None:
            self.algorithm.replay.release()

    def _carried(self) -> dict[str, torch.Tensor]:
        return {**self.algorithm.rank_state(), "episodes": self._episodes.carried}

    def _warn_of_no_updates(self) -> None:
        algo, frames = self.config.algo, self.last_frame
        if not isinstance(algo, OffPolicyConfig):
            return
        learning = frames - max(0, algo.random_frames - 1) // self.batch_frames * self.batch_frames
        owed = learning / self.ranks.world_size * algo.updates_per_frame
        if owed < getattr(algo, "policy_delay", 1):
            warnings.warn(
                f"torchrl_ext: this run of {frames:,} frames will make no update, with "
                f"algo.random_frames={algo.random_frames} and algo.updates_per_frame="
                f"{algo.updates_per_frame:g}. Raise total_frames, or change those.",
                stacklevel=2,
            )

    def _start_from(self, weights: dict[str, Any]) -> None:
        """The bounds of actions stay those of this env."""
        agent, theirs = self.algorithm.agent, _without_bounds(weights["agent"])
        ours = {k: v for k, v in agent.state_dict().items() if re.fullmatch(BOUNDS, k)}
        load_weights(agent, theirs | ours, f"The weights of {self.config.init_from} do not fit")
        self.algorithm.load_weights(weights)

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        algorithm, saved = self.algorithm, checkpoint["ranks"]
        interface.refuse_changes(checkpoint["interface"], self._interface)
        load_weights(
            algorithm.agent, checkpoint["algorithm"]["agent"], "The saved run does not fit"
        )
        algorithm.load_state_dict(checkpoint["algorithm"])
        if algorithm.replay is not None:
            algorithm.replay.begin_loading([own["experience"] for own in saved])
        own = saved[self.ranks.rank % len(saved)]
        self.callbacks.restore(own["callbacks"], own["env_settings"])
        load_state(self.env, own["env_state"])

    def _resume_episodes(self, checkpoint: dict[str, Any]) -> None:
        """Envs go on where they were if they are fused, and the ranks and devices are as before."""
        ranks, device = self.ranks, self.ranks.device
        if len(checkpoint["ranks"]) != ranks.world_size:
            return
        own = checkpoint["ranks"][ranks.rank]
        if own["envs"] is None or own["generators"].keys() != {"cpu", device.kind}:
            return
        if not self.collector.restore(checkpoints.from_stored_names(own["envs"])):
            warnings.warn(
                "torchrl_ext: the envs' saved state no longer fits, so they reset.", stacklevel=2
            )
            return
        for name, tensor in self._carried().items():
            tensor.copy_(own["carried"][name])
        torch.set_rng_state(own["generators"]["cpu"])
        device.default_generator().set_state(own["generators"][device.kind])


def _without_bounds(state: Any) -> Any:
    """Those of actions belong to the env, and may be infinite."""
    if not isinstance(state, dict):
        return state
    return {k: _without_bounds(v) for k, v in state.items() if not re.fullmatch(BOUNDS, str(k))}
