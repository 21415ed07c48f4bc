"""The work that the benchmarks time, which the tests use as well.

It is written the way a TorchRL user writes it: plain `EnvBase` subclasses, stock transforms and
stock policy modules, with nothing from `torchrl_ext`. The collector has to be fast on it as it
stands.
"""

from workloads.policies import continuous_policy, discrete_policy, wide_policy
from workloads.torch_envs import Pendulum, cartpole, pendulum, wide, with_episode_stats

__all__ = [
    "Pendulum",
    "cartpole",
    "continuous_policy",
    "discrete_policy",
    "pendulum",
    "wide",
    "wide_policy",
    "with_episode_stats",
]
