"""The random generators of a program."""

from __future__ import annotations

import ctypes
import hashlib
import threading

import torch
from torch import Generator, Tensor

from torchrl_ext.fusion.ir.ops import Buffer, on_cpu


class Generators:
    """Keeps generators in step with the copies of their state that generated kernels draw from.

    During a run the copies are the truth. So `push` comes before anything else that may draw, and
    `pull` after it.

    Args:
        generators: All that the step draws from.
        mirror: Whether to keep such copies, for the generators of the CPU.

    Attributes:
        mirrored: Those generators, each with the copy of its state.
        unmirrored: The others.
    """

    def __init__(self, generators: dict[Buffer, Generator], mirror: bool) -> None:
        self.all = generators
        self.mirrored = {
            buffer: (generator, generator.get_state())
            for buffer, generator in generators.items()
            if mirror and on_cpu(buffer)
        }
        self.unmirrored = [g for buffer, g in generators.items() if buffer not in self.mirrored]
        self._pulled: list[tuple[Generator, Tensor]] = []

    def pull(self) -> None:
        """Bring the copies up to date with the generators."""
        pairs = self.mirrored.values()
        self._pulled = [(generator, generator.get_state()) for generator, _ in pairs]
        for (_, copy), (_, state) in zip(pairs, self._pulled, strict=True):
            ctypes.memmove(copy.data_ptr(), state.data_ptr(), copy.nbytes)

    def push(self) -> None:
        """Bring the generators up to date with the copies."""
        threads = threading.active_count() > 1
        for (generator, copy), (_, pulled) in zip(
            self.mirrored.values(), self._pulled, strict=True
        ):
            if threads and not torch.equal(theirs := generator.get_state(), pulled):
                # Another thread drew meanwhile. Either state would repeat the other's numbers.
                both = hashlib.sha256(torch.cat([theirs, copy]).numpy().tobytes()).digest()
                generator.manual_seed(int.from_bytes(both[:7]))
            else:
                generator.set_state(copy)

    def states(self) -> list[tuple[Generator, Tensor]]:
        """Every generator with its state. It is true only just after `pull`."""
        return self._pulled + [(generator, generator.get_state()) for generator in self.unmirrored]
