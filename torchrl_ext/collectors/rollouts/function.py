"""`rollout`, and the traces that it keeps from call to call."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import MethodType
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext import upstream
from torchrl_ext.collectors.boundaries.simulator import KeptTraces
from torchrl_ext.collectors.planner import Planner
from torchrl_ext.collectors.rollouts.step import RolloutStep, Until
from torchrl_ext.collectors.rollouts.trajectory import Trajectory
from torchrl_ext.collectors.stops import has_stop
from torchrl_ext.devices import CPU
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.unwrapping import overrides
from torchrl_ext.fusion import Options, OutputBuffer, torch_settings

_compatible_policy = upstream.find("torchrl.envs.utils:_make_compatible_policy")

KEPT = 8  # For each env: so many combinations of a policy and options, the latest to be used.
FIRST_ROWS = 128  # Room for rows doubles from here, as an episode may be far below `max_steps`.
_ATTRIBUTE = "_torchrl_ext_rollouts"
_METHODS = ("rollout", "_rollout_stop_early", "_rollout_nonstop")


def rollout(
    env: EnvBase,
    max_steps: int,
    policy: Callable[..., Any] | None = None,
    callback: Callable[..., Any] | None = None,
    *,
    actions: Iterable[Any] | None = None,
    auto_reset: bool = True,
    auto_cast_to_device: bool = False,
    break_when_any_done: bool | None = None,
    break_when_all_done: bool | None = None,
    return_contiguous: bool | None = False,
    tensordict: TensorDictBase | None = None,
    set_truncated: bool = False,
    out: TensorDictBase | None = None,
    trust_policy: bool = False,
    storing_device: torch.device | str | int | None = None,
    set_state: bool = False,
    fuse: bool | Literal["auto", "exact"] = "auto",
) -> TensorDictBase:
    """What `env.rollout(max_steps, policy, ...)` returns, with the step traced once and replayed.

    Call it under `torch.no_grad()`: while gradients are enabled, it is `env.rollout` that runs.
    The env keeps the traces, so later calls with the same policy object are fast, whatever has
    become of its weights. Copies and pickles of the env have none.

    Args:
        env: The env. It is left as `env.rollout` leaves it, and so are the random generators.
        max_steps: The most steps to take.
        policy: What chooses the actions, as for `env.rollout`. None takes random actions.
        callback: Called after each step. With one, `env.rollout` runs.
        actions: Actions to take in place of a policy's. With these, `env.rollout` runs.
        auto_reset: Whether to reset the env first. If not, it goes on from `tensordict`.
        auto_cast_to_device: Move data between the policy and the env. If so, `env.rollout` runs.
        break_when_any_done: Stop when any env has ended. That is the default.
        break_when_all_done: Stop when all envs have ended. With neither, envs that end are reset.
        return_contiguous: Raise if the steps do not stack densely.
        tensordict: What to give the first reset, or without `auto_reset` the first step.
        set_truncated: Mark the last step as truncated and done.
        out: Where to put the result. With this, `env.rollout` runs.
        trust_policy: Take the policy for a function of a TensorDict, without looking at it.
        storing_device: The device of the result.
        set_state: Have the first reset take its state from `tensordict`.
        fuse: As for `SyncDataCollector`. "auto" traces once this env and policy have taken 256
            steps, over all calls, and compiles once four times as many would repay that.

    Returns:
        The steps, along a last dimension named "time".

    Examples:
        >>> import torch, torchrl_ext
        >>> env = torchrl_ext.make_env("torch:Pendulum", num_envs=4)
        >>> with torch.no_grad():
        ...     episodes = torchrl_ext.rollout(env, 100)
        >>> episodes["next", "reward"].shape
        torch.Size([4, 100, 1])
    """
    options = Options.decode(fuse)
    plainly = partial(
        env.rollout,
        max_steps,
        policy,
        callback,
        actions=actions,
        auto_reset=auto_reset,
        auto_cast_to_device=auto_cast_to_device,
        break_when_any_done=break_when_any_done,
        break_when_all_done=break_when_all_done,
        return_contiguous=return_contiguous,
        tensordict=tensordict,
        set_truncated=set_truncated,
        out=out,
        trust_policy=trust_policy,
        storing_device=storing_device,
        set_state=set_state,
    )
    if (
        not options.traces
        or torch.is_grad_enabled()
        or any(option is not None for option in (callback, actions, out))
        or auto_cast_to_device
        or not _is_usual(env, max_steps)
        # TorchRL raises for these three.
        or (break_when_any_done and break_when_all_done)
        or (not auto_reset and tensordict is None)
        or (set_truncated and not _truncated_keys(env))
    ):
        return plainly()
    until: Until = "any" if break_when_any_done or break_when_any_done is None else "never"
    until = "all" if break_when_all_done else until
    device = None if storing_device is None else torch.device(storing_device)
    runner = _Runners.of(env).get(policy, trust_policy, until, options, device)
    if runner.leaves_to_torchrl(max_steps):
        result = plainly()
        runner.plain_steps -= result.shape[-1]
        return result
    if auto_reset:
        start = env.reset(tensordict, set_state=set_state)
    else:
        start = env.maybe_reset(tensordict)
    result = runner.run(start, max_steps).stacked(contiguous=return_contiguous is not False)
    if set_truncated:
        for *group, name in _truncated_keys(env):
            truncated, done = ("next", *group, name), ("next", *group, "done")
            flags = result.get(truncated)
            flags.select(result.ndim - 1, -1).fill_(True)
            result.set(truncated, flags).set(done, flags | result.get(done))
    return result.refine_names(..., "time")


class _Runner:
    """The rollouts of one env with one policy and one set of options."""

    def __init__(
        self, step: RolloutStep, options: Options, device: torch.device | None, patience: int
    ) -> None:
        self._step, self._options, self._device = step, options, device
        # The steps that are left to Python before it traces.
        self.plain_steps = patience * options.for_short_runs().plain_steps
        self.planner: Planner[RolloutStep] | None = None

    def run(self, carry: TensorDictBase, max_steps: int) -> Trajectory:
        step, steps = self._step, Trajectory(self._device)
        count = max_steps - 1 if step.resets else max_steps  # No reset follows the last step.
        # The first step is always Python's. It takes whatever the caller put into the TensorDict,
        # and shows the order of the keys and their devices.
        while len(steps) < count and not has_stop(carry):
            if self.leaves_to_torchrl(1) or not steps:
                row, carry = step(carry)
                steps.add_row(row)
                self.plain_steps -= 1
                continue
            if self.planner is None:
                self.planner = Planner(step, self._options, math.inf, None, often_reset=True)
            room = min(count - len(steps), max(FIRST_ROWS, len(steps)))
            output = OutputBuffer(room, CPU.torch if self._device == CPU.torch else None)
            steps.add_rows(output, self.planner.fill(carry, output))
            carry = self.planner.carry
        if step.resets:
            steps.add_row(step.last(carry))
        return steps

    def leaves_to_torchrl(self, max_steps: int) -> bool:
        """Whether no step of such a rollout would be replayed. TorchRL's own loop is quicker."""
        return self.plain_steps >= max_steps or (self.planner is not None and self.planner.on_stock)


