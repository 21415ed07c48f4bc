"""`init_from` a clone."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.demonstrations import clone, log_steering, record, steering
from support.runs import NUMBERS, Toy, box, learnt, rows, run, saved_buffers, settings_for, weights

from torchrl_ext import UsageError, load_policy, train
from torchrl_ext.deployment.trained_run import TrainedRun

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
QUICK = {"algo.lr": 0.05}


def go_on(algo, source, more=None, **options):
    settings = settings_for(algo, {"init_from": source["run_dir"], "run_dir": f"on{next(NUMBERS)}"})
    del settings["model.hidden"]
    return train(algo, settings | (more or {}), **options)


@pytest.mark.parametrize("model", [{}, {"model.action_range": [-2, 3]}])
@pytest.mark.parametrize("algo", ["ppo", "sac", "td3"])
def test_it_acts_as_the_clone_did_from_the_first_frame(algo, model):
    warnings.filterwarnings("ignore", ".*are clipped")
    seen, batches = log_steering(), []
    source = clone(steering, QUICK | model | {"model.log_std_init": -20})
    still = {"algo.lr": 1e-12} | {"ppo": {"algo.lr_schedule": "constant"}}.get(algo, {})
    still |= {"td3": {"algo.exploration_noise": 0}}.get(algo, {})
    summary = go_on(algo, source, still, callbacks=[lambda x: batches.append(x.batch.clone())])
    policy, first = load_policy(source["run_dir"]), batches[0].reshape(-1)
    assert policy(seen).std(0).min() > 0.1
    np.testing.assert_allclose(first["action"], policy(first["observation"].numpy()), atol=1e-3)
    np.testing.assert_allclose(load_policy(summary["run_dir"])(seen), policy(seen), atol=1e-3)


def test_discrete_sac_chooses_the_combination_that_the_clone_does():
    seen = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    np.savez("log.npz", observations=seen, actions=(seen > 0) * [1, 2])
    source = clone(lambda: Toy(box(2), spaces.MultiDiscrete([2, 3])), QUICK)
    before, after = (load_policy(x["run_dir"])(seen) for x in (source, go_on("sac", source)))
    assert before.tolist() == after.tolist() and len(np.unique(before, axis=0)) == 4


def test_sac_takes_a_clone_and_its_episodes_and_resumes_without_the_file():
    assert record(run(steering), "log.npz") == 0
    summary = go_on("sac", clone(), {"algo.demonstrations": "log.npz"})
    Path("log.npz").unlink()
    train("sac", {"run_dir": summary["run_dir"], "total_frames": 64})
    assert len(saved_buffers(summary["run_dir"])[0]["sample"]) == 10 + 64


def test_a_recurrent_clone_of_discrete_actions_goes_on_in_ppo():
    seen = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    np.savez("log.npz", observations=seen, actions=seen > 0, timeouts=np.arange(50) % 5 == 4)
    more = QUICK | {"model.recurrent": "gru", "model.recurrent_size": 4}
    source = clone(lambda: Toy(box(2), spaces.MultiDiscrete([2, 3])), more)
    still = {"algo.lr": 1e-12, "algo.lr_schedule": "constant", "algo.normalize_values": True}
    before, after = (load_policy(x["run_dir"]) for x in (source, go_on("ppo", source, still)))
    assert [before(x).tolist() for x in seen] == [after(x).tolist() for x in seen]


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_only_the_critics_learn_at_first_also_when_fused_or_resumed(algo):
    log_steering()
    source, layer = clone(steering, QUICK), "actor.layers.0.weight"
    more = {"algo.critic_warm_up": 6, "algo.random_frames": 0, "fuse": "exact", "run_dir": "run"}
    critics = []
    for frames in (16, 64):  # 2 updates in each iteration. The fourth begins after 6.
        summary = go_on(algo, source, more | {"total_frames": frames})
        assert torch.equal(weights(summary)[layer], weights(source)[layer])
        critics.append(next(iter(learnt("run")[1]["weights"].values())))
    assert not torch.equal(*critics) and summary["update_path"] == "fused"
    if algo == "sac":
        assert float(rows("run")[-1]["alpha"]) == pytest.approx(0.01)
    else:
        saved = learnt("run")[1]["weights"]
        assert torch.equal(saved["actor"], saved["actor.target"])
    summary = go_on(algo, source, more | {"total_frames": 80})
    assert not torch.equal(weights(summary)[layer], weights(source)[layer])


def test_the_defaults_after_a_clone_give_way_to_given_keys():
    log_steering()
    source = clone()
    runs = (go_on("ppo", source, more) for more in ({}, {"algo.lr_schedule": "linear"}))
    schedules = [TrainedRun(Path(x["run_dir"])).config.algo.lr_schedule for x in runs]
    assert schedules == ["adaptive", "linear"]


def test_a_clone_goes_on_with_another_log_and_keeps_its_statistics():
    log_steering()
    log_steering("other.npz", 10)
    source = clone()
    more = {"init_from": source["run_dir"], "algo.demonstrations": "other.npz", "algo.lr": 1e-12}
    torch.testing.assert_close(weights(clone(steering, more)), weights(source))


@pytest.mark.parametrize(
    ("algo", "cloned", "given", "message"),
    [
        ("dqn", {}, {}, "holds a clone, which dqn cannot start from"),
        ("crossq", {}, {}, "holds a clone, which crossq cannot start from"),
        ("sac", {"model.squash_mean": False}, {}, "with model.squash_mean=true"),
        ("ppo", {}, {"model.squash_mean": False}, "model.squash_mean=true, not false"),
        ("td3", {"model.recurrent": "gru"}, {}, "model.recurrent needs ppo"),
        ("sac", {}, {"model.hidden": [5]}, "actor.layers.0.weight is .16, 3. there"),
    ],
)
def test_what_would_act_otherwise_is_refused(algo, cloned, given, message):
    log_steering()
    with pytest.raises(UsageError, match=message):
        go_on(algo, clone(steering, cloned), given)
