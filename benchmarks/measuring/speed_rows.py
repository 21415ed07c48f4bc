"""The rows of the speed table: for each workload, its contenders and the FLOPs of a frame."""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import gymnasium
import numpy as np
import workloads
from peers import stock
from torchrl.envs import Compose, DoubleToFloat, GymEnv, GymWrapper, RewardSum, StepCounter
from workloads import pixels, policies, training_tasks

from measuring import flops, train_loop
from torchrl_ext import SyncDataCollector, make_env
from torchrl_ext.devices import CPU

STEPS = 64
ours = partial(stock.collect, cls=SyncDataCollector, fuse=True)


class Row(NamedTuple):
    contenders: dict
    flops_per_frame: float


def peer(name, *args, **kwargs):
    """Imported late, so that a missing library costs only its own column."""
    module, function = name.split(".")
    return lambda: getattr(import_module(f"peers.{module}"), function)(*args, **kwargs)


def collection(make, policy, widths, num_envs, device):
    def contender(collect):
        return lambda: collect(make(num_envs, device), policy(), STEPS, device)

    contenders = {
        "ours": contender(ours),
        "TorchRL": contender(stock.collect),
        "TorchRL compiled": contender(stock.collect_compiled),
    }
    return Row(contenders, flops.forward(flops.mlp(*widths)))


def cartpole(num_envs, device):
    row = collection(
        workloads.cartpole, workloads.discrete_policy, (4, 64, 64, 2), num_envs, device
    )
    row.contenders["JAX"] = peer("jax_scan.collect_cartpole", num_envs, STEPS)
    return row


def gym(name, observations, actions, num_envs, device):
    def vector():
        made = [partial(gymnasium.make, name)] * num_envs
        return gymnasium.vector.SyncVectorEnv(made, autoreset_mode="SameStep")

    def wrapped():
        return GymWrapper(vector()) if num_envs > 1 else GymEnv(name)

    def contender(collect, make):
        def set_up():
            env = make().append_transform(Compose(DoubleToFloat(), StepCounter(), RewardSum()))
            return collect(env, workloads.continuous_policy(observations, actions), steps, device)

        return set_up

    def alone():
        env = vector()
        env.reset(seed=0)
        drawn = np.stack([env.action_space.sample() for _ in range(steps)])
        return lambda: sum(len(env.step(action)[1]) for action in drawn)

    steps = STEPS if num_envs > 1 else 4 * STEPS
    contenders = {
        "ours": contender(ours, wrapped),
        "ours, make_env": contender(ours, partial(make_env, name, num_envs)),
        "TorchRL": contender(stock.collect, wrapped),
        "SB3": peer("sb3.collect", name, num_envs, steps, device),
    }
    if num_envs > 1:
        contenders["simulator alone"] = alone
    return Row(contenders, flops.forward(flops.mlp(observations, 64, 64, 2 * actions)))


def trainers(preset, settings, device, bfloat16=False):
    """Our contenders in a training row."""
    settings = {**settings, "device": device, "fuse": True}
    precisions = {"ours": "float32"}
    if bfloat16 and not (device == "cpu" and CPU.emulates_bfloat16()):
        precisions["ours, bfloat16"] = "bfloat16"
    return {
        name: partial(train_loop.iterations, preset, {**settings, "precision": precision})
        for name, precision in precisions.items()
    }


def ppo(task, num_envs, device, bfloat16=False):
    contenders = {
        **trainers("ppo", train_loop.task_settings(task, num_envs), device, bfloat16),
        "TorchRL": partial(stock.ppo, task, num_envs, device),
        "TorchRL compiled": partial(stock.ppo, task, num_envs, device, compiled=True),
        "SB3": peer("sb3.ppo", task, num_envs, device),
        "RSL-RL": peer("rsl.ppo", task, num_envs, device),
        "RSL-RL compiled": peer("rsl.ppo", task, num_envs, device, "default"),
    }
    if task is training_tasks.PENDULUM:
        contenders["JAX"] = peer("jax_scan.ppo_pendulum", num_envs)
    actor = flops.mlp(task.observations, *task.hidden, task.actions)
    critic = flops.mlp(task.observations, *task.hidden, 1)
    return Row(contenders, flops.ppo(actor, critic))


def ppo_from_pixels(device):
    settings = {
        "env.name": "gym:Catch-v0",
        "env.num_envs": pixels.ENVS,
        "rollout_steps": pixels.STEPS,
        "algo.epochs": training_tasks.EPOCHS,
        "algo.minibatches": training_tasks.MINIBATCHES,
    }
    contenders = trainers("ppo/atari", settings, device)
    contenders["SB3"] = peer("sb3.ppo_from_pixels", device)
    network = flops.nature_cnn(pixels.FRAMES, pixels.SIDE, pixels.ACTIONS + 1)
    return Row(contenders, flops.ppo(network))


def off_policy(task, width, device, bfloat16=False):
    settings = {
        "env.name": task.env,
        "env.num_envs": training_tasks.OFF_POLICY_ENVS,
        "rollout_steps": training_tasks.OFF_POLICY_STEPS,
        "algo.batch_size": training_tasks.BATCH_SIZE,
        "algo.buffer_frames": training_tasks.BUFFER_FRAMES,
        "algo.updates_per_frame": task.updates_per_frame,
        "algo.random_frames": 0,
        "model.hidden": [width] * 2,
    }
    contenders = {
        **trainers(task.algorithm, settings, device, bfloat16),
        "TorchRL": peer("stock_off_policy.learn", task, width, device),
        "TorchRL compiled": peer("stock_off_policy.learn", task, width, device, compiled=True),
        "SB3": peer("sb3.learn", task, width, device),
    }
    if task is training_tasks.SAC:
        contenders["SBX"] = peer("sbx.sac", task, width, device)
        if device == "cpu":
            contenders["RLtools"] = peer("rl_tools.sac", task, width)
    return Row(contenders, flops.off_policy(task, width))


ROWS = {
    "Collect cartpole, 16 envs": partial(cartpole, 16),
    "Collect cartpole, 256 envs": partial(cartpole, 256),
    "Collect cartpole, 4096 envs": partial(cartpole, 4096),
    "Collect Gymnasium Pendulum, 1 env": partial(gym, "Pendulum-v1", 3, 1, 1),
    "Collect Gymnasium Pendulum, 16 envs": partial(gym, "Pendulum-v1", 3, 1, 16),
    "Collect Gymnasium HalfCheetah, 16 envs": partial(gym, "HalfCheetah-v5", 17, 6, 16),
    "Collect wide, 256 envs": partial(
        collection, workloads.wide, workloads.wide_policy, (48, *policies.WIDE_HIDDEN, 24), 256
    ),
    "PPO pendulum, 64 envs": partial(ppo, training_tasks.PENDULUM, 64),
    "PPO pendulum, 1024 envs": partial(ppo, training_tasks.PENDULUM, 1024),
    "PPO wide, 256 envs": partial(ppo, training_tasks.WIDE, 256, bfloat16=True),
    "PPO from pixels, 8 envs": ppo_from_pixels,
    "SAC Pendulum, 64x64": partial(off_policy, training_tasks.SAC, 64),
    "SAC Pendulum, 256x256": partial(off_policy, training_tasks.SAC, 256, bfloat16=True),
    "DQN CartPole, 64x64": partial(off_policy, training_tasks.DQN, 64),
    "DQN CartPole, 256x256": partial(off_policy, training_tasks.DQN, 256),
}
