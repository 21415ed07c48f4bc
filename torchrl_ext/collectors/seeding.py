"""Takes back what the collector's first, unseeded reset taught the transforms."""

from __future__ import annotations

from contextlib import suppress

import torch
from torchrl.envs import EnvBase, Transform

from torchrl_ext.envs.unwrapping import transforms_of
from torchrl_ext.fusion import Snapshot, Unfusable


class TransformMemory:
    """The state of an env's transforms from before a reset. Call `seal` after that reset."""

    def __init__(self, env: EnvBase) -> None:
        self._before: list[_Copy] = []
        self._after: list[_Copy] = []
        for transform in transforms_of(env):
            with suppress(Unfusable):
                self._before.append(_Copy(transform))

    def seal(self) -> None:
        self._before = [copy for copy in self._before if not copy.snapshot.unready]
        self._after = [_Copy(copy.transform) for copy in self._before]

    def restore(self) -> None:
        """Restore each transform that the user has not changed since."""
        for before, after in zip(self._before, self._after, strict=True):
            if after.untouched():
                before.restore()


class _Copy:
    def __init__(self, transform: Transform) -> None:
        def foreign(value: object) -> bool:
            return issubclass(type(value), EnvBase | Transform) and value is not transform

        self.transform = transform
        self.snapshot = Snapshot.of({"transform": transform}, foreign)
        # Weights do not change in a reset, and may be large. Shared memory is not ours to restore.
        self._values = [
            (tensor, tensor.clone())
            for tensor in self.snapshot.tensors
            if type(tensor) is torch.Tensor and not (tensor.is_cpu and tensor.is_shared())
        ]

    def untouched(self) -> bool:
        now = self.snapshot.again()
        same = list(map(id, now.tensors)) == list(map(id, self.snapshot.tensors))
        return (
            same
            and not self.snapshot.differences(now)
            and all(torch.equal(tensor, value) for tensor, value in self._values)
        )

    def restore(self) -> None:
        self.snapshot.restore()
        for tensor, value in self._values:
            if not torch.equal(tensor, value):
                tensor.copy_(value)
