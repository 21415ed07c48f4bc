"""The keys, the metrics and the names of a user's algorithm."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import pytest
import torch
from support.launch import finish, torchrun, words
from support.own import Idle, column, train_own
from support.runs import settings_for

from torchrl_ext import RunError, UsageError, load_policy
from torchrl_ext.config.loading import load_config, parse_override


class Odd(Idle):
    class Config:
        betas: tuple[float, float] = (0.9, 0.999)
        widths: tuple[int, ...] = (1,)
        limit: float = math.inf
        optimizer: Literal["Adam", "SGD"] = "Adam"
        bits: Literal[8, 16] = 8
        anything: Any = None
        weights: dict = {"speed": 1.0}  # noqa: RUF012
        scales: dict[str, float] = {"speed": 1.0}  # noqa: RUF012
        names: Sequence[str] = ("a",)

    def setup(self):
        SEEN.append(vars(self.config))


SEEN = []
TYPED = {
    "betas=[0.5,1]": (0.5, 1.0),
    "widths=[2,3,4]": (2, 3, 4),
    "limit=-inf": -math.inf,
    "optimizer=sgd": "SGD",
    "bits=16": 16,
    "anything=3": 3,
    "weights.size=2": {"speed": 1.0, "size": 2},
    "scales.speed=2": {"speed": 2.0},
    "names=[b,1]": ["b", "1"],
}


@pytest.mark.parametrize("given", [{}, TYPED])
def test_keys_of_any_type_can_be_typed_and_stay_so_on_resuming(given):
    SEEN.clear()
    train_own(Odd, dict(parse_override(f"algo.{each}") for each in given))
    assert train_own(Odd, {"total_frames": 64})["frames"] == 64
    expected = {n: getattr(Odd.Config, n) for n in Odd.Config.__annotations__}
    expected |= {text.split("=")[0].split(".")[0]: value for text, value in given.items()}
    assert [{n: each[n] for n in expected} for each in SEEN] == [expected] * 2


@pytest.mark.parametrize(
    ("typed", "message"),
    [("betas=[1]", "a list of 2 items"), ("bits=9", "8, 16"), ("limit=nan", "a number")],
)
def test_a_value_of_another_type_is_refused(typed, message):
    with pytest.raises(UsageError, match=message):
        load_config("ppo", [("algo.name", Odd), parse_override(f"algo.{typed}")])


def test_a_default_that_no_file_can_hold_is_refused():
    class Typeful(Idle):
        class Config:
            activation: type = torch.nn.Tanh

    with pytest.raises(UsageError, match="activation must hold numbers, text"):
        train_own(Typeful)


def test_its_own_members_may_have_any_of_our_names():
    names = ("learn_from", "replay_buffer", "fit", "adam", "actor", "sizes", "device", "loss")

    class Older(Idle):
        def setup(self):
            vars(self).update(dict.fromkeys(names, 0))
            self.optimizer = torch.optim.SGD(self.agent.parameters(), 0.1)

        def update(self, batch):
            self.step(self.optimizer, self.predict(batch).value.mean())
            self.actor += 1
            return {"count": self.actor}

    train_own(Older), train_own(Older, {"total_frames": 64})
    assert column("count") == [1, 2, 3, 4]


def test_the_agent_cannot_be_replaced_but_may_be_compiled():
    class Compiling(Idle):
        def setup(self):
            self.agent = torch.compile(self.agent)

    assert load_policy(train_own(Compiling)["run_dir"])([0.0] * 3).shape == (1,)
    replacing = type("Mine", (Idle,), {"setup": lambda s: setattr(s, "agent", torch.nn.Identity())})
    with pytest.raises(UsageError, match="self.agent"):
        train_own(replacing, {"run_dir": "other"})


def test_layers_that_a_loaded_policy_would_lack_are_refused():
    class Swapping(Idle):
        def setup(self):
            self.agent.actor.body[1] = torch.nn.GELU()

    with pytest.raises(UsageError, match="changed the layers"):
        train_own(Swapping)


def test_what_it_adds_to_the_agent_is_resumed_and_the_policy_loads():
    class Adding(Idle):
        def setup(self):
            self.agent.counter = torch.nn.Parameter(torch.zeros(()))

        def update(self, batch):
            return {"count": self.agent.counter.detach().add_(1)}

    train_own(Adding), train_own(Adding, {"total_frames": 64})
    assert column("count") == [1, 2, 3, 4]
    assert load_policy("run")([0.0] * 3).shape == (1,)


def test_only_weights_that_are_not_finite_end_a_run():
    class Sparse(Idle):
        def setup(self):
            self.best, self.other = torch.tensor(-math.inf), torch.nn.Linear(1, 1)

        def update(self, batch):
            if self.progress > 0.7:
                self.other.bias.data.fill_(math.nan)
            return {"bonus": batch["next", "reward"][:0].mean(), "best": self.best, "one": 1}

    train_own(Sparse)
    assert (column("bonus"), column("best"), column("one")) == ([None] * 3, [None] * 3, [1] * 3)
    with pytest.raises(RunError, match="weights are not finite"):
        train_own(Sparse, {"total_frames": 64})


@pytest.mark.slow
def test_ranks_pool_metrics_by_name_and_keep_their_networks_equal(tmp_path):
    own = {"algo.name": "py:support.own:Uneven", "env.name": "torch:Pendulum", "run_dir": "run"}
    settings = settings_for("own", {**own, "fuse": "exact", "total_frames": 64})
    finish(torchrun(tmp_path, "-m", "torchrl_ext", "train", *words(settings)))
    logged = [column(name) for name in ("wins", "losses", "odd", "rank", "updates")]
    assert logged == [[value] * 2 for value in (1, 5, 2, 0.5, 4)]
    first, second = (torch.load(f"critic{rank}.pt") for rank in "01")
    assert torch.equal(first["0.weight"], second["0.weight"])
