"""A built-in algorithm with a reward, a loss or an update of the user's."""

import copy

import pytest
import torch
from gymnasium import spaces
from support.own import Predicting, column, train_own
from support.runs import Toy, run, saved_buffers, toy, weights

from torchrl_ext import Algorithm, RunError, UsageError, load_policy
from torchrl_ext.config.custom import EXTENSIBLE


def extension(name, base=Predicting, **members):
    return type("Mine", (base,), {"extends": name, **members})


def env_for(name):
    return toy(act=spaces.Discrete(3)) if name == "dqn" else Toy


@pytest.mark.parametrize("name", EXTENSIBLE)
def test_without_weight_it_learns_what_the_built_in_one_does(name):
    kind = extension(name, setup=lambda s: None, update=Algorithm.update)
    kind.loss = lambda self, frames: 0 * self.outputs(frames).sum()
    ours = train_own(kind, {"algo.weight": 0, "env.name": env_for(name)}, name)
    assert ours["weights_sha256"] == run(env_for(name), algo=name)["weights_sha256"]


@pytest.mark.parametrize("name", EXTENSIBLE)
def test_its_loss_trains_the_actor_and_its_own_network(name):
    for weight in (0, 1):
        settings = {"algo.weight": weight, "env.name": env_for(name), "run_dir": str(weight)}
        train_own(extension(name, reward=Algorithm.reward), {**settings, "total_frames": 96}, name)
    first, second = (weights({"run_dir": x}) for x in "01")
    assert any(not torch.equal(first[n], second[n]) for n in first if n.startswith("actor."))
    assert len(set(column("bias", "0"))) == 1 < len(set(column("bias", "1")))
    assert min(filter(None, column("added_loss", "1"))) > 0  # Some iterations make no update.


def test_its_reward_is_learnt_from_and_not_logged():
    train_own(extension("sac"), {"algo.weight": 2}, "sac")
    assert set(saved_buffers("run")[0]["reward"].flatten().tolist()) == {3}
    assert column("episode_return") == [5] * 3


@pytest.mark.parametrize("more", [{}, {"model.recurrent": "gru"}])
def test_its_loss_sees_the_frames_as_ppo_does(more):
    def loss(self, frames):
        return (self.predict(frames).log_prob - frames["log_prob"]).abs().max()

    kind = extension("ppo", Algorithm, loss=loss)
    train_own(kind, {**more, "algo.lr": 1e-12}, "ppo")
    assert max(column("added_loss")) < 1e-5


def test_weights_go_between_the_two_and_setup_sees_them(monkeypatch, tmp_path):
    anchors = []
    source = run(Toy)
    kind = extension("ppo", Algorithm, setup=lambda s: anchors.append(copy.deepcopy(s.agent.actor)))
    train_own(kind, {"init_from": source["run_dir"]}, "ppo")
    assert torch.equal(anchors[0].body[0].weight, weights(source)["actor.layers.0.weight"])
    assert run(Toy, {"init_from": "run"})["frames"] == 48
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    assert load_policy("run")([0.0] * 3).shape == (1,)


def test_it_may_change_a_default_and_keeps_the_bounds():
    class Faster(Algorithm):
        extends = "ppo"

        class Config:
            lr: float = 0.5

    train_own(Faster, {"algo.lr_schedule": "constant"}, "ppo")
    assert column("lr") == [0.5] * 3
    with pytest.raises(UsageError, match="above 0"):
        train_own(Faster, {"algo.lr": 0}, "ppo")


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"extends": "bc"}, UsageError, "has to be one of ppo"),
        ({"reward": lambda s, b: b["observation"]}, UsageError, "one number for each frame"),
        ({"reward": lambda s, b: b["next", "reward"] / 0}, RunError, "NaN or an infinity"),
        ({"loss": lambda s, f: f["value"]}, UsageError, "one number"),
        ({"update": lambda s, b: {"kl": 1}}, UsageError, "has a metric 'kl'"),
    ],
)
def test_a_mistake_is_named(members, error, message):
    with pytest.raises(error, match=message):
        train_own(extension("ppo", **members), None, "ppo")
