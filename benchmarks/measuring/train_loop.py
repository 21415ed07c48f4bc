"""Runs the loop of `torchrl-ext train` in this process, one iteration at a time."""

import inspect
import io
import tempfile
import weakref
from contextlib import closing, redirect_stdout

from workloads.training_tasks import EPOCHS, MINIBATCHES, STEPS

from torchrl_ext.config.loading import load_config
from torchrl_ext.training import events, loop
from torchrl_ext.training.signals import StopRequest
from torchrl_ext.training.writer import RunWriter


def task_settings(task, num_envs):
    """The settings that train PPO on one of `workloads.training_tasks`."""
    source = inspect.getfile(task.factory)
    return {
        "env.name": f"py:{source}:{task.factory.__name__}",
        "env.num_envs": num_envs,
        "rollout_steps": STEPS,
        "algo.epochs": EPOCHS,
        "algo.minibatches": MINIBATCHES,
        "model.hidden": task.hidden,
    }


def iterations(preset, settings):
    """A function that does the next iteration of an endless run here, and returns its frames.

    This is the command's own loop, so it also writes the metrics and the checkpoints.
    """

    def run_whole():
        with tempfile.TemporaryDirectory() as folder:
            endless = {**settings, "total_frames": 1 << 50, "run_dir": folder}
            config = load_config(preset, endless.items())
            with loop.join(config) as ranks, closing(RunWriter(config)) as writer:
                for event in loop.learn(config, ranks, writer.open(), iter(()), NoStopRequest()):
                    writer.write(event)
                    if isinstance(event, events.Iterated):
                        yield config.env.num_envs * config.rollout_steps

    def run():
        with redirect_stdout(io.StringIO()):
            return next(whole)

    whole = run_whole()
    weakref.finalize(run, whole.close)  # At the latest, before Python takes its modules apart.
    return run


class NoStopRequest(StopRequest):
    """Leaves Ctrl-C to the benchmark, in which several runs are open at once."""

    def __enter__(self):
        return self
