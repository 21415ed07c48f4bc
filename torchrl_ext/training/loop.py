"""The training loop. Every rank runs it, under `python` or torchrun alike."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing
from typing import Any

import torch

from torchrl_ext.distributed.launch import join_ranks
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import RunError
from torchrl_ext.schema import leaves
from torchrl_ext.training import checkpoints, limits
from torchrl_ext.training.collection import build_env
from torchrl_ext.training.config import Config
from torchrl_ext.training.evaluation import evaluate
from torchrl_ext.training.learner import EVALUATION, Learner, derive_seed, seed_everything
from torchrl_ext.training.recording import Record
from torchrl_ext.training.reporting import require
from torchrl_ext.training.signals import Interrupted, StopRequest


def run(config: Config) -> dict[str, Any]:
    if config.logger is not None:
        require(config.logger, config.logger, f"logger={config.logger}")
    options = config.distributed
    same = {n: json.dumps(v) for n, v, _ in leaves(config) if n not in ("device", "run_dir")}
    with ExitStack() as stack:
        ranks = stack.enter_context(
            join_ranks(
                config.device, timeout=options.timeout, share_cards=options.share_cards, same=same
            )
        )
        record = stack.enter_context(closing(Record(config, ranks)))
        saved = record.open()
        try:
            learner = Learner(config, ranks, checkpoints.decode(saved) if saved else None)
            with closing(learner):
                summary = _learn(learner, record)
            summary |= _evaluate(learner, ranks)
        except torch.OutOfMemoryError as error:
            raise RunError(f"{ranks.device} ran out of memory. {limits.REMEDY}") from error
        record.finish(summary)
    return summary


def _learn(learner: Learner, record: Record) -> dict[str, Any]:
    every, ranks = learner.config.checkpoint.every_frames, learner.ranks
    record.begin(learner.frames, learner.last_frame, learner.collector.plan.path)
    with StopRequest() as request:
        while learner.frames < learner.last_frame:
            row, stop = learner.iterate(request)
            record.add(row)
            due = (
                every and learner.frames // every > (learner.frames - learner.batch_frames) // every
            )
            if due or stop or learner.frames == learner.last_frame:
                record.save(learner.checkpoint())
            if stop:
                message = (
                    f"Saved at {learner.frames:,} frames. To resume, add run_dir={record.path}"
                )
                raise Interrupted(stop, message)
    plan = learner.collector.plan
    return {
        "frames": learner.frames,
        "frames_per_second": record.rate(),
        "world_size": ranks.world_size,
        "device": str(ranks.device),
        "collector_path": plan.path,
        "collector_reason": plan.reason,
        "weights_sha256": learner.check_agreement(),
        "run_dir": str(record.path),
    }


def _evaluate(learner: Learner, ranks: Ranks) -> dict[str, Any]:
    """Every rank evaluates alike, so that none waits and all return the same summary."""
    config, seed = learner.config, derive_seed(learner.config.seed, EVALUATION)
    seed_everything(seed)
    env = build_env(config, config.eval.episodes, ranks.device, seed)
    return evaluate(learner.algorithm.agent, env, config, ranks.device, seed)
