"""Collection beside the simulator stepped alone, and with one Ray helper beside two.

Each part needs the extra of its name, but helpers needs ray.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import workloads
from measuring import train_loop
from measuring.rounds import interleave_calls
from peers import stock
from torchrl.envs import ExplorationType, set_exploration_type

from torchrl_ext import SyncDataCollector, make_env, rollout, train

WARM_UPS = 8
ROUNDS = 100


def ours(name, num_envs, steps):
    env = make_env(name, num_envs, seed=0)
    sizes = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    torch.manual_seed(0)
    policy = workloads.continuous_policy(*sizes)
    return stock.collect(env, policy, steps, "cpu", cls=SyncDataCollector, fuse=True)


def print_ratio(title, run, other):
    """The median ratio of two rates, over many short interleaved rounds."""
    rates = interleave_calls({"run": run, "other": other}, WARM_UPS, ROUNDS)
    ratios = [above / below for above, below in zip(rates["run"], rates["other"], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    print(f"{title}: {median:.2f}x (quartiles {low:.2f}, {high:.2f})", flush=True)


def compare(name, num_envs, steps, alone):
    print_ratio(f"{name}, {num_envs} envs", ours(name, num_envs, steps), alone())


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
        written = worlds.ctrl
        chunks = cycle(np.split(controls, 16))

        def run():
            if worlds.time[0] > env.dt * env.max_episode_steps:
                worlds.reset()
            for control in next(chunks):
                written[:] = control
                worlds.step(nstep=env.frame_skip)
            return 64 * num_envs

        return run

    for num_envs in (8, 64):
        compare("mujoco:HalfCheetah", num_envs, 64, partial(alone, num_envs))

    def training(name):
        return train_loop.iterations("ppo/halfcheetah", {"env.name": name, "device": "cpu"})

    families = ["gym"]
    if find_spec("envpool"):
        families.append("envpool")
    for family in families:
        runs = training("mujoco:HalfCheetah"), training(f"{family}:HalfCheetah-v5")
        print_ratio(f"ppo/halfcheetah on mujoco:, over {family}:", *runs)


def newton():
    import warp

    def alone(name, num_envs):
        """The graph under random forces, from states that a random policy has reached."""
        env = make_env(name, num_envs, seed=0)
        env.rollout(40, break_when_any_done=False)
        start = env.joint_q.clone(), env.joint_qd.clone()
        forces = []
        for _ in range(8):
            env.act(env.action_spec.rand())
            forces.append(env.joint_f.clone())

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
        "eval": {"episodes": 1, "max_steps": 1},
        "fuse": True,
        "ray.learners": 1,
    }
    rates = []
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            train("ppo/halfcheetah", {**settings, "ray.helpers": count, "run_dir": folder})
            rows = read_rows(Path(folder, "metrics.csv"))
        rates.append(4096 / statistics.median(float(row["collect_seconds"]) for row in rows))
        print(f"HalfCheetah, 64 envs, {count} helpers: {rates[-1]:,.0f} frames/s", flush=True)
    print(f"Two helpers give {rates[1] / rates[0]:.2f}x the rate of one.")


PARTS = {"envpool": envpool, "mujoco": mujoco, "newton": newton, "helpers": helpers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
