"""Stable-Baselines3."""

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv
from workloads import pixels
from workloads.training_tasks import (
    BATCH_SIZE,
    BUFFER_FRAMES,
    EPOCHS,
    MINIBATCHES,
    OFF_POLICY_ENVS,
    OFF_POLICY_STEPS,
    STEPS,
    Bare,
)


def collect(name, num_envs, steps, device):
    model = PPO("MlpPolicy", make_vec_env(name, num_envs), n_steps=steps, device=device)
    _, callback = model._setup_learn(1 << 60)

    def run():
        model.collect_rollouts(model.env, callback, model.rollout_buffer, steps)
        return steps * num_envs

    return run


class TaskEnv(VecEnv):
    def __init__(self, task, num_envs):
        self.bare = Bare(task, num_envs, "cpu")
        observations = spaces.Box(-np.inf, np.inf, (task.observations,))
        super().__init__(num_envs, observations, spaces.Box(-1, 1, (task.actions,)))

    def reset(self):
        return self.bare.env.observe().numpy()

    def step_async(self, actions):
        self.actions = torch.from_numpy(actions)

    def step_wait(self):
        observation, reward, done = self.bare.step(self.actions)
        return (
            observation.numpy(),
            reward.numpy(),
            np.full(self.num_envs, done),
            [{}] * self.num_envs,
        )

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = lambda *args, **kwargs: None


def ppo(task, num_envs, device):
    frames = num_envs * STEPS
    model = PPO(
        "MlpPolicy",
        TaskEnv(task, num_envs),
        n_steps=STEPS,
        n_epochs=EPOCHS,
        batch_size=frames // MINIBATCHES,
        policy_kwargs={"net_arch": {"pi": task.hidden, "vf": task.hidden}},
        device=device,
    )
    return iterations(model)


def ppo_from_pixels(device):
    """Its `CnnPolicy` is the network of `ppo/atari`, and these are that preset's settings."""
    model = PPO(
        "CnnPolicy",
        make_vec_env("Catch-v0", pixels.ENVS),
        learning_rate=2.5e-4,
        n_steps=pixels.STEPS,
        n_epochs=EPOCHS,
        batch_size=pixels.ENVS * pixels.STEPS // MINIBATCHES,
        clip_range=0.1,
        ent_coef=0.01,
        device=device,
    )
    return iterations(model)


def iterations(model):
    _, callback = model._setup_learn(1 << 60)

    def run():
        model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
        model.train()
        return model.n_envs * model.n_steps

    return run


def learn(task, width, device, cls=None):
    frames = OFF_POLICY_ENVS * OFF_POLICY_STEPS
    if cls is None:
        cls = {"sac": SAC, "dqn": DQN}[task.algorithm]
    model = cls(
        "MlpPolicy",
        make_vec_env(task.env, OFF_POLICY_ENVS),
        buffer_size=BUFFER_FRAMES,
        learning_starts=0,
        batch_size=BATCH_SIZE,
        train_freq=OFF_POLICY_STEPS,
        policy_kwargs={"net_arch": [width] * 2},
        device=device,
    )
    _, callback = model._setup_learn(1 << 60)
    model.exploration_schedule = lambda _: 0.1

    def run():
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer)
        model.train(round(frames * task.updates_per_frame), BATCH_SIZE)
        return frames

    return run
