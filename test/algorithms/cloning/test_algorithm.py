"""`train bc`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.demonstrations import SMALL, clone, log_steering, steer, steering
from support.launch import finish, torchrun, words
from support.runs import Toy, box, exported, rows, weights

from torchrl_ext import UsageError, load_policy, train

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


@pytest.mark.parametrize(("size", "cloned"), [(0.9, 0.9), (1.0, 0.99)])
def test_a_sharp_switch_does_not_saturate_the_tanh(size, cloned):
    seen = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    np.savez("log.npz", observations=seen, actions=size * np.sign(seen[:, 2]))
    more = {"total_frames": 40_000, "algo.lr": 0.03, "algo.updates_per_iteration": 100}
    actions = load_policy(clone(Toy, more)["run_dir"])(seen)
    assert np.median(abs(actions)) == pytest.approx(cloned, abs=(1 - cloned) / 2)


def test_it_learns_the_logged_actions_and_steps_no_env():
    seen, steps = log_steering(), []

    def watch(iteration):
        steps.append(sum(env.total for env in iteration.env.simulators()))

    longer = {"total_frames": 16_000, "algo.updates_per_iteration": 100, "algo.lr": 0.02}
    summary = clone(steering, longer | {"eval.every_frames": 8000}, callbacks=[watch])
    assert steps == [0] * 5 and summary["collector_path"] is None
    assert [float(row["epochs"]) for row in rows(summary)] == [16, 32, 48, 64, 80]
    assert len(rows(summary, "evaluations.csv")) == 2
    assert Path(summary["run_dir"], "checkpoints/best.pt").exists()
    actions = load_policy(summary["run_dir"])(seen)
    assert np.abs(actions - steer(seen)).mean() < 0.1  # An untrained one is off by 0.8.
    np.testing.assert_allclose(exported(summary)(torch.tensor(seen).float()), actions, atol=1e-5)


def test_the_statistics_and_the_first_loss_are_those_of_the_log(monkeypatch):
    monkeypatch.setattr("torchrl_ext.algorithms.cloning.algorithm.VALUES_AT_ONCE", 9)
    seen = np.arange(4.0)[:, None] * [1, 2, 3]
    np.savez("log.npz", observations=seen, actions=[[3, -3]] * 4)  # As samples, 0.5 and -1.
    summary = clone(steering, {"algo.lr": 1e-9})
    saved = weights(summary)
    assert saved["observations.observation.mean"].tolist() == [1.5, 3, 4.5]
    variance = saved["observations.observation.scale"] ** -2
    assert variance.tolist() == pytest.approx([1.25, 5, 11.25])
    assert float(rows(summary)[0]["imitation_loss"]) == pytest.approx(1.25 / 2, abs=0.02)


def test_a_recurrent_clone_remembers_the_start_of_its_own_episode():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], 41)
    seen = (signs[:, None] * [1, 0, 0, 0, 0]).ravel()
    arrays = {"observations": seen, "actions": signs.repeat(5) / 2}
    more = {"model.recurrent": "gru", "model.recurrent_size": 8, "algo.lr": 0.02}
    more |= {"total_frames": 6400, "algo.updates_per_iteration": 50}
    np.savez("log.npz", **arrays)
    with pytest.raises(UsageError, match="no entry 'terminals'.*recurrent"):
        clone(lambda: Toy(box(1)), more)
    np.savez("log.npz", **arrays, terminals=np.arange(205) % 5 == 4)
    summary = clone(lambda: Toy(box(1)), more)
    assert float(rows(summary)[-1]["imitation_loss"]) < 0.02  # Without memory, it is 0.2.
    policy = load_policy(summary["run_dir"])
    for sign in (1, -1):
        policy.reset()
        last = [policy(np.float32([x])) for x in (sign, 0, 0, 0, 0)][-1]
        assert last[0] == pytest.approx(sign / 2, abs=0.2)


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_fused_updates_match_plain_ones_and_resume_exactly(recurrent):
    log_steering()
    more = {"model.recurrent": recurrent, "model.recurrent_size": 4, "algo.sequence_steps": 2}
    more |= {"algo.lr_schedule": "constant"}
    plain, fused = clone(steering, more), clone(steering, more | {"fuse": True})
    assert (plain["update_path"], fused["update_path"]) == ("stock", "fused")
    torch.testing.assert_close(weights(fused), weights(plain), atol=1e-5, rtol=1e-4)
    more |= {"fuse": True, "run_dir": "broken"}
    clone(steering, more | {"total_frames": 256})
    assert clone(steering, more)["weights_sha256"] == fused["weights_sha256"]


def test_a_run_follows_its_log_when_both_move_and_notices_a_change():
    Path("here").mkdir()
    log_steering("here/log.npz")
    clone(steering, {"run_dir": "here/run", "algo.demonstrations": "here/log.npz"})
    shutil.move("here", "there")
    assert train("bc", {"run_dir": "there/run", "total_frames": 640})["frames"] == 640
    arrays = dict(np.load("there/log.npz"))
    arrays["actions"][77, 0] = 1
    np.savez("there/log.npz", **arrays)
    with pytest.raises(UsageError, match="log.npz has changed since this run was saved"):
        train("bc", {"run_dir": "there/run", "total_frames": 768})


def test_what_only_a_critic_or_a_mask_would_read_need_not_be_logged():
    obs = spaces.Dict(x=box(1), critic=box(2), action_mask=spaces.MultiBinary(2))
    np.savez("log.npz", **{"observations.x": [-1, 1], "actions": [3, 4]})
    more = {"model.actor_keys": ["x"], "algo.lr": 0.05}
    policy = load_policy(clone(lambda: Toy(obs, spaces.Discrete(2, start=3)), more)["run_dir"])
    cases = [(-1, [1, 1]), (1, [1, 1]), (1, [1, 0])]
    seen = [{"x": np.float32([x]), "action_mask": np.int8(mask)} for x, mask in cases]
    assert list(map(policy, seen)) == [3, 4, 3]


def test_it_refuses_no_log_and_one_that_does_not_fit_in_memory(monkeypatch):
    with pytest.raises(UsageError, match="bc needs logged episodes"):
        clone(steering, {"algo.demonstrations": None})
    log_steering()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(10**12))
    monkeypatch.setattr("torchrl_ext.training.learner.check_memory", lambda *_: None)
    with pytest.raises(UsageError, match="log.npz takes .* GiB on each rank"):
        clone()


RANKS = """
import json
from support.demonstrations import steering
from torchrl_ext import UsageError, wrap_env
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.replay.demonstrations import Demonstrations
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed import join_ranks

