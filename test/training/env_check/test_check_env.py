import re
from pathlib import Path

import pytest

from torchrl_ext.cli import main
from torchrl_ext.training.env_check import checks

WALK = """\
import random
import gymnasium as gym
import numpy as np

class Walk(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)
    t = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.x = self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def observe(self):
        return np.array([self.x, self.t], np.float32)

    def step(self, action):
        self.t += 1
        self.x += 0.1 * (action - 1)
        reward = -abs(self.x)
        return self.observe(), reward, False, self.t >= 5, {}
"""
DRAW, REWARD = "self.np_random.uniform(-1, 1)", "reward = -abs(self.x)"


@pytest.fixture
def check(capsys):
    def run(*words):
        status = main(["check-env", *words, "device=cpu"])
        printed = capsys.readouterr()
        return status, re.sub(" +", " ", printed.out + printed.err)

    return run


@pytest.fixture
def check_walk(check):
    def run(*edits, words=()):
        source = WALK
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        Path("walk.py").write_text(source)
        return check("py:walk.py:Walk", "env.num_envs=2", *words)

    return run


@pytest.fixture
def no_speed(monkeypatch):
    monkeypatch.setattr(checks, "check_speed", lambda subject: iter(()))


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("", "", 0, "ok seeding"),
        ("self.t], np.float32", "self.t], np.float64", 1, "is float64, and its space has float32"),
        ("[self.x, self.t]", "[self.x, 2 * self.t]", 1, "5, observation is 10.0 at [1], outside"),
        ("[self.x, self.t]", "[self.x]", 1, "has the shape (1,), and its space (2,)"),
        ("[self.x, self.t]", "[np.nan, self.t]", 1, "observation is nan at [0]"),
        (REWARD, "reward = np.inf", 1, "reward is inf"),
        (REWARD, "reward = None", 1, "reward is None"),
        (REWARD, "reward = np.ones(1)", 0, "warning spaces In step 1, reward is array([1.])"),
        ("reward, False,", "reward, 0,", 0, "terminated is 0 (int). Return a bool"),
        ("reward, False,", "reward,", 1, "old Gym API"),
        ("return self.observe(), {}", "return self.observe()", 1, "old Gym API"),
        ("return self.observe(), reward", "self.observe(), reward", 1, "step returns None"),
        (REWARD, "reward = 1 / (3 - self.t)", 1, "3: walk.py:22, `reward = 1 / (3 - self.t)`, ra"),
        ("    t = 0", "    t = missing", 1, "building walk.py:8, `t = missing`, raised NameError"),
        ("    t = 0", "    t = = 0", 1, "line 8"),
        ("self.t = 0", "self.t %= 1000", 1, "each one ends in its first step"),
        ("self.t >= 5", "self.t < 0", 1, "None ended"),
        (DRAW, "np.random.rand()", 1, "global generator of np.random without"),
        (DRAW, "random.random()", 1, "global generator of random without"),
        (DRAW, "np.random.default_rng().random()", 1, "the seed does not reach"),
        ("super().reset(seed=seed)", "pass", 1, "Call super().reset(seed=seed)"),
        (DRAW, "0.0", 0, "info seeding Another seed gives the same"),
        ("    t = 0", "    def __init__(self): self.k = random.random()", 0, "ok seeding"),
    ],
)
def test_a_gymnasium_env(check_walk, no_speed, old, new, status, said):
    found, text = check_walk((old, new))
    assert found == status and said in text and "Traceback" not in text, text


@pytest.mark.parametrize(
    ("draw", "status", "said"),
    [("random.random()", 0, "when it is built"), ("random.Random().random()", 1, "__init__")],
)
def test_a_draw_when_it_is_built(check_walk, no_speed, draw, status, said):
    init = ("    t = 0", f"    def __init__(self): self.k = {draw}")
    found, text = check_walk(init, (REWARD, "reward = self.k"))
    assert found == status and said in text, text


def test_actions_obey_the_mask(check_walk):
    mask = ("    t = 0", "    def action_masks(self): return np.arange(3) != self.t % 3")
    strict = ("self.t += 1", "assert action != self.t % 3; self.t += 1")
    assert check_walk(mask, strict)[0] == 0
    assert check_walk(mask, strict, words=["model.action_mask=null"])[0] == 1


