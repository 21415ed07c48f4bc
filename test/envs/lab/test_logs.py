"""What becomes of the terms that Isaac Lab and mjlab log, on an env that logs all kinds."""

import numpy as np
import pytest
import torch
from support.compare import assert_same
from support.isaac.chatty import Chatty
from support.launch import finish, torchrun, words
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, StepCounter

from torchrl_ext import SyncDataCollector, train, wrap_env
from torchrl_ext.envs.lab.env import LabEnv
from torchrl_ext.runs.tables import read_rows

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
both = pytest.mark.parametrize("mjlab", [False, True], ids=["isaaclab", "mjlab"])

SMALL = {
    "env.name": "py:support.isaac.chatty:make",
    "env.num_envs": 2,
    "rollout_steps": 6,
    "algo.epochs": 1,
    "algo.minibatches": 1,
    "model.hidden": [4],
    "eval.episodes": 1,
    "device": "cpu",
}


def roll(env, steps=6):
    return env.rollout(steps, break_when_any_done=False)


def column(folder, name):
    cells = (row[f"info/log.{name}"] for row in read_rows(folder / "metrics.csv"))
    return [round(float(cell), 4) if cell else None for cell in cells]


@both
def test_a_late_term_is_warned_of_once_and_the_remedy_stores_it(mjlab):
    with pytest.warns(UserWarning, match=r"info_keys=\['log.Late/0'\]") as caught:
        roll(wrap_env(Chatty(2, "cpu", mjlab, late=4)), 12)
    assert sum("torchrl_ext" in str(each.message) for each in caught) == 1
    data = roll(wrap_env(Chatty(2, "cpu", mjlab, late=4), info_keys=["log.Late/0"]))["next"]
    assert data["info", "log.Late/0"][..., 0].tolist() == [[0, 0, 0, 7, 0, 7], [0, 0, 7, 0, 0, 7]]
    assert torch.equal(data["has_info", "log.Late/0"], data["info", "log.Late/0"] == 7)


@both
def test_any_array_gives_its_mean_and_what_is_no_number_is_not_given(mjlab):
    simulator = Chatty(2, "cpu", mjlab)
    fine = {"matrix": torch.arange(4).view(2, 2), "array": np.array([1, 2]), "list": [1, 2.0]}
    fine |= {"numpy": np.float32(1.5), "one": torch.tensor([1.5]).double(), "in": {"side": 1.5}}
    odd = {"nan": torch.nan, "inf": torch.tensor(torch.inf), "empty": torch.ones(0), "none": []}
    simulator.each_step = lambda _: {**fine, **odd, "text": "no", "huge": 1e300, "each": [3.0, 4.0]}
    data = roll(wrap_env(simulator, info_keys={"log.each": [1]}))["next"]
    for name in ("matrix", "array", "list", "numpy", "one", "in.side"):
        assert torch.equal(data["info", f"log.{name}"], 1.5 * data["done"]), name
    for name in (*odd, "huge"):
        assert not data["has_info", f"log.{name}"].any() and not data["info", f"log.{name}"].any()
    assert data["info", "log.each"][:, -1, 0].tolist() == [3, 4], "with a shape, each env has a row"


@both
def test_a_term_counts_without_an_episodes_end_but_an_old_one_does_not(mjlab):
    env = wrap_env(simulator := Chatty(2, "cpu", mjlab, shortest=5))
    env.logs.totalled = True
    simulator.each_step = lambda steps: {"Once": 4.0} if steps == 3 else {}
    roll(env, 4)
    totals = {name: total.tolist() for name, total in env.logs.take_totals().items()}
    assert totals.pop("log.Once") == [4, 1]
    assert all(total == [0, 0] for total in totals.values())


@both
@pytest.mark.parametrize("cut", [False, True])
def test_it_marks_the_starts_of_episodes_as_torchrl_would(mjlab, cut):
    ours, theirs = (wrap_env(Chatty(3, "cpu", mjlab)) for _ in range(2))
    ours.track_starts()
    envs = [ours, theirs.append_transform(InitTracker())]
    envs = [env.append_transform(StepCounter(3)) if cut else env for env in envs]
    assert_same(*(roll(env, 9).exclude("action") for env in envs), 0)


@both
def test_the_collector_steps_it_without_tensordicts_and_passes_on_a_policys_keys(
    mjlab, monkeypatch
):
    def policy(data):
        seen = data["policy"][:, :1]
        total = data.get("total", torch.zeros_like(seen)) + seen
        return data.update({"action": total, "total": total, "next": {"total": -seen}})

    def collector(kind, **options):
        env = wrap_env(Chatty(3, "cpu", mjlab))
        env.track_starts()
        return kind(env, policy, frames_per_batch=18, trust_policy=True, **options)

    ours, theirs = collector(SyncDataCollector, fuse=True), collector(Collector)
    assert_same(ours.next(), theirs.next(), 0)
    expected = theirs.next()
    monkeypatch.setattr(LabEnv, "step", None)
    assert_same(ours.next(), expected, 0)


def test_a_late_term_gets_a_column_that_a_resumed_run_keeps_and_a_logger_hears(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {**SMALL, "env.kwargs.late": 9, "run_dir": tmp_path, "model.recurrent": "gru"}
    train("ppo", {**settings, "total_frames": 12})
    assert "info/log.Late/0" not in read_rows(tmp_path / "metrics.csv")[0]
    train("ppo", {**settings, "total_frames": 36})  # Each run's env begins to count anew.
    train("ppo", {**settings, "total_frames": 60, "logger": "tensorboard"})
    assert column(tmp_path, "Late/0") == [None, None, 7, None, 7]
    assert column(tmp_path, "Lengths") == [2.4] * 5
    heard = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("info/log.Late/0")
    assert [(each.step, each.value) for each in heard] == [(60, 7)]


def test_ranks_may_log_different_terms_from_different_times(tmp_path):
    settings = {**SMALL, "env.kwargs.late_by_rank": [15, 0], "total_frames": 72, "run_dir": "run"}
    finish(torchrun(tmp_path, "-m", "torchrl_ext", "train", *words(settings)))
    assert column(tmp_path / "run", "Late/0") == [None, None, 7]
    assert column(tmp_path / "run", "Late/1") == [8, 8, 8]
    assert column(tmp_path / "run", "Term/3") == [5.4] * 3
