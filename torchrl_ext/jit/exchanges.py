"""A replay exchanges copies with a callback. That will do for what is neither changed nor kept."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_ext.fusion import Moment, RecordedCall, Unfusable, extent_of, overlaps, version_of
from torchrl_ext.jit.arguments import Arguments
from torchrl_ext.jit.isolation import Isolation
from torchrl_ext.jit.methods import Alias, Exchanged, Method
from torchrl_ext.jit.picture import Picture
from torchrl_ext.jit.step import CallStep


class Exchanges(NamedTuple):
    """Those of one real call: with services, and with functions of values."""

    exchanged: list[Exchanged]
    aliases: list[Alias]

    def check(
        self,
        step: CallStep,
        arguments: Arguments,
        moment: Moment,
        picture: Picture,
        calls: list[RecordedCall],
    ) -> None:
        """Raise `Unfusable` where a copy would not do, and give the step its isolations."""
        for alias in self.aliases:
            if _stays_shared(alias, moment, picture, step.graph.written):
                method = alias.method
                raise Unfusable(f"{method} gives memory that stays shared", [method.stack])
        given: list[Any] = [*arguments.tensors]
        for each, version, is_record in self.exchanged:
            if isinstance(each, Tensor):
                is_left = not is_record and picture.has_memory_of(each)
                if is_left or version_of(each) != version:
                    given.append(each)
            elif not is_record:
                given.append(each)
        methods = [call.callback for call in calls if isinstance(call.callback, Method)]
        for key, method in {id(each.service): each for each in methods if not each.is_pure}.items():
            step.isolations[key] = Isolation(method, moment.snapshot, given)


def _stays_shared(alias: Alias, moment: Moment, picture: Picture, written: Collection[str]) -> bool:
    """Whether a write could show in both: one that the call makes, or a later one."""
    extent = extent_of(alias.operand)
    paths = [mark.path for mark in moment.marks if overlaps(extent, [extent_of(mark.alias)])]
    left = sum(overlaps(extent, [each]) for each in picture.left)
    is_written = version_of(alias.operand) != alias.version or any(p in written for p in paths)
    return is_written or not alias.operand.equal(alias.values) or left + bool(paths) > 1
