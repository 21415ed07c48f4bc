"""Whether the env compiles or fuses, and the collector's rate on it with random actions."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from torchrl.envs import EnvBase

from torchrl_ext.collectors import SyncDataCollector
from torchrl_ext.envs.from_config import build_env
from torchrl_ext.envs.multi_agent.roster import roster_of
from torchrl_ext.fusion import Plan
from torchrl_ext.training.env_check.findings import Finding, Level, describe_error
from torchrl_ext.training.env_check.player import Subject
from torchrl_ext.training.random_actions import random_policy

SECONDS = 1.0
WARM_UP_SECONDS = 0.3


def check_speed(subject: Subject) -> Iterator[Finding]:
    config = subject.config.env
    env = build_env(
        config, config.num_envs, subject.device, subject.config.seed, config.num_workers
    )
    can_compile = subject.is_single and roster_of(env) is None
    rate, plan = _measure(env, subject)
    if not subject.is_single:
        yield _fusion(plan)
    text = f"{rate:,.0f} frames/s with {config.num_envs} envs on {env.device or 'cpu'}."
    yield Finding("rate", Level.INFO, text)
    if can_compile or config.compile:
        yield from _compiled(subject, rate)


def _fusion(plan: Plan) -> Finding:
    if plan.path == "fused":
        return Finding("fuses", Level.OK, f"Yes: {plan.reason}.")
    return Finding("fuses", Level.INFO, f"No, it takes the {plan.path} path: {plan.reason}.")


def _compiled(subject: Subject, plain_rate: float) -> Iterator[Finding]:
    config = subject.config.env
    try:
        compiled, seed = replace(config, compile=True), subject.config.seed
        env = build_env(compiled, config.num_envs, subject.device, seed, for_training=True)
        rate, _ = _measure(env, subject)
    except Exception as error:  # The env itself has run, so only a run that compiles it would fail.
        level = Level.FAILED if config.compile else Level.INFO
        yield Finding("compiles", level, f"No. {describe_error(error)}")
        return
    yield Finding("compiles", Level.OK, "Yes. Train on it with env.compile=true.")
    text = (
        f"{rate:,.0f} frames/s compiled, on {subject.device}: {rate / plain_rate:.1f} times that."
    )
    yield Finding("rate", Level.INFO, text)


def _measure(env: EnvBase, subject: Subject) -> tuple[float, Plan]:
    """The rate of the median batch, so that tracing and compiling do not count. Closes the env."""
    frames = env.batch_size.numel() * subject.steps
    try:
        policy = random_policy(env, subject.config.model)
        collector = SyncDataCollector(
            env, policy, frames_per_batch=frames, fuse=True, auto_register_policy_transforms=False
        )
        try:
            _time_batches(collector, WARM_UP_SECONDS, least=1)
            durations = _time_batches(collector, SECONDS, least=3)
            return frames / statistics.median(durations), collector.plan
        finally:
            collector.shutdown(close_env=False)
    finally:
        env.close(raise_if_closed=False)


def _time_batches(collector: SyncDataCollector, seconds: float, least: int) -> list[float]:
    durations: list[float] = []
    while len(durations) < least or sum(durations) < seconds:
        started = time.perf_counter()
        batch = collector.rollout()
        assert batch is not None
        batch.get(("next", collector.env.done_keys[0])).cpu()  # Waits for an accelerator.
        durations.append(time.perf_counter() - started)
    return durations
