"""The training loop. Every rank runs it, under `python`, torchrun and Ray alike."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any

import torch

from torchrl_ext.distributed.launch import join_ranks
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.registry import Hire
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RunError
from torchrl_ext.schema import leaves
from torchrl_ext.training import checkpoints, events, limits
from torchrl_ext.training.collection import build_env
from torchrl_ext.training.config import Config
from torchrl_ext.training.evaluation import evaluate
from torchrl_ext.training.learner import EVALUATION, Learner, derive_seed, seed_everything
from torchrl_ext.training.recording import Record
from torchrl_ext.training.signals import Interrupted, StopRequest


def run(config: Config) -> dict[str, Any]:
    """Be one rank of a run. Rank 0 keeps the record, so nodes need share no files."""
    with join(config) as ranks, closing(Record(config)) as record:
        saved = ranks._ask_first(record.open)
        with closing(learn(config, ranks, saved, StopRequest())) as happenings:
            for event in happenings:
                if ranks.rank == 0:
                    record.take(event)
                elif isinstance(event, events.Stopped):
                    raise Interrupted(event.signal, "Rank 0 has saved the run.")
        return json.loads(ranks._send_bytes(json.dumps(record.summary).encode()))


def join(config: Config) -> AbstractContextManager[Ranks]:
    same = {n: json.dumps(v) for n, v, _ in leaves(config) if n not in ("device", "run_dir")}
    options = config.distributed
    return join_ranks(
        config.device, timeout=options.timeout, share_cards=options.share_cards, same=same
    )


def learn(
    config: Config, ranks: Ranks, saved: bytes, request: StopRequest, hire: Hire = spawn
) -> Generator[events.Event, None, None]:
    """Train from a checkpoint, if one is `saved`, and then evaluate."""
    try:
        learner = Learner(config, ranks, checkpoints.decode(saved) if saved else None, hire)
        del saved
        with closing(learner), request:
            for event in _iterate(learner, request):
                yield event
                if isinstance(event, events.Stopped):
                    return
            summary = _describe(learner)
        yield events.Ended(summary | _evaluate(learner))
    except torch.OutOfMemoryError as error:
        raise RunError(f"{ranks.device} ran out of memory. {limits.REMEDY}") from error


def _iterate(learner: Learner, request: StopRequest) -> Iterator[events.Event]:
    every, ranks = learner.config.checkpoint.every_frames, learner.ranks
    setting = f"{ranks.world_size} x {ranks.device}, {learner.collector.plan.path} collector"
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


def _evaluate(learner: Learner) -> dict[str, Any]:
    """Every rank evaluates alike, so that none waits for another."""
    config, device = learner.config, learner.ranks.device
    seed_everything(seed := derive_seed(config.seed, EVALUATION))
    env = build_env(config, config.eval.episodes, device, seed)
    return evaluate(learner.algorithm.agent, env, config, device, seed)
