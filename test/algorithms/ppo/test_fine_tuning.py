"""What PPO takes from `init_from` beside the agent, and which keys win over that."""

import pytest
from support.runs import learnt, rows, run, toy

from torchrl_ext import UsageError

pytestmark = pytest.mark.filterwarnings("error:torchrl_ext")
TUNED = {"init_from": "source", "run_dir": "tuned"}


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def returns_counted(folder):
    return learnt(folder)[1]["return_scale"]["_extra_state"][0]


@pytest.mark.parametrize(("gamma", "counted"), [(0.9, 96), (0.5, 48)])
def test_the_scale_of_rewards_carries_over_only_under_the_same_discount(gamma, counted):
    run(toy(), {"run_dir": "source", "algo.gamma": 0.9})
    run(toy(), {**TUNED, "algo.gamma": gamma})
    assert returns_counted("tuned") == counted


@pytest.mark.parametrize("scaled", [False, True])
def test_a_critic_in_other_units_is_named(scaled):
    run(toy(), {"run_dir": "source", "algo.normalize_rewards": scaled})
    with pytest.warns(UserWarning, match=f"algo.normalize_rewards={str(scaled).lower()}"):
        run(toy(), {**TUNED, "algo.normalize_rewards": not scaled})
    assert returns_counted("tuned") == (0 if scaled else 48)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_critic_with_another_normalisation_of_values_is_refused(scaled):
    run(toy(), {"run_dir": "source", "algo.normalize_values": scaled})
    with pytest.raises(UsageError, match="critic.layers.scale|algo.normalize_values"):
        run(toy(), {**TUNED, "algo.normalize_values": not scaled})


def test_curiosity_begins_anew_with_the_keys_that_are_given():
    fading = {"algo.rnd.weight": 1, "algo.rnd.final_weight": 0, "algo.rnd.until_frames": 32}
    run(toy(), {"run_dir": "source", **fading})
    run(toy(), {**TUNED, **fading, "algo.rnd.hidden": [4]})
    assert [float(row["rnd_weight"]) for row in rows("tuned")] == [1, 0.5, 0]
