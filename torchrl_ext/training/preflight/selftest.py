"""Checks, for `doctor`, that collecting, learning and collectives work on a device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.updates import ACCELERATOR_UPDATES
from torchrl_ext.collectors import SyncDataCollector
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.run import Config
from torchrl_ext.devices import CPU, Device
from torchrl_ext.devices.selftest import check_capture, check_streams, check_transfers, expect
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.from_config import build_env
from torchrl_ext.envs.torch_tasks import Pendulum
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.functions import name_function
from torchrl_ext.modules.heads.continuous import SquashedHead

ENVS, STEPS = 4, 4
TOLERANCE = 0.05  # Of a parameter's gradient, by its norm. cuDNN convolves in TF32.
INDUCTOR = "TORCHRL_EXT_INDUCTOR"
# Enough for a step to be traced, checked and captured, and then replayed several at a time.
STEP_BATCHES, STEPS_PER_BATCH = 3, 12


class Case(NamedTuple):
    """An algorithm with one kind of network ("mlp", "gru", "lstm" or "cnn") and of action."""

    algorithm: str
    network: str
    discrete: bool

    def __str__(self) -> str:
        actions = "discrete" if self.discrete else "continuous"
        return f"{self.algorithm.upper()} with {self.network.upper()} and {actions} actions"


CASES = [Case("ppo", net, d) for net in ("mlp", "gru", "lstm", "cnn") for d in (False, True)]
CASES += [
    Case(algorithm, network, discrete)
    for algorithm, discrete in (("sac", False), ("td3", False), ("dqn", True))
    for network in ("mlp", "cnn")
]
# Every kind of network and of action once, and an update that draws random numbers.
BRIEF_CASES = [
    Case("ppo", "gru", False),
    Case("ppo", "lstm", True),
    Case("dqn", "cnn", True),
    Case("sac", "mlp", False),
]


def checks_of(device: Device, cases: list[Case]) -> dict[str, Callable[[], None]]:
    """By name, the checks of a device itself and those of learning on it. Each raises or passes."""
    checks: dict[str, Callable[[Device], None]]
    checks = {"streams": check_streams, "transfers": check_transfers}
    if device.can_capture:
        checks["capture against eager"] = check_capture
    checks["compiled step against the plain one"] = check_step
    checks["PPO update against the CPU"] = check_update
    checks |= {str(case): partial(check_update, case=case) for case in cases if case != CASES[0]}
    return {name: partial(check, device) for name, check in checks.items()}


def inductor_checks_of(device: Device, cases: list[Case]) -> dict[str, Callable[[], None]]:
    """The step and these updates through Inductor, if it is on. Each takes a compilation."""
    if not device.has_inductor() or os.environ.get(INDUCTOR, "").strip().lower() == "off":
        return {}
    checks = {"compiled step": partial(check_step, device, True)}
    checks |= {str(case): partial(check_update, device, case, True) for case in cases}
    return {f"{name}, with Inductor": check for name, check in checks.items()}


def check_step(device: Device, inductor: bool = False) -> None:
    """A collector's compiled step must give the data of TorchRL's own loop on the CPU.

    It must also be one graph: C++ on the CPU, and captured on an accelerator that can capture.
    """
    expected = _collect(_collector(CPU, fuse=False))
    with device.activate(), _inductor(inductor), _slow_paths() as told:
        collector = _collector(device, fuse=True)
        actual = _collect(collector)
        plan = collector.plan
    if plan.path != "fused" or plan.notes:
        raise RuntimeError(plan.reason)
    if not plan.compiled:
        raise RuntimeError(told[0] if told else "it runs uncompiled")
    for key, tensor in expected.items(include_nested=True, leaves_only=True):
        expect(actual[key], tensor, f"the entry {key!r} of a batch", 1e-2)


@contextmanager
def _slow_paths() -> Iterator[list[str]]:
    """A list that has, after the block, the warnings of all that took a slower path in it."""
    told: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield told
    told += [str(each.message) for each in caught if each.category is SlowPathWarning]


@contextmanager
def _inductor(allowed: bool) -> Iterator[None]:
    before = os.environ.get(INDUCTOR)
    if not allowed:
        os.environ[INDUCTOR] = "off"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(INDUCTOR, None)
        else:
            os.environ[INDUCTOR] = before


class _FixedStarts(Pendulum):
    """Each device draws its own random numbers, so this pendulum draws none."""

    def _uniform(self, size: int) -> Tensor:
        return torch.arange(ENVS * size, device=self.device).view(ENVS, size).sin()


def _collector(device: Device, fuse: bool) -> SyncDataCollector:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)).to(device.torch)
    env = _FixedStarts(ENVS, device.torch, max_episode_steps=5)
    collector = SyncDataCollector(
        env,
        TensorDictModule(network, ["observation"], ["action"]),
        frames_per_batch=ENVS * STEPS_PER_BATCH,
        device=device,
        auto_register_policy_transforms=False,
        fuse=fuse,
    )
    env.steps.copy_(torch.arange(ENVS)[:, None])  # So that episodes end at different steps.
    return collector


def _collect(collector: SyncDataCollector) -> TensorDictBase:
    batches = [batch.clone() for batch in islice(collector, STEP_BATCHES)]
    return torch.cat(batches, -1)


def check_update(device: Device, case: Case = CASES[0], inductor: bool = False) -> None:
    """Fused updates on the device must give each parameter the gradients of plain ones on the CPU.

    They must also be fused and captured, or else training would be right but slow. Without
    `inductor`, the run is declared just long enough to be fused, and so too short for Inductor.
    """
    config = _config(case)
    kind = ALGORITHMS[case.algorithm]
    env = kind.prepare_env(build_env(config.env, ENVS, CPU, 0), config.model)
    plain = _algorithm(config, env, CPU, fuse=False)
    batch = ResumableCollector(env, plain.policy, CPU, STEPS, fuse=False).rollout()
    assert batch is not None
    expected = _learn(plain, batch)
    with device.activate(), _slow_paths() as told:
        fused = _algorithm(config, env, device, fuse=inductor or device == CPU or "auto")
        actual = _learn(fused, batch.to(device.torch, non_blocking=False))
    floor = 1e-5 * max(float(tensor.norm()) for tensor in expected.values())
    for name, tensor in expected.items():
        if not (actual[name] - tensor).norm() <= TOLERANCE * tensor.norm() + floor:
            raise RuntimeError(f"{name} differs from the CPU's")
    if told:
        raise RuntimeError(told[0])


def _config(case: Case) -> Config:
    settings: dict[str, Any] = {
        "env.name": f"py:{name_function(_noise_envs)}",
        "env.kwargs": {"images": case.network == "cnn", "discrete": case.discrete},
        "env.num_envs": ENVS,
        "rollout_steps": STEPS,
        "model.hidden": [16],
        "model.recurrent": case.network if case.network in ("gru", "lstm") else None,
        "model.recurrent_size": 8,
        "algo.lr": 1e-4,
    }
    replay = {"random_frames": 0, "batch_size": 8, "buffer_frames": 16, "updates_per_frame": 0.25}
    # Each device draws its own random numbers, so neither noise nor shuffling must matter.
    algo = {
        "ppo": {"epochs": 4, "minibatches": 1},
        "sac": {**replay, "alpha_init": 1e-8},
        "td3": {**replay, "target_noise": 0},
        "dqn": replay,
    }
    return load_config(case.algorithm, {**settings, "algo": algo[case.algorithm]}.items())


def _algorithm(config: Config, env: Any, device: Device, fuse: bool | str) -> Any:
    torch.manual_seed(0)
    algorithm = ALGORITHMS[config.algo.name].for_run(
        env, config.algo, config.model, Ranks(device), total_updates=ACCELERATOR_UPDATES, fuse=fuse
    )
    for replay in algorithm.replay_buffers().values():
        replay.storage.draws_on = CPU  # So that both devices learn from the same frames.
    agent = algorithm.agent
    if isinstance(agent.head, SquashedHead):  # The second half of its inputs are log stds.
        agent.actor.body[-1].bias.detach()[agent.head.size :].fill_(-20)
    return algorithm


def _learn(algorithm: Any, batch: TensorDictBase) -> dict[str, Tensor]:
    """Each parameter's mean gradient over some updates, and how far they moved the weights."""
    optimizers = algorithm.optimizers
    before = {part: optimizer.weights.clone() for part, optimizer in optimizers.items()}
    torch.manual_seed(0)
    algorithm.learn_from(batch, 0)
    results = {}
    for part, optimizer in optimizers.items():
        means = optimizer.mean.cpu().split([each.numel() for each in optimizer.parameters])
        for i, (parameter, mean) in enumerate(zip(optimizer.parameters, means, strict=True)):
            results[f"the gradient of parameter {i} {list(parameter.shape)} of {part!r}"] = mean
        results[f"the change of {part!r}"] = (optimizer.weights - before[part]).norm().cpu()
    return results


class _NoiseEnv(gymnasium.Env[Any, Any]):
    """Random observations, rewards and ends."""

    def __init__(self, images: bool, discrete: bool) -> None:
        pixels = spaces.Box(0, 255, (6, 6, 3), np.uint8)
        self.observation_space = pixels if images else spaces.Box(-1, 1, (3,))
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, draw = self.np_random.random(2)
        return self.observation_space.sample(), reward, draw < 0.2, False, {}


def _noise_envs(num_envs: int, device: torch.device, images: bool, discrete: bool) -> list[Any]:
    return [_NoiseEnv(images, discrete) for _ in range(num_envs)]


def check_collectives(ranks: Ranks) -> None:
    mine = torch.full((100_000,), float(ranks.rank + 1), device=ranks.device.torch)
    expect(ranks.broadcast_(mine.clone()), torch.ones(100_000), "the result of a broadcast")
    mean = torch.full((100_000,), (ranks.world_size + 1) / 2)
    expect(ranks.average_(mine), mean, "the result of an all-reduce")
    expect(ranks.sum(torch.ones(1)), torch.tensor([ranks.world_size]), "a sum on the host")
