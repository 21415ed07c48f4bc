"""The processes that Ray starts. They use a device only once their environment is set."""

from __future__ import annotations

import ipaddress
import json
import os
import pickle
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from typing import Any, NamedTuple

import ray

from torchrl_ext import functions
from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import values_of
from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.errors import RunError
from torchrl_ext.training.events import Event, Iterated
from torchrl_ext.training.signals import StopRequest

SECONDS_PER_REPORT = 0.25


class Origin(NamedTuple):
    """What an actor takes over from the user's process, so that relative names mean the same."""

    folder: str
    paths: list[str]
    variables: dict[str, str]
    functions: bytes  # Unpickling them may import the user's modules, so it waits for `paths`.

    @classmethod
    def here(cls, embedded: bool, configs: list[Config]) -> Origin:
        home = {"HOME": os.path.expanduser("~")} if embedded else {}
        named = json.dumps(list(map(values_of, configs)))
        given = {n: f for n, f in functions.GIVEN.items() if json.dumps(n)[1:-1] in named}
        paths = list(map(os.path.abspath, sys.path))
        return cls(os.getcwd(), paths, home, ray.cloudpickle.dumps(given))

    def adopt(self) -> None:
        with suppress(OSError):  # Another node may lack the folder.
            os.chdir(self.folder)
        sys.path += [path for path in self.paths if path not in sys.path]
        os.environ.update(self.variables)
        functions.GIVEN.update(pickle.loads(self.functions))


class Helper:
    """Steps envs for one learner of its node. They talk over a local socket, not through Ray."""

    def __init__(self, origin: Origin, variables: dict[str, str]) -> None:
        origin.adopt()
        os.environ.update(variables)
        self._key = os.urandom(32)
        self._listener = Listener(family="AF_UNIX", authkey=self._key)

    def address(self) -> tuple[Any, bytes]:
        return self._listener.address, self._key

    def serve(self) -> None:
        from torchrl_ext.envs.workers import serve

        with self._listener:
            line = self._listener.accept()
        serve(line)


class Learner:
    """One rank. It runs the loop for as long as the driver keeps asking for its events."""

    def __init__(self, origin: Origin) -> None:
        origin.adopt()
        self._request = StopRequest()
        self._events: Iterator[Event] = iter(())
        self._chunk = b""

    def locate(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    def host_store(self) -> int:
        """Keep the store at which the ranks meet, on a port that the system picks."""
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def start(
        self,
        config: Config,
        variables: dict[str, str],
        share: float,
        helpers: list[tuple[Any, bytes]],
        saved: bytes,
    ) -> None:
        os.environ.update(variables, TORCHELASTIC_USE_AGENT_STORE="True")
        with suppress(ValueError):
            if ipaddress.ip_address(variables["MASTER_ADDR"]).is_loopback:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        self._events = self._run(config, share, helpers, saved)

    def advance(self, stop: int, chunk: bytes) -> bytes:
        """The next events, pickled; None among them once the rank is done."""
        self._chunk = chunk
        self._request.number = self._request.number or stop
        report: list[Event | None] = []
        deadline = time.monotonic() + SECONDS_PER_REPORT
        while not report or (isinstance(report[-1], Iterated) and time.monotonic() < deadline):
            report.append(next(self._events, None))
        return pickle.dumps(report)

    def _run(
        self, config: Config, share: float, helpers: list[tuple[Any, bytes]], saved: bytes
    ) -> Iterator[Event]:
        import torch

        from torchrl_ext.envs.workers import Worker, spawn
        from torchrl_ext.training import events, loop

        def start_workers(count: int) -> list[Worker]:
            return [Worker(Client(path, authkey=key), int) for path, key in helpers] or spawn(count)

        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        with loop.join(config) as ranks:
            if share < 1:
                ranks.device.limit_memory(share)
            happenings = loop.learn(
                config,
                ranks,
                broadcast_bytes(ranks, saved),
                iter(lambda: self._chunk, b""),
                self._request,
                start_workers,
            )
            for event in happenings:
                if isinstance(event, events.Failed):  # Any error can cross as text.
                    event = event._replace(error=RunError(event.report))
                if ranks.rank == 0 or not isinstance(event, events.Saving | events.Evaluated):
                    yield event
