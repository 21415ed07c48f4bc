"""Which path a collector takes, and when it moves to a slower one."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_ext import upstream
from torchrl_ext.collectors.parents import idle_parents, is_statistics_lock
from torchrl_ext.collectors.serial import SubEnvs
from torchrl_ext.collectors.simulator import Boundary, Simulator, WholeEnv, innermost, is_collector
from torchrl_ext.collectors.step import CollectorStep, EnvStep
from torchrl_ext.collectors.stops import has_stop
from torchrl_ext.collectors.versions import PolicyVersions
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import (
    FusedLoop,
    HostCallback,
    OutputBuffer,
    Plan,
    SavedState,
    SettingsRef,
    Step,
    calling_kernels,
    is_kernel,
)

_EnvWrapper = upstream.find("torchrl.envs.common:_EnvWrapper")

# What fuse="auto" goes by. All are counts of steps, never times, so that runs reproduce.
MIN_STEPS = 256  # A shorter run does not repay tracing.
COMPILE_STEPS = 6000  # A run of one env with this many steps left repays compiling.
ENVS_PER_STEP = 256  # With this many envs, a step counts double.
ENVS_PER_CARD_STEP = 65_536  # The same on an accelerator.
ENDLESS_STEPS = 1024  # An endless run compiles after this many.
FREE_TRACES = 16
STEPS_PER_TRACE = 64

S = TypeVar("S", bound=EnvStep)
Cut = Callable[[EnvBase], Boundary | SubEnvs] | None  # None traces the whole step.


def checked_fuse(fuse: Any) -> Any:
    if not isinstance(fuse, bool) and fuse not in ("auto", "exact"):
        raise UsageError(f"fuse must be True, False, 'auto' or 'exact', not {fuse!r}.")
    return fuse


class Planner(Generic[S]):
    """Runs steps on the fastest path that has not been ruled out.

    Args:
        step: The step.
        fuse: The collector's argument.
        total_steps: Of each env, over the whole run; may be infinite.
        obstacle: An option of the collector that leaves only the stock path.
        owned: The trainer's. No thread changes the state, and no path is left for what it costs.
        often_reset: Python resets the env between runs, after which its state is walked anew.

    Attributes:
        carry: What the last step handed on. It is up to date even if `fill` has raised.
    """

    def __init__(
        self,
        step: S,
        fuse: bool | str,
        total_steps: float,
        obstacle: str | None,
        owned: bool,
        often_reset: bool = False,
    ) -> None:
        self.step = step
        self._fuse, self._often_reset = fuse, often_reset
        self._insists = fuse is True or fuse == "exact"
        self._always_trace, self._owned = owned or self._insists, owned
        self._total_steps = total_steps
        self._steps = self._traces = self._batches = 0
        self._versions = PolicyVersions(step.env)
        self._reasons: list[str] = []
        self._warned = self._examined = self._untried = False
        self._loop: FusedLoop | None = None
        self._boundary: Boundary | SubEnvs | None = None
        if fuse is False:
            obstacle = "fuse=False"
        elif not self._always_trace and total_steps < MIN_STEPS:
            obstacle = obstacle or "the run is too short to repay tracing"
        self._remaining = [] if obstacle else self._cuts(step.env)
        self._descend(obstacle)

    @property
    def on_stock(self) -> bool:
        return self._loop is None

    def plan(self, carry: TensorDictBase | None) -> Plan:
        """The plan. Before the first step, a few steps are tried in a dry run to find it."""
        if not self._examined and carry is not None:
            self._dry_run(carry)
        notes = () if self._loop is None else self._loop.builder.notes
        untried = ["another thread is at work, so only the first batch will tell"] * self._untried
        reason = "; ".join([*self._reasons, *notes, *untried]) or "the whole step runs as one graph"
        if self._loop is None:
            return Plan("stock", reason)
        return Plan(
            "fused" if self._boundary is None else "split", reason, self._loop.builder.compiled
        )

    def fill(self, carry: TensorDictBase, output: OutputBuffer) -> int:
        """Run steps until the output is full or the step ends the run. Returns their number."""
        self.carry, self._examined, self._untried, at = carry, True, False, 0
        if self._loop is not None:
            self._loop.builder.begin_batch()
        while self._resume() and at < output.steps:
            if self._loop is not None:
                at = self._run(self._loop, output, at)
            else:
                row, self.carry = self.step(self.carry)
                output.write(at, row)
                at += 1
        self._steps += at
        self._batches += 1
        return at

    def _resume(self) -> bool:
        """Deal with a stop, if the carry has one. Says whether the run goes on."""
        if has_stop(self.carry):
            if (following := self.step.resume(self.carry)) is None:
                return False
            self.carry = following
        return True

    def _run(self, loop: FusedLoop, output: OutputBuffer, at: int) -> int:
        self._versions.refresh()
        loop.builder.compile |= self._repays_compiling()
        loop.builder.steps_ahead, loop.builder.steps_per_run = self._steps_ahead(), output.steps
        if self._boundary is not None and self._boundary.refresh():
            self._idle = idle_parents(self.step.env)
        loop.mode = self._boundary and self._boundary.fingerprint()
        loop.safety_net.batch = self._batches
        try:
            with self._boundary.running() if isinstance(self._boundary, SubEnvs) else nullcontext():
                _, at = loop.run(self.carry, output, at)
        finally:
            self.carry = loop.carry
        if loop.refusal is not None:
            if diverged := loop.safety_net.diverged:  # The change may lie in any part of the step.
                self._remaining, self._warned = [], False
            # What follows `SubEnvs` is still the split path, and is nothing to warn of.
            unstable = loop.unstable and not isinstance(self._boundary, SubEnvs)
            self._descend(loop.refusal, unstable or diverged)
        return at

    def make_repeatable(self: Planner[CollectorStep], carry: TensorDictBase) -> None:
        """Make each step's rounding independent of where the run began. It steps the env."""
        assert self._loop is not None
        self._loop.builder.repeatable = True
        with torch.no_grad():
            self.step.then_reset(carry.clone())  # Steps that fill caches cannot be replayed.

    def fused_state(self) -> SavedState | None:
        return self._loop.state() if self._loop is not None and self._boundary is None else None

    def _cuts(self, env: EnvBase) -> list[Cut]:
        """The ways to run the env, fastest first."""
        base, _ = innermost(env)
        if self.step.resets and type(env).step_and_maybe_reset is not EnvBase.step_and_maybe_reset:
            self._reasons.append(f"{type(env).__name__} has a step_and_maybe_reset of its own")
            return [WholeEnv]
        splits: list[Cut] = [Simulator, WholeEnv] if self.step.resets else [Simulator]
        if not self.step.masks and SubEnvs.fit(env):
            self._reasons.append(f"each env of the {type(base).__name__} calls a simulator")
            return [SubEnvs, *splits]
        if isinstance(base, Adapter | BatchedEnvBase | _EnvWrapper):
            self._reasons.append(f"{type(base).__name__} calls a simulator")
            return splits
        return [None, *splits]

    def _descend(self, reason: str | None, unstable: bool = False) -> None:
        if reason is not None and reason not in self._reasons:
            self._reasons.append(reason)
        self._loop = self._boundary = None
        if self._remaining:
            cut = self._remaining.pop(0)
            self._boundary = None if cut is None else cut(self.step.env)
            self._loop = self._make_loop(self._boundary)
        if not self._warned and (unstable or (self._insists and self._loop is None)):
            self._warned = True
            path = "the stock path" if self._loop is None else "a slower path"
            warnings.warn(
                f"torchrl_ext: collecting on {path}: {'; '.join(self._reasons)}.", stacklevel=2
            )

    def _make_loop(self, boundary: Boundary | SubEnvs | None) -> FusedLoop:
        step = self.step
        roots: dict[str, object] = {"env": step.env, "policy": step.policy, "collector": step}
        if versions := self._versions.tensors:
            roots["policy_version"] = versions
        seals: list[Callable[[object], bool]] = [is_collector, is_kernel]
        seals.append(partial(is_statistics_lock, step.env))
        if boundary is not None:
            roots.update(specs=boundary.specs, torch_settings=SettingsRef())
            seals.append(boundary.seals)
        if self._often_reset or boundary is not None:
            self._idle = idle_parents(step.env)
            seals.append(lambda value: self._idle(value))
        loop = FusedLoop("collector", self._as_traced(step), roots, reduce(_either, seals))
        if boundary is not None:
            boundary.attach(loop)
            loop.builder.calls_simulator = True
        loop.stops_at = has_stop
        loop.may_trace, loop.safety_net.enabled = self._may_trace, True
        loop.builder.compile, loop.builder.exact = self._repays_compiling(), self._fuse == "exact"
        loop.costs.enforced = not self._owned
        loop.costs.steps_ahead = 0 if math.isinf(self._total_steps) else self._total_steps
        return loop

    def _as_traced(self, step: Step) -> Step:
        if not isinstance(self._boundary, WholeEnv):  # There, Python runs the transforms.
            step = self._versions.around(step)
        if self._boundary is None:
            return calling_kernels(step, self._call_back)
        return self._boundary.around(step)

    def _call_back(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        assert self._loop is not None
        return self._loop.call(callback, data)

    def _dry_run(self, carry: TensorDictBase) -> None:
        self._examined = True
        while self._loop is not None:
            steps: list[Step] = [self.step] * 3
            traces_resets = not isinstance(self._boundary, WholeEnv | SubEnvs)
            if traces_resets and isinstance(self.step, CollectorStep):
                steps = [self.step, *[self.step.then_reset] * 3]
            traced = list(map(self._as_traced, steps))
            self._untried = not self._loop.dry_run(carry, traced, self._owned)
            if self._loop.refusal is None:
                return
            self._descend(self._loop.refusal)

    def _may_trace(self) -> bool:
        self._traces += 1
        return (
            self._always_trace or self._traces <= FREE_TRACES + self._total_steps / STEPS_PER_TRACE
        )

    def _steps_ahead(self) -> float:
        """An endless run is taken to go on for as long again as it has."""
        if self._fuse is True:
            return math.inf
        steps = self._steps if math.isinf(self._total_steps) else self._total_steps - self._steps
        return steps * (1 + self.step.env.batch_size.numel() / ENVS_PER_CARD_STEP)

    def _repays_compiling(self) -> bool:
        if self._insists:
            return self._fuse is True
        if math.isinf(self._total_steps):
            return self._steps >= ENDLESS_STEPS
        weight = 1 + self.step.env.batch_size.numel() / ENVS_PER_STEP
        return (self._total_steps - self._steps) * weight >= COMPILE_STEPS


def _either(
    first: Callable[[object], bool], second: Callable[[object], bool]
) -> Callable[[object], bool]:
    return lambda value: first(value) or second(value)
