"""Neither an evaluation, a video nor a state that cannot be saved costs any training."""

import collections
import functools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support.runs import Toy, frames, rows, run

from torchrl_ext import UsageError, load_policy
from torchrl_ext.training.signals import Interrupted

OFTEN = {"run_dir": "run", "eval.every_frames": 16}


def saved():
    return sorted(int(path.stem) for path in Path("run/checkpoints").glob("0*.pt"))


def with_evaluation_that(act):
    """An env whose copies, beyond the two that train, call this at each step."""
    made = []

    def make():
        made.append(len(made) >= 2)
        return Toy(pay=lambda env, action, later=made[-1]: float(later and act() is None))

    return make


def test_each_evaluation_finds_its_frames_saved_and_the_spare_checkpoints_go():
    found = set()
    env = with_evaluation_that(lambda: found.add((frames()[-1], saved()[-1])))
    run(env, OFTEN | {"total_frames": 80, "checkpoint.every_frames": 32})
    assert found == {(each, each) for each in range(16, 81, 16)}
    assert saved() == [32, 64, 80]


def test_training_goes_on_past_an_evaluation_that_fails():
    def crash():
        assert frames()[-1] != 32, "the simulator has crashed"

    with pytest.warns(UserWarning, match="evaluation at 32 frames failed with .*has crashed"):
        assert run(with_evaluation_that(crash), OFTEN)["eval_return"] == 5
    assert frames("run", "evaluations.csv") == [16, 48]


@pytest.mark.filterwarnings("ignore:torchrl_ext")
def test_a_last_evaluation_that_fails_leaves_the_whole_run():
    with pytest.raises(ZeroDivisionError) as caught:
        run(with_evaluation_that(lambda: 1 / 0), OFTEN)
    assert "The run is saved in run." in caught.value.__notes__ and saved() == [48]
    assert load_policy("run")([0, 0, 0]).shape == (1,)


def test_a_signal_ends_an_evaluation_which_a_resume_then_makes_up_for():
    steps = []

    def stop():
        steps.append(1)
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        env = with_evaluation_that(lambda: None if Path("calm").exists() else stop())
        run(env, settings := OFTEN | {"eval.episodes": 100})
    assert len(steps) <= 100 and saved() == [16] and not frames("run", "evaluations.csv")
    Path("calm").touch()
    run(env, settings)
    assert frames("run", "evaluations.csv") == [16, 32, 48]


def test_a_video_that_fails_is_all_that_is_lost():
    class Dark(Toy):
        def render(self):
            assert self.t == 0 or frames()[-1] > 16, "no display"
            return np.zeros((8, 8, 3), np.uint8)

    with pytest.warns(UserWarning, match="a video is lost to .*no display"):
        run(Dark, OFTEN | {"eval.video": True})
    assert frames("run", "evaluations.csv") == [16, 32, 48] and len(os.listdir("run/videos")) == 2


class Counter:
    def __init__(self, first=0):
        self.count = first

    def __call__(self, iteration):
        self.advance(iteration)

    def advance(self, iteration):
        iteration.metrics["count"] = self.count = self.count + 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Levels(Toy):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.parametrize(
    ("env", "callback", "message"),
    [(Toy, Counter(collections.deque()), "Counter holds a deque"), (Levels, id, "holds a set")],
)
def test_a_state_that_cannot_be_saved_is_refused_at_the_start(env, callback, message):
    with pytest.raises(UsageError, match=message):
        run(env, {"run_dir": "run"}, callbacks=[callback])
    assert not Path("run").exists()


def test_a_state_that_turns_so_later_is_left_out():
    counter = Counter()
    spoil = lambda iteration: setattr(counter, "state_dict", lambda: {"count": {1}})  # noqa: E731
    with pytest.warns(UserWarning, match="holds a set.*Checkpoints lack it"):
        run(Toy, {"run_dir": "run"}, callbacks=[counter, spoil])
    with pytest.warns(UserWarning, match="was not saved, and starts anew"):
        run(Toy, {"run_dir": "run", "total_frames": 64}, callbacks=[Counter(), id])
    assert [row["count"] for row in rows("run")] == ["1", "2", "3", "1"]


@pytest.mark.parametrize(
    "as_callback", [lambda x: x.advance, lambda x: functools.partial(Counter.advance, x)]
)
def test_the_object_behind_a_callback_is_saved(as_callback):
    for total in (32, 48):
        run(Toy, {"run_dir": "run", "total_frames": total}, callbacks=[as_callback(Counter())])
    assert [row["count"] for row in rows("run")] == ["1", "2", "3"]


def test_a_resume_without_a_callback_says_so():
    def harder(iteration):
        iteration.metrics |= {"level ": 1, **({"late": 1} if iteration.frames > 16 else {})}

    run(Toy, {"run_dir": "run"}, callbacks=[harder])
    assert [row["level"] for row in rows("run")] == ["1"] * 3
    with pytest.warns(UserWarning, match="without its callback harder"):
        run(Toy, {"run_dir": "run", "total_frames": 64})


def test_each_env_gets_a_value_of_its_own():
    def burn(env, action):
        env.fuel -= 1
        return float(env.fuel[0])

    class Burner(Toy):
        def __init__(self):
            super().__init__(pay=burn)
            self.fuel = np.zeros(1)

    paid, full = [], np.array([8.0])

    def refuel(iteration):
        paid.append(iteration.batch["next", "reward"].squeeze(-1).tolist())
        iteration.set_env("fuel", full)

    run(Burner, callbacks=[refuel])
    assert paid[-1] == [list(range(7, -1, -1))] * 2 and full == 8


def test_a_value_with_a_row_for_each_env_serves_any_number_of_them():
    costs = [lambda iteration: iteration.set_env("ctrl_cost_weight", torch.tensor([0.0, 1e9]))]
    more = {"eval.episodes": 3, "eval.max_steps": 2, "model.init": "uniform"}
    summary = run("mujoco:Hopper", more, callbacks=costs)
    assert summary["eval_return"] == pytest.approx(summary["eval_return_min"] / 3, rel=1e-3)
