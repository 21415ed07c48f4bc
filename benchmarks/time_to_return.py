"""The seconds until PPO's training return reaches a mark, beside Stable-Baselines3.

Both have the preset's settings and one thread. The clock starts once the packages are imported, and
counts any compiling. The return is the mean of the last 20 episodes.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from torchrl_ext import train
from torchrl_ext.config.loading import load_config

MARKS = {"ppo/cartpole": 450, "ppo/pendulum": -250, "ppo/halfcheetah": 2000}
ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU, "elu": torch.nn.ELU}


class Clock:
    def __init__(self, mark):
        self.mark = mark
        self.returns = deque(maxlen=20)
        self.start = time.perf_counter()
        self.seconds = self.frames = float("inf")

    def reached(self, returns, frames):
        self.returns.extend(returns)
        if len(self.returns) == 20 and statistics.mean(self.returns) >= self.mark:
            self.seconds, self.frames = time.perf_counter() - self.start, frames
        return self.frames == frames


def ours(preset, seed, clock):
    def watch(iteration):
        row = iteration.metrics
        if clock.reached([row["episode_return"]] * row["episodes"], row["frames"]):
            iteration.stop()

    env = {"env.name": "mujoco:HalfCheetah"} if "cheetah" in preset else {}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        settings = {"seed": seed, "device": "cpu", "eval.episodes": 1, "run_dir": folder}
        train(preset, {**env, **settings}, callbacks=[watch])


def stable_baselines3(preset, seed, clock):
    config = load_config(preset)
    algo, model, count = config.algo, config.model, config.env.num_envs
    envs = make_vec_env(config.env.name.removeprefix("gym:"), count, seed)
    network = {"net_arch": model.hidden, "activation_fn": ACTIVATIONS[model.activation]}

    def watch(names, _):
        ended = [info["episode"]["r"] for info in names["infos"] if "episode" in info]
        return not (ended and clock.reached(ended, names["self"].num_timesteps))

    PPO(
        "MlpPolicy",
        VecNormalize(envs, norm_obs=model.normalize_observations, gamma=algo.gamma),
        learning_rate=lambda left: algo.lr * left,
        n_steps=config.rollout_steps,
        batch_size=count * config.rollout_steps // algo.minibatches,
        n_epochs=algo.epochs,
        gamma=algo.gamma,
        gae_lambda=algo.gae_lambda,
        ent_coef=algo.entropy_coef,
        policy_kwargs={**network, "log_std_init": model.log_std_init},
        seed=seed,
        device="cpu",
    ).learn(config.total_frames, watch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    for preset, mark in MARKS.items():
        for trainer in (ours, stable_baselines3):
            clocks = []
            for seed in seeds:
                clocks.append(Clock(mark))
                trainer(preset, seed, clocks[-1])
            results = ", ".join(f"{each.seconds:.1f} s at {each.frames:,}" for each in clocks)
            print(f"{preset} to {mark}, {trainer.__name__}: {results}", flush=True)


if __name__ == "__main__":
    main()
