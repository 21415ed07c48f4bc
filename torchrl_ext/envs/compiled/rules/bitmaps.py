"""Sets of whole numbers, or of tuples of them, that keep growing. The state has a bit for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.build import apply, constant
from torchrl_ext.envs.compiled.graph.nodes import BOOL, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.values import Number, alternatives, node_of, union
from torchrl_ext.envs.compiled.rules.casts import is_whole

WORD = 32  # The bits that each integer of the state holds.
BELOW_ZERO = 8
LARGEST = {1: 4000, 2: 250, 3: 32}  # By the number of coordinates.


@dataclass(frozen=True)
class Bitmap:
    """Which members a set can have.

    Attributes:
        arity: The length of its tuples, or 0 for bare numbers.
        extent: How many values each number can have, from `-BELOW_ZERO` on.
    """

    arity: int
    extent: int

    @classmethod
    def like(cls, member: Any, sizes: list[int]) -> Bitmap | None:
        """For such members, with room up to the largest of the env's sizes that fits."""
        arity = len(member) if isinstance(member, tuple) else 0
        largest = LARGEST.get(max(arity, 1), 0)
        room = max([largest // 4, *(size for size in sizes if size <= largest)])
        found = cls(arity, BELOW_ZERO + room + 2)
        return found if largest and found.coordinates(member) is not None else None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.extent,) * max(self.arity, 1)

    @property
    def words(self) -> int:
        return -(-int(np.prod(self.shape)) // WORD)

    def coordinates(self, member: Any) -> list[Node] | None:
        """None if it is of another kind."""
        parts = member if isinstance(member, tuple) else (member,)
        options = list(map(alternatives, parts))
        is_alike = isinstance(member, tuple) == bool(self.arity) and len(parts) == len(self.shape)
        if not (is_alike and all(is_whole(x) for each in options for _, x in each)):
            return None
        return [node_of(union((c, Number(node_of(x), int)) for c, x in each)) for each in options]

    def has(self, words: Node, coordinates: list[Node]) -> Node:
        word, bit, is_inside = self._place(coordinates)
        is_set = build.cast(apply("bitwise_and", build.take(words, word), bit), BOOL)
        return build.both(is_inside, is_set)

    def flipped(self, words: Node, coordinates: list[Node], when: Node) -> Node:
        """With a member that it lacks, or without one that it has."""
        word, bit, is_inside = self._place(coordinates)
        text = f"A set gets a member beyond {-BELOW_ZERO} to {self.extent - BELOW_ZERO - 1}"
        flow.escape_if(build.both(when, build.negate(is_inside)), text)
        change = build.select(when, bit, constant(0))
        return build.put(words, word, apply("bitwise_xor", build.take(words, word), change))

    def members(self, words: np.ndarray) -> list[Any]:
        places = np.flatnonzero(words[:, None] >> np.arange(WORD) & 1)
        rows = (np.stack(np.unravel_index(places, self.shape), 1) - BELOW_ZERO).tolist()
        return [tuple(row) if self.arity else row[0] for row in rows]

    def packed(self, members: Any) -> np.ndarray:
        """Raises: ValueError, if one has no place."""
        rows = np.array(list(members), np.int64).reshape(len(members), len(self.shape))
        places = np.ravel_multi_index(tuple(rows.T + BELOW_ZERO), self.shape)
        words = np.zeros(self.words, np.int64)
        np.add.at(words, places // WORD, 1 << places % WORD)
        return words

    def _place(self, coordinates: list[Node]) -> tuple[Node, Node, Node]:
        place, is_inside, last = constant(0), TRUE, self.extent - BELOW_ZERO - 1
        for node in coordinates:
            is_inside = build.both(is_inside, build.negate(build.outside(node, -BELOW_ZERO, last)))
            own = apply("add", build.clamp(node, -BELOW_ZERO, last), constant(BELOW_ZERO))
            place = apply("add", apply("multiply", place, constant(self.extent)), own)
        word, shift = (apply(op, place, constant(WORD)) for op in ("floor_divide", "remainder"))
        return word, apply("left_shift", constant(1), shift), is_inside
