"""Holds an exported and a loaded policy to the trainer's own, on an env's raw observations."""

from pathlib import Path

import numpy as np
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from torch.utils._pytree import tree_leaves, tree_map

from support.runs import exported
from torchrl_ext import load_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU
from torchrl_ext.envs.conversion import pick, take
from torchrl_ext.modules.agent import Policy


def assert_deployed_as_trained(summary, steps=3):
    """Steps the run's env with the trainer's policy, and listens to what its simulator sees."""
    run = TrainedRun(Path(summary["run_dir"]))
    env = run.env(1, CPU, seed=5)
    (simulator,) = env.simulators()
    seen, taken = [], []
    step, reset = simulator.step, simulator.reset

    def noting(result):
        seen[len(taken) :] = [tree_map(np.copy, result[0])]
        return result

    simulator.reset = lambda **options: noting(reset(**options))
    simulator.step = lambda action: (taken.append(action), noting(step(action)))[1]
    with torch.no_grad():
        env.rollout(steps, Policy(run.agent(env, CPU), 1, deterministic=True))
    env.close()

    loaded, program = load_policy(summary["run_dir"]), exported(summary)
    assert taken
    for observation, expected in zip(seen, taken, strict=False):
        assert simulator.action_space.contains(expected)
        action = loaded(observation)
        assert simulator.action_space.contains(action)
        assert_same(action, expected)
        batch = program(as_exported(loaded, simulator.observation_space, observation))
        assert_same(take(tree_map(torch.Tensor.numpy, batch), 0), expected)


def as_exported(loaded, space, observation):
    """A batch of one in the env's own dtypes, in the structure that the docs promise."""
    entries = loaded._policy.entries
    if isinstance(loaded._policy.example(), tuple) or any(
        isinstance(name, int) for entry in entries.values() for name in entry.path
    ):
        batch = concatenate(space, [observation], create_empty_array(space))
        return tree_map(torch.from_numpy, batch)
    tensors = {
        name: torch.tensor(np.array(pick(observation, entry.path)))[None]
        for name, entry in entries.items()
    }
    return tensors if len(tensors) > 1 else next(iter(tensors.values()))


def assert_same(actual, expected):
    for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert np.asarray(one).dtype == np.asarray(other).dtype
        np.testing.assert_allclose(np.float64(one), np.float64(other), rtol=1e-5, atol=1e-6)
