"""PPO beside RSL-RL on an mjlab task, with the task's own RSL-RL config. It needs the mjlab extra.

The time is that of training, less what the simulator's `step` and `reset` take. The return
is the mean over the training episodes that end in the last fifth of the iterations.
"""

import argparse
import io
import statistics
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.metadata import version

import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

from torchrl_ext import train


class Meter:
    """Watches every mjlab env of the process, so both sides are measured by the same code."""

    def __init__(self):
        self.begin(0)
        step, reset = ManagerBasedRlEnv.step, ManagerBasedRlEnv.reset
        ManagerBasedRlEnv.step = lambda env, action: self.step(step, env, action)
        ManagerBasedRlEnv.reset = lambda env, **options: self.timed(reset, env, **options)

    def begin(self, steps):
        self.left = self.steps = steps
        self.outside = 0.0  # Seconds between the simulator's calls.
        self.so_far = 0.0  # The return of each env's episode.
        self.returns = []
        self.last = None  # When the simulator last returned, during training.

    def timed(self, function, *arguments, **options):
        if self.last is not None:
            self.outside += time.perf_counter() - self.last
        self.last = None
        result = function(*arguments, **options)
        self.last = time.perf_counter() if 0 < self.left < self.steps else None
        return result

    def step(self, function, env, action):
        def counted():
            result = function(env, action)
            _, reward, terminated, truncated, _ = result
            if self.left and action.any():  # Building the adapter takes one idle step.
                self.left -= 1
                self.so_far = self.so_far + reward
                done = terminated | truncated
                ended = self.so_far[done].tolist()
                if self.left < self.steps / 5:
                    self.returns += ended
                self.so_far = self.so_far * ~done
            return result

        return self.timed(counted)


def ours(task, num_envs, frames, seed):
    settings = {"env.name": f"mjlab:{task}", "settings_from": "rsl_rl", "env.num_envs": num_envs}
    settings |= {"total_frames": frames, "seed": seed, "eval": {"episodes": 1, "max_steps": 1}}
    with tempfile.TemporaryDirectory() as folder:
        train("ppo/locomotion", {**settings, "device": "cpu", "run_dir": folder})


def rsl_rl(task, num_envs, frames, seed):
    config, agent = load_env_cfg(task), load_rl_cfg(task)
    config.scene.num_envs, config.seed, agent.seed = num_envs, seed, seed
    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(config, "cpu"), agent.clip_actions)
    runner = MjlabOnPolicyRunner(env, asdict(agent), None, "cpu")
    runner.learn(frames // num_envs // agent.num_steps_per_env, init_at_random_ep_len=True)
    env.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Mjlab-Cartpole-Swingup")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    meter = Meter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    steps = options.iterations * load_rl_cfg(options.task).num_steps_per_env
    print(f"RSL-RL {version('rsl-rl-lib')}, {steps * options.envs:,} frames")
    for seed in range(options.seeds):
        for trainer in (ours, rsl_rl):
            meter.begin(steps)
            with redirect_stdout(io.StringIO()):
                trainer(options.task, options.envs, steps * options.envs, seed)
            mean = statistics.mean(meter.returns)
            print(
                f"{trainer.__name__}, seed {seed}: return {mean:.1f}, {meter.outside:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
