"""What a user's algorithm reads of frames, and the minibatches that it gets."""

import math

import pytest
import torch
from gymnasium import spaces
from support.own import Idle, Remembering, train_own
from support.runs import box, toy
from tensordict import TensorDict

from torchrl_ext import UsageError


def inside(check, more=None, setup=None, **members):
    """Call `check(algorithm, batch)` as each of three updates."""
    calls = []
    members |= {"update": lambda self, batch: calls.append(check(self, batch))}
    train_own(type("Mine", (Idle,), {"setup": setup or Idle.setup, **members}), more)
    assert len(calls) == 3
    return calls


@pytest.mark.parametrize(
    "act",
    [
        spaces.Box(2, 3, (2,)),
        spaces.Discrete(3, start=5),
        spaces.Dict(a=box(2, 2), b=spaces.MultiDiscrete([2, 3])),
    ],
)
def test_predict_reads_the_action(act):
    def check(self, batch):
        torch.testing.assert_close(self.predict(batch).log_prob, batch["log_prob"])  # Some clip.
        others = batch.copy().update(batch.select("action")[[1, 0]])
        logged = others.select("observation", "action")
        assert not torch.equal(self.predict(others).log_prob, batch["log_prob"])
        return self.predict(logged).log_prob - self.predict(others).log_prob

    differences = inside(check, {"env.name": toy(act=act), "model.log_std_init": -0.5})
    assert (torch.cat(differences).abs() < 1e-5).float().mean() > 0.5


def test_the_log_probability_of_a_logged_action_is_that_on_paper():
    def check(self, batch):
        frames = TensorDict({"observation": torch.zeros(1, 3), "action": torch.tensor([[4.0]])}, 1)
        return self.predict(frames).log_prob.item()

    first = inside(check, {"env.name": toy(act=spaces.Box(0, 4, (1,)))})[0]
    assert first == pytest.approx(-0.5 - math.log(2 * math.pi) / 2)  # 1 from a mean of 0.


def test_advantages_are_those_on_paper():
    def check(self, batch):
        ends = {"done": [False, True, True, False], "terminated": [False, False, True, False]}
        after = {name: torch.tensor([x])[..., None] for name, x in ends.items()}
        frames = TensorDict({"next": after | {"reward": torch.ones(1, 4, 1)}}, [1, 4])
        found = self.advantages(frames, 0.5, 0.5, torch.ones(1, 4), torch.full((1, 4, 1), 4.0))
        return [each.tolist() for each in found]

    assert inside(check)[0] == [[[2.5, 2, 0, 2]], [[3.5, 3, 1, 3]]]


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_any_slice_of_a_recurrent_batch_gives_what_acted(cell):
    def check(self, batch):
        for frames in (batch, batch[:, 3:], batch[:, ::2], batch.view(-1), batch.view(4, 4)):
            log_prob, _, value = self.predict(frames)
            torch.testing.assert_close([log_prob, value], [frames["log_prob"], frames["value"]])
        goes_on = ~batch["next", "done"][:, :-1, 0]
        following = self.value(batch["next"])[:, :-1]
        torch.testing.assert_close(following[goes_on], batch["value"][:, 1:][goes_on])

    inside(check, {"model.recurrent": cell, "model.normalize_observations": False})


def test_gradients_flow_back_to_the_start_of_the_episode():
    def check(self, batch):
        seen = batch["observation"].clone().requires_grad_()
        last = self.outputs(batch.copy().set("observation", seen))[0, -1].sum()
        return torch.autograd.grad(last, seen)[0][0].any(-1).tolist()

    assert inside(check, Actor=Remembering)[0] == [False] * 5 + [True] * 3


def test_each_epoch_has_each_frame_once_and_metrics_are_averaged():
    def check(self, batch):
        seen = []

        def learn(frames):
            seen.append(frames["n"])
            sparse = {"first": frames["n"].max() * 0 + 7} if len(seen) == 1 else {}
            return {"mean": frames["n"].mean(), "calls": len(seen), "no": math.nan, **sparse}

        metrics = self.fit(learn, batch.set("n", torch.arange(16.0).view(2, 8)), 2, 4)
        assert [sorted(each.tolist()) for each in torch.cat(seen).chunk(2)] == [[*range(16)]] * 2
        assert math.isnan(metrics.pop("no"))
        return metrics

    assert inside(check) == [{"mean": 7.5, "calls": 4.5, "first": 7}] * 3


