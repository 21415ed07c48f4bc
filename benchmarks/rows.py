"""The rows of the speed table.

A row maps each contender to a function that sets it up. That returns `run()`, which does some
work and returns the frames in it, or else the frames per second, if it measured them itself.
"""

from functools import partial
from importlib import import_module

import gymnasium
import launching
import numpy as np
import tasks
import wide
import workloads
from peers import stock
from torchrl.envs import Compose, DoubleToFloat, GymEnv, GymWrapper, RewardSum, StepCounter

from torchrl_ext import SyncDataCollector, make_env

STEPS = 64
ours = partial(stock.collect, cls=SyncDataCollector, fuse=True)


def peer(name, *args, **kwargs):
    """Imported late, so that a missing library costs only its own column."""
    module, function = name.split(".")
    return lambda: getattr(import_module(f"peers.{module}"), function)(*args, **kwargs)


def collection(make, policy, num_envs, device):
    def contender(collect):
        return lambda: collect(make(num_envs, device), policy(), STEPS, device)

    return {
        "ours": contender(ours),
        "TorchRL": contender(stock.collect),
        "TorchRL compiled": contender(stock.collect_compiled),
    }


def cartpole(num_envs, device):
    row = collection(workloads.cartpole, workloads.discrete_policy, num_envs, device)
    return {**row, "JAX": peer("scan.collect_cartpole", num_envs, STEPS)}


def gym(name, num_envs, device):
    def vector():
        made = [partial(gymnasium.make, name)] * num_envs
        return gymnasium.vector.SyncVectorEnv(made, autoreset_mode="SameStep")

    def wrapped():
        return GymWrapper(vector()) if num_envs > 1 else GymEnv(name)

    def contender(collect, make):
        def set_up():
            env = make().append_transform(Compose(DoubleToFloat(), StepCounter(), RewardSum()))
            sizes = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
            return collect(env, workloads.continuous_policy(*sizes), steps, device)

        return set_up

    def alone():
        env = vector()
        env.reset(seed=0)
        actions = np.stack([env.action_space.sample() for _ in range(steps)])
        return lambda: sum(len(env.step(action)[1]) for action in actions)

    steps = STEPS if num_envs > 1 else 4 * STEPS
    return {
        "ours": contender(ours, wrapped),
        "ours, make_env": contender(ours, partial(make_env, name, num_envs)),
        "TorchRL": contender(stock.collect, wrapped),
        "SB3": peer("sb3.collect", name, num_envs, steps, device),
        **({"simulator alone": alone} if num_envs > 1 else {}),
    }


def ppo(task, num_envs, iterations, device):
    settings = launching.task_settings(task, num_envs)
    settings |= {
        "total_frames": iterations * num_envs * tasks.STEPS,
        "device": device,
        "fuse": True,
    }
    row = {
        "ours": lambda: launching.train("ppo", settings)["frames_per_second"],
        "TorchRL": partial(stock.ppo, task, num_envs, device),
        "SB3": peer("sb3.ppo", task, num_envs, device),
        "RSL-RL": peer("rsl.ppo", task, num_envs, device),
        "RSL-RL compiled": peer("rsl.ppo", task, num_envs, device, "default"),
    }
    return {**row, "JAX": peer("scan.ppo_pendulum", num_envs)} if task is tasks.PENDULUM else row


def off_policy(task, width, iterations, device):
    settings = {
        "env.name": task.env,
        "env.num_envs": tasks.OFF_POLICY_ENVS,
        "rollout_steps": tasks.OFF_POLICY_STEPS,
        "total_frames": iterations * tasks.OFF_POLICY_ENVS * tasks.OFF_POLICY_STEPS,
        "algo.batch_size": tasks.BATCH_SIZE,
        "algo.updates_per_frame": task.updates_per_frame,
        "algo.random_frames": 512,
        "model.hidden": [width] * 2,
        "device": device,
        "fuse": True,
    }
    return {
        "ours": lambda: launching.train(task.algorithm, settings)["frames_per_second"],
        "TorchRL": peer("stock_off_policy.learn", task, width, device),
        "SB3": peer("sb3.learn", task, width, device),
    }


ROWS = {
    "Collect cartpole, 16 envs": partial(cartpole, 16),
    "Collect cartpole, 256 envs": partial(cartpole, 256),
    "Collect cartpole, 4096 envs": partial(cartpole, 4096),
    "Collect Gymnasium Pendulum, 1 env": partial(gym, "Pendulum-v1", 1),
    "Collect Gymnasium Pendulum, 16 envs": partial(gym, "Pendulum-v1", 16),
    "Collect Gymnasium HalfCheetah, 16 envs": partial(gym, "HalfCheetah-v5", 16),
    "Collect wide, 256 envs": partial(collection, wide.wide, wide.policy, 256),
    "PPO pendulum, 64 envs": partial(ppo, tasks.PENDULUM, 64, 400),
    "PPO pendulum, 1024 envs": partial(ppo, tasks.PENDULUM, 1024, 30),
    "PPO wide, 256 envs": partial(ppo, tasks.WIDE, 256, 6),
    "SAC Pendulum, 64x64": partial(off_policy, tasks.SAC, 64, 100),
    "SAC Pendulum, 256x256": partial(off_policy, tasks.SAC, 256, 20),
    "DQN CartPole, 64x64": partial(off_policy, tasks.DQN, 64, 400),
    "DQN CartPole, 256x256": partial(off_policy, tasks.DQN, 256, 80),
}
