"""A batch of host envs, divided among other processes of this machine."""

from __future__ import annotations

import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from torchrl_ext.console import forgiving_output
from torchrl_ext.devices import CPU, Device
from torchrl_ext.devices.resolve import hidden_cards
from torchrl_ext.envs.adapter import ArrayAdapter, Columns
from torchrl_ext.envs.conversion import take
from torchrl_ext.envs.extras import Extra
from torchrl_ext.errors import Lost, RunError, UsageError
from torchrl_ext.seeds import seed_everything

SECONDS_TO_EXIT = 10
PROTOCOL = 5  # The first pickle protocol that writes an array without copying it first.


class Worker(NamedTuple):
    """The line to a process that runs `serve`, and what ends it within so many seconds."""

    line: Connection
    join: Callable[[float], object]


class DividedEnv(ArrayAdapter):
    """Each worker steps a part of the batch. The data are the same for any number of them."""

    def __init__(
        self, build: Callable[..., Any], num_envs: int, device: Device, workers: list[Worker]
    ) -> None:
        parts = np.array_split(np.arange(num_envs), len(workers))
        rows = [slice(part[0], part[-1] + 1) for part in parts]
        try:
            # Envs may draw from the global generators, as they would in this process.
            seeds, task = np.random.randint(2**31, size=len(parts)), cloudpickle.dumps(build)
            pairs = zip(parts, seeds.tolist(), strict=True)
            messages = [(sys.path, task, len(part), seed) for part, seed in pairs]
            super().__init__(num_envs, device, *_ask(workers, messages)[0])
        except BaseException as error:
            _dismiss(workers, error)
            raise
        self._workers, self._rows = workers, rows

    def step_into(self, action: Any, out: Columns) -> None:
        self._fill([("step", take(action, rows)) for rows in self._rows], out)

    def reset_into(self, mask: np.ndarray, out: Columns) -> None:
        seeds, self._seeds = self._seeds, [None] * len(mask)
        self._fill([("reset", seeds[rows], mask[rows]) for rows in self._rows], out)

    def save_envs(self) -> list[dict[str, Any]]:
        return [each for part in self._ask([("save_envs",)] * len(self._rows)) for each in part]

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        self._ask([("load_envs", saved[rows], frozen) for rows in self._rows])

    def set_on_envs(self, name: str, value: Any) -> None:
        self._ask([("set_on_envs", name, value)] * len(self._rows))

    def age_episodes(self, shares: Any) -> None:
        self._ask([("age_episodes", shares[rows].clone()) for rows in self._rows])

    def judge_goals(self, method: str, achieved: Any, desired: Any) -> np.ndarray | None:
        shares = (np.array_split(each, len(self._rows)) for each in (achieved, desired))
        parts = self._ask([("judge_goals", method, *pair) for pair in zip(*shares, strict=True)])
        return None if any(part is None for part in parts) else np.concatenate(parts)

    def track_masks(self) -> None:
        self._change_extras("track_masks")

    def track_own_returns(self) -> list[str]:
        return self._change_extras("track_own_returns")

    def set_extra(self, name: str, extra: Extra | None) -> None:
        self._change_extras("set_extra", name, extra)

    def release(self) -> None:
        _dismiss(self._workers)

    def _change_extras(self, *message: Any) -> Any:
        """The workers fill them in. Here each needs only its column."""
        reply = self._ask([message] * len(self._rows))[0]
        sizes, *others = self._ask([("extra_sizes",)] * len(self._rows))
        if any(each != sizes for each in others):
            raise UsageError("The workers' envs differ in their wrappers. Make them all alike.")
        for name in self.extras | sizes:
            super().set_extra(name, Extra(*sizes[name]) if name in sizes else None)
        return reply

    def _fill(self, messages: list[Any], out: Columns) -> None:
        for rows, reply in zip(self._rows, self._ask(messages), strict=True):
            for key, values in reply.items():
                out[key][rows] = values

    def _ask(self, messages: list[Any]) -> list[Any]:
        try:
            return _ask(self._workers, messages)
        except _Refusal as refusal:
            raise UsageError(refusal) from None
        except BaseException as error:
            self.is_closed = True  # Unread replies would pass for those of the next step.
            _dismiss(self._workers, error)
            raise


