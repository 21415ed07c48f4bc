"""What a sampled stack is busy with."""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import dataclass, field
from enum import Enum, auto

from torchrl_ext.explain.source import Frame, Stack, class_of


class Mark(Enum):
    """What it means for a frame to be on the stack."""

    IMPORT = auto()
    SET_UP = auto()
    SIMULATOR = auto()
    FUSED = auto()
    COLLECTOR = auto()
    TORCHRL_COLLECTOR = auto()
    ROLLOUT = auto()
    TORCHRL_ROLLOUT = auto()
    TRAINER = auto()
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMISER = auto()


# Each row has a module or a package, and a pattern for the qualified names in it.
MARKS = (
    (Mark.IMPORT, "importlib._bootstrap", "_find_and_load"),
    (Mark.SET_UP, "torchrl_ext.fusion.loop", r"FusedLoop\.(dry_run|_weigh|_trace|_conclude_audit)"),
    (Mark.SET_UP, "torchrl_ext.fusion.builder", r"Builder\.(_prepare|_build_\w+)"),
    (Mark.SET_UP, "torchrl_ext.fusion.trace.work", r"Meter\.run"),
    (Mark.SET_UP, "torchrl_ext.fusion.backends.cpp.compiler", "load|find_compiler"),
    (Mark.SET_UP, "torchrl_ext.jit.audit", "audit"),
    (Mark.SET_UP, "torchrl_ext.jit.split.splitter", r"Splitter\.(refused|_rewrite)"),
    (Mark.SET_UP, "torchrl_ext.jit.split.survey", r"Survey\.run"),
    (Mark.SET_UP, "torch._dynamo.convert_frame", "_compile"),
    (Mark.SET_UP, "torch._inductor.compile_fx", "compile_fx"),
    (Mark.FUSED, "torchrl_ext.jit.function", r"FusedFunction\.(__call__|repeat|map)"),
    (Mark.COLLECTOR, "torchrl_ext.collectors.collector", r"SyncDataCollector\.(iterator|rollout)"),
    (Mark.ROLLOUT, "torchrl_ext.collectors.rollouts", "rollout"),
    (Mark.TRAINER, "torchrl_ext.algorithms.updates", r"Updates\.run"),
    (Mark.SIMULATOR, "torchrl_ext.envs", r"\w+\.(advance|restart)|Physics\.bind_\w+\.<locals>.*"),
    (Mark.TORCHRL_COLLECTOR, "torchrl.collectors", r"\w+\.(__iter__|next|iterator|rollout)"),
    (Mark.TORCHRL_ROLLOUT, "torchrl.envs.common", r"EnvBase\.rollout"),
    (Mark.SIMULATOR, "torchrl.envs.batched_envs", r"ParallelEnv\._wait_for_workers"),
    (Mark.SIMULATOR, "torchrl.envs.custom", r"\w+\.(_step|_reset)"),
    (Mark.FORWARD, "torch.nn.modules.module", r"Module\._call_impl"),
    (Mark.BACKWARD, "torch.autograd", "backward|grad"),
    (Mark.OPTIMISER, "torch.optim", r"\w+\.(step|zero_grad)"),
)
# Ours call TorchRL's on the stock path, and stay ours.
_STOCK = {Mark.COLLECTOR: Mark.TORCHRL_COLLECTOR, Mark.ROLLOUT: Mark.TORCHRL_ROLLOUT}
RUNNERS = {Mark.FUSED, Mark.TRAINER, *_STOCK, *_STOCK.values()}
GYMNASIUM = ("gym.", "gymnasium.")
_ENV_METHODS = {"step", "reset", "_step", "_reset", "step_async", "step_wait", "send", "recv"}
_ENV_NAME = re.compile("Env|Sim")
_OTHER_NAME = re.compile("Agent|Policy|Noise|Schedul|Transform|Buffer|Optim|Trainer|Learner")


@dataclass
class Sample:
    """One stack.

    Attributes:
        count: How often it was seen.
        frames: The frames outside `LIBRARIES`, from the outside in.
        marks: The marks of all of its frames.
        runner: The innermost of `RUNNERS`.
        callers: The part of `frames` that leads to that.
        simulator: The innermost frame that steps or resets a simulator.
    """

    count: int
    frames: list[Frame] = field(default_factory=list)
    marks: set[Mark] = field(default_factory=set)
    runner: Mark | None = None
    callers: Stack = ()
    simulator: Frame | None = None

    @property
    def is_steady(self) -> bool:
        """Whether it is of the work that a longer run has more of."""
        return self.marks.isdisjoint((Mark.IMPORT, Mark.SET_UP))


def examine(stack: Stack, count: int) -> Sample:
    sample = Sample(count)
    for frame in stack:
        if not frame.is_library:
            sample.frames.append(frame)
            if frame.name == "<module>" and not frame.is_installed:
                sample.marks.discard(Mark.IMPORT)  # The user's module may train as it is imported.
        mark = _mark_of(frame)
        if mark is None:
            continue
        if mark is Mark.SIMULATOR:
            sample.simulator = frame
        elif mark in RUNNERS and Mark.SIMULATOR not in sample.marks:
            outer = sample.runner
            is_same = outer is not None and mark in (outer, _STOCK.get(outer))
            if mark is Mark.FUSED or not is_same:
                sample.runner, sample.callers = mark, tuple(sample.frames)
        sample.marks.add(mark)
    return sample


@functools.cache
def _mark_of(frame: Frame) -> Mark | None:
    if not frame.is_library:
        return Mark.SIMULATOR if _is_simulator(frame) else None
    for mark, package, names in MARKS:
        if f"{frame.module}.".startswith(f"{package}.") and re.fullmatch(names, frame.name):
            return mark
    return None


def _is_simulator(frame: Frame) -> bool:
    """Whether it steps or resets what is named like an env, or else has an env's two methods."""
    owner = class_of(frame) if frame.method in _ENV_METHODS else None
    if owner is None:
        return False
    names = " ".join([owner.name, *map(ast.unparse, owner.bases)])
    methods = {node.name for node in owner.body if isinstance(node, ast.FunctionDef)}
    if frame.module.startswith(GYMNASIUM) or _ENV_NAME.search(names):
        return True
    return {"step", "reset"} <= methods and not _OTHER_NAME.search(names)
