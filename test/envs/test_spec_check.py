"""A user's TorchRL env that differs from its specs is refused by the name of the entry."""

import pytest
import torch
from support.runs import run, weights
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, ObservationNorm, SerialEnv, Transform, TransformedEnv

from torchrl_ext import UsageError, make_env
from torchrl_ext.collectors import resumable


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Drift(EnvBase):
    """`changes` has a function for each (method, key) to spoil, or None to leave the entry out."""

    def __init__(self, num_envs, changes):
        super().__init__(batch_size=[num_envs])
        self.observation_spec = Composite(
            place=Unbounded((num_envs, 2)),
            level=Unbounded((num_envs, 1), dtype=torch.int64),
            shape=(num_envs,),
        )
        self.action_spec = Bounded(-1.0, 1.0, (num_envs, 2))
        self.reward_spec = Unbounded((num_envs, 1))
        self.place, self.changes = torch.zeros(num_envs, 2), changes

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict=None):
        start = torch.rand_like(self.place) - 0.5
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.place = start if mask is None else torch.where(mask, start, self.place)
        return self.give("_reset")

    def _step(self, tensordict):
        self.place = self.place + 0.2 * tensordict["action"] + 0.1 * torch.rand_like(self.place)
        far = self.place.norm(dim=1, keepdim=True)
        return self.give("_step", reward=-far, done=far > 1)

    def give(self, method, **entries):
        entries |= {"place": self.place.clone(), "level": self.place[:, :1].long()}
        for (when, key), change in self.changes.items():
            if when == method:
                entries[key] = change and change(entries.get(key, entries["place"]))
        given = {key: value for key, value in entries.items() if value is not None}
        return TensorDict(given, self.batch_size)


def drift(changes):
    return lambda num_envs, device: Drift(num_envs, changes)


def narrow(value):
    return value[:, :1]


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize("fuse", [False, "exact"])
@pytest.mark.parametrize(
    ("method", "key", "change", "words"),
    [
        ("_reset", "place", narrow, r"'place' the shape \(2, 1\), .* has \(2, 2\)"),
        ("_step", "place", narrow, r"'place' the shape \(2, 1\)"),
        ("_reset", "level", None, "no 'level'"),
        ("_step", "level", None, "no 'level'"),
        ("_step", "reward", None, "no 'reward'"),
        ("_step", "level", lambda x: x + 0.5, "'level' as torch.float32"),
        ("_step", "reward", lambda x: x.expand(2, 2), r"'reward' the shape \(2, 2\)"),
        ("_step", "done", lambda x: x.expand(2, 3), r"'done' the shape \(2, 3\)"),
        ("_step", "done", lambda x: x.float(), "'done' as torch.float32"),
    ],
)
def test_the_entry_is_named(method, key, change, words, fuse):
    with pytest.raises(UsageError, match=f"The {method} of Drift gives {words}"):
        run(drift({(method, key): change}), {"fuse": fuse})


@pytest.mark.parametrize("fuse", [False, "exact"])
@pytest.mark.parametrize("method", ["_reset", "_step"])
def test_an_entry_without_a_spec_is_named_and_changes_nothing(method, fuse):
    with pytest.warns(UserWarning, match=f"The {method} of Drift gives 'speed', which") as given:
        extra = run(drift({(method, "speed"): torch.clone}), {"fuse": fuse})
    assert sum("'speed'" in str(each.message) for each in given) <= 2  # Training and evaluation.
    plain = run(drift({}), {"fuse": fuse})
    assert extra["collector_path"] == plain["collector_path"]
    torch.testing.assert_close(weights(extra), weights(plain), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:torchrl_ext")
def test_a_step_may_hand_back_what_the_policy_wrote():
    class Echo(Drift):
        def _step(self, tensordict):
            return tensordict.exclude("terminated").update(super()._step(tensordict))

    echo, plain = run(lambda num_envs, device: Echo(num_envs, {})), run(drift({}))
    torch.testing.assert_close(weights(echo), weights(plain), rtol=0, atol=0)


def test_it_is_named_before_a_transform_fails_on_it():
    def scaled(num_envs, device):
        env = Drift(num_envs, {("_step", "place"): lambda x: x[:, [0, 1, 0]]})
        return TransformedEnv(env, ObservationNorm(torch.zeros(2), torch.ones(2), ["place"]))

    with pytest.raises(UsageError, match="The _step of Drift gives 'place' the shape"):
        run(scaled)


def test_the_envs_of_a_serial_env_are_checked():
    class Single(EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = Composite(place=Unbounded((2,)))
            self.action_spec, self.reward_spec = Bounded(-1.0, 1.0, (1,)), Unbounded((1,))

        def _set_seed(self, seed):
            pass

        def _reset(self, tensordict=None):
            return TensorDict(place=torch.zeros(2))

        def _step(self, tensordict):
            return TensorDict(place=torch.ones(1), reward=torch.ones(1))

    with pytest.raises(UsageError, match=r"The _step of Single gives 'place' the shape \(1,\)"):
        run(lambda num_envs, device: SerialEnv(num_envs, Single))


def test_a_transform_that_leaves_the_spec_behind_is_named():
    class Narrow(Transform):
        def _apply_transform(self, value):
            return narrow(value)

    def narrowed(num_envs, device):
        keys = ["observation"]
        return TransformedEnv(make_env("torch:CartPole", num_envs), Narrow(keys, keys))

    with pytest.raises(UsageError, match="after its transforms, gives 'observation' the shape"):
        run(narrowed)


@pytest.mark.parametrize("fuse", [False, "exact"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {("_step", "reward"): torch.flatten, ("_step", "done"): torch.flatten},
        {("_step", "reward"): torch.Tensor.double, ("_step", "place"): torch.Tensor.double},
        {("_step", "reward"): torch.Tensor.long, ("_step", "level"): torch.Tensor.int},
    ],
)
def test_an_env_that_works_learns_as_if_unchecked(changes, fuse, monkeypatch):
    checked = run(drift(changes), {"fuse": fuse})
    monkeypatch.setattr(resumable, "check_specs", lambda env: None)
    plain = run(drift(changes), {"fuse": fuse})
    assert checked["collector_path"] == plain["collector_path"]
    torch.testing.assert_close(weights(checked), weights(plain), rtol=0, atol=0)
