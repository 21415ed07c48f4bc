"""Whether a batched TorchRL env resets just the envs in its "_reset" mask.

TorchRL keeps the old observations of the other envs, so a batch does not show it. Nor does a value
that changes prove it: that may be scratch memory, or a random draw for all rows. So each question
is put to two copies of the env that draw the same random numbers and differ in one thing only.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.training.env_check.findings import Finding, Level
from torchrl_ext.training.env_check.hidden_state import places_in, read_all
from torchrl_ext.training.env_check.player import (
    Outcome,
    Player,
    Subject,
    differing_entry,
    unequal,
)

TRIALS = 3
STEPS_BEFORE = 4
MOST_SUSPECTS = 12
REMEDY = (
    'In _reset, take mask = tensordict.get("_reset", None) if there is a tensordict, and write '
    "each value as torch.where(mask, new, old)."
)

Course = list[tuple[Outcome, Tensor]]  # What each step gave, and which envs ended in it.


def has_own_reset(env: EnvBase) -> bool:
    """Adapters heed the mask for their simulators, as do TorchRL's batches of single envs."""
    return not isinstance(innermost(env), Adapter | BatchedEnvBase)


def check_reset_mask(subject: Subject) -> Iterator[Finding]:
    if subject.config.env.num_envs < 2:
        yield _finding(Level.INFO, "Not checked: it takes env.num_envs=2 or more.")
        return
    found: list[Finding] = []
    trials = [Trial(subject, number) for number in range(TRIALS)]
    for trial in trials:
        if not trial.repeats():
            yield _finding(Level.INFO, "Not checked, as the env does not repeat. See its seeding.")
            return
        latest = list(_findings(trial, subject))
        if any(finding.level is Level.FAILED for finding in latest):
            yield from latest
            return
        found = found or latest
    # Chance may hide the past in one trial, if the observations show little of it.
    if all(trial.erases_the_others_past() for trial in trials):
        found = [_finding(Level.FAILED, f"A reset of some envs also resets the others. {REMEDY}")]
    yield from found or [_finding(Level.OK, "A reset of some envs leaves the others as they are.")]


def _findings(trial: Trial, subject: Subject) -> Iterator[Finding]:
    restarted, altered, shared = [], [], []
    for path in trial.changed_outside_mask()[:MOST_SUSPECTS]:
        if trial.counts_steps(path) or trial.matters(path):
            if trial.is_overwritten(path) and not trial.is_common_setting(path):
                restarted.append(path)
            else:
                altered.append(path)
    for path in trial.shared_and_set_back()[:MOST_SUSPECTS]:
        if trial.counts_steps(path) or trial.matters(path):
            shared.append(path)

    if restarted:
        text = f"A reset of some envs also resets {', '.join(restarted)} of the others. {REMEDY}"
        yield _finding(Level.FAILED, text)
    elif altered:
        text = (
            f"A reset of some envs changes {', '.join(altered)} of the others, and with it their "
            f"next steps. If that is not meant, as a curriculum is: {REMEDY}"
        )
        yield _finding(Level.WARNING, text)
    if shared:
        is_harmful = subject.ends_apart and any(map(trial.matters, shared))
        text = (
            f"All envs share {', '.join(shared)}, which a reset of any of them sets back. Unless "
            "their episodes always end together, keep it in a tensor with a row for each env."
        )
        yield _finding(Level.FAILED if is_harmful else Level.WARNING, text)
    if trial.keeps_the_masked_past():
        # An env may reset just the rows that it has itself ended, which is enough for a collector.
        text = (
            "The envs in the mask keep some of their state, though a reset without a mask clears "
            f"it. That is harmless only if the env resets those that end by itself. {REMEDY}"
        )
        yield _finding(Level.WARNING, text)


def _finding(level: Level, text: str) -> Finding:
    return Finding("reset", level, text)


