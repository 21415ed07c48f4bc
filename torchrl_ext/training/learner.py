"""What one rank owns: its envs, its copy of the algorithm, and its collector."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import ALGORITHMS, Algorithm
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.run import Config
from torchrl_ext.devices import CPU
from torchrl_ext.devices.host_copies import Download
from torchrl_ext.distributed.collectives import check_equal, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.registry import WorkerFactory
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.training import checkpoints, limits
from torchrl_ext.training.device_choice import choose_device
from torchrl_ext.training.envs import build_env
from torchrl_ext.training.episodes import Episodes
from torchrl_ext.training.infos import InfoMeans
from torchrl_ext.training.seeds import ENVS, WEIGHTS, derive_seed, seed_everything
from torchrl_ext.training.signals import StopRequest


class Learner:
    """One rank's share of a run, fresh or from a checkpoint.

    Attributes:
        device_reason: If `device=auto` had a choice, why it took `ranks.device`.
    """

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        checkpoint: dict[str, Any] | None,
        start_workers: WorkerFactory = spawn,
    ) -> None:
        self.config, self.ranks = config, ranks
        self.frames = checkpoint["frames"] if checkpoint else 0
        self.iteration = checkpoint["iteration"] if checkpoint else 0
        if checkpoint and config.total_frames <= self.frames - checkpoint["batch_frames"]:
            raise UsageError(
                f"This run already has {self.frames:,} frames; "
                "total_frames can be raised, not lowered."
            )
        rank_frames = config.env.num_envs * config.rollout_steps
        self.batch_frames = rank_frames * ranks.world_size
        left = max(0, -(-(config.total_frames - self.frames) // self.batch_frames))
        self.last_frame = self.frames + left * self.batch_frames

        ranks.device, self.device_reason = choose_device(config, ranks.device, checkpoint)
        limits.check_memory(config, ranks.device, None)
        seed = derive_seed(config.seed, ENVS, ranks.rank, self.iteration)
        seed_everything(derive_seed(config.seed, ENVS, ranks.rank))  # What an env draws when built.
        self.env: EnvBase = build_env(
            config, config.env.num_envs, ranks.device, seed, config.env.num_workers, start_workers
        )
        limits.check_memory(config, ranks.device, self.env)
        torch.manual_seed(derive_seed(config.seed, WEIGHTS))
        iterations = self.iteration + left
        total_updates = int(iterations * config.algo.updates_per_batch(rank_frames))
        self.algorithm: Algorithm = ALGORITHMS[config.algo.name](
            self.env,
            config.algo,
            config.model,
            ranks,
            total_updates=total_updates,
            fuse=config.fuse,
            autocast=ranks.device.autocast(config.precision),
        )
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
        if checkpoint:
            self._restore(checkpoint)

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
                "Earlier checkpoints are intact. Try a lower algo.lr."
            )
        stop = request.number
        counts = torch.cat([torch.tensor([bool(stop), stop]), episodes.result()])
        infos, (stoppers, signals, returns, lengths, count) = self._infos.pool(counts)
        self.frames, self.iteration = self.frames + self.batch_frames, self.iteration + 1
        if self.ranks.world_size > 1 and self.iteration % self.config.distributed.check_every == 0:
            self.check_agreement()
        ended = time.perf_counter()
        row = {
            "frames": self.frames,
            "iteration": self.iteration,
            "episodes": int(count),
            "episode_return": returns / count if count else None,
            "episode_length": lengths / count if count else None,
            **metrics,
            **{f"info/{name}": mean for name, mean in infos.items()},
            "frames_per_second": self.batch_frames / (ended - started),
            "collect_seconds": collected - started,
            "learn_seconds": ended - collected,
        }
        return row, round(signals / stoppers) if stoppers else 0

    def check_agreement(self) -> str:
        """Stop unless all ranks hold the same weights and statistics. Returns their digest."""
        return check_equal(self.ranks, list(self.algorithm.agent.state_dict().values()), "weights")

    def checkpoint(self) -> dict[str, Any]:
        """The state of the run. Every rank has to call it; only rank 0 gets all ranks' parts."""
        if not all(weights.isfinite().all() for weights in self.algorithm.agent.parameters()):
            raise RunError("The weights are not finite. Earlier checkpoints are intact.")
        device = self.ranks.device
        own = {
            "envs": checkpoints.to_stored_names(self.collector.save()),
            "carried": self._carried(),
            "experience": self.algorithm.experience(),
            "generators": {
                "cpu": torch.get_rng_state(),
                device.kind: device.default_generator().get_state(),
            },
        }
        parts = gather_bytes(self.ranks, checkpoints.encode(own))
        return {
            "frames": self.frames,
            "iteration": self.iteration,
            "batch_frames": self.batch_frames,
            "algorithm": self.algorithm.state_dict(),
            "ranks": [checkpoints.decode(part) for part in parts],
        }

    def close(self) -> None:
        self.collector.shutdown()

    def _carried(self) -> dict[str, torch.Tensor]:
        return {**self.algorithm.rank_state(), "episodes": self._episodes.carried}

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        """Envs go on where they were if they are fused, and the ranks and devices are as before."""
        self.algorithm.load_state_dict(checkpoint["algorithm"])
        self.algorithm.load_experience([own["experience"] for own in checkpoint["ranks"]])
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
