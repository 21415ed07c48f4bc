"""Collection beside the simulator stepped alone, and with one Ray helper beside two.

Name the parts to run: envpool, mujoco, newton, helpers. Each needs its extra; helpers needs ray.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import launching
import numpy as np
import torch
import workloads
from peers import stock
from torchrl.envs import ExplorationType, set_exploration_type

from torchrl_ext import SyncDataCollector, make_env, rollout, train

ROUNDS = 100


def ours(name, num_envs, steps):
    env = make_env(name, num_envs, seed=0)
    sizes = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    torch.manual_seed(0)
    policy = workloads.continuous_policy(*sizes)
    return stock.collect(env, policy, steps, "cpu", cls=SyncDataCollector, fuse=True)


def rate(run):
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def in_turns(title, run, other):
    """Many short turns, and the median of their ratios: the machine's speed drifts."""
    rates = [(rate(run), rate(other)) for _ in range(8 + ROUNDS)][8:]
    low, median, high = statistics.quantiles(ours / theirs for ours, theirs in rates)
    print(f"{title}: {median:.2f}x (quartiles {low:.2f}, {high:.2f})", flush=True)


def compare(name, num_envs, steps, alone):
    in_turns(f"{name}, {num_envs} envs", ours(name, num_envs, steps), alone())


def envpool():
    import envpool

    def alone():
        pool = envpool.make("HalfCheetah-v5", "gymnasium", num_envs=16)
        pool.reset()
        actions = np.random.uniform(-1, 1, (64, 16, 6))
        return lambda: sum(len(pool.step(action)[1]) for action in actions)

    compare("envpool:HalfCheetah-v5", 16, 64, alone)


def mujoco():
    from mujoco.batch import Batch

    def alone(num_envs):
        """Under the actions that the same policy drew for an episode: contacts set the cost."""
        env = make_env("mujoco:HalfCheetah", num_envs, seed=0)
        torch.manual_seed(0)
        policy = workloads.continuous_policy(17, 6)
        with set_exploration_type(ExplorationType.RANDOM):  # As a collector does.
            actions = rollout(env, 1024, policy, break_when_any_done=False)["action"].detach()
        worlds, controls = Batch(env.model, num_envs, 1), actions.transpose(0, 1).double().numpy()
        written, turns = worlds.ctrl, cycle(np.split(controls, 16))

        def run():
            if worlds.time[0] > env.dt * env.max_episode_steps:
                worlds.reset()
            for control in next(turns):
                written[:] = control
                worlds.step(nstep=env.frame_skip)
            return 64 * num_envs

        return run

    for num_envs in (8, 64):
        compare("mujoco:HalfCheetah", num_envs, 64, partial(alone, num_envs))

    def training(name):
        return launching.iterations("ppo/halfcheetah", {"env.name": name, "device": "cpu"})

    for family in ["gym"] + ["envpool"] * bool(find_spec("envpool")):
        runs = training("mujoco:HalfCheetah"), training(f"{family}:HalfCheetah-v5")
        in_turns(f"ppo/halfcheetah on mujoco:, over {family}:", *runs)


def newton():
    import warp

    def alone(name, num_envs):
        """The graph under random forces, from states that a random policy has reached."""
        env = make_env(name, num_envs, seed=0)
        env.rollout(40, break_when_any_done=False)
        start = env.joint_q.clone(), env.joint_qd.clone()
        forces = [env.act(env.action_spec.rand()) or env.joint_f.clone() for _ in range(8)]

        def run():
            env.joint_q[:], env.joint_qd[:] = start
            for force in forces:
                env.joint_f[:] = force
                warp.capture_launch(env._graph)
            return len(forces) * num_envs

        return run

    for name, num_envs in (("newton:CartPole", 256), ("newton:CartPole", 1024), ("newton:Ant", 64)):
        compare(name, num_envs, 16, partial(alone, name, num_envs))


def helpers():
    from torchrl_ext.runs.tables import read_rows

    # The learner waits while its helpers step, so two cores serve it and two helpers.
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 3}'
    settings = {
        "env.num_envs": 64,
        "rollout_steps": 64,
        "total_frames": 4096 * 20,
        "algo.epochs": 1,
    }
    settings |= {"eval": {"episodes": 1, "max_steps": 1}, "fuse": True, "ray.learners": 1}
    rates = []
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            train("ppo/halfcheetah", {**settings, "ray.helpers": count, "run_dir": folder})
            rows = read_rows(Path(folder, "metrics.csv"))
        rates.append(4096 / statistics.median(float(row["collect_seconds"]) for row in rows))
        print(f"HalfCheetah, 64 envs, {count} helpers: {rates[-1]:,.0f} frames/s", flush=True)
    print(f"Two helpers give {rates[1] / rates[0]:.2f}x the rate of one.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or sys.exit(__doc__):
        {"envpool": envpool, "mujoco": mujoco, "newton": newton, "helpers": helpers}[part]()
