"""Puts each sample into exactly one row."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from torchrl_ext.explain.plans import Subject
from torchrl_ext.explain.samples import Mark, Sample
from torchrl_ext.explain.source import Frame, definition_of, shorten
from torchrl_ext.explain.unfused import Unfused

IMPORTS, SET_UP, SIMULATOR = "imports", "set-up (tracing and compiling)", "simulator"
REST = "all else"
MIN_PERCENT = 1.0  # Smaller functions of the user's go into `REST`.
_RUNNERS = {
    Mark.FUSED: "a fused function",
    Mark.COLLECTOR: "collector",
    Mark.TORCHRL_COLLECTOR: "TorchRL's collector",
    Mark.ROLLOUT: "rollout",
    Mark.TORCHRL_ROLLOUT: "TorchRL's rollout",
    Mark.TRAINER: "the trainer's updates",
}


class Row(NamedTuple):
    title: str
    samples: int
    percent: int


def subjects_in(sample: Sample, subjects: list[Subject]) -> list[Subject]:
    """The subjects that the sample may be of. A replay shows only the line that has called it."""
    if sample.runner not in (Mark.FUSED, Mark.COLLECTOR, Mark.TORCHRL_COLLECTOR):
        return []
    kind = "function" if sample.runner is Mark.FUSED else "collector"
    site = sample.callers[-1].site if sample.callers else None
    return [each for each in subjects if each.kind == kind and site in each.sites]


def tabulate(samples: list[Sample], subjects: list[Subject], unfused: Unfused) -> list[Row]:
    """The rows, largest first. Their percentages add up to 100."""
    total = sum(sample.count for sample in samples)
    counts: Counter[str] = Counter()
    functions: dict[Frame, Counter[int]] = defaultdict(Counter)  # The samples of each line.
    for sample in samples:
        if title := _special_row(sample, subjects):
            counts[title] += sample.count
        elif frame := _frame_of(sample, unfused):
            functions[definition_of(frame)][frame.line] += sample.count
        else:
            counts[REST] += sample.count
    for function, lines in functions.items():
        is_large = 100 * lines.total() >= MIN_PERCENT * total
        counts[_title_of(function, lines) if is_large else REST] += lines.total()

    percents = {title: 100 * count // total for title, count in counts.items()}
    by_remainder = sorted(counts, key=lambda title: -(100 * counts[title] % total))
    for title in by_remainder[: 100 - sum(percents.values())]:
        percents[title] += 1
    titles = sorted(counts, key=lambda title: (title == REST, -counts[title]))
    return [Row(title, counts[title], percents[title]) for title in titles]


def _special_row(sample: Sample, subjects: list[Subject]) -> str | None:
    for mark, title in ((Mark.SET_UP, SET_UP), (Mark.IMPORT, IMPORTS), (Mark.SIMULATOR, SIMULATOR)):
        if mark in sample.marks:
            return title
    if sample.runner is None:
        return None
    if found := subjects_in(sample, subjects):
        return " and ".join(each.title for each in found)
    place = f" (run at {shorten(sample.callers[-1].site)})" if sample.callers else ""
    return _RUNNERS[sample.runner] + place


def _title_of(function: Frame, lines: Counter[int]) -> str:
    title = f"{function.name} ({shorten(function.site)})"
    if function.name == "<module>":
        title = f"top level of {shorten(function.file)}"
    ((line, count),) = lines.most_common(1)
    return f"{title}, {count / lines.total():.0%} of it in line {line}"


def _frame_of(sample: Sample, unfused: Unfused) -> Frame | None:
    """What could be fused has all that it calls, and a network's time goes to its caller."""
    if frame := unfused.update_in(sample) or unfused.inference_in(sample):
        return frame
    callers = [frame for frame in sample.frames if frame.method != "forward"]
    own = [frame for frame in callers if not frame.is_installed]
    return (own or callers)[-1] if callers else None