class Trial:
    """A few steps, a reset of every other env, and the steps that follow, in variations."""

    def __init__(self, subject: Subject, number: int) -> None:
        self._subject, self._seed = subject, subject.config.seed + number
        self._mask = torch.arange(subject.config.env.num_envs) % 2 == number % 2
        self._others = ~self._mask
        with subject.built() as player:
            player.start(self._seed)
            self._history = [read_all(player.env)]
            self._steps_before = 0
            any_ended = False
            while self._steps_before < STEPS_BEFORE and not any_ended:
                player.step()
                self._steps_before += 1
                any_ended = bool(player.ended.any())
                self._history.append(read_all(player.env))
        if any_ended and self._steps_before > 1:
            # The env's own reset may have done the damage already, so this one comes before it.
            self._steps_before -= 1
            self._history.pop()
        self._before = self._history[-1]
        with self._at_reset() as player:
            player.reset(self._mask)
            self._after = read_all(player.env)
            self._course = self._follow(player, self._others)

    def repeats(self) -> bool:
        return not _differ(self._course, self._run(self._mask, self._others), self._others)

    def changed_outside_mask(self) -> list[str]:
        """The values with a row for each env. If several dimensions could count envs, all must."""
        changed = []
        for path in self._changed():
            differs = unequal(self._before[path], self._after[path])
            dims = self._env_dims(path)
            if dims and all(differs.movedim(dim, 0)[self._others].any() for dim in dims):
                changed.append(path)
        return changed

    def shared_and_set_back(self) -> list[str]:
        """The single numbers that steps change, and that the reset gives their first value."""
        first = self._history[0]
        numbers = [path for path in self._changed() if self._after[path].numel() == 1]
        return [x for x in numbers if x in first and torch.equal(first[x], self._after[x])]

    def counts_steps(self, path: str) -> bool:
        """Whether each step added the same, and the reset went the other way.

        Such a counter may show only at a time limit that random actions never reach.
        """
        values = [each.get(path) for each in (*self._history, self._after)]
        series = [
            x.double() for x in values if x is not None and x.shape == self._after[path].shape
        ]
        if len(series) < len(values) or self._steps_before < 2:
            return False
        *steps, reset = (later - earlier for earlier, later in pairwise(series))
        is_steady = all(torch.allclose(step, steps[0].flatten()[0], rtol=1e-3) for step in steps)
        went_back = (reset * steps[0] < 0) & self._outside_mask(path)
        return is_steady and bool(went_back.any())

    def is_common_setting(self, path: str) -> bool:
        """Whether all envs have the same value, which no step changes: a level of difficulty."""
        dim = self._env_dims(path)[0]
        before, after = self._before[path].movedim(dim, 0), self._after[path].movedim(dim, 0)
        is_common = bool((before == before[0]).all() and (after == after[0]).all())
        first = self._history[0].get(path)
        return is_common and first is not None and torch.equal(first, self._before[path])

    def matters(self, path: str) -> bool:
        """Whether the other envs' episodes go on differently if they get their old value back."""
        restored = torch.where(self._outside_mask(path), self._before[path], self._after[path])
        with self._at_reset() as player:
            player.reset(self._mask)
            try:
                places_in(player.env)[path].write(restored)
                course = self._follow(player, self._others)
            except Exception:  # The env never made this state itself, so this proves nothing.
                return False
        return _differ(self._course, course, self._others)

    def is_overwritten(self, path: str) -> bool:
        """Whether the other envs get the same new value, whatever their old one was."""
        outside, before = self._outside_mask(path), self._before[path]
        nudged = ~before if before.dtype is torch.bool else before + 1
        with self._at_reset() as player:
            try:
                places_in(player.env)[path].write(torch.where(outside, nudged, before))
                player.reset(self._mask)
            except Exception:  # As in `matters`.
                return False
            after = places_in(player.env)[path].read()
        changed = outside & unequal(before, self._after[path])
        return not (unequal(after, self._after[path]) & changed).any()

    def erases_the_others_past(self) -> bool:
        """For state that lies out of sight, as in a closure or a simulator."""
        rows = self._others
        if _differ(self._course, self._run(self._mask, rows, deviating=rows), rows):
            return False
        nobody = torch.zeros_like(rows)
        return _differ(self._run(nobody, rows), self._run(nobody, rows, deviating=rows), rows)

    def keeps_the_masked_past(self) -> bool:
        """Whether earlier actions still show after a reset with the mask, but not without one."""
        rows = self._mask
        if not _differ(self._run(rows, rows), self._run(rows, rows, deviating=rows), rows, steps=1):
            return False
        return not _differ(self._run(None, rows), self._run(None, rows, deviating=rows), rows)

    @contextmanager
    def _at_reset(self, deviating: Tensor | None = None) -> Iterator[Player]:
        with self._subject.built() as player:
            player.start(self._seed)
            for _ in range(self._steps_before):
                player.step(deviating)
            yield player

    def _run(self, mask: Tensor | None, rows: Tensor, deviating: Tensor | None = None) -> Course:
        """The steps after a reset with this mask. The `deviating` envs acted otherwise before."""
        with self._at_reset(deviating) as player:
            if mask is None or mask.any():
                player.reset(mask)
            return self._follow(player, rows)

    def _follow(self, player: Player, rows: Tensor) -> Course:
        """Step until each of these envs has ended once."""
        course: Course = []
        running = rows.clone()
        while running.any() and len(course) < self._subject.steps:
            course.append((player.step(), player.ended))
            running &= ~player.ended
        return course

    def _changed(self) -> Iterator[str]:
        for path, after in self._after.items():
            before = self._before.get(path)
            if before is not None and before.shape == after.shape and unequal(before, after).any():
                yield path

    def _env_dims(self, path: str) -> list[int]:
        shape = self._after[path].shape
        return [dim for dim, size in enumerate(shape) if size == len(self._mask)]

    def _outside_mask(self, path: str) -> Tensor:
        """Which elements belong to the other envs. All do, of a value that the envs share."""
        outside = torch.ones_like(self._after[path], dtype=torch.bool)
        for dim in self._env_dims(path)[:1]:
            outside.movedim(dim, 0)[self._mask] = False
        return outside


def _differ(first: Course, second: Course, rows: Tensor, steps: int | None = None) -> bool:
    """Whether the present episode of any of these envs goes differently.

    It stops where other envs end differently, as their resets shift the random numbers.
    """
    running = rows.clone()
    for (outcome, ended), (other, other_ended) in zip(first[:steps], second, strict=False):
        if differing_entry(outcome, other, running) is not None:
            return True
        if not torch.equal(ended, other_ended):
            return False
        running &= ~ended
    return False
