"""Which path a collector takes, and when it moves to a slower one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from torchrl_ext import upstream
from torchrl_ext.collectors.boundaries.serial import SubEnvs
from torchrl_ext.collectors.boundaries.simulator import Boundary, Simulator, WholeEnv, is_collector
from torchrl_ext.collectors.parents import (
    idle_parents,
    is_statistics_lock,
    release_statistics_locks,
)
from torchrl_ext.collectors.policy_versions import PolicyVersions
from torchrl_ext.collectors.step import CollectorStep, EnvStep
from torchrl_ext.collectors.stops import has_stop
from torchrl_ext.collectors.vmas import Vmas
from torchrl_ext.envs.adapter import Adapter, SpacesEnv
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import (
    MIN_STEPS,
    TOO_SHORT,
    FusedLoop,
    HostCallback,
    Ledger,
    Options,
    OutputBuffer,
    Plan,
    SavedState,
    SettingsRef,
    Step,
    Work,
    calling_kernels,
    is_kernel,
)
from torchrl_ext.jit import Curriculum

_EnvWrapper = upstream.find("torchrl.envs.common:_EnvWrapper")

ENVS_PER_STEP = 8192  # With so many envs, a step counts double towards `MIN_STEPS`.
DRY_STEPS = 3  # The steps that a dry run tries, to find the plan before the first batch.
FUSE_IS_FALSE = "fuse=False"

S = TypeVar("S", bound=EnvStep)
AnyBoundary = Boundary | SubEnvs | Vmas
Cut = Callable[[EnvBase], AnyBoundary] | None  # None traces the whole step.


class Planner(Generic[S]):
    """Runs steps on the fastest path that has not been ruled out.

    Args:
        step: The step.
        options: How to run it.
        total_steps: Of each env, over the whole run; may be infinite.
        obstacle: An option of the collector that leaves only the stock path.
        often_reset: Python resets the env between runs, after which its state is walked anew.

    Attributes:
        carry: What the last step handed on. It is up to date even if `fill` has raised.
    """

    def __init__(
        self,
        step: S,
        options: Options,
        total_steps: float,
        obstacle: str | None,
        often_reset: bool = False,
    ) -> None:
        self.step = step
        self._options, self._often_reset = options, often_reset
        self._ledger, self._batches = Ledger(options, total_steps), 0
        self._tried: Work | None = None  # The work of a dry run's step, until a real one is made.
        self._versions = PolicyVersions(step.env)
        self._reasons: list[str] = []
        self._simulator: str | None = None  # Among the reasons, if the env calls a simulator.
        self._warned = self._examined = self._untried = False
        self._loop: FusedLoop | None = None
        self._boundary: AnyBoundary | None = None
        if not options.traces:
            obstacle = FUSE_IS_FALSE
        elif self._ledger.must_weigh and not options.owned:
            weight = 1 + step.env.batch_size.numel() / ENVS_PER_STEP
            if not obstacle and weight * total_steps < MIN_STEPS:
                obstacle = TOO_SHORT
        self._remaining = [] if obstacle else self._cuts(step.env)
        self._descend(obstacle)

    @property
    def on_stock(self) -> bool:
        return self._loop is None

    @property
    def vmas(self) -> Vmas | None:
        """The VMAS env, if its step is traced."""
        return self._boundary if isinstance(self._boundary, Vmas) else None

    @property
    def _is_split(self) -> bool:
        return self._boundary is not None and self.vmas is None

    @property
    def _is_cold(self) -> bool:
        """VMAS's first step fills caches, so a trace of it would be wasted, or refused in vain."""
        return self.vmas is not None and not self._ledger.steps and not self._options.owned

    def _running(self) -> AbstractContextManager[None]:
        """Inside, all of the step's state lies where the loop looks for it."""
        boundary = self._boundary
        return boundary.running() if isinstance(boundary, SubEnvs | Vmas) else nullcontext()

    def plan(self, carry: TensorDictBase | None) -> Plan:
        """The plan. Before the first step, a few steps are tried in a dry run to find it."""
        if not self._examined and carry is not None:
            self._dry_run(carry)
        notes = () if self._loop is None else tuple(self._loop.builder.notes)
        parts = [*self._reasons, *notes]
        if self._untried:
            parts.append("another thread is at work, so only the first batch will tell")
        if self._loop is None:
            return self._plan("stock", parts)
        compiled, ledger = self._loop.builder.compiled, self._ledger
        if ledger.waits and not self._options.plain_steps:
            wait = f"tracing its large step waits for step {ledger.plain_until:,}, unless fuse=True"
            return self._plan("stock", [*self._reasons, wait])
        if self._tried is not None and ledger.must_weigh and not self._options.owned:
            if not ledger.repays_tracing(self._tried):
                return self._plan("stock", [*self._reasons, TOO_SHORT])
            compiled = ledger.compiles(self._tried)
        path = "split" if self._is_split else "fused"
        return self._plan(path, parts, compiled=compiled, notes=notes)

    def _plan(self, path: Any, parts: list[str], **fields: Any) -> Plan:
        reason = "; ".join(parts) or "the whole step runs as one graph"
        off = bool(parts) and parts[-1] in (FUSE_IS_FALSE, TOO_SHORT)
        return Plan(
            path, reason, parts=tuple(parts), simulator=self._simulator, switched_off=off, **fields
        )

    def fill(self, carry: TensorDictBase, output: OutputBuffer) -> int:
        """Run steps until the output is full or the step ends the run. Returns their number."""
        self.carry, at = carry, 0
        self._examined, self._untried, self._tried = True, False, None
        if self._loop is not None:
            self._loop.builder.begin_batch()
        while self._resume(at < output.steps) and at < output.steps:
            if self._loop is not None and not self._ledger.waits and not self._is_cold:
                at = self._run(self._loop, output, at)
            else:
                row, self.carry = self.step(self.carry)
                output.write(at, row)
                at += 1
                self._ledger.steps += 1
        self._batches += 1
        if isinstance(base := innermost(self.step.env), SpacesEnv):
            base.audit()
        return at

    def _resume(self, has_room: bool) -> bool:
        """Deal with a stop, if the carry has one. Says whether the run goes on."""
        if has_stop(self.carry):
            vmas = self.vmas if has_room and not self._ledger.waits else None
            if vmas is not None and (begun := vmas.begin_reset(self.carry)) is not None:
                self.carry = begun
                return True
            if (following := self.step.resume(self.carry)) is None:
                return False
            self.carry = following
        return True

    def _run(self, loop: FusedLoop, output: OutputBuffer, at: int) -> int:
        self._versions.refresh()
        if self._boundary is not None and self._boundary.refresh():
            self._idle = idle_parents(self.step.env)
        loop.mode = self._boundary and self._boundary.fingerprint()
        loop.safety_net.batch = self._batches
        try:
            with self._running():
                _, at = loop.run(self.carry, output, at)
        finally:
            self.carry = loop.carry if self.vmas is None else self.vmas.finish_reset(loop.carry)
        if loop.refusal is not None:
            if diverged := loop.safety_net.diverged:  # The change may lie in any part of the step.
                self._remaining, self._warned = [], False
            if loop.too_short or (loop.changing or "").startswith("policy."):  # On any path.
                self._remaining = []
            # What follows these two is the usual path for a simulator, and is nothing to warn of.
            unstable = loop.unstable and not isinstance(self._boundary, SubEnvs | Vmas)
            self._descend(loop.refusal, unstable or diverged)
        return at

    def fill_caches(self: Planner[CollectorStep], carry: TensorDictBase) -> None:
        """Steps that fill caches cannot be replayed, and so round otherwise. It steps the env."""
        base = innermost(self.step.env)
        with torch.no_grad(), base.on_trial() if isinstance(base, SpacesEnv) else nullcontext():
            self.step.then_reset(carry.clone())

    def find_state(self, carry: TensorDictBase) -> None:
        """Learn which globals a step of VMAS uses, as the dry run does for any other."""
        if self._loop is not None and self.vmas is not None:
            with self._running(), torch.no_grad():
                self._loop.dry_run(carry, [self._as_traced(self.step)])
            if self._loop.refusal is not None:
                self._descend(self._loop.refusal)

    def fused_state(self) -> SavedState | None:
        return self._loop.state() if self._loop is not None and not self._is_split else None

    def _cuts(self, env: EnvBase) -> list[Cut]:
        """The ways to run the env, fastest first."""
        base = innermost(env)
        if self.step.resets and type(env).step_and_maybe_reset is not EnvBase.step_and_maybe_reset:
            self._reasons.append(f"{type(env).__name__} has a step_and_maybe_reset of its own")
            return [WholeEnv]
        splits: list[Cut] = [Simulator, WholeEnv] if self.step.resets else [Simulator]
        if not self.step.masks and SubEnvs.fit(env):
            self._simulator = f"each env of the {type(base).__name__} calls a simulator"
            self._reasons.append(self._simulator)
            return [SubEnvs, *splits]
        if Vmas.is_in(env):
            if (obstacle := Vmas.obstacle(env, self._options.exact)) is None:
                return [partial(Vmas, self.step), *splits]
            self._simulator = obstacle
            self._reasons.append(obstacle)
            return splits
        if isinstance(base, Adapter | BatchedEnvBase | _EnvWrapper):
            self._simulator = f"{type(base).__name__} calls a simulator"
            self._reasons.append(self._simulator)
            return splits
        return [None, *splits]

    def _descend(self, reason: str | None, unstable: bool = False) -> None:
        if reason is not None and reason not in self._reasons:
            self._reasons.append(reason)
        self._loop = self._boundary = None
        if self._remaining:
            self._ledger.try_another_path()
            cut = self._remaining.pop(0)
            self._boundary = None if cut is None else cut(self.step.env)
            self._loop = self._make_loop(self._boundary)
        if not self._warned and (unstable or (self._options.insists and self._loop is None)):
            self._warned = True
            path = "the stock path" if self._loop is None else "a slower path"
            message = f"torchrl_ext: collecting on {path}: {'; '.join(self._reasons)}."
            warnings.warn(message, SlowPathWarning, stacklevel=2)

    def _make_loop(self, boundary: AnyBoundary | None) -> FusedLoop:
        step, env = self.step, self.step.env
        roots: dict[str, object] = {"env": env, "policy": step.policy, "collector": step}
        if versions := self._versions.tensors:
            roots["policy_version"] = versions
        if self.vmas is not None:
            roots = {**self.vmas.roots, **roots}
        if boundary is not None:
            roots.update(specs=boundary.specs, torch_settings=SettingsRef())
        hides_parents = self._often_reset or boundary is not None
        if hides_parents:
            self._idle = idle_parents(env)

        def sealed(value: object) -> bool:
            """Whether the object is kept out of the state that is watched."""
            if is_collector(value) or is_kernel(value) or is_statistics_lock(env, value):
                return True
            if boundary is not None and boundary.seals(value):
                return True
            return hides_parents and self._idle(value)

        options = replace(
            self._options,
            repeatable=self._options.owned and not self._is_split,
            calls_simulator=self._is_split,
            holds_simulator=self.vmas is not None,
        )
        traced, numbers = self._as_traced(step), Curriculum(options.exact)
        loop = FusedLoop("collector", traced, roots, options, self._ledger, sealed, numbers)
        if boundary is not None:
            boundary.attach(loop)
        loop.stops_at = has_stop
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
        while self._loop is not None and self.vmas is None:  # See `_is_cold`.
            steps: list[Step] = [self.step] * DRY_STEPS
            traces_resets = not isinstance(self._boundary, WholeEnv | SubEnvs)
            if traces_resets and isinstance(self.step, CollectorStep):
                steps = [self.step, *[self.step.then_reset] * DRY_STEPS]
            traced = list(map(self._as_traced, steps))
            work = self._loop.dry_run(carry, traced)
            release_statistics_locks(self.step.env)
            self._untried = work is None
            self._tried = work if work and work.ops else None
            if self._loop.refusal is None:
                return
            self._descend(self._loop.refusal)
