"""What to change in a script, by what it would gain."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchrl_ext.explain.plans import Subject, obstacles_of
from torchrl_ext.explain.samples import GYMNASIUM, Mark, Sample
from torchrl_ext.explain.shares import subjects_in
from torchrl_ext.explain.source import Frame, definition_of, line_of_import, shorten
from torchrl_ext.explain.unfused import Unfused
from torchrl_ext.plan_log import Entry

# Roughly the part of its time that each kind of edit saves. These only put the edits in order.
FUSED_STEP, FUSED_UPDATE, JOINED_GRAPHS, OTHER_SIMULATOR = 0.8, 0.6, 0.3, 0.1
FUSE_IMPORT = "`from torchrl_ext import fuse`"


class Edit(NamedTuple):
    """A change, the number of samples that it bears on, and the part of them that it may save."""

    text: str
    samples: int
    saving: float


def find_edits(samples: list[Sample], subjects: list[Subject], unfused: Unfused) -> list[Edit]:
    """The best comes first."""
    steady = [sample for sample in samples if sample.is_steady]
    edits = [
        *_tally(steady, lambda sample: _swap_import(sample, subjects), FUSED_STEP),
        *_tally(steady, lambda sample: _fuse_function(sample, unfused), FUSED_UPDATE),
        *_remove_obstacles(steady, subjects),
        *_tally(steady, _speed_up_simulator, OTHER_SIMULATOR),
    ]
    return sorted((e for e in edits if e.samples), key=lambda edit: -edit.samples * edit.saving)


def _tally(
    samples: list[Sample], advise: Callable[[Sample], str | None], saving: float
) -> list[Edit]:
    """One edit for each text that `advise` gives, with all the samples that it gives it for."""
    counts: Counter[str] = Counter()
    for sample in samples:
        if text := advise(sample):
            counts[text] += sample.count
    return [Edit(text, count, saving) for text, count in counts.items()]


def _swap_import(sample: Sample, subjects: list[Subject]) -> str | None:
    if sample.runner not in (Mark.TORCHRL_COLLECTOR, Mark.TORCHRL_ROLLOUT):
        return None
    # An `EnvBase` may become a part of the graph, but no other simulator.
    stays = sample.simulator is not None and sample.simulator.method not in ("_step", "_reset")
    if stays or not sample.callers or subjects_in(sample, subjects):
        return None
    site = shorten(sample.callers[-1].site)
    if sample.runner is Mark.TORCHRL_ROLLOUT:
        return f"At {site}, replace `env.rollout(...)` by `torchrl_ext.rollout(env, ...)`."
    place = f"For the collector that {site} runs"
    for frame in sample.callers:
        if line := line_of_import(frame.file, "torchrl.collectors"):
            place = f"At {shorten(frame.file)}:{line}"
    return (
        f"{place}, change the import to `from torchrl_ext import SyncDataCollector as Collector`. "
        "A multi-process collector takes it as `collector_class`."
    )


def _fuse_function(sample: Sample, unfused: Unfused) -> str | None:
    if sample.runner is not None or Mark.SIMULATOR in sample.marks:
        return None
    if frame := unfused.update_in(sample):
        return _decoration(definition_of(frame))
    if frame := unfused.inference_in(sample):
        return f"{_decoration(definition_of(frame))} It has to take and return tensors."
    if frame := unfused.inline_update_of(sample):
        return (
            f"Move the update around {shorten(frame.site)}, from the forward pass to the "
            f"optimiser's step, into a function, and put `@fuse` on that ({FUSE_IMPORT})."
        )
    return None


def _decoration(function: Frame) -> str:
    place, method = f"{function.name} at {shorten(function.site)}", function.method
    if function.is_installed:
        return f"Fuse {place} from your script, by `x.{method} = fuse(x.{method})` ({FUSE_IMPORT})."
    return f"Put `@fuse` on {place} ({FUSE_IMPORT})."


def _remove_obstacles(samples: list[Sample], subjects: list[Subject]) -> Iterator[Edit]:
    for subject in subjects:
        own = [sample for sample in samples if subject in subjects_in(sample, subjects)]
        for plan in subject.plans:
            parts = [part for part in obstacles_of(plan) if part != plan.simulator]
            if plan.path == "fused" or not parts:
                continue
            # If nothing but its obstacles keeps an env out of the graph, its time is saved too.
            count = sum(s.count for s in own if not (plan.simulator and Mark.SIMULATOR in s.marks))
            yield Edit(_removal(subject, plan, parts, own), count, _saving(plan))


def _saving(plan: Entry) -> float:
    if plan.kind == "collector":
        return FUSED_STEP if plan.path == "stock" else FUSED_UPDATE
    return FUSED_UPDATE if plan.path == "stock" else JOINED_GRAPHS


def _removal(subject: Subject, plan: Entry, parts: list[str], samples: list[Sample]) -> str:
    if plan.switched_off:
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


def _speed_up_simulator(sample: Sample) -> str | None:
    if sample.simulator is None or sample.simulator.is_library:
        return None
    if any(frame.module.startswith(GYMNASIUM) for frame in sample.frames):
        return (
            "Step the simulator in several processes, with `make_env(..., num_workers=N)`, or "
            "use its `mujoco:`, `envpool:` or `torch:` version."
        )
    if sample.simulator.is_installed:
        return None
    function = definition_of(sample.simulator)
    return (
        f"Write {function.name} at {shorten(function.site)} in torch, for many envs at once, so "
        "that the collector can fuse it."
    )
