"""Evaluates and films a checkpoint, for `torchrl-ext eval`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.config.saved import refuse_untrusted
from torchrl_ext.deployment.saved_team import is_team
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU, Device, resolve_device
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.errors import UsageError
from torchrl_ext.runs.files import write_atomically
from torchrl_ext.seeds import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.evaluation import video
from torchrl_ext.training.evaluation.evaluator import STEPS_PER_BATCH, Evaluator, envs_at_once
from torchrl_ext.training.evaluation.recording import Recorder
from torchrl_ext.training.evaluation.teams import check_opponent, make_evaluator
from torchrl_ext.training.preflight.device_choice import choose_device
from torchrl_ext.training.sources import read_opponent


def evaluate_run(run: TrainedRun, record: str | None = None) -> dict[str, Any]:
    """On the device that its config names. `record` names a new log for the episodes."""
    refuse_untrusted(run.config, "env.", "model.")
    if record is not None and is_team(run.state):
        raise UsageError("A log holds the episodes of one agent, and this run has several.")
    config = run.config
    device, _ = choose_device(config.device, config.workload, resolve_device(config.device))
    seed, count = (
        derive_seed(config.seed, EVALUATION),
        envs_at_once(config.env, config.eval.episodes),
    )
    seed_everything(seed)
    with device.activate(), closing(run.env(count, device, seed)) as env:
        agent = run.agent(env, device)
        evaluator = _evaluator(run, agent, env, device)
        with closing(evaluator):
            if record is None:
                return evaluator.evaluate()
            origin = (
                f"A policy of {config.algo.name} in {config.env.name}, recorded by torchrl-ext."
            )
            with closing(Recorder(record, agent, env, origin)) as recorder:
                return evaluator.evaluate(recorder=recorder) | recorder.finish()


def record_video(run: TrainedRun, target: Path) -> None:
    """Save one episode, in the format that the suffix names."""
    video.check_format(target.suffix)
    if not target.parent.is_dir():
        raise UsageError(f"There is no folder {target.parent} for the video.")
    refuse_untrusted(run.config, "env.", "model.")
    config, seed = run.config, derive_seed(run.config.seed, EVALUATION)
    with closing(run.env(fewest_envs(config.env), CPU, seed, rendering=True)) as env:
        player = _evaluator(run, run.agent(env, CPU), env, CPU, 1)
        write_atomically(target, video.film(player, env, target.suffix))


def _evaluator(
    run: TrainedRun, agent: Any, env: EnvBase, device: Device, steps: int = STEPS_PER_BATCH
) -> Evaluator:
    config, opponent = run.config, read_opponent(run.config)
    check_opponent(opponent, env)
    arguments = config.eval, device, config.seed, config.fuse, steps
    return make_evaluator(agent, env, *arguments, opponent=opponent)
