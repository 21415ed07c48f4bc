"""Traces through a `SerialEnv`, and cuts out only the simulator inside each of its envs.

Which envs end in a step is one of 2**n cases, too many to trace. So the traced step leaves the
reset out and stops the run, Python resets the envs as TorchRL does, and the run goes on.
Uses a `SerialEnv`'s private list of envs, and its buffer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from torchrl_ext.collectors.boundaries.restarts import allow_restart
from torchrl_ext.collectors.boundaries.simulator import Simulator, reachable_tensors
from torchrl_ext.collectors.stops import mark_stop, resets_as_usual
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.fusion import FusedLoop, Step

_BUFFER = "shared_tensordict_parent"
MAX_ENVS = 64  # The graph has the ops of each env, and takes that much longer to build.


class SubEnvs:
    """The simulators in a `SerialEnv`. It serves the planner as one `Boundary` does.

    Each is a callback of its own, so that all happens in the order that `SerialEnv` has.
    """

    def __init__(self, env: EnvBase) -> None:
        self._outermost, self._serial = env, innermost(env)
        self._loop: FusedLoop | None = None
        self.specs: list[object] = []
        self._take_envs()

    def refresh(self) -> bool:
        """Catch up with the `SerialEnv`. Says whether its envs or their specs are new."""
        own = vars(self._serial)
        members = own.get("_envs", self._members)
        if members == self._members and own.get(_BUFFER) is self._buffer:
            refreshed = [part.refresh() for part in self._parts]
            return any(refreshed)
        self._take_envs()
        if self._loop is not None:
            self.attach(self._loop)
        return True

    def _take_envs(self) -> None:
        allow_restart(self._serial)
        self._members: list[EnvBase] = list(vars(self._serial).get("_envs", ()))
        for member in self._members:
            # Otherwise each env's first reset fills these caches, and so ends all traces.
            _ = member.input_spec, member.done_keys_groups, member.reset_keys
        self._parts = [Simulator(each) for each in self._members]
        self._sealed = {id(each): each for part in self._parts for each in part.sealed}
        # A `SerialEnv` gathers results in shared memory, although no other process has it. A graph
        # may not write there, so the step is given a copy.
        self._buffer = buffer = vars(self._serial).get(_BUFFER)
        self._copy: TensorDictBase | None = None
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        if type(buffer) is TensorDict:
            self._copy = buffer.select("next").clone()
            keys = list(self._copy.keys(True, True))
            self._originals = [buffer.get(key) for key in keys]
            self._copies = [self._copy.get(key) for key in keys]
        self.specs[:] = [part.specs for part in self._parts], self._copy

    @staticmethod
    def fit(env: EnvBase) -> bool:
        """Whether this is a running `SerialEnv` of Gym envs, which is reset in the usual way."""
        serial = innermost(env)
        members = vars(serial).get("_envs")
        if type(serial) is not SerialEnv or not members:
            return False
        bases = [innermost(each) for each in members]
        return (
            len(set(map(id, bases))) == len(bases) <= MAX_ENVS
            and all(isinstance(base, GymWrapper) for base in bases)
            and resets_as_usual(env)
        )

    def attach(self, loop: FusedLoop) -> None:
        self._loop = loop
        for part in self._parts:
            part.attach(loop)
        loop.callbacks_reach = partial(reachable_tensors, [part.env for part in self._parts])

    def seals(self, value: object) -> bool:
        return id(value) in self._sealed

    def fingerprint(self) -> Hashable:
        return tuple(part.fingerprint() for part in self._parts)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a run. It keeps the buffer and its copy equal."""
        for copy, original in zip(self._copies, self._originals, strict=True):
            copy.copy_(original)
        try:
            yield
        finally:
            for copy, original in zip(self._copies, self._originals, strict=True):
                original.copy_(copy)

    def around(self, step: Step) -> Step:
        """The step with callbacks, and with a stop in place of a reset."""
        env, own = self._outermost, vars(self._serial)

        def stop_if_done(data: TensorDictBase) -> TensorDictBase:
            return mark_stop(data) if env.any_done(data.copy()) else data

        def hooked(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            if deferred := resets_as_usual(env):
                vars(env)["maybe_reset"] = stop_if_done
            if swapped := self._copy is not None and own.get(_BUFFER) is self._buffer:
                own[_BUFFER] = self._copy
            for part in self._parts:
                part.hook()
            try:
                return step(carry)
            finally:
                for part in self._parts:
                    part.unhook()
                if swapped:
                    own[_BUFFER] = self._buffer
                if deferred:
                    del vars(env)["maybe_reset"]

        return hooked
