"""Envs with Isaac Lab's interface, which mjlab shares."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical

from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.envs.adapter import Adapter, Columns, first_seed
from torchrl_ext.envs.conversion import take
from torchrl_ext.envs.infos import InfoKeys, info_shapes
from torchrl_ext.envs.lab.curricula import Curricula
from torchrl_ext.envs.lab.logs import PREFIX, LogTerms, terms_of
from torchrl_ext.envs.lab.resets import watch_resets
from torchrl_ext.envs.spaces import box_like, space_of
from torchrl_ext.envs.state import plain, restored, save_layers
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.fusion import Shortcut

IS_INIT = ("is_init",)


class LabEnv(Adapter):
    """A batched env on tensors that resets in the step that ends an episode.

    A step never asks the device which episodes ended. mjlab is told to reset the envs that it has
    found itself. All else is done for every env, and kept where a mask says so.

    Attributes:
        logs: The terms of `extras["log"]`, which are stored as the info "log.NAME".
    """

    def __init__(self, env: Any, device: Device | None = None, info_keys: InfoKeys = ()) -> None:
        base = env.unwrapped
        if hasattr(base, "possible_agents"):
            raise UsageError(
                f"{type(base).__name__} has several agents. Pass it through Isaac Lab's "
                "multi_agent_to_single_agent, and give the result to wrap_env."
            )
        home = resolve_device(str(base.device))
        # mjlab can leave the reset to us, and so show the final observation.
        manual = hasattr(base.cfg, "auto_reset")
        if manual:
            base.cfg.auto_reset = False
        pending = watch_resets(base) if manual else None
        curricula = Curricula(base)
        actions = base.single_action_space
        actions = actions if isinstance(actions, spaces.Space) else box_like(actions)
        with home.activate():  # One reset and one step show most of the terms that it logs.
            observation, extras = env.reset()
            logged = set(terms_of(extras))
            idle = torch.zeros(base.num_envs, *(actions.shape or (1,)), device=home.torch)
            logged |= set(terms_of(env.step(idle)[4]))
        shapes: dict[str, Any] = {**dict.fromkeys(sorted(logged), ()), **info_shapes(info_keys)}
        shapes |= {k: () for k, v in shapes.items() if v is None and k.startswith(PREFIX)}
        space = space_of(observation)
        super().__init__(base.num_envs, device or home, space, actions, shapes, home=home)
        self.env, self._manual, self._pending = env, manual, pending
        self._curricula = curricula
        self._finite_horizon = getattr(base.cfg, "is_finite_horizon", False)
        self.logs = LogTerms(shapes, base.num_envs, home.torch)
        # `logs` fills all of its columns at once, so `store` is spared them.
        self.info_shapes = {k: v for k, v in shapes.items() if ("info", k) not in self.logs.columns}
        self._observed = {k: v for k, v in self._observed.items() if k not in self.logs.columns}
        if not (manual or getattr(base.cfg, "compute_final_obs", False)):
            warnings.warn(
                "torchrl_ext: this env shows no final observation, so NaN is stored for it. "
                "Set cfg.compute_final_obs=True.",
                stacklevel=2,
            )

    def track_starts(self) -> bool:
        """`InitTracker` would do the same with more host reads."""
        spec = self.observation_spec.clone()
        spec[IS_INIT] = Categorical(2, (*self.batch_size, 1), self.device, torch.bool)
        self.observation_spec = spec
        self._observed[IS_INIT] = torch.zeros_like(self._ahead)[:, None]
        return True

    def keep_log_totals(self) -> None:
        self.logs.totalled = True

    def take_log_totals(self) -> dict[str, Tensor]:
        return self.logs.take_totals()

    def shortcut(self, method: str, inputs: Columns, outputs: Columns) -> Shortcut | None:
        """Also `step_and_maybe_reset`, if all that the env does not write is passed on as it is."""
        if method != "step_and_maybe_reset":
            return super().shortcut(method, inputs, outputs)
        if any(name in vars(self) for name in ("step", "_step", "step_mdp", method)):
            return None
        left = dict(outputs)
        try:
            stepped = {k: left.pop(("stepped", "next", *k)) for k in self.columns(reward=True)}
            starts = {k: left.pop(("following", *k)) for k in self.columns(reward=False)}
            sources = [inputs[key[1:]] for key in left]
        except KeyError:
            return None
        devices = {tensor.device for tensor in (*inputs.values(), *outputs.values())}
        preset = ("_step",) in inputs or any(("next", *key) in inputs for key in stepped)
        if preset or devices != {self.home.torch}:
            return None
        action, targets = self.action_from(inputs), list(left.values())

        def call() -> None:
            self.step_into(action, stepped)
            self.starts_into(starts)
            torch._foreach_copy_(targets, sources)

        return call

    def advance(self, action: Tensor) -> tuple[Any, Any, Any]:
        self._curricula.note_step()
        with self.home.activate():
            observation, *outcome, extras = self.env.step(action.reshape(len(action), -1).clone())
            reward, terminated, truncated = (value.clone() for value in outcome)
            ended = terminated | truncated
            self.logs.begin_step()
            self.logs.add(extras, ended)
            info = {**extras, "_log": ended}
            if self._manual:
                self.store(observation, info)
                ids = ended.nonzero()[:, 0] if self._pending is None else self._pending.ids
                if ids is not None and len(ids):
                    starts, extras = self.env.unwrapped.reset(env_ids=ids)
                    self.keep_starts(starts, {}, ended)
                    self.logs.add(extras, ended)
            else:  # "final_obs" is missing until an episode has ended, and then lies for good.
                self.store(extras["final_obs"] if "final_obs" in extras else self._unknown(), info)
                self.store_autoreset(observation, {**extras, "log": {}}, ended)
            if IS_INIT in self._observed:
                self._observed[IS_INIT].zero_()
                if self._starts:
                    self._starts[IS_INIT].copy_(ended[:, None])
            if self._finite_horizon:  # The time limit is part of the task: no value lies beyond.
                return reward, ended, torch.zeros_like(ended)
        return reward, terminated, truncated

    def step_into(self, action: Tensor, out: Columns) -> None:
        super().step_into(action, out)
        for key, column in self.logs.columns.items():
            out[key].copy_(column)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """As TorchRL's, but without its reset, which reads the done flags on the host many times.

        Only an env under transforms needs that, because they may end other episodes. A policy's
        own keys outlive an episode here: state to be reset needs a primer, which is a transform.
        """
        if tensordict.device != self.device:
            tensordict = tensordict.to(self.device)
        stepped = self.step(tensordict)
        starts = self.columns(reward=False)
        self.starts_into(starts)
        return stepped, self.step_mdp(stepped).update(self._result(starts))

    def starts_into(self, out: Columns) -> None:
        """After a step: fill in what each env shows now, in a new episode if its last has ended."""
        self.take_starts(self._ahead)
        for key, column in out.items():
            column[:] = self._observed.get(key, False)

    def restart(self, mask: Tensor, seeds: list[int | None]) -> None:
        base, seed = self.env.unwrapped, first_seed(seeds)
        quiet = redirect_stdout(StringIO())  # It prints the seed.
        with self.home.activate(), quiet, self._curricula.holding():
            if mask.all():
                observation, extras = self.env.reset(seed=seed)
            elif "env_ids" in inspect.signature(base.reset).parameters:
                observation, extras = base.reset(seed=seed, env_ids=mask.nonzero()[:, 0])
            else:
                raise UsageError(
                    f"{type(base).__name__} cannot reset some envs alone. Set the time limit in "
                    "its config, and not with a transform or max_frames_per_traj."
                )
        self.logs.note(extras)  # It describes no whole episode.
        self.store(take(observation, mask), {**extras, "log": {}}, mask)
        if IS_INIT in self._observed:
            self._observed[IS_INIT][mask] = True

    def look_up(self, info: Any, name: str) -> tuple[Any, Any] | None:
        if not name.startswith(PREFIX):
            return super().look_up(info, name)
        found = super().look_up(info.get("log", {}), name.removeprefix(PREFIX))
        return found and (found[0], info["_log"])

    def age_episodes(self, shares: Tensor) -> None:
        base = self.env.unwrapped
        base.episode_length_buf.copy_(shares * int(base.max_episode_length))

    def simulators(self) -> list[Any]:
        return [self.env]

    def save_envs(self) -> list[dict[str, Any]]:
        curricula = plain(self._curricula.save(), "a curriculum")
        return [{**save_layers(self.env), "curricula": curricula}]

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        if "curricula" in saved[0]:
            self._curricula.load(restored(saved[0]["curricula"]), frozen)
        super().load_envs(saved, frozen)

    def release(self) -> None:
        self.env.close()

    def _unknown(self) -> Any:
        """NaN for a final observation, or the one before where the dtype has no NaN."""
        final: dict[str, Any] = {}
        for key, path, _ in self.observation_entries:
            group, last = final, self._observed[key]
            for name in path[:-1]:
                group = group.setdefault(name, {})
            group[path[-1]] = last * torch.nan if last.is_floating_point() else last
        return final


def configure(config: Any, settings: Mapping[str, Any], prefix: str = "") -> None:
    """Set fields of a task's config, given as nested dicts or by dotted names."""
    for dotted, value in settings.items():
        name, _, rest = dotted.partition(".")
        fields = config if isinstance(config, dict) else vars(config)
        if name not in fields:
            raise UsageError(f"The task's config has no {prefix + name!r}.{nearest(name, fields)}")
        if rest or isinstance(value, Mapping):
            configure(fields[name], {rest: value} if rest else value, f"{prefix}{name}.")
        else:
            fields[name] = tuple(value) if isinstance(fields[name], tuple) else value
