"""Evaluation while training, the best checkpoint, videos, and comparing runs."""

import json
import shutil
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.launch import words
from support.runs import Toy, files_in, frames, rows, run, settings_for, toy

from torchrl_ext import UsageError
from torchrl_ext.cli import main
from torchrl_ext.runs.comparison import read_runs

OFTEN = {"run_dir": "run", "eval.every_frames": 16, "checkpoint.every_frames": 16}


class Paid(Toy):
    wage = 1.0

    def __init__(self, **arguments):
        super().__init__(pay=lambda env, action: env.wage, **arguments)


def paying(*wages):
    """Makes the evaluation after each iteration give five times that wage."""
    return [lambda iteration: iteration.set_env("wage", wages[iteration.frames // 16 - 1])]


def best():
    return torch.load("run/checkpoints/best.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "more"),
    [
        ("ppo", "torch:Pendulum", {"fuse": "exact", "model.recurrent": "gru"}),
        ("ppo", "gym:CartPole-v1", {}),
        ("sac", "gym:Pendulum-v1", {}),
        ("dqn", "torch:CartPole", {}),
    ],
)
def test_evaluating_does_not_change_what_is_learnt(algo, env, more):
    watched, alone = run(env, {**more, **OFTEN}, algo), run(env, more, algo)
    assert watched["weights_sha256"] == alone["weights_sha256"]
    assert frames("run", "evaluations.csv") == [16, 32, 48]
    last = float(rows("run", "evaluations.csv")[-1]["eval_return"])
    assert last == watched["eval_return"] == pytest.approx(alone["eval_return"])


def waged_by_its_policy():
    """An env that pays the action, and a callback that sets each iteration's policy."""
    networks, biases = [], [0.1, 0.9, 0.2, 0.3, 0.4, 0.5, 0.6]

    def factory(role, shapes, outputs):
        networks.append(torch.nn.Linear(3, outputs))
        return networks[-1]

    def steer(iteration):
        for each in networks:
            each.weight.data.zero_(), each.bias.data.fill_(biases[iteration.frames // 16 - 1])

    class Paying(Toy):
        wage = 10.0

        def __init__(self):
            super().__init__(pay=lambda env, action: env.wage * float(action[0]))

    return Paying, {**OFTEN, "model.factory": factory}, steer


def test_the_best_is_judged_in_the_env_as_the_curriculum_has_made_it():
    env, settings, steer = waged_by_its_policy()
    summary = run(env, settings | {"total_frames": 64}, callbacks=[steer, *paying(10, 10, 1, 1)])
    assert (best()["frames"], summary["best_eval_return"]) == (32, pytest.approx(4.5))
    assert summary["eval_return"] == pytest.approx(1.5), "the present weights are put back"
    summary = run(env, settings | {"total_frames": 80}, callbacks=[steer, *paying(*[-1] * 5)])
    assert (best()["frames"], summary["best_eval_return"]) == (80, pytest.approx(-2))


def test_the_best_is_judged_again_under_other_keys_of_evaluation():
    env, settings, steer = waged_by_its_policy()
    run(env, settings | {"eval.max_steps": 1}, callbacks=[steer])
    summary = run(env, settings | {"total_frames": 64}, callbacks=[steer])
    assert (best()["frames"], summary["best_eval_return"]) == (32, pytest.approx(45))


def test_episodes_that_the_default_limit_cuts_are_named(monkeypatch):
    monkeypatch.setattr("torchrl_ext.training.evaluation.evaluator.DEFAULT_STEPS", 3)
    with pytest.warns(UserWarning, match="eval.max_steps=3 cuts episodes"):
        assert run(Toy, {"eval.max_steps": 3})["eval_return"] == 3


def test_the_best_is_spared_by_pruning_and_remembered_on_resuming(capsys):
    env, settings, steer = waged_by_its_policy()
    run(env, settings | {"total_frames": 96}, callbacks=[steer])
    summary = run(env, settings | {"total_frames": 112}, callbacks=[steer])
    found = best()["frames"], summary["best_eval_return"], summary["eval_return"]
    assert found == pytest.approx((32, 45, 30))
    assert len(list(Path("run/checkpoints").iterdir())) == 3 + 1
    assert frames("run", "evaluations.csv") == list(range(16, 113, 16))
    assert main(["eval", "run/checkpoints/best.pt"]) == 0
    assert "Evaluation return 45.0" in capsys.readouterr().out.splitlines()[-1]
    assert main(["export", "run/checkpoints/best.pt"]) == 0 and Path("run/policy-best.pt2").exists()


def test_a_run_stops_at_its_target_and_stays_stopped():
    settings = {**OFTEN, "eval.stop_return": 10, "total_frames": 160}
    for _ in range(2):
        assert run(Paid, settings, callbacks=paying(1, 2, 3))["frames"] == 32


def test_a_lone_checkpoint_of_a_stranger_imports_only_code_that_is_given(capsys, monkeypatch):
    run("py:support.runs:Toy", OFTEN)
    shutil.copy("run/checkpoints/best.pt", "lone.pt")
    assert main(["eval", "lone.pt"]) == 0
    monkeypatch.setenv("XDG_STATE_HOME", "another home")
    assert main(["eval", "lone.pt"]) == 2
    assert "env.name is py:support.runs:Toy" in capsys.readouterr().err
    assert main(["eval", "lone.pt", "env.name=py:support.runs:Toy"]) == 0


class Drawn(Toy):
    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((16, 16, 3), 40 * self.t, np.uint8)


def test_any_env_that_renders_is_filmed_also_during_training():
    run(Drawn, {**OFTEN, "eval.video": True})
    assert main(["eval", "run", "--video", "last.gif"]) == 0
    films = [*Path("run/videos").iterdir(), "last.gif"]
    assert len(films) == 4
    for film in films:
        assert [int(picture.flat[0]) for picture in imageio.mimread(film)] == [40, 80, 120, 160]


def test_an_env_that_draws_nothing_is_refused_before_training():
    with pytest.raises(UsageError, match="draws no picture"):
        run(toy(act=spaces.Discrete(2)), {**OFTEN, "eval.video": True})
    assert not Path("run").exists()


def seeded_wage(wage=1.0):
    return Toy(pay=lambda env, action: wage, info=lambda env: {"twice": 2 * wage})


@pytest.mark.parametrize(
    ("edit", "frames"),
    [
        (str.rstrip, [16, 32, 48]),
        (lambda text: text.replace("\n32,", "\nn/a,"), [16, 48]),
        (lambda text: text.replace(",", ";"), []),
    ],
)
def test_comparing_reads_every_row_of_an_edited_table_or_says_so(edit, frames, recwarn):
    table = Path(run(Toy, {"run_dir": "run"})["run_dir"], "metrics.csv")
    table.write_text(edit(table.read_text()))
    (read,) = read_runs([table.parent])
    assert list(read.series.get("lr", [[]])[0]) == frames
    assert any("rows of" in str(each.message) for each in recwarn) == (len(frames) < 3)


def test_seeds_are_trained_by_one_command_and_compared_by_their_settings(capsys):
    for wage in (1, 3):
        more = {"env.name": seeded_wage, "env.info_keys": ["twice"], "env.kwargs.wage": wage}
        run(seeded_wage, {**more, "run_dir": f"all/{wage}"})
    name = json.dumps(f"py:{__name__}:seeded_wage")
    settings = settings_for(more={**more, "env.name": name, "run_dir": "all/seeds"})
    assert main(["train", *words(settings), "--seeds", "1,2"]) == 0
    before, _ = files_in("all"), capsys.readouterr()
    assert main(["compare", "all", "--metric", "eval_return", "--metric", "info/twice"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [" ".join(line[:5] + line[6:]) for line in lines[1:3] + lines[4:6]] == [
        "5 0 5 5 1 env.kwargs={wage: 1}",
        "15 0 15 15 3 env.kwargs={wage: 3}",
        "2 0 2 2 1 env.kwargs={wage: 1}",
        "6 0 6 6 3 env.kwargs={wage: 3}",
    ]
    assert Path("compare.png").stat().st_size and files_in("all") == before
    assert main(["compare", "all", "--metric", "info/twic"]) == 2
    assert "Did you mean 'info/twice'" in capsys.readouterr().err
