"""The keys of a run. Those of `algo` depend on the algorithm, and are in modules of their own."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torchrl_ext.config.cloning import CloningConfig
from torchrl_ext.config.distill import DistillConfig
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import CrossQConfig, DQNConfig, SACConfig, TD3Config
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.config.schema import derived, key
from torchrl_ext.errors import UsageError

VERSION = 3  # Of the files in a run directory.

# The `algo` section for each value of `algo.name`.
ALGORITHM_CONFIGS: dict[str, Any] = {
    "ppo": PPOConfig,
    "sac": SACConfig,
    "crossq": CrossQConfig,
    "td3": TD3Config,
    "dqn": DQNConfig,
    "distill": DistillConfig,
    "bc": CloningConfig,
}


@dataclass(kw_only=True)
class EnvConfig:
    name: str = key("gym:CartPole-v1", "KIND:ID, such as envpool:Pong-v5, or py:FILE:NAME")
    kwargs: dict[str, Any] = key({}, "Arguments for the simulator or the factory")
    num_envs: int = key(16, "Envs on each rank", low=1)
    num_workers: int = key(
        0, "Processes on each rank that step gym, envpool or pettingzoo envs", low=0
    )
    info_keys: list[str] | dict[str, list[int]] = key(
        [], "Entries of the simulator's info to log, or their shapes by name", low=1
    )
    leave_out: list[str] = key([], "Entries of the observation to drop, such as text")
    compile: bool = key(
        False, "Compile a plain Gymnasium env, so that it fuses and runs on the device"
    )
    random_first_lengths: bool = key(False, "First episodes start part-way to their time limit")
    groups: dict[str, list[str | int]] = key(
        {}, "The agents that share each policy, by group; empty groups them by name and spaces"
    )
    agent_id: bool = key(False, "Each of several agents observes which one of its group it is")
    global_state: bool | Literal["state", "observations"] = key(
        False,
        "The critic of several agents also sees the env's state or all observations, as in MAPPO; "
        "true is the state, if the env has one",
    )
    self_play: bool = key(False, "In a game of two, also play against earlier policies")
    self_play_pool: int = key(
        20, "The most earlier policies that self-play keeps", low=2, high=1000
    )


@dataclass(kw_only=True)
class CheckpointConfig:
    every_frames: int | None = key(
        None,
        "Frames between checkpoints; 0 saves only at the end; null is 250,000, or 50 iterations "
        "if that is more",
        low=0,
    )
    keep: int = key(3, "How many checkpoints to keep", low=2)

    def interval(self, batch_frames: int) -> int:
        """A GPU gets through 250,000 frames in little more time than it takes to save a run."""
        return max(250_000, 50 * batch_frames) if self.every_frames is None else self.every_frames


@dataclass(kw_only=True)
class EvalConfig:
    episodes: int = key(20, "Episodes of the deterministic policy", low=1, high=10_000)
    max_steps: int = key(10_000, "Cuts off an episode that has not ended by then", low=1)
    every_frames: int = key(0, "Frames between evaluations; 0 evaluates only at the end", low=0)
    stop_return: float | None = key(None, "Ends the run once an evaluation reaches this return")
    video: bool = key(False, "Film an episode at each evaluation, into videos/")
    opponent: str | None = key(
        None, "With env.self_play, the run or checkpoint to play against; null plays at random"
    )


@dataclass(kw_only=True)
class DistributedConfig:
    timeout: float = key(300.0, "Seconds that a rank waits for the others", above=0, high=1e6)
    share_cards: bool = key(False, "Let several ranks use one GPU; they then talk through gloo")
    check_every: int = key(10, "Iterations between checks that all ranks' weights agree", low=1)


@dataclass(kw_only=True)
class RayResources:
    cpu: float = key(1.0, "CPUs of each learner, apart from its helpers'", low=0.01, high=10_000)
    gpu: float | None = key(
        None, "Each learner's share of a GPU; null follows device", low=0, high=1
    )
    npu: float | None = key(
        None, "Each learner's share of an NPU; null follows device", low=0, high=1
    )


@dataclass(kw_only=True)
class RayConfig:
    learners: int = key(0, "Ranks to start on Ray; 0 does without it", low=0, high=10_000)
    helpers: int = key(0, "Actors, of one CPU each, that step a learner's envs", low=0, high=1000)
    address: str | None = key(None, "The cluster to join; null starts one on this machine")
    timeout: float | None = key(30.0, "Seconds to wait for room; null waits on", above=0, high=1e6)
    max_restarts: int = key(3, "How often to resume after a learner, helper or node dies", low=0)
    resources: RayResources = field(default_factory=RayResources)


class Workload(NamedTuple):
    """The sections of a config that decide how much a rank computes and stores."""

    env: EnvConfig
    algo: Any
    model: ModelConfig
    rollout_steps: int


@dataclass(kw_only=True)
class Config:
    env: EnvConfig = field(default_factory=EnvConfig)
    rollout_steps: int = key(128, "Steps of each env per iteration", low=1)
    total_frames: int = key(1_000_000, "Over all ranks, rounded up to whole iterations", low=1)
    device: str = key("auto", "auto, cpu, cuda[:i], mps, npu[:i] or xpu[:i]")
    precision: Literal["float32", "tf32", "bfloat16"] = key(
        "float32", "tf32 speeds up a GPU's matrix multiplications; bfloat16 autocasts the networks"
    )
    seed: int = key(0, "Every rank and env derives its own seed from it", low=0)
    fuse: bool | Literal["auto", "exact"] = key(
        "auto", "Trace and compile: true, false, auto (if it pays) or exact (never compile)"
    )
    run_dir: str | None = key(None, "Where to write or resume; null makes a folder in runs/")
    init_from: str | None = key(None, "A run or a checkpoint whose weights this run starts from")
    settings_from: Literal["rsl_rl"] | None = key(
        None, "rsl_rl takes what you do not set from an isaaclab: or mjlab: task's own config"
    )
    logger: Literal["tensorboard", "wandb"] | None = key(None, "Logs there too, besides the CSV")
    version: int = key(VERSION, "The format of this file", low=VERSION, high=VERSION)
    algo: Any
    model: ModelConfig = field(default_factory=ModelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    callbacks: tuple[Any, ...] = derived(())
    source: Path | None = derived(None)  # The file that it was read from.
    overridden: frozenset[str] = derived(frozenset())  # The keys given beside that.
    given: frozenset[str] = derived(frozenset())  # Those in either, and a preset's `env.name`.
    chosen: frozenset[str] = derived(frozenset())  # Those, less any of a file that a run wrote.
    trust: bool = derived(False)  # Whether runs from elsewhere may import the code that they name.
    full_names: tuple[str, ...] = derived(())  # Its script's functions, with their constants.
    untrusted: frozenset[str] = derived(frozenset())  # Keys whose code only a stranger names.

    @property
    def workload(self) -> Workload:
        return Workload(self.env, self.algo, self.model, self.rollout_steps)

    def check(self) -> None:
        """Refuse keys that do not go together."""
        self.model.check()
        if self.env.compile and self.env.num_workers:
            raise UsageError("A compiled env needs no workers. Set env.num_workers=0.")
        self.algo.check(self.env.num_envs, self.rollout_steps, self.model)
        if self.env.self_play and self.env.num_envs < 4:
            raise UsageError(
                "env.self_play gives each side of the game envs of its own against earlier "
                "policies. Raise env.num_envs to at least 4."
            )
        if self.env.global_state and self.algo.name == "dqn":
            raise UsageError("dqn has no critic to see env.global_state. Leave that out.")
        if not self.eval.every_frames and (self.eval.video or self.eval.stop_return is not None):
            raise UsageError(
                "eval.stop_return and eval.video need eval.every_frames. Set that too."
            )


# These belong to a launch and its machine, so a run that is resumed does not take them over.
OF_THE_LAUNCH = ("device", "run_dir", "env.num_workers", "distributed.", "ray.")
# These may differ when a run is resumed, because they leave what it learns as it is.
FREE_ON_RESUME = (
    *OF_THE_LAUNCH,
    "total_frames",
    "precision",
    "fuse",
    "env.compile",
    "logger",
    "checkpoint.",
    "eval.",
    "algo.buffer_on_host",
)
