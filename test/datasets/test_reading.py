"""Logged episodes, from an `.npz` file to checked frames."""

import tracemalloc
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support.runs import Toy, box, joined

from torchrl_ext import UsageError, wrap_env
from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.algorithms.replay.demonstrations import Demonstrations, episodes
from torchrl_ext.algorithms.replay.frames import zero_frame
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.datasets import npz
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.ranks import Ranks

TORQUE = spaces.Box(0, 4, (1,))


def setting(algo="sac", obs=None, act=TORQUE, wrapper=lambda env: env):
    env = wrap_env(wrapper(Toy(box(2) if obs is None else obs, act)))
    return ALGORITHMS[algo].make_agent(env, ALGORITHM_CONFIGS[algo](), ModelConfig()), env


def log(**changes):
    """Episodes of two steps to a true end, of three to a time limit, and of two that just stop."""
    seen = np.arange(14.0).reshape(7, 2)
    arrays = {
        "observations": seen,
        "next_observations": seen + np.array([2, 100, 2, 2, 100, 2, 100])[:, None],
        "actions": np.array([0, 1, 2, 3, 4, 3, 2]),
        "rewards": np.arange(7.0)[:, None],
        "terminals": np.arange(7) == 1,
        "timeouts": (np.arange(7) == 4).astype(float),
    }
    return {name: x for name, x in (arrays | changes).items() if x is not None}


def read(arrays, *made, save=np.savez):
    save("log.npz", **arrays)
    return list(episodes("log.npz", *(made or setting()), Ranks(CPU)))


def column(pieces, name):
    return [piece[name][:, 0].tolist() for piece in pieces]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_episodes_come_one_at_a_time_as_the_frames_of_a_buffer(save):
    agent, env = setting()
    pieces = read(log(), agent, env, save=save)
    forms = [{k: (v.shape, v.dtype) for k, v in x.items()} for x in [zero_frame(agent)]]
    assert [{k: (v.shape[1:], v.dtype) for k, v in x.items()} for x in pieces] == forms * 3
    assert column(pieces, "sample") == [[-1, -0.5], [0, 0.5, 1], [0.5, 0]]
    assert column(pieces, "next.observation") == [[2, 102], [6, 8, 108], [12, 112]]
    assert column(pieces, "done") == [[0, 1], [0, 0, 1], [0, 1]]
    assert column(pieces, "terminated") == [[0, 1], [0, 0, 0], [0, 0]]


def test_without_next_observations_a_step_that_was_cut_off_is_left_out():
    pieces = read(log(next_observations=None))
    assert column(pieces, "reward") == [[0, 1], [2, 3], [5]]
    assert column(pieces, "next.observation") == [[2, 2], [6, 8], [12]]
    assert column(pieces, "done") == [[0, 1], [0, 1], [1]]
    assert column(pieces, "terminated") == [[0, 1], [0, 0], [0]]


@pytest.mark.parametrize("timeouts", [None, np.zeros(7)])
@pytest.mark.parametrize("jitter", [0, 1e-2])
def test_an_episode_ends_where_the_next_observation_does_not_follow(timeouts, jitter):
    after = log()["observations"] + 2 + jitter
    after[3] = -1
    pieces = read(log(next_observations=after, timeouts=timeouts))
    assert column(pieces, "reward") == [[0, 1], [2, 3], [4, 5, 6]]


def test_rows_in_no_order_are_named():
    with pytest.warns(UserWarning, match="after 4 of its 7 steps"):
        assert len(read(log(next_observations=np.full((7, 2), -1)))) == 7


def test_dotted_entries_under_another_name_are_named():
    with pytest.raises(UsageError, match="has 'next_obs' and no 'next_observations'"):
        read(log(next_observations=None) | {"next_obs.place": np.zeros(7)})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=7, max_size=7), st.integers(1, 300), st.booleans())
def test_the_size_of_a_piece_and_the_order_in_memory_change_nothing(flags, size, has_next):
    ends = {"terminals": np.array([1, *flags[1:]]) == 1, "timeouts": np.array(flags) == 2}
    arrays = log(**ends) if has_next else log(**ends, next_observations=None)
    made = setting()
    whole = joined(read(arrays, *made))
    arrays["observations"] = np.asfortranarray(arrays["observations"].astype(">f4"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(npz, "PIECE_BYTES", size)
        torch.testing.assert_close(joined(read(arrays, *made)), whole)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_file_is_never_in_memory_whole(save, monkeypatch):
    monkeypatch.setattr(npz, "PIECE_BYTES", 1 << 18)
    save("log.npz", observations=np.ones((20_000, 100)), actions=np.ones(20_000))
    made = setting(obs=box(100))
    tracemalloc.start()
    logged = Demonstrations("log.npz", *made, Ranks(CPU), acting_only=True)
    count = sum(len(piece["done"]) for piece in logged)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == logged.count == 20_000 and peak < 2e6  # The observations take 16e6 bytes.


def test_parts_go_by_dotted_name_and_discrete_ones_count_from_their_start():
    image = spaces.Box(0, 255, (2, 2), np.uint8)
    obs = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3, start=5), box(1)]), reward=image)
    act = spaces.Dict(x=spaces.Discrete(2, start=-1), y=spaces.MultiDiscrete([3, 4]))
    agent, env = setting("dqn", obs, act)
    arrays = {
        **{"observations.a.0": [[7.0], [5.0]], "observations.a.1": [0.5, 1]},
        **{"observations.reward": np.full((2, 2, 2), 200), "rewards": [0, 0]},
        **{"actions.x": [0, -1], "actions.y": [[2, 1], [0, 3]]},
        **{"terminals": [0, 1], "timeouts": [0, 0]},
    }
    (frames,) = read(arrays, agent, env)
    assert frames["now.a.0"].tolist() == [2, 0] and frames["now.reward"].dtype is torch.uint8
    assert frames["sample"].tolist() == [[12 + 2 * 4 + 1], [3]]
    assert agent.head.action(frames["sample"])["action", "y"].tolist() == arrays["actions.y"]


