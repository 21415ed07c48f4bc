"""Reading a sweep. None of this needs Ray."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.launch import ROOT

from torchrl_ext import train, tune
from torchrl_ext.config.sweep import load_sweep


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 4))
def test_draws_keep_their_bounds_and_more_samples_only_add_trials(seed, samples):
    space = {
        "algo": {"lr": {"loguniform": [1e-5, 1e-2]}, "epochs": {"uniform": [2, 4]}},
        "model.hidden": {"choice": [[8], [8, 8]]},
        "seed": {"grid": [1, 2]},
    }
    fewer, more = (
        load_sweep({"space": space, "seed": seed, "samples": n}).trials
        for n in (samples, samples + 1)
    )
    assert more[:-2] == fewer and [t.config.seed for t in fewer] == [1, 2] * samples
    for trial in more:
        assert 1e-5 <= trial.config.algo.lr == trial.settings["algo.lr"] <= 1e-2
        assert trial.config.algo.epochs in (2, 3, 4) and trial.config.model.hidden in ([8], [8, 8])
    assert len({trial.config.algo.lr for trial in more}) > samples


def test_over_an_envs_arguments_uniform_draws_fractions_and_randint_whole_numbers():
    space = {"env.kwargs.g": {"uniform": [0, 1]}, "env.kwargs.n": {"randint": [0, 1]}}
    drawn = [trial.config.env.kwargs for trial in load_sweep({"space": space, "samples": 9}).trials]
    assert all(0 < each["g"] < 1 for each in drawn) and {each["n"] for each in drawn} == {0, 1}


@pytest.mark.parametrize("path", sorted(ROOT.glob("sota-implementations/*/sweep*.yaml")))
def test_the_example_sweeps_load(path):
    assert len(load_sweep(path).trials) > 1


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"space": {"algo.lrr": {"grid": [1]}}}, "Did you mean 'algo.lr'"),
        ({"space": {"algo.lr": {"loguniform": [0, 1]}}}, "rising numbers above 0"),
        ({"space": {"algo.lr": {"unifrom": [0.1, 1]}}}, "Did you mean 'uniform'"),
        ({"space": {"algo.lr": 0.1}}, "needs one of uniform"),
        ({"space": {"algo.gamma": {"uniform": [0.9, 1.001]}}}, "at most 1"),
        ({"space": {"run_dir": {"grid": ["a"]}}}, "same for all trials"),
        ({"space": {"seed": {"grid": list(range(101))}}, "samples": 100}, "the most is 10,000"),
        ({"sample": 3}, "Did you mean 'samples'"),
        ({"resources": {"gpu": 2}}, "at most 1"),
        ({"overrides": [1]}, "is a mapping"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts(sweep, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=message):
        tune({**sweep, "run_dir": tmp_path / "sweep"})
    assert not list(tmp_path.iterdir())


def test_helpers_need_learners():
    with pytest.raises(ValueError, match="env.num_workers"):
        train("ppo", {"ray.helpers": 2})
