"""What takes the place of an env's generators, both when it is compiled and when it is compared."""

from __future__ import annotations

import random
import threading
import types
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from torchrl_ext.envs.compiled.samplers.numpy_generator import Generator
from torchrl_ext.envs.compiled.samplers.numpy_legacy import RandomState
from torchrl_ext.envs.compiled.samplers.python_random import Random
from torchrl_ext.envs.compiled.samplers.stream import Stream

_DEFAULT_RNG = np.random.default_rng
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def require_no_seed(seed: Any) -> None:
    """It has a rule, which refuses any seed."""


def seeded(seed: Any) -> Any:
    """It has a rule, by which the generator's draws are constants."""
    return _DEFAULT_RNG(seed)


def unsupported(name: str) -> None:
    """It has a rule, which refuses the draw."""


class Seedless:
    """Seeding from the system's entropy changes no distribution, so it can be left out."""

    def seed(self, seed: Any = None) -> None:
        require_no_seed(seed)

    def __getattr__(self, name: str) -> Any:
        unsupported(name)
        raise AttributeError(name)


class NewGenerator(Generator, Seedless):
    pass


class LegacyGenerator(RandomState, Seedless):
    pass


class PythonGenerator(Random, Seedless):
    pass


class InThisThread:
    """Stands for a global generator or its method. Other threads still get the real one."""

    def __init__(self, stand_in: Any, real: Any) -> None:
        self.stand_in, self._real, self._thread = stand_in, real, threading.get_ident()

    def _meant(self) -> Any:
        return self.stand_in if threading.get_ident() == self._thread else self._real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._meant()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._meant(), name)


class StandIns:
    """One of each kind of generator. All draw from one stream."""

    def __init__(self) -> None:
        self.stream = Stream()
        self.new, self.legacy = NewGenerator(self.stream), LegacyGenerator(self.stream)
        self.python = PythonGenerator(self.stream)
        self._by_class = dict(zip(GENERATORS, (self.new, self.legacy, self.python), strict=True))
        self._functions = {
            id(_DEFAULT_RNG): self.default_rng,
            id(seeding.np_random): self.np_random,
            id(np.random.seed): self.legacy.seed,
            id(np.random.ranf): self.legacy.random,
            id(np.random.sample): self.legacy.random,
        }
        self._methods: dict[Any, Any] = {}

    def of(self, real: Any) -> Any:
        """For a generator, a method of one or a function that makes one. None for all else."""
        if type(real) is InThisThread:
            return real.stand_in
        if type(real) in self._by_class:
            return self._by_class[type(real)]
        if isinstance(real, types.MethodType | types.BuiltinMethodType):
            owner, name = self._by_class.get(type(real.__self__)), real.__name__
            if owner is not None:
                found = getattr(owner, name, None) or types.MethodType(_refused, name)
                return self._methods.setdefault((id(owner), name), found)
        return self._functions.get(id(real))

    def default_rng(self, seed: Any = None) -> Any:
        return self.new if seed is None or seed is self.new else seeded(seed)

    def np_random(self, seed: Any = None) -> Any:
        require_no_seed(seed)
        return self.new, -1


def _refused(name: str, *args: Any, **kwargs: Any) -> None:
    unsupported(name)
