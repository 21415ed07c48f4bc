"""Demonstrations in a buffer, and all its parts together in whole runs."""

import pytest
import torch
from support.launch import finish, torchrun
from support.reaching import Point, Walk, buffer_for, save_walks, table
from support.runs import held, learnt, run, saved_buffers, settings_for, weights

from torchrl_ext import UsageError, wrap_env
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.priorities import ONE, PRIORITY
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.replay import ReplayConfig

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
ALL = {"algo.hindsight": True, "algo.prioritized": True, "algo.n_step": 2}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def demonstrated(lengths, reward=-1.0, **config):
    torch.manual_seed(0)
    source = save_walks("log.npz", lengths, reward)
    buffer, agent = buffer_for(wrap_env([Walk(), Walk()]), demonstrations=source, **config)
    buffer.add_demonstrations()
    return buffer, agent


def test_demonstrations_are_summed_to_their_last_step_and_seen_by_the_statistics():
    model = ModelConfig(hidden=[4], normalize_observations=True)
    buffer, agent = demonstrated([1, 4], n_step=3, gamma=0.5, prioritized=True, model=model)
    assert table(held(buffer), "reward", STEPS, "done", PRIORITY) == [
        (0, 1, 9, -1, 1, True, ONE),
        (0, 3, 9, -1.75, 3, False, ONE),
        (1, 4, 9, -1.75, 3, True, ONE),
        (2, 4, 9, -1.5, 2, True, ONE),
        (3, 4, 9, -1, 1, True, ONE),
    ]
    assert agent.observations.normalizers["achieved_goal"].mean.item() == pytest.approx(1.2)
    assert not any(each.any() for each in buffer.rank_state_dict().values())


def test_demonstrations_are_relabelled_and_their_rewards_checked():
    buffer, _ = demonstrated([2, 1], hindsight=True, hindsight_goals=30)
    expected = {(0, 1, 9, -1), (1, 2, 9, -1), (0, 1, 1, 0), (0, 1, 2, -1), (1, 2, 2, 0)}
    assert set(table(buffer.frames(), "reward")) == expected and buffer.count == 3 * 31
    with pytest.raises(UsageError, match="had the reward 5"):
        demonstrated([2], reward=5, hindsight=True)


def test_demonstrations_have_to_fit():
    assert demonstrated([2, 3], buffer_frames=5)[0].count == 5
    with pytest.raises(UsageError, match="buffer_frames=24 .* 25 frames with their hindsight"):
        demonstrated([2, 3], buffer_frames=24, hindsight=True)


def test_their_memory_is_counted():
    agent = buffer_for(wrap_env(Walk()))[1]
    config = ReplayConfig(buffer_frames=100, prioritized=True, hindsight=True, hindsight_steps=11)
    frame = 4 * 4 + 4 + 4 + 2  # Goals, sample, reward and flags.
    sizes = [need.size for need in Buffer.memory_needs(agent, config, 3)]
    assert sizes == [100 * frame, 100 * 8, 3 * 10 * 6 * frame, 0]
    with pytest.raises(UsageError, match="16 frames of one batch with algo.hindsight_goals=4"):
        run(Point, {**ALL, "algo.buffer_frames": 79}, "sac")


def test_a_run_resumes_bit_equal_in_the_middle_of_episodes_and_of_a_wrapped_ring():
    settings = {**ALL, "algo.buffer_frames": 150, "fuse": True, "total_frames": 96}
    whole = run(Point, {**settings, "run_dir": "whole"}, "td3")
    run(Point, {**settings, "run_dir": "parts", "total_frames": 48}, "td3")
    run(Point, {**settings, "run_dir": "parts"}, "td3")
    assert (whole["collector_path"], whole["update_path"]) == ("fused", "fused")
    torch.testing.assert_close(learnt("parts")[0], learnt("whole")[0], rtol=0, atol=0)
    torch.testing.assert_close(saved_buffers("parts"), saved_buffers("whole"), rtol=0, atol=0)
    assert len(saved_buffers("whole")[0][PRIORITY].unique()) > 10


def test_a_fused_update_weighs_and_reports_as_a_plain_one():
    settings = {"algo.demonstrations": save_walks("log.npz", [8] * 5), "algo.prioritized": True}
    settings |= {"algo.updates_per_frame": 2, "total_frames": 32, "algo.exploration_noise": 0}
    settings |= {"algo.random_frames": 0, "algo.target_noise": 0}
    runs = [run(Walk, {**settings, "fuse": fuse}, "td3") for fuse in (False, "exact")]
    assert runs[1]["update_path"] == "fused"
    torch.testing.assert_close(*map(weights, runs))
    plain, fused = (saved_buffers(each["run_dir"])[0][PRIORITY] / ONE for each in runs)
    torch.testing.assert_close(plain, fused, atol=1e-4, rtol=0)
    assert len(plain.unique()) > 5


def test_two_ranks_stay_equal_and_one_takes_over_their_frames(tmp_path):
    """A simulator's episodes begin anew, so the steps that waited get no copies."""
    more = {**ALL, "env.name": "py:support.reaching:Walk", "run_dir": str(tmp_path / "run")}
    more |= {"algo.demonstrations": save_walks(tmp_path / "log.npz", [4, 2, 1])}
    more |= {"model.normalize_observations": True, "distributed.check_every": 1}
    settings = settings_for("sac", {**more, "total_frames": 64})
    script = tmp_path / "script.py"
    script.write_text(f"import torchrl_ext\ntorchrl_ext.train('sac', {settings!r})")
    finish(torchrun(tmp_path, script))
    before = saved_buffers(tmp_path / "run")
    # Of 16 steps, each env has summed 15, which are five whole episodes.
    assert [len(each["done"]) for each in before] == [5 * (4 + 30), 5 * (3 + 30)]
    run(more["env.name"], {**more, "total_frames": 80}, "sac")
    (after,) = saved_buffers(tmp_path / "run")
    assert len(after["done"]) == 5 * 67 + 2 * (7 + 4 * 6)
    assert set(table(after, "reward")) >= {row for x in before for row in table(x, "reward")}
