"""The training loop. Every rank runs it, under `python`, torchrun and Ray alike."""

from __future__ import annotations

import json
import os
import traceback
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, closing, contextmanager
from typing import Any

import torch

from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import adopt
from torchrl_ext.config.schema import leaves
from torchrl_ext.distributed.collectives import broadcast_bytes, call_on_rank_zero
from torchrl_ext.distributed.launch import join_ranks
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.distributed.watchdog import StallReport
from torchrl_ext.envs.registry import WorkerFactory
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import RefusedBatch, RunError, is_out_of_memory
from torchrl_ext.runs import checkpoints
from torchrl_ext.training import events, replay_transfer, saving
from torchrl_ext.training.evaluation.monitor import Monitor
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.preflight import memory
from torchrl_ext.training.signals import Interrupted, StopRequest
from torchrl_ext.training.writer import RunWriter

MOST_SPARE_BYTES = 1 << 26


def run(config: Config) -> dict[str, Any]:
    """Be one rank of a run. Rank 0 writes the run directory, so nodes need share no files."""
    with chdir(os.curdir), join(config) as ranks, closing(RunWriter(config)) as writer:
        start = [call_on_rank_zero(ranks, writer.open)]  # Nothing here is to keep it in memory.
        happenings = learn(config, ranks, start.pop(), writer.dir.chunks(), StopRequest())
        with closing(happenings):
            for event in happenings:
                if ranks.rank == 0:
                    writer.write(event)
                elif isinstance(event, events.Stopped):
                    raise Interrupted(event.signal, "Rank 0 has saved the run.")
                elif isinstance(event, events.Failed):
                    raise event.error
        return json.loads(broadcast_bytes(ranks, json.dumps(writer.summary).encode()))


def join(config: Config) -> AbstractContextManager[Ranks]:
    same = {n: json.dumps(v) for n, v, _ in leaves(config) if n not in ("device", "run_dir")}
    same["callbacks"] = str(len(config.callbacks))
    options = config.distributed
    return join_ranks(
        config.device, timeout=options.timeout, share_cards=options.share_cards, same=same
    )


def learn(
    config: Config,
    ranks: Ranks,
    start: bytes,
    chunks: Iterator[bytes],
    request: StopRequest,
    start_workers: WorkerFactory = spawn,
) -> Generator[events.Event, None, None]:
    """Train and then evaluate.

    Args:
        config: The run's.
        ranks: This rank.
        start: What `RunDir.start` gave.
        chunks: On rank 0, what `RunDir.chunks` gave.
        request: Notes signals while the run trains.
        start_workers: Starts env workers.
    """
    with _explaining(ranks), ExitStack() as stack:
        stalls = stack.enter_context(closing(StallReport(ranks.rank, config.distributed.timeout)))
        folder, given = os.getcwd(), checkpoints.decode(start)
        adopt(config, given.pop("settings"))
        best, opponent = given.pop("best"), given.pop("opponent")
        learner = Learner(config, ranks, **given, start_workers=start_workers)
        stack.enter_context(closing(learner))
        if given["checkpoint"]:
            yield from replay_transfer.load(learner.algorithm.replay_buffers(), ranks, chunks)
        del start, given

        monitor = stack.enter_context(closing(Monitor(learner, folder, best, opponent, request)))
        with request:
            for event in _iterate(learner, monitor, request):
                stalls.progress()
                yield event
                if isinstance(event, events.Stopped | events.Failed):
                    return
            summary = learner.summary()
        try:
            summary |= monitor.conclude()
        except Exception as error:
            yield events.Failed(error, f"The last evaluation failed:\n{traceback.format_exc()}")
            return
    yield events.Ended(summary)


def _iterate(learner: Learner, monitor: Monitor, request: StopRequest) -> Iterator[events.Event]:
    config, callbacks = learner.config, learner.callbacks
    save_every = config.checkpoint.interval(learner.batch_frames)
    yield events.Began(learner.frames, learner.last_frame, *learner.describe())
    # A checkpoint comes before the evaluation of its frames, which may then have been cut short.
    if learner.frames and monitor.is_due and not learner.is_good_enough:
        yield from monitor.evaluate()
    while not learner.finished:
        try:
            row, signal = learner.iterate(request)
        except RefusedBatch:
            if learner.frames:
                yield from _save(learner)
            raise
        yield events.Iterated(row)
        is_saved = learner.is_due(save_every) or signal or callbacks.failure
        if is_saved:
            yield from _save(learner)
        if monitor.is_due and not (signal or callbacks.failure):
            if not is_saved and _is_worth_a_spare(learner, monitor):
                yield from _save(learner, spare=True)
            yield from monitor.evaluate()
            signal = request.of_any_rank(learner.ranks.sum(torch.tensor(request.flags())).tolist())
            if learner.is_good_enough or (signal and not is_saved):
                yield from _save(learner)
        if callbacks.failure is not None:
            yield events.Failed(callbacks.failure, callbacks.report)
        if signal:
            yield events.Stopped(learner.frames, signal)


def _is_worth_a_spare(learner: Learner, monitor: Monitor) -> bool:
    """An evaluation can kill the process. Large buffers are saved only until one has worked."""
    buffers = learner.algorithm.replay_buffers().values()
    size = sum(each.nbytes for each in buffers)
    return (
        float(learner.ranks.sum(torch.tensor(float(size)))) <= MOST_SPARE_BYTES
        or not monitor.has_worked
    )


def _save(learner: Learner, spare: bool = False) -> Iterator[events.Event]:
    yield events.Saving(saving.checkpoint(learner), spare)
    yield from replay_transfer.save(learner.algorithm.replay_buffers(), learner.ranks)
    yield events.Saved()
    learner.ranks.sum(torch.zeros(()))  # A launcher ends all ranks as soon as one has exited.


@contextmanager
def _explaining(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RunError(
            f"The env, or other code of yours, called sys.exit({error.code!r}) on rank "
            f"{ranks.rank} before the run had ended. Earlier checkpoints are intact."
        ) from error
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunError) or not is_out_of_memory(error):
            raise
        raise RunError(f"{ranks.device} ran out of memory. {memory.REMEDY}") from error
