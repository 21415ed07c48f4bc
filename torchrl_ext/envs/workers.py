"""A batch of host envs, divided among other processes of this machine."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from torchrl_ext.devices import CPU, Device
from torchrl_ext.devices.resolve import hidden_cards
from torchrl_ext.envs.adapter import ArrayAdapter, Columns
from torchrl_ext.errors import Lost, RunError, UsageError

SECONDS_TO_EXIT = 10


class Worker(NamedTuple):
    """The line to a process that runs `serve`, and what waits for its end."""

    line: Connection
    join: Callable[[], object]


class DividedEnv(ArrayAdapter):
    """Each worker steps a part of the batch. The data are the same for any number of them."""

    def __init__(
        self, build: Callable[..., Any], num_envs: int, device: Device, workers: list[Worker]
    ) -> None:
        parts = np.array_split(np.arange(num_envs), len(workers))
        rows = [slice(part[0], part[-1] + 1) for part in parts]
        try:
            messages = [(sys.path, cloudpickle.dumps(build), len(part)) for part in parts]
            (observations, actions), info_shapes = _ask(workers, messages)[0]
            super().__init__(num_envs, device, observations, actions, info_shapes)
        except BaseException:
            _dismiss(workers)
            raise
        self._workers, self._rows = workers, rows

    def step_into(self, action: np.ndarray, out: Columns) -> None:
        self._fill([(None, None, action[rows]) for rows in self._rows], out)

    def reset_into(self, mask: np.ndarray, out: Columns) -> None:
        seeds, self._seeds = self._seeds, [None] * len(mask)
        self._fill([(seeds[rows], mask[rows], None) for rows in self._rows], out)

    def release(self) -> None:
        _dismiss(self._workers)

    def _fill(self, messages: list[Any], out: Columns) -> None:
        try:
            replies = _ask(self._workers, messages)
        except BaseException:
            self.close()  # Replies may be left unread, and would pass for those of the next step.
            raise
        for rows, reply in zip(self._rows, replies, strict=True):
            for key, values in reply.items():
                out[key][rows] = values


def _ask(workers: list[Worker], messages: list[Any]) -> list[Any]:
    replies = []
    try:
        for index, message in enumerate(messages):
            workers[index].line.send_bytes(pickle.dumps(message, 5))
        for index in range(len(workers)):
            replies.append(pickle.loads(workers[index].line.recv_bytes()))
    except (EOFError, OSError):
        raise Lost(f"Env worker {index} has died, or was closed.") from None
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _dismiss(workers: list[Worker]) -> None:
    for worker in workers:
        worker.line.close()
    for worker in workers:
        worker.join()


def serve(line: Connection) -> None:
    """Step envs for the other end, until it closes the line or dies."""
    torch.set_num_threads(1)
    with line, suppress(EOFError, ConnectionError):
        paths, build, count = pickle.loads(line.recv_bytes())
        sys.path += [path for path in paths if path not in sys.path]
        try:
            with closing(pickle.loads(build)(count, CPU)) as env:
                _answer(line, env)
        except UsageError as error:
            line.send_bytes(pickle.dumps(error))
        except Exception:
            line.send_bytes(pickle.dumps(RunError(f"In an env worker:\n{traceback.format_exc()}")))


def _answer(line: Connection, env: ArrayAdapter) -> None:
    stepped, begun = (
        {k: v.numpy() for k, v in env.columns(reward=r).items()} for r in (True, False)
    )
    reply: Any = (env.spaces, env.info_shapes)
    while True:
        try:
            line.send_bytes(pickle.dumps(reply, 5))
            seeds, mask, action = pickle.loads(line.recv_bytes())
        except (EOFError, ConnectionError):
            return
        if action is not None:
            env.step_into(action, reply := stepped)
            continue
        if None not in seeds:
            env.seed_each(seeds)
        env.reset_into(mask, reply := begun)


def spawn(count: int) -> list[Worker]:
    """Fresh processes that see no card. They never import the user's main script."""
    return [_spawn_one() for _ in range(count)]


def _spawn_one() -> Worker:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, **hidden_cards()},
            start_new_session=True,  # A Ctrl-C must leave them alive while the run saves.
        )

    def join() -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_EXIT)
        process.kill()
        process.wait()

    return Worker(Connection(ours.detach()), join)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Likewise. They end when the line does.
    serve(Connection(int(sys.argv[1])))
