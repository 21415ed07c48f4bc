"""The actors of a run, from their start to their end or their loss."""

from __future__ import annotations

import copy
import pickle
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from torchrl_ext.cluster import actors
from torchrl_ext.cluster.placement import Placement, shortage
from torchrl_ext.config.run import Config
from torchrl_ext.devices.resolve import hidden_cards
from torchrl_ext.errors import Lost, RunError, UsageError
from torchrl_ext.training.events import Event
from torchrl_ext.training.signals import StopRequest

SECONDS_FOR_A_CAUSE = 2  # A rank's own error may come just after its peers have missed it.
TRIES_TO_START, SECONDS_BETWEEN_TRIES = 8, 2


class Group:
    """A learner in each bundle, and its helpers beside it."""

    def __init__(self, config: Config, placement: Placement, origin: actors.Origin) -> None:
        self._config, self._placement = copy.deepcopy(config), placement
        shares = {name: share for name, share in placement.bundle.items() if name != "CPU"}
        self._share = min(shares.values(), default=1.0)
        self._config.distributed.share_cards |= self._share < 1
        self._config.env.num_workers = config.ray.helpers or config.env.num_workers
        self._options = {
            "num_cpus": config.ray.resources.cpu,
            "num_gpus": shares.pop("GPU", 0),
            "resources": shares,
        }
        self._origin = origin
        self._learners: list[Any] = []
        self._helpers: list[list[Any]] = []

    def events(
        self, saved: bytes, chunks: Iterator[bytes], request: StopRequest
    ) -> Iterator[Event]:
        """Rank 0's events, until every rank is done. Raises `Lost` if another try may succeed."""
        queues: dict[int, deque[Any]] = {}

        def advance(rank: int) -> Any:
            """Rank 0 takes one chunk of the saved replay buffers in each call, until they end."""
            chunk = next(chunks, b"") if rank == 0 else b""
            return self._learners[rank].advance.remote(request.number, chunk)

        try:
            self._start(saved, request)
            # Two calls are always under way, so that no learner waits for the driver.
            for rank in range(len(self._learners)):
                queues[rank] = deque(advance(rank) for _ in range(2))
            while queues:
                heads = {queue[0]: rank for rank, queue in queues.items()}
                (ready,), _ = ray.wait(list(heads))
                rank, report = heads[ready], pickle.loads(ray.get(ready))
                queues[rank].popleft()
                if report[-1] is None:
                    del queues[rank]
                else:
                    queues[rank].append(advance(rank))
                yield from (event for event in report if rank == 0 and event is not None)
        except RayError as error:
            raise _cause(error, [queue[0] for queue in queues.values()]) from None

    def close(self) -> None:
        for actor in (*self._learners, *(each for own in self._helpers for each in own)):
            ray.kill(actor)

    def _start(self, saved: bytes, request: StopRequest) -> None:
        config = self._config
        self._gather(request)
        addresses = [[helper.address.remote() for helper in own] for own in self._helpers]
        self._serving = [helper.serve.remote() for own in self._helpers for helper in own]
        nodes, hosts = zip(*ray.get([each.locate.remote() for each in self._learners]), strict=True)
        port = ray.get(self._learners[0].host_store.remote()) if len(nodes) > 1 else 0
        started = []
        for rank, (learner, node) in enumerate(zip(self._learners, nodes, strict=True)):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": len(nodes),
                "LOCAL_RANK": nodes[:rank].count(node),
                "LOCAL_WORLD_SIZE": nodes.count(node),
                "MASTER_ADDR": hosts[0],
                "MASTER_PORT": port,
                "OMP_NUM_THREADS": max(1, int(config.ray.resources.cpu)),
            }
            texts = {name: str(value) for name, value in variables.items()}
            helpers, own = ray.get(addresses[rank]), saved if rank == 0 else b""
            started.append(learner.start.remote(config, texts, self._share, helpers, own))
        ray.get(started)

    def _gather(self, request: StopRequest) -> None:
        """For a while after a node's loss, Ray still sends actors there. They are made again."""
        for tries_left in reversed(range(TRIES_TO_START)):
            self._create_actors()
            try:
                return self._await_placement(request)
            except RayActorError as error:
                if error.actor_init_failed:
                    raise RunError(f"A learner cannot start on its node. {error}") from None
                if not tries_left:
                    raise
                self.close()
                time.sleep(SECONDS_BETWEEN_TRIES)

    def _create_actors(self) -> None:
        self._learners, self._helpers = [], []
        for rank in range(self._config.ray.learners):
            place = PlacementGroupSchedulingStrategy(
                self._placement.group, self._placement.first + rank
            )
            learner = ray.remote(actors.Learner).options(**self._options, scheduling_strategy=place)
            helper = ray.remote(actors.Helper).options(num_cpus=1, scheduling_strategy=place)
            self._learners.append(learner.remote(self._origin))
            count = self._config.ray.helpers
            self._helpers.append(
                [helper.remote(self._origin, hidden_cards()) for _ in range(count)]
            )

    def _await_placement(self, request: StopRequest) -> None:
        """After the loss of a node, Ray looks for another place for its bundles."""
        timeout, waited = self._config.ray.timeout, 0
        places = [learner.locate.remote() for learner in self._learners]
        while not request.number:
            with suppress(GetTimeoutError):
                ray.get(places, timeout=1)
                return
            placed = ray.util.placement_group_table(self._placement.group)["state"] == "CREATED"
            if not placed:
                waited += 1
            if timeout is not None and waited > timeout:
                raise shortage([self._placement.bundle] * len(places), timeout)
        raise KeyboardInterrupt


def _cause(first: RayError, pending: list[Any]) -> BaseException:
    """The error to stop with, if a rank has one of its own, or else the loss."""
    errors, ended = [first], []
    if pending:
        ended, _ = ray.wait(pending, num_returns=len(pending), timeout=SECONDS_FOR_A_CAUSE)
    for done in ended:
        try:
            ray.get(done)
        except RayError as later:
            errors.append(later)
    raised = [error for error in errors if isinstance(error, RayTaskError)]
    for error in raised:
        if not isinstance(error.cause, Lost | RayError):
            return error.cause if isinstance(error.cause, UsageError | RunError) else error
    if any(isinstance(error, OutOfMemoryError) for error in errors):
        return Lost("Ray ended a learner, as its node ran out of memory.")
    died = any(isinstance(error, RayActorError) for error in errors) or not raised
    return Lost("A learner or its node has died." if died else str(raised[0].cause))