def test_actions_beyond_the_bounds_are_clipped_with_a_warning():
    with pytest.warns(UserWarning, match="actions of 2 of its 7 steps lie outside"):
        pieces = read(log(actions=[-3, 9, 4.00001, 2, 2, 2, 2]), *setting("ppo"))
    assert joined(pieces)["sample"][:3, 0].tolist() == [-1, 1, 1]


def with_value(name, row, value):
    values = log()[name].astype(float)
    values[row] = value
    return {name: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("observations", 5, np.nan), "'observations' is nan at row 5"),
        (with_value("rewards", 2, -np.inf), "'rewards' is -inf at row 2"),
        (with_value("next_observations", 6, 1e300), "'next_observations' is 1e.300 at row 6"),
        (with_value("terminals", 3, 0.5), "'terminals' is 0.5 at row 3.*from 0 to 1"),
        ({"actions": np.zeros((7, 2))}, r"'actions' has the shape \(2,\).*has \(1,\)"),
        ({"observations": np.zeros((8, 2))}, "has 7 rows, and 'observations' has 8"),
        ({"rewards": 1.0}, r"'rewards' has the shape \(\)"),
        ({"actions": np.array([{}] * 7)}, "'actions' holds pickled objects"),
        ({"actions": ["1"] * 7}, "'actions' holds <U1"),
        ({"rewards": None}, "no entry 'rewards'.*It has observations, next_"),
        ({"timeouts": None, "next_observations": None}, "no entry 'timeouts'"),
        ({"timeouts": None, "truncations": np.ones(7)}, "'truncations' and no 'timeouts'"),
    ],
)
def test_a_bad_entry_is_named(changes, message, monkeypatch):
    monkeypatch.setattr(npz, "PIECE_BYTES", 200)
    with pytest.raises(UsageError, match=f"log.npz.*{message}"):
        read(log(**changes))


class Telltale:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled(tmp_path):
    with pytest.warns(UserWarning, match="'infos' holds pickled objects, and is not read"):
        assert len(read(log(infos=np.array([Telltale()] * 7)))) == 3
    with pytest.raises(UsageError, match="'observations.a'.*'observations' holds pickled"):
        read(log(observations=Telltale()), *setting(obs=spaces.Dict(a=box(1), b=box(1))))
    assert not list(tmp_path.rglob("unpickled"))


def test_a_damaged_or_absent_file_is_named(tmp_path):
    made = (*setting(), Ranks(CPU))
    np.savez("log.npz", **log())
    with zipfile.ZipFile("log.npz") as whole, zipfile.ZipFile("short.npz", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: -8 if name == "actions.npy" else None])
    with open("text.npz", "w") as file:
        file.write("observations,actions")
    expected = {
        "short.npz": "'actions' cannot be read",
        "text.npz": "text.npz: it cannot be read",
        "gone.npz": "no file gone.npz",
        "log.hdf5": "FILE.npz or minari:",
    }
    for source, message in expected.items():
        with pytest.raises(UsageError, match=message):
            episodes(source, *made)


def test_a_discrete_action_has_to_be_in_its_space_and_in_its_mask():
    obs = spaces.Dict(x=box(1), action_mask=spaces.MultiBinary(3))
    made = setting("dqn", obs, spaces.Discrete(3))
    arrays = {"observations.x": [0, 0], "observations.action_mask": [[1, 1, 1], [1, 0, 1]]}
    arrays |= {"rewards": [0, 0], "terminals": [0, 1], "timeouts": [0, 0]}
    assert column(read(arrays | {"actions": [1, 2]}, *made), "sample") == [[1, 2]]
    with pytest.raises(UsageError, match="action at row 1 is one that its mask rules out"):
        read(arrays | {"actions": [1, 1]}, *made)
    with pytest.raises(UsageError, match="'actions' is 3 at row 0.*from 0 to 2"):
        read(arrays | {"actions": [3, 0]}, *made)


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_an_env_whose_units_follow_statistics_is_refused(wrapper):
    with pytest.raises(UsageError, match=f"{wrapper} does, so logged ones would be in other units"):
        read(log(), *setting(wrapper=getattr(gymnasium.wrappers, wrapper)))
