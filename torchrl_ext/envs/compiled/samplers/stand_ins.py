"""What takes the place of an env's generators, both when it is compiled and when it is compared."""

from __future__ import annotations

import random
import threading
import types
from typing import Any

import numpy as np
import torch
from gymnasium.utils import seeding

from torchrl_ext.envs.compiled.samplers.numpy_generator import Generator
from torchrl_ext.envs.compiled.samplers.numpy_legacy import RandomState
from torchrl_ext.envs.compiled.samplers.python_random import Random
from torchrl_ext.envs.compiled.samplers.stream import Stream

_DEFAULT, _RANDOM_STATE, _RANDOM = np.random.default_rng, np.random.RandomState, random.Random
GENERATORS = (np.random.Generator, _RANDOM_STATE, _RANDOM)
# What the real env's first reset gets when it is compared, and what that may add to it.
FIRST_SEED, MAX_OFFSET = 1_234_000_019, 1 << 20


def is_fresh(seed: Any) -> bool:
    """Whether draws from this seed are new in each env. It has a rule."""
    return seed is None or (isinstance(seed, int) and 0 <= seed - FIRST_SEED < MAX_OFFSET)


def require_fresh(seed: Any) -> None:
    """It has a rule, which refuses any other seed."""


def seeded(kind: str, seed: Any) -> Any:
    """It has a rule, by which the generator's draws are constants."""
    return {"new": _DEFAULT, "legacy": _RANDOM_STATE, "python": _RANDOM}[kind](seed)


def unsupported(name: str) -> None:
    """It has a rule, which refuses the draw."""


class Seedless:
    """A fresh seed changes no distribution, so seeding with one can be left out."""

    def seed(self, seed: Any = None) -> None:
        require_fresh(seed)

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
            id(_DEFAULT): self.default_rng,
            id(seeding.np_random): self.np_random,
            id(_RANDOM_STATE): self.random_state,
            id(_RANDOM): self.random,
            id(np.random.seed): self.legacy.seed,
            id(torch.manual_seed): self.legacy.seed,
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
        return self.new if is_fresh(seed) or seed is self.new else seeded("new", seed)

    def random_state(self, seed: Any = None) -> Any:
        return self.legacy if is_fresh(seed) else seeded("legacy", seed)

    def random(self, x: Any = None) -> Any:
        return self.python if is_fresh(x) else seeded("python", x)

    def np_random(self, seed: Any = None) -> Any:
        require_fresh(seed)
        return self.new, -1 if seed is None else seed


def _refused(name: str, *args: Any, **kwargs: Any) -> None:
    unsupported(name)
