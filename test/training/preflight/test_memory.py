"""A run that fits in memory can be saved and resumed, and one that does not is refused at once."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support.launch import finish, start
from support.runs import Toy, box, run, toy
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from torchrl_ext import RunError, UsageError
from torchrl_ext.devices import memory

MEASURE = """
import json, re, pathlib
from support.runs import box, run, toy
import numpy as np

def bytes_of(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def note(iteration):
    if iteration.frames >= 9984:
        noted[iteration.frames] = bytes_of("VmRSS"), bytes_of("VmHWM")

noted, seen = {}, np.zeros(2500, np.float32)
env = toy(obs=box(2500), see=lambda env: seen)
settings = {"env.num_envs": 32, "rollout_steps": 4, "algo.buffer_frames": 10240, "run_dir": "run"}
settings |= {"algo.random_frames": 1e9, "checkpoint.every_frames": 9984}
run(env, {**settings, "total_frames": 128, "run_dir": "warm"}, "sac")
for total in (10240, 10368):
    run(env, {**settings, "total_frames": total}, "sac", callbacks=[note])
pathlib.Path("noted.json").write_text(json.dumps(noted))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of a process")
def test_saving_and_loading_take_a_small_part_of_the_buffer(tmp_path):
    finish(start(tmp_path, "-c", MEASURE))
    noted, buffer = json.loads(Path("noted.json").read_text()), 10240 * 20_000
    full = noted["9984"][0] + 256 * 20_000
    for after in ("10240", "10368"):  # A save, and then another save and a load.
        assert noted[after][1] - full < buffer / 4


def test_too_little_memory_is_not_called_damage(monkeypatch):
    def load(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate")

    run(Toy, {"run_dir": "run"})
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(RunError, match="too little memory to read"):
        run(Toy, {"run_dir": "run"})


@pytest.mark.parametrize("limit", ["memory_quota", "memory_left_by_ulimit"])
@pytest.mark.parametrize(
    ("algo", "more", "key"),
    [
        ("sac", {"algo.buffer_frames": 3e8}, "algo.buffer_frames"),
        ("sac", {"algo.batch_size": 1e6, "algo.updates_per_frame": 999}, "algo.updates_per_frame"),
        ("ppo", {"model.recurrent": "lstm", "model.recurrent_size": 16384}, "model.recurrent_size"),
        ("ppo", {"model.hidden": [16384] * 3}, "model.hidden"),
        ("ppo", {"rollout_steps": 1e9}, "rollout_steps"),
        ("ppo", {"env.num_envs": 1000, "rollout_steps": 2000, "algo.epochs": 1000}, "algo.epochs"),
    ],
)
def test_what_cannot_fit_is_refused_by_its_key(monkeypatch, limit, algo, more, key):
    monkeypatch.setattr(memory, limit, lambda: 4 << 30)
    with pytest.raises(UsageError, match=f"needs at least.*{key}"):
        run(Toy, {**more, "run_dir": "run"}, algo)
    assert not Path("run").exists()


def test_the_size_of_the_observations_counts(monkeypatch):
    monkeypatch.setattr(memory, "memory_left_by_ulimit", lambda: 1 << 30)
    with pytest.raises(UsageError, match="algo.buffer_frames"):
        run(toy(obs=box(10_000)), {"algo.buffer_frames": 1e5}, "sac")


@pytest.mark.parametrize(
    ("listing", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")],
)
def test_the_strictest_cgroup_sets_the_limit(tmp_path, listing, file):
    limit = tmp_path / "sys/fs/cgroup" / file
    contents = {tmp_path / "proc/self/cgroup": listing, limit: "1000"}
    for path, text in {**contents, limit.parent / "b" / limit.name: "max"}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert memory.memory_quota(tmp_path) == 1000


class Homeless(EnvBase):
    """It has no device, so its specs are made on whichever is the default."""

    def __init__(self, count):
        super().__init__(batch_size=[count])
        self.observation_spec = Composite(observation=Unbounded((count, 1)), shape=[count])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (count, 1)), Unbounded((count, 1))

    def _reset(self, tensordict=None):
        return TensorDict(observation=torch.zeros(*self.shape, 1), batch_size=self.shape)

    def _step(self, tensordict):
        ones = torch.ones(*self.shape, 1)
        return self._reset().update({"reward": ones, "done": ones < 0})

    def _set_seed(self, seed):
        pass


def test_counting_weights_leaves_the_specs_of_an_env_off_the_meta_device():
    summary = run(lambda num_envs, device: TransformedEnv(Homeless(num_envs), StepCounter(5)))
    assert summary["eval_return"] == 5