def test_a_buffer_gives_sums_of_rewards_with_their_discount():
    def setup(self):
        self.buffer = self.replay_buffer(n_step=2, gamma=0.5, batch_size=200, buffer_frames=99)

    def check(self, batch):
        seen = []
        assert self.buffer.fit(seen.append, 0) == {}
        self.buffer.add(batch)
        self.buffer.fit(seen.append, 1)
        (frames,) = seen
        assert (frames["action"] == frames["sample"].clamp(-1, 1)).all()
        return {*map(tuple, torch.cat([frames["next", "reward"], frames["discount"]], 1).tolist())}

    assert inside(check, setup=setup)[0] == {(1.5, 0.25), (1.5, 0), (1, 0)}


def test_a_prioritized_buffer_draws_by_the_errors_that_it_is_given():
    def setup(self):
        self.buffer = self.replay_buffer(prioritized=True, priority_alpha=1, buffer_frames=16)

    def check(self, batch):
        def learn(frames):
            frames["td_error"] = is_last = frames["next", "done"].float()
            return {"share": is_last.mean(), "weight": frames["priority_weight"].amax()}

        self.buffer.add(batch)
        first, second = (self.buffer.fit(learn, 1) for _ in range(2))
        with pytest.raises(UsageError, match="td_error"):
            self.buffer.fit(lambda frames: None, 1)
        return first["share"] < 0.5, second["share"] > 0.99, second["weight"]

    assert inside(check, setup=setup) == [(True, True, 1)] * 3


def test_a_batch_may_be_kept():
    kept = inside(lambda self, batch: (batch, batch.clone()))
    assert all((batch == copy).all() for batch, copy in kept)


def test_its_networks_follow_the_precision():
    def setup(self):
        self.critics = torch.nn.ModuleList([torch.nn.Linear(3, 64)])

    def check(self, batch):
        found = self.critics[0](self.observe(batch))
        return found.dtype, torch.equal(found, found.bfloat16().float())

    assert inside(check, {"precision": "bfloat16"}, setup)[0] == (torch.float32, True)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda s, b: s.predict(b.select("action")), "lack 'observation'"),
        (lambda s, b: s.fit(b, print), "function first"),
        (lambda s, b: s.fit(print, b, minibatches=17), "17 minibatches of 16 frames"),
        (lambda s, b: s.fit(print, b, epochs=0.5), "epochs of fit"),
        (lambda s, b: s.fit(print, b.set("v", s.value(b))), "'v' of the frames for fit needs a"),
        (lambda s, b: s.fit(lambda f: {"all": f["value"]}, b), "'all' of lambda is not one"),
        (lambda s, b: s.advantages(b, 1, 1, torch.ones(16)), r"for each frame, \[2, 8\]"),
        (lambda s, b: s.replay_buffer(), "in setup"),
        (lambda s, b: s.adam(s.agent, 1), "in setup"),
    ],
)
def test_a_mistake_is_named(check, message):
    with pytest.raises(UsageError, match=message):
        inside(check)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_step_is_torchs_and_leaves_weights_that_the_loss_does_not_reach(is_ours):
    def setup(self):
        self.pairs = [[torch.ones(2, requires_grad=True) for _ in "ab"] for _ in "12"]
        self.own = (
            self.adam(self.pairs[0], 0.1) if is_ours else torch.optim.Adam(self.pairs[0], 0.1)
        )
        self.plain = torch.optim.Adam(self.pairs[1], 0.1)

    def check(self, batch):
        count = 1 if self.progress else 2
        first, second = (sum(x.square().sum() for x in pair[:count]) for pair in self.pairs)
        self.step(self.own, first)
        self.plain.zero_grad(), second.backward(), self.plain.step()
        torch.testing.assert_close(*self.pairs)
        with pytest.raises(UsageError, match="does not depend on any weight"):
            self.step(self.own, self.value(batch).mean())

    inside(check, setup=setup)


def test_a_reward_that_nothing_calls_is_named():
    with pytest.warns(UserWarning, match="only a class with `extends` has its reward called"):
        inside(lambda *_: None, reward=lambda self, batch: 0)


def test_weights_that_two_adams_share_are_refused():
    with pytest.raises(UsageError, match="a second adam"):
        inside(lambda *_: None, setup=lambda s: (s.adam(s.agent, 1), s.adam(s.agent.actor, 1)))
