"""RLtools, in C++, through its makers' Python package.

It runs in a process of its own, because its MKL cannot be loaded beside torch's.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

_state = None


def sac(task, width):
    """It updates once a step however many envs it has, so one env gives one update a frame."""
    # Not at the top, as it imports torch, and the other process imports this module too.
    from workloads.training_tasks import (
        BATCH_SIZE,
        BUFFER_FRAMES,
        OFF_POLICY_ENVS,
        OFF_POLICY_STEPS,
    )

    assert task.updates_per_frame == 1
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(_start, task.env, width, BATCH_SIZE, BUFFER_FRAMES).result()
    return lambda: process.submit(_step, OFF_POLICY_ENVS * OFF_POLICY_STEPS).result()


def _start(name, width, batch_size, buffer_frames):
    global _state
    import gymnasium
    import rltools

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It prints its progress.
    module = rltools.SAC(
        lambda: gymnasium.wrappers.RescaleAction(gymnasium.make(name), -1, 1),
        interface_name=f"width_{width}",
        enable_evaluation=False,
        ACTOR_BATCH_SIZE=batch_size,
        CRITIC_BATCH_SIZE=batch_size,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=buffer_frames,
        ALPHA=1.0,
        OPTIMIZER_ALPHA=3e-4,
    )
    _state = module.State(0)
    _step(batch_size)  # Updates begin when the buffer holds a batch.


def _step(frames):
    for _ in range(frames):
        _state.step()
    return frames
