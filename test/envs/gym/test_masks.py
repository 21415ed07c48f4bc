"""An env with MaskablePPO's `action_masks()` is masked, from training to deployment."""

from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support.runs import exported, rows, run, weights
from torchrl.envs import StepCounter, TransformedEnv

from torchrl_ext import UsageError, load_policy, make_env, wrap_env
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.deployment.export import export_policy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.modules.inputs import choose_inputs, observed_by, with_action_masks

FORKED = partial(AsyncVectorEnv, context="fork")
SPACES = {
    "one": (spaces.Discrete(4, start=2), [4]),
    "several": (spaces.MultiDiscrete([2, 3]), [2, 3]),
    "bits": (spaces.MultiBinary(3), [2, 2, 2]),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Locks(gymnasium.Env):
    """Each choice has one legal option, drawn anew at each step. Only legal actions pay."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, kind="one"):
        self.action_space, self.counts = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.over = self.np_random.integers(2, 6), False
        return self.draw(), {}

    def step(self, action):
        legal = np.array_equal(np.ravel(action) - getattr(self.action_space, "start", 0), self.open)
        self.left -= 1
        self.over = not self.left and self.np_random.random() < 0.5
        return self.draw(), float(legal), self.over, not (self.left or self.over), {}

    def draw(self):
        self.open = self.np_random.integers(self.counts)
        return np.array([self.left], np.float32)

    def legal(self):
        assert not self.over, "nothing is legal in a game that is over"
        return [k == i for n, i in zip(self.counts, self.open, strict=True) for k in range(n)]


class MaskedLocks(Locks):
    action_masks = Locks.legal


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return np.array(self.unwrapped.legal(), np.int8)


class MasksOfAll(gymnasium.vector.VectorWrapper):
    def action_masks(self):
        return [[True] * 4 if env.over else env.legal() for env in self.unwrapped.envs]


def vector(kind, mode):
    return lambda num_envs, device: kind([MaskedLocks] * num_envs, autoreset_mode=mode)


def transformed(num_envs, device):
    env = TransformedEnv(wrap_env([MaskedLocks() for _ in range(num_envs)]), StepCounter())
    assert "step_count" in env.observation_spec
    return env


def share_of_legal_actions(summary):
    """In training and in evaluation."""
    ended = [row for row in rows(summary) if row["episode_length"]]
    trained = min(float(row["episode_return"]) / float(row["episode_length"]) for row in ended)
    return trained, summary["eval_return"] / summary["eval_length"]


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_only_legal_actions_are_taken(algo, kind):
    summary = run(MaskedLocks, {"env.kwargs.kind": kind, "fuse": "exact"}, algo)
    assert share_of_legal_actions(summary) == (1, 1)
    assert summary["collector_path"] == "split"


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (lambda: gymnasium.wrappers.TimeLimit(Masker(Locks()), 3), {}),
        (f"py:{__file__}:MaskedLocks", {"env.num_workers": 2}),
        (MaskedLocks, {"model.recurrent": "gru"}),
        (transformed, {}),
        (lambda num_envs, device: MasksOfAll(SyncVectorEnv([Locks] * num_envs)), {}),
        *((vector(k, mode), {}) for k in (SyncVectorEnv, FORKED) for mode in AutoresetMode),
    ],
)
def test_the_method_is_found_wherever_the_env_lies(env, more):
    assert share_of_legal_actions(run(env, more)) == (1, 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_truncated_episode_keeps_its_final_mask(mode):
    def masks(simulator):
        with closing(wrap_env(simulator, seed=0)) as env:
            env.track_masks()
            torch.manual_seed(0)
            return env.rollout(20, break_when_any_done=False)["next"]

    single = masks([MaskedLocks() for _ in range(3)])
    assert single["truncated"].any() and single["terminated"].any()
    assert torch.equal(single[ACTION_MASKS].sum(-1, True), 1 + 3 * single["terminated"])
    assert (masks(vector(SyncVectorEnv, mode)(3, None)) == single).all()


def test_make_env_keeps_its_keys():
    assert list(make_env(f"py:{__file__}:MaskedLocks").observation_spec.keys()) == ["observation"]


class Short(Locks):
    def action_masks(self):
        return [True] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrong_size_is_named_unless_the_mask_is_off(workers):
    with pytest.raises(UsageError, match=r"action_masks\(\) gives 3 entries.* 4 options"):
        run(f"py:{__file__}:Short", {"env.num_workers": workers})
    off = run(f"py:{__file__}:Short", {"env.num_workers": workers, "model.action_mask": None})
    torch.testing.assert_close(weights(off), weights(run(Locks)), rtol=0, atol=0)


def test_an_observed_mask_comes_first():
    def observed():
        space = spaces.Dict(left=Locks.observation_space, action_mask=spaces.MultiBinary(4))
        env = Short()

        def see(left):
            return {"left": left, "action_mask": np.eye(4, dtype=np.int8)[env.open[0]]}

        return gymnasium.wrappers.TransformObservation(env, see, space)

    assert share_of_legal_actions(run(observed)) == (1, 1)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_run_that_began_unmasked_goes_on_so(algo, monkeypatch):
    start = partial(run, MaskedLocks, algo=algo)
    with monkeypatch.context() as patch:
        patch.setattr(GymnasiumEnv, "track_masks", lambda self: None)
        start({"run_dir": "old"})
    summary = start({"run_dir": "old", "total_frames": 96})
    assert summary["frames"] == 96 and max(share_of_legal_actions(summary)) < 1
    assert load_policy("old")([1.0]) in Locks().action_space
    with pytest.raises(UsageError, match="trained without"):
        load_policy("old")([1.0], action_masks=[True] * 4)


def test_the_mask_adds_no_weights():
    masked, plain = (weights(run(env)) for env in (MaskedLocks, Locks))
    assert {k: v.shape for k, v in masked.items()} == {k: v.shape for k, v in plain.items()}


def test_inputs_of_unmasked_weights_can_gain_the_mask():
    plain, masked = wrap_env(Locks()), wrap_env(MaskedLocks())
    masked.track_masks()
    before, wanted = (choose_inputs(observed_by(x), ModelConfig(), True) for x in (plain, masked))
    assert with_action_masks(before, masked, ModelConfig()) == wanted != before
    assert with_action_masks(before, masked, ModelConfig(action_mask=None)) == before
    assert with_action_masks(before, plain, ModelConfig()) == before


def test_a_loaded_policy_takes_the_masks():
    policy = load_policy(run(MaskedLocks)["run_dir"])
    masks, seen = np.eye(4, dtype=bool), np.ones((4, 1))
    assert [policy(seen[0], action_masks=mask, sample=True) for mask in masks] == [2, 3, 4, 5]
    assert policy(seen, action_masks=tuple(masks)).tolist() == [2, 3, 4, 5]
    assert policy(torch.ones(4, 1), action_masks=torch.eye(4)).tolist() == [2, 3, 4, 5]
    for observation in (seen, seen[0]):
        with pytest.raises(UsageError, match="action_masks="):
            policy(observation)
    for wrong in (masks[0], masks[:, :3], masks.reshape(2, 8)):
        with pytest.raises(UsageError, match="takes 4 entries"):
            policy(seen, action_masks=wrong)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_an_exported_policy_takes_the_masks(recurrent):
    onnxruntime = pytest.importorskip("onnxruntime")
    summary = run(MaskedLocks, {"model.recurrent": recurrent})
    path = export_policy(TrainedRun(Path(summary["run_dir"])), True)[1]
    session = onnxruntime.InferenceSession(path)
    given = {"observation": torch.ones(4, 1)}
    if recurrent:
        given["memory"] = torch.zeros(4, session.get_inputs()[1].shape[1])
    masks = torch.eye(4, dtype=torch.bool)
    result = exported(summary)(*given.values(), action_masks=masks)
    assert (result[0] if recurrent else result).tolist() == [2, 3, 4, 5]
    arrays = {name: x.numpy() for name, x in (given | {"action_masks": masks}).items()}
    assert session.run(["action"], arrays)[0].tolist() == [2, 3, 4, 5]
