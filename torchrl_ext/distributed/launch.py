"""Joins the ranks that torchrun, or any launcher that sets the same variables, has started."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchrl_ext.devices import Device
from torchrl_ext.devices.cores import usable_cores
from torchrl_ext.devices.resolve import resolve_for_rank
from torchrl_ext.distributed import shared
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.distributed.rendezvous import Rendezvous
from torchrl_ext.distributed.watchdog import watchdog
from torchrl_ext.errors import Lost, PeerLost, UsageError

logger = logging.getLogger("torchrl_ext")


@contextmanager
def join_ranks(
    device: str | torch.device | Device = "auto",
    *,
    timeout: float = 300.0,
    share_cards: bool = False,
    same: Mapping[str, Any] | None = None,
) -> Iterator[Ranks]:
    """Activate this rank's device and set up the default process group, for a `with` block.

    Without a launcher it gives a world of one, so the same script runs under `python`.

    Args:
        device: As for `resolve_device`.
        timeout: Seconds to wait for the other ranks, at the start and in each collective. A rank
            that is still in the block this long after another has given up ends its process.
        share_cards: Allow several ranks on one accelerator. They then talk through gloo.
        same: Settings that every rank must have been given, as JSON values.

    Raises:
        UsageError: The ranks differ in `same`, or outnumber the accelerators.
        RunError: Another rank failed or fell silent. The message says which.

    Examples:
        >>> from torchrl_ext.distributed import join_ranks
        >>> with join_ranks("cpu") as ranks:
        ...     ranks.rank, ranks.world_size
        (0, 1)
    """
    handle = resolve_for_rank(device, share_cards)
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    with handle.activate():
        if world_size == 1:
            yield Ranks(handle)
            return
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            if name not in os.environ:
                raise UsageError(
                    f"WORLD_SIZE is {world_size} but {name} is not set. Start with torchrun."
                )
        if dist.is_initialized():
            raise UsageError(
                "A process group already exists. Leave init_process_group to this call."
            )
        rank = int(os.environ["RANK"])
        rendezvous, shared_sum = Rendezvous(rank, world_size, timeout), None
        try:
            _check_same(rendezvous.exchange("same", {**(same or {}), "device": handle.kind}))
            backend = _choose_backend(rendezvous, handle, share_cards, rank)
            _divide_threads()
            limit = timedelta(seconds=timeout)
            dist.init_process_group(backend, None, limit, world_size, rank, rendezvous.store)
            host_group = None
            if backend != "gloo":
                host_group = dist.new_group(backend="gloo", timeout=limit)
            shared_sum = shared.connect(rendezvous, rank, world_size, timeout)
            with watchdog(rendezvous.abandoned, rank, timeout):
                yield Ranks(handle, rank, world_size, host_group, shared_sum)
        except (PeerLost, dist.DistError) as error:
            raise Lost(f"Rank {rank} stops. {rendezvous.diagnose()}") from error
        except Exception as error:
            rendezvous.report_failure(error)
            raise
        finally:
            if shared_sum is not None:
                shared_sum.close()
            if dist.is_initialized():
                dist.destroy_process_group()


def _check_same(settings: list[dict[str, Any]]) -> None:
    first = settings[0]
    for rank, other in enumerate(settings):
        for name in {**first, **other}:
            if other.get(name) != first.get(name):
                raise UsageError(
                    f"Rank {rank} was started with {name}={other.get(name)} and rank 0 with "
                    f"{name}={first.get(name)}. Give every node the same command and files."
                )


def _choose_backend(rendezvous: Rendezvous, device: Device, share_cards: bool, rank: int) -> str:
    if device.collective_backend == "gloo":
        return "gloo"
    places = rendezvous.exchange("place", [socket.gethostname(), device.identity()])
    for later, place in enumerate(places):
        if (earlier := places.index(place)) != later:
            if share_cards:
                return "gloo"
            raise UsageError(
                f"Ranks {earlier} and {later} are on the same accelerator of {place[0]}. Start one "
                "rank per accelerator, or set distributed.share_cards=true."
            )
    neighbours = [identity for host, identity in places if host == places[rank][0]]
    remedies = rendezvous.exchange("remedy", device.collective_remedy(neighbours))
    remedy = {name: value for each in remedies for name, value in each.items()}
    remedy = {name: value for name, value in remedy.items() if name not in os.environ}
    os.environ.update(remedy)
    if remedy and rank == 0:
        settings = " ".join(f"{name}={value}" for name, value in remedy.items())
        logger.warning("torchrl_ext: some GPUs lack peer-to-peer access, so %s is set.", settings)
    return device.collective_backend


def _divide_threads() -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        share = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        torch.set_num_threads(max(1, share))