def test_a_mask_that_allows_nothing(check_walk, no_speed):
    status, text = check_walk(("    t = 0", "    def action_masks(self): return [self.t < 2] * 3"))
    assert status == 1 and "In step 3, the action mask allows no action" in text


def test_an_entry_is_named_or_left_out(check_walk, no_speed):
    space = "gym.spaces.Dict(a=gym.spaces.Discrete(5), b=gym.spaces.Discrete(9))"
    edits = [
        ("gym.spaces.Box(-9, 9, (2,), np.float32)", space),
        ("np.array([self.x, self.t], np.float32)", "{'a': self.t, 'b': self.t}"),
    ]
    status, text = check_walk(*edits)
    assert status == 1 and "observation 'a' is 5, outside its bounds [0, 4]" in text
    assert check_walk(*edits, words=["env.leave_out=[a]"])[0] == 0


BATCH = """\
import torch
from support.envs import Drift
from torchrl.data import Bounded

class Mine(Drift):
    {}
"""


@pytest.mark.parametrize(
    ("member", "said"),
    [
        ("def restart(self, mask): self.state = torch.rand(4, 3)", "FAILED reset A reset of some"),
        ("def _set_seed(self, seed): pass", "global generator of torch"),
        ("def push(self, action): self.state = action.double()", "is torch.float64, and its spec"),
        ("def reward(self): return self.state[:, :1] / 0", "'reward' is inf at [0, 0]"),
        ("def reward(self): return self.state", "gives 'reward' the shape (4, 3)"),
        ("def reward(self): return self.state[9]", "mine.py:6, `def reward"),
        (
            "def setup(self): self.observation_spec['observation'] = Bounded(0, 0.1, (4, 3))",
            "outside its bounds [0.0, 0.1]",
        ),
    ],
)
def test_a_torch_env_that_is_wrong(check, no_speed, member, said):
    Path("mine.py").write_text(BATCH.format(member))
    status, text = check("py:mine.py:Mine", "env.num_envs=4")
    assert status == 1 and said in text, text


@pytest.mark.slow
def test_not_fusing_is_no_failure(check):
    status, text = check("torch:CartPole")
    assert status == 0 and "ok fuses Yes" in text and "frames/s with 16 envs" in text
    assert "warning" not in text, text
    member = "def reward(self): return torch.tensor(self.state.numpy()[:, :1])"
    Path("mine.py").write_text(BATCH.format(member))
    status, text = check("py:mine.py:Mine")
    assert status == 0 and re.search("info fuses No.*mine.py:6", text), text


@pytest.mark.slow
def test_an_env_that_compiles(check):
    status, text = check("gym:CartPole-v1")
    assert status == 0 and "ok compiles Yes" in text and "frames/s compiled" in text, text


@pytest.mark.slow
def test_not_compiling_is_a_failure_if_it_is_asked_for(check):
    status, text = check("torch:Pendulum", "env.compile=true")
    assert status == 1 and "compiles No." in text and "env.compile=false" in text, text


@pytest.mark.slow
def test_not_compiling_is_no_failure(check_walk):
    pytest.importorskip("scipy")
    solved = "reward = solve_ivp(lambda t, y: -y, (0, 0.1), [self.x]).y[0, -1]"
    imported = ("import random", "from scipy.integrate import solve_ivp")
    status, text = check_walk(imported, (REWARD, solved))
    assert status == 0 and re.search(r"(?s)info compiles No\..*walk.py:22", text), text


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["gym:CartPol-v1"], "Did you mean"),
        (["gim:CartPole-v1"], "Unknown kind of env"),
        (["py:absent.py:Env"], "There is no file"),
        (["env.name=CartPole-v1"], "name comes first"),
        (["CartPole-v1", "env.kwargs.gravity=1"], "does not take"),
        (["CartPole-v1", "env.num_env=4"], "Did you mean 'env.num_envs'"),
        (["CartPole-v1", "env.num_envs=0"], "env.num_envs"),
        (["CartPole-v1", "four"], "not key=value"),
        (["torch:CartPole", "env.num_workers=2"], "workers"),
    ],
)
def test_a_wrong_argument_is_no_fault_of_the_env(check, words, said):
    status, text = check(*words)
    assert status == 2 and said in text, text
