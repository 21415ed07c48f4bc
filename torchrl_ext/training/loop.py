"""The training loop. Every rank runs it, under `python`, torchrun and Ray alike."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any

import torch

from torchrl_ext.config.run import Config
from torchrl_ext.config.schema import leaves
from torchrl_ext.distributed.collectives import broadcast_bytes, call_on_rank_zero
from torchrl_ext.distributed.launch import join_ranks
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.registry import WorkerFactory
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RunError
from torchrl_ext.training import checkpoints, events, limits
from torchrl_ext.training.evaluation import evaluate_fresh
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import Interrupted, StopRequest
from torchrl_ext.training.writer import RunWriter


def run(config: Config) -> dict[str, Any]:
    """Be one rank of a run. Rank 0 writes the run directory, so nodes need share no files."""
    with join(config) as ranks, closing(RunWriter(config)) as writer:
        saved = call_on_rank_zero(ranks, writer.open)
        with closing(learn(config, ranks, saved, StopRequest())) as happenings:
            for event in happenings:
                if ranks.rank == 0:
                    writer.write(event)
                elif isinstance(event, events.Stopped):
                    raise Interrupted(event.signal, "Rank 0 has saved the run.")
        return json.loads(broadcast_bytes(ranks, json.dumps(writer.summary).encode()))


def join(config: Config) -> AbstractContextManager[Ranks]:
    same = {n: json.dumps(v) for n, v, _ in leaves(config) if n not in ("device", "run_dir")}
    options = config.distributed
    return join_ranks(
        config.device, timeout=options.timeout, share_cards=options.share_cards, same=same
    )


def learn(
    config: Config,
    ranks: Ranks,
    saved: bytes,
    request: StopRequest,
    start_workers: WorkerFactory = spawn,
) -> Generator[events.Event, None, None]:
    """Train from a checkpoint, if one is `saved`, and then evaluate."""
    try:
        learner = Learner(
            config, ranks, checkpoints.decode(saved) if saved else None, start_workers
        )
        del saved
        with closing(learner), request:
            for event in _iterate(learner, request):
                yield event
                if isinstance(event, events.Stopped):
                    return
            summary = _describe(learner)
        # Every rank evaluates alike, so that none waits for another.
        agent = learner.algorithm.agent
        yield events.Ended(summary | evaluate_fresh(lambda _: agent, config, ranks.device))
    except torch.OutOfMemoryError as error:
        raise RunError(f"{ranks.device} ran out of memory. {limits.REMEDY}") from error


def _iterate(learner: Learner, request: StopRequest) -> Iterator[events.Event]:
    every, ranks = learner.config.checkpoint.every_frames, learner.ranks
    reason = f" (auto: {learner.device_reason})" if learner.device_reason else ""
    setting = (
        f"{ranks.world_size} x {ranks.device}{reason}, {learner.collector.plan.path} collector"
    )
    yield events.Began(learner.frames, learner.last_frame, setting)
    while learner.frames < learner.last_frame:
        row, stop = learner.iterate(request)
        yield events.Iterated(row)
        due = every and learner.frames % every < learner.batch_frames
        if due or stop or learner.frames == learner.last_frame:
            yield events.Saved(learner.checkpoint())
        if stop:
            yield events.Stopped(learner.frames, stop)


def _describe(learner: Learner) -> dict[str, Any]:
    plan = learner.collector.plan
    return {
        "frames": learner.frames,
        "world_size": learner.ranks.world_size,
        "device": str(learner.ranks.device),
        "collector_path": plan.path,
        "collector_reason": plan.reason,
        "weights_sha256": learner.check_agreement(),
    }
