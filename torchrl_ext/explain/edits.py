"""What to change in a script, by what it would gain."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchrl_ext.explain.plans import Subject, obstacles_of
from torchrl_ext.explain.samples import Mark, Sample
from torchrl_ext.explain.shares import subjects_in, update_in
from torchrl_ext.explain.source import Frame, Stack, definition_of, line_of_import, shorten
from torchrl_ext.explain.updates import Update
from torchrl_ext.plan_log import Entry

# Roughly the part of its time that each kind of edit saves. These only put the edits in order.
FUSED_STEP, FUSED_UPDATE, JOINED_GRAPHS, OTHER_SIMULATOR = 0.8, 0.6, 0.3, 0.1
# Parts of a collector's reason that no change to the env or the policy removes.
SIMULATED = "calls a simulator"
SWITCHED_OFF = ("fuse=False", "the run is too short to repay tracing")


class Edit(NamedTuple):
    """A change, the number of samples that it bears on, and the part of them that it may save."""

    text: str
    samples: int
    saving: float


def find_edits(
    samples: list[Sample], subjects: list[Subject], updates: dict[Frame, Update]
) -> list[Edit]:
    """The best comes first."""
    steady = [sample for sample in samples if sample.is_steady]
    edits = [
        *_swap_imports(steady, subjects),
        *_fuse_updates(steady, updates),
        *_remove_obstacles(steady, subjects),
        *_speed_up_simulator(steady),
    ]
    return sorted((e for e in edits if e.samples), key=lambda edit: -edit.samples * edit.saving)


def _swap_imports(samples: list[Sample], subjects: list[Subject]) -> Iterator[Edit]:
    counts: Counter[str] = Counter()
    texts: dict[tuple[Mark, Stack], str] = {}
    for sample in samples:
        if sample.runner not in (Mark.TORCHRL_COLLECTOR, Mark.TORCHRL_ROLLOUT):
            continue
        stays = Mark.SIMULATOR in sample.marks and not sample.is_torchrl_env
        if sample.callers and not stays and not subjects_in(sample, subjects):
            key = sample.runner, sample.callers
            if key not in texts:
                texts[key] = _swap(*key)
            counts[texts[key]] += sample.count
    return (Edit(text, count, FUSED_STEP) for text, count in counts.items())


def _swap(runner: Mark, callers: Stack) -> str:
    site = shorten(callers[-1].site)
    if runner is Mark.TORCHRL_ROLLOUT:
        return f"At {site}, replace `env.rollout(...)` by `torchrl_ext.rollout(env, ...)`."
    place = f"For the collector that {site} runs"
    for frame in callers:
        if line := line_of_import(frame.file, "torchrl.collectors"):
            place = f"At {shorten(frame.file)}:{line}"
    return (
        f"{place}, change the import to `from torchrl_ext import SyncDataCollector as Collector`. "
        "A multi-process collector takes it as `collector_class`."
    )


def _fuse_updates(samples: list[Sample], updates: dict[Frame, Update]) -> Iterator[Edit]:
    counts: Counter[Update] = Counter()
    for sample in samples:
        if sample.runner is not None or not sample.frames:
            continue
        if update := update_in(sample, updates):
            counts[update] += sample.count
        elif sample.marks & {Mark.FORWARD, Mark.BACKWARD, Mark.OPTIMISER}:
            functions = map(definition_of, reversed(sample.frames))
            if update := next((updates[each] for each in functions if each in updates), None):
                counts[update] += sample.count
    for update, count in counts.items():
        name, site = update.function.name, shorten(update.function.site)
        if not update.is_whole:
            text = (
                f"Move the update around {shorten(update.call.site)}, from the forward pass to the "
                "optimiser's step, into a function, and put `@fuse` on that."
            )
        elif update.function.is_installed:
            method = update.function.method
            text = f"Fuse {name} ({site}) where you use it: `x.{method} = fuse(x.{method})`."
        else:
            text = f"Put `@fuse` on {name} at {site}."
        yield Edit(f"{text} It comes with `from torchrl_ext import fuse`.", count, FUSED_UPDATE)


def _remove_obstacles(samples: list[Sample], subjects: list[Subject]) -> Iterator[Edit]:
    for subject in subjects:
        own = [sample for sample in samples if subject in subjects_in(sample, subjects)]
        for plan in subject.plans:
            parts = [part for part in obstacles_of(plan) if not part.endswith(SIMULATED)]
            if plan.path == "fused" or not parts:
                continue
            # If nothing but its obstacles keeps an env out of the graph, its time is saved too.
            has_simulator = SIMULATED in plan.reason
            count = sum(s.count for s in own if not (has_simulator and Mark.SIMULATOR in s.marks))
            yield Edit(_removal(subject, plan, parts, own), count, _saving(plan))


def _saving(plan: Entry) -> float:
    if plan.kind == "collector":
        return FUSED_STEP if plan.path == "stock" else FUSED_UPDATE
    return FUSED_UPDATE if plan.path == "stock" else JOINED_GRAPHS


def _removal(subject: Subject, plan: Entry, parts: list[str], samples: list[Sample]) -> str:
    if parts[-1] in SWITCHED_OFF:
        return f"Give the {subject.title} `fuse=True`. It is off, as {parts[-1]}."
    lines: Counter[str] = Counter()
    for sample in samples:
        for site in {f"{os.path.basename(frame.file)}:{frame.line}" for frame in sample.frames}:
            lines[site] += sample.count
    # A collector's last part rules out the next faster path.
    worst = parts[-1]
    if plan.obstacles:
        worst = max(parts, key=lambda part: lines[re.sub(r"(:\d+).*", r"\1", part, flags=re.S)])
    return f"Remove this obstacle of the {subject.title}: {worst.rstrip('.')}."


def _speed_up_simulator(samples: list[Sample]) -> Iterator[Edit]:
    count = sum(sample.count for sample in samples if Mark.SIMULATOR in sample.marks)
    text = (
        "Step the simulator in several processes, with `make_env(..., num_workers=N)`, or use its "
        "`mujoco:`, `envpool:` or torch version."
    )
    yield Edit(text, count, OTHER_SIMULATOR)
