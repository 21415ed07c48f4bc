"""Whether a seed repeats the episodes and, if not, where the env's random numbers come from."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchrl_ext.seeds import seed_everything
from torchrl_ext.training.env_check.findings import Finding, Level
from torchrl_ext.training.env_check.player import Outcome, Player, Subject, differing_entry

GLOBAL_GENERATORS: dict[str, Callable[[int], Any]] = {
    "np.random": np.random.seed,
    "random": random.seed,
    "torch": torch.manual_seed,
}
FOR_GYMNASIUM = "Call super().reset(seed=seed) in reset, and draw only from self.np_random."
FOR_A_BATCH = (
    "Seed every generator that it uses in _set_seed, as with self.generator.manual_seed(seed), "
    "and draw with generator=self.generator."
)


def check_seeding(subject: Subject) -> Iterator[Finding]:
    with subject.built() as player:
        first = _play(player, subject)
        reused = _difference(first, _play(player, subject))
        seed_everything(0)
        other_start = player.start(subject.config.seed + 1)
    remedy = FOR_GYMNASIUM if subject.is_single else FOR_A_BATCH

    def difference(*reseeded: str, built_with: int = 0) -> str | None:
        with subject.built(built_with) as player:
            return _difference(first, _play(player, subject, reseeded))

    if (where := difference(*GLOBAL_GENERATORS, built_with=1)) is None:
        yield Finding("seeding", Level.OK, "The same seed and actions repeat the episodes.")
    elif (unseeded := difference()) is not None:
        cause = "It draws from a generator that the seed does not reach, or reads a clock"
        if reused is None:
            cause = "Each new env differs, as if __init__ drew from an unseeded generator"
        text = f"With the same seed and actions, {unseeded}. {cause}. {remedy}"
        yield Finding("seeding", Level.FAILED, text)
        return
    elif used := [name for name in GLOBAL_GENERATORS if difference(name)]:
        cause = f"It draws from the global generator of {' and '.join(used)} without seeding it"
        text = f"With the same seed and actions, {where}. {cause}. {remedy}"
        yield Finding("seeding", Level.FAILED, text)
        return
    else:
        text = (
            "It draws from a global generator when it is built, so the seed alone does not repeat "
            "its episodes. Training seeds that generator. To do without, draw in the reset."
        )
        yield Finding("seeding", Level.WARNING, text)
    if reused is not None:
        text = (
            f"When a used env is seeded again, {reused}. Something outlasts the reset: restore it "
            "there, unless it is meant to, as a curriculum or running statistics are."
        )
        yield Finding("seeding", Level.WARNING, text)
    elif differing_entry(first[0], other_start) is None:
        yield Finding("seeding", Level.INFO, "Another seed gives the same first observation.")


def _play(player: Player, subject: Subject, reseeded: tuple[str, ...] = ()) -> list[Outcome]:
    """The global generators begin in the same state each time, but for the `reseeded` ones."""
    for name, set_seed in GLOBAL_GENERATORS.items():
        set_seed(2 if name in reseeded else 1)
    start = player.start(subject.config.seed)
    return [start, *(player.step() for _ in range(subject.steps))]


def _difference(first: list[Outcome], second: list[Outcome]) -> str | None:
    for step, pair in enumerate(zip(first, second, strict=True)):
        if (name := differing_entry(*pair)) is not None:
            return f"{name!r} differs {f'in step {step}' if step else 'in the first reset'}"
    return None
