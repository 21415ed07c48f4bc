"""SAC with hindsight on FetchReach, against Stable-Baselines3's, with the preset's settings.

    python benchmarks/hindsight.py --seeds 3

It needs gymnasium-robotics and stable-baselines3. The task is solved once the deterministic policy
ends each of 20 episodes at its goal. Time is that of the CPU, with set-up and without evaluation.
"""

import argparse
import os
import statistics

import gymnasium
import numpy as np
import torch
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict

from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import CPU
from torchrl_ext.distributed import Ranks
from torchrl_ext.modules.agent import Policy
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

NAME = "gymnasium_robotics:FetchReach-v4"
EPISODES = 20
EVERY_FRAMES = 250


def ours(config):
    """What trains for `EVERY_FRAMES` more, and what acts on a batch of observations."""
    learner = Learner(config, Ranks(CPU))
    policy = Policy(learner.algorithm.agent, 1, deterministic=True)

    def learn():
        for _ in range(EVERY_FRAMES // learner.batch_frames):
            learner.iterate(StopRequest())

    return learn, lambda seen: policy(TensorDict(seen, [1]).float())["action"].detach().numpy()


def sb3(config):
    algo = config.algo
    env = make_vec_env(lambda: gymnasium.make(NAME), config.env.num_envs, config.seed)
    env = VecNormalize(env, norm_reward=False)
    model = SAC(
        "MultiInputPolicy",
        env,
        learning_rate=algo.lr,
        buffer_size=algo.buffer_frames,
        learning_starts=algo.random_frames - 1,  # So both begin after the same batch.
        batch_size=algo.batch_size,
        tau=algo.tau,
        gamma=algo.gamma,
        train_freq=config.rollout_steps,
        gradient_steps=-1,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": algo.hindsight_goals},
        policy_kwargs={"net_arch": config.model.hidden},
        seed=config.seed,
        device="cpu",
    )
    return (
        lambda: model.learn(EVERY_FRAMES, reset_num_timesteps=False),
        lambda seen: model.predict(env.normalize_obs(seen), deterministic=True)[0],
    )


def solves(act, env):
    for episode in range(EPISODES):
        seen, truncated = env.reset(seed=1000 + episode)[0], False
        while not truncated:
            action = act({name: np.array([value]) for name, value in seen.items()})[0]
            seen, _, _, truncated, info = env.step(action)
        if not info["is_success"]:
            return False
    return True


def cpu_seconds():
    """With those of a compiler."""
    return sum(os.times()[:4])


def measure(contender, seed, env):
    """The frames and the seconds until it is solved."""
    config = load_config("sac/fetch_reach", [("seed", seed), ("device", "cpu")])
    start = cpu_seconds()
    learn, act = contender(config)
    for frames in range(EVERY_FRAMES, config.total_frames + 1, EVERY_FRAMES):
        learn()
        paused = cpu_seconds()
        if solves(act, env):
            return frames, paused - start
        start += cpu_seconds() - paused
    return float("inf"), float("inf")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    env, results = gymnasium.make(NAME), {ours: [], sb3: []}
    for seed in range(seeds):
        for contender, found in results.items():
            found.append(measure(contender, seed, env))
            print(f"{contender.__name__}, seed {seed}: %s frames, %.1f s" % found[-1], flush=True)
    for contender, found in results.items():
        frames, seconds = map(statistics.median, zip(*found, strict=True))
        print(f"{contender.__name__}, median: {frames} frames, {seconds:.1f} s")