env, found = wrap_env(steering()), {}
agent = ALGORITHMS["bc"].make_agent(env, None, ModelConfig())
with join_ranks("cpu") as ranks:
    for source in ("log.npz", "one.npz", "only_{}.npz", "own_{}.npz"):
        try:
            logged = Demonstrations(source.format(ranks.rank), agent, env, ranks, acting_only=True)
            found[source] = [x for piece in logged for x in piece["now.observation"][:, 0].tolist()]
        except UsageError as error:
            found[source] = str(error)
json.dump(found, open(f"found_{ranks.rank}.json", "w"))
"""


@pytest.mark.slow
def test_ranks_share_the_episodes_out_and_stop_alike(tmp_path):
    seen = log_steering()
    for name, steps in {"one": 3, "only_0": 5, "own_0": 5, "own_1": 6}.items():
        log_steering(f"{name}.npz", steps)
    Path("ranks.py").write_text(RANKS)
    finish(torchrun(tmp_path, "ranks.py"))
    first, second = (json.loads(Path(f"found_{rank}.json").read_text()) for rank in (0, 1))
    by_episode = seen[:, 0].astype(np.float32).reshape(-1, 2, 5)
    assert first.pop("log.npz") == by_episode[:, 0].ravel().tolist()
    assert second.pop("log.npz") == by_episode[:, 1].ravel().tolist()
    assert first == second and len(first["one.npz"]) == 3
    assert first["only_{}.npz"].startswith("On rank 1: There is no file only_1.npz")
    assert "differs between the ranks" in first["own_{}.npz"]


@pytest.mark.slow
def test_two_ranks_clone_alike_and_one_resumes(tmp_path):
    seen = log_steering()
    settings = SMALL | {"env.name": "py:support.demonstrations:steering", "run_dir": "run"}
    settings |= {"fuse": True, "distributed.check_every": 1}
    finish(torchrun(tmp_path, "-m", "torchrl_ext", "train", "bc", *words(settings)))
    assert [row["epochs"] for row in rows("run")] == ["1.28", "2.56"]
    summary = train("bc", {"run_dir": "run", "total_frames": 640})
    assert (summary["frames"], rows("run")[-1]["epochs"]) == (640, "3.2")
    np.testing.assert_allclose(
        weights(summary)["observations.observation.mean"], seen.mean(0), 1e-4
    )