class _Runners(KeptTraces):
    """An attribute of the env. Traces refer to it, so held elsewhere they would keep it alive."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self.kept: dict[Hashable, _Runner] = {}
        self._latest: _Runner | None = None
        self._patience = 1  # It doubles if runners are traced and then never used again.

    @classmethod
    def of(cls, env: EnvBase) -> _Runners:
        found = vars(env).get(_ATTRIBUTE)
        if found is None or found._env is not env:  # A shallow copy has the original's.
            found = vars(env)[_ATTRIBUTE] = cls(env)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """Deep copies and pickles get None."""
        return type(None), ()

    def get(
        self,
        policy: Any,
        trusted: bool,
        until: Until,
        options: Options,
        device: torch.device | None,
    ) -> _Runner:
        env, actor = self._env, policy
        if policy is not None:
            actor = _compatible_policy(
                policy, env.observation_spec, env=env, fast_wrap=True, trust_policy=trusted
            )
        # A bound method is a new object each time, and so is the wrapper of a plain module.
        parts = (policy.__self__, policy.__func__) if type(policy) is MethodType else (policy,)
        wrapping = None if actor is policy else (tuple(actor.in_keys), tuple(actor.out_keys))
        # Calls may alternate between two modes, which would throw one set of traces away each time.
        modes = torch_settings(), isinstance(policy, torch.nn.Module) and policy.training
        key = (*map(id, parts), wrapping, modes, until, options, device)
        if (runner := self.kept.pop(key, None)) is None:
            if self._latest is not None and self._latest.planner is not None:
                self._patience *= 2
            step = RolloutStep(env, actor, until)
            self._latest = runner = _Runner(step, options, device, self._patience)
        else:
            self._latest, self._patience = None, 1
        self.kept[key] = runner
        if len(self.kept) > KEPT:
            del self.kept[next(iter(self.kept))]
        return runner


def _is_usual(env: EnvBase, max_steps: int) -> bool:
    return (
        type(max_steps) is int
        and max_steps > 0
        and upstream.obstacle() is None
        and not overrides(env, EnvBase, *_METHODS)
        and not env._has_dynamic_specs
    )


def _truncated_keys(env: EnvBase) -> list[tuple[str, ...]]:
    return [key for key in map(as_key, env.done_keys) if key[-1] == "truncated"]
