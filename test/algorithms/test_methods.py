"""The optional methods together: fused, resumed, on two ranks, and refused where they conflict."""

from pathlib import Path

import pytest
import torch
from support.launch import finish, torchrun
from support.methods import EVERYTHING
from support.runs import rows, run, settings_for, weights

from torchrl_ext import UsageError, train

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(algo):
    if algo == "distill":
        run("torch:Pendulum", {"run_dir": "teacher", "model.recurrent": "lstm"})
        return {**EVERYTHING[algo], "algo.teacher": "teacher"}
    return {name: value for name, value in EVERYTHING[algo].items() if name != "algo.value_range"}


@pytest.mark.slow
@pytest.mark.parametrize("algo", EVERYTHING)
def test_fused_they_learn_what_they_do_plainly_and_resume_bit_for_bit(algo):
    settings = settings_of(algo)

    def until(frames, fuse, name):
        more = {"total_frames": frames, "fuse": fuse, "run_dir": name}
        return train(algo, settings_for(algo, {**settings, **more}))

    until(48, True, "resumed")
    resumed, unbroken = until(96, True, "resumed"), until(96, True, "unbroken")
    assert resumed["collector_path"] == "fused"
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    plain = until(96, False, "plain")
    torch.testing.assert_close(weights(unbroken), weights(plain), rtol=1e-2, atol=1e-4)
    assert float(rows(plain)[-1]["value_loss"]) == pytest.approx(
        float(rows(unbroken)[-1]["value_loss"]), rel=1e-2
    )


@pytest.mark.slow
def test_two_ranks_stay_bit_equal(tmp_path):
    settings = {algo: settings_for(algo, settings_of(algo)) for algo in ("ppo", "td3", "distill")}
    Path("script.py").write_text(
        "from torchrl_ext import train\n"
        f"for algo, each in {settings}.items():\n"
        "    more = {'run_dir': algo, 'total_frames': 96, 'distributed.check_every': 1}\n"
        "    assert train(algo, each | more)['world_size'] == 2\n"
    )
    assert finish(torchrun(tmp_path, "script.py")).count("Evaluation return") == 3


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("ppo", {"algo.symmetry.mirror": "a:b", "model.recurrent": "gru"}, "no mirror image"),
        ("ppo", {"algo.symmetry.loss_coef": 1}, "needs a function"),
        ("ppo", {"algo.rnd.weight": 1, "algo.rnd.until_frames": 9}, "need algo.rnd.final_weight"),
        ("ppo", {"algo.normalize_values": True, "model.factory": "a:b"}, "built-in critic"),
        ("ppo", {"model.critic_hidden": [4], "model.factory": "a:b"}, "whole networks"),
        ("ppo", {"model.action_range": [1, 0]}, r"\[low, high\]"),
        ("ppo", {"settings_from": "rsl_rl"}, "isaaclab: or mjlab:"),
        ("sac", {"algo.atoms": 51, "algo.value_range": [1, 0]}, "algo.value_range must be"),
        ("td3", {"model.state_dependent_std": True}, "need ppo"),
        ("dqn", {"model.action_range": 1}, "discrete actions"),
        ("distill", {}, "needs a teacher"),
        ("distill", {"algo.teacher": "absent"}, "no run or checkpoint"),
    ],
)
def test_what_cannot_go_together_is_refused_before_the_env_is_built(algo, settings, message):
    with pytest.raises(UsageError, match=message):
        run(lambda: pytest.fail("built"), settings, algo)
    assert not list(Path().iterdir())
