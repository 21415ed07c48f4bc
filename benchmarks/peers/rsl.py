"""RSL-RL."""

import io
from contextlib import redirect_stdout

from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict
from workloads.training_tasks import EPOCHS, MINIBATCHES, STEPS, TIME_LIMIT, Bare


class TaskEnv(VecEnv):
    def __init__(self, task, num_envs, device):
        self.bare = Bare(task, num_envs, device)
        self.num_envs, self.num_actions, self.device = num_envs, task.actions, device
        self.max_episode_length, self.cfg = TIME_LIMIT, {}

    def get_observations(self):
        return TensorDict(policy=self.bare.env.observe(), batch_size=[self.num_envs])

    def step(self, actions):
        observation, reward, done = self.bare.step(actions)
        flags = self.bare.flags(done)
        return (
            TensorDict(policy=observation, batch_size=[self.num_envs]),
            reward,
            flags,
            {"time_outs": flags},
        )


def ppo(task, num_envs, device, compile_mode=None):
    model = {"class_name": "MLPModel", "hidden_dims": task.hidden, "activation": "tanh"}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": EPOCHS,
            "num_mini_batches": MINIBATCHES,
            "schedule": "fixed",
            "rnd_cfg": None,
        },
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
        "torch_compile_mode": compile_mode,
    }
    with redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(TaskEnv(task, num_envs, device), config, device=device)

    def run():
        runner.learn(1)
        return num_envs * STEPS

    return run