class _Refusal(Exception):
    """A request was wrong, and the worker goes on."""


def _ask(workers: list[Worker], messages: list[Any]) -> list[Any]:
    replies = []
    try:
        for index, message in enumerate(messages):
            workers[index].line.send_bytes(pickle.dumps(message, PROTOCOL))
        for index in range(len(workers)):
            replies.append(pickle.loads(workers[index].line.recv_bytes()))
    except (EOFError, OSError):
        raise Lost(f"Env worker {index} has died, or was closed.") from None
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def _dismiss(workers: list[Worker], error: BaseException | None = None) -> None:
    """They get time to close their envs, unless the user has run out of patience."""
    for worker in workers:
        worker.line.close()
    deadline = time.monotonic() + (0 if isinstance(error, KeyboardInterrupt) else SECONDS_TO_EXIT)
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))


def serve(line: Connection) -> None:
    """Step envs for the other end, until it closes the line or dies."""
    torch.set_num_threads(1)
    with line, suppress(EOFError, ConnectionError):
        paths, build, count, seed = pickle.loads(line.recv_bytes())
        sys.path += [path for path in paths if path not in sys.path]
        seed_everything(seed)
        try:
            with closing(pickle.loads(build)(count, CPU)) as env:
                _answer(line, env)
        except UsageError as error:
            line.send_bytes(pickle.dumps(error))
        except (Exception, SystemExit):
            line.send_bytes(pickle.dumps(RunError(f"In an env worker:\n{traceback.format_exc()}")))


def _answer(line: Connection, env: ArrayAdapter) -> None:
    stepped, begun = _arrays(env, reward=True), _arrays(env, reward=False)
    reply: Any = (*env.spaces, env.info_shapes, env.leave_out)
    while True:
        try:
            line.send_bytes(pickle.dumps(reply, PROTOCOL))
            request, *arguments = pickle.loads(line.recv_bytes())
        except (EOFError, ConnectionError):
            return
        if request == "step":
            env.step_into(arguments[0], stepped)
            reply = stepped
        elif request == "reset":
            seeds, mask = arguments
            if None not in seeds:
                seed_everything(seeds[0])
                env.seed_each(seeds)
            env.reset_into(mask, begun)
            reply = begun
        else:
            try:
                reply = getattr(env, request)(*arguments)
            except UsageError as error:
                reply = _Refusal(str(error))
            if request == "extra_sizes":  # It follows each change of the columns.
                stepped, begun = _arrays(env, reward=True), _arrays(env, reward=False)


def _arrays(env: ArrayAdapter, reward: bool) -> Columns:
    return {key: tensor.numpy() for key, tensor in env.columns(reward=reward).items()}


def spawn(count: int) -> list[Worker]:
    """Fresh processes that see no accelerator. They never import the user's main script."""
    return [_spawn_one() for _ in range(count)]


def _spawn_one() -> Worker:
    ours, theirs = socket.socketpair()
    lifeline, held = os.pipe()
    with theirs, open(lifeline, "rb"):
        ends = [theirs.fileno(), lifeline]
        process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import main; main(*{ends})"],
            pass_fds=ends,
            env={**os.environ, **hidden_cards()},
            start_new_session=True,  # A Ctrl-C must leave them alive while the run saves.
        )
    holder = open(held, "wb")  # noqa: SIM115

    def join(seconds: float) -> None:
        with holder:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            process.kill()
            process.wait()

    return Worker(Connection(ours.detach()), join)


def main(line: int, lifeline: int) -> None:
    """Be a worker. It ends when the line does, and not on a signal to the whole job.

    Nothing is ever written to the lifeline. When its other end dies, Linux sends SIGIO to this
    process and its children, which ends them even if an env hangs in C.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with forgiving_output():
        serve(Connection(line))
