"""Training on Ray. The driver keeps the run directory, so no node's loss takes a checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from torchrl_ext.cluster.connection import connected
from torchrl_ext.config.run import Config
from torchrl_ext.envs.registry import check_workers
from torchrl_ext.errors import Lost, RunError
from torchrl_ext.training.events import Event, Stopped
from torchrl_ext.training.signals import StopRequest
from torchrl_ext.training.writer import RunWriter

if TYPE_CHECKING:
    from torchrl_ext.cluster.actors import Origin
    from torchrl_ext.cluster.placement import Placement


def run(config: Config) -> dict[str, Any]:
    check_workers(config.env.name, config.env.kwargs, config.env.num_envs, config.ray.helpers)
    with closing(RunWriter(config)) as writer:
        saved = writer.open()
        with connected(config.ray.address) as embedded:
            from torchrl_ext.cluster import actors, placement  # Each of them imports Ray.

            bundle = placement.learner_bundle(config.ray, config.device)
            origin = actors.Origin.here(embedded, [config])
            bundles = [bundle] * config.ray.learners
            with placement.reserved(bundles, config.ray.timeout, embedded) as reservation:
                where = placement.Placement(reservation, 0, bundle)
                with StopRequest() as request:
                    for _ in supervise(config, writer, saved, where, origin, request):
                        pass
        return writer.summary


def supervise(
    config: Config,
    writer: RunWriter,
    saved: bytes,
    where: Placement,
    origin: Origin,
    request: StopRequest,
) -> Generator[Event, None, None]:
    """Write the run's events and pass them on. After a loss, resume with new actors."""
    from torchrl_ext.cluster.group import Group

    limit = config.ray.max_restarts
    for restarts in range(limit + 1):
        try:
            with closing(Group(config, where, origin)) as group:
                for event in group.events(saved, writer.dir.chunks(), request):
                    if isinstance(event, Stopped) and not request.number:
                        raise Lost("A learner was told to stop.")  # Its node is being drained.
                    writer.write(event)
                    yield event
            return
        except Lost as loss:
            if writer.summary:
                return
            if restarts == limit or request.number:
                raise RunError(f"{loss} That ends the run, after {restarts} restarts.") from None
            warnings.warn(f"torchrl_ext: {loss} Restart {restarts + 1} of {limit}.", stacklevel=2)
            saved = writer.restart()
