"""Users' updates on cards, against the plain function on the same card."""

import math

import pytest
import torch
from support.scripts import returns_of
from support.twins import Learner, batches, compare
from tensordict import TensorDict
from torch import optim
from torchrl.modules import GRUModule, LSTMModule
from workloads import updates

from torchrl_ext import fuse
from torchrl_ext.jit.calls import Calls

pytestmark = pytest.mark.accelerator


@pytest.mark.also_simulated
@pytest.mark.parametrize("foreach", [False, True])
def test_adam_with_a_schedule_and_a_logged_loss(card, foreach):
    def script(wrap):
        learner, losses = Learner(optim.AdamW, card.torch, foreach=foreach), []

        @wrap
        def update(x):
            losses.append(learner.update(x).item())

        for x in batches(12):
            update(x.to(card.torch))
            learner.optimizer.param_groups[0]["lr"] *= 0.9
        update.map(torch.stack(batches(9)).to(card.torch))
        return losses, learner.state()

    with card.activate():
        compare(script)


@pytest.mark.stand_in
def test_the_current_and_the_default_device_are_followed():
    make = fuse(lambda x: (x.to("cuda") + 1, torch.ones(2)))
    for index, default in [(0, "cpu"), (1, "cpu"), (1, "cuda:0"), (0, "cpu")]:
        x = torch.ones(2)
        with torch.cuda.device(index), torch.device(default):
            for _ in range(4):
                assert [str(each.device) for each in make(x)] == [f"cuda:{index}", default]
    assert make.plan.path == "fused"


def test_torchrls_ppo_loss(card):
    def script(wrap):
        update, draw, loss = updates.build("ppo", 16, card.torch)
        update = wrap(update)
        terms = [update(draw().to(card.torch)) for _ in range(8)]
        return terms, [(parameter.data, parameter.grad) for parameter in loss.parameters()]

    with card.activate():
        compare(script)


@pytest.mark.stand_in
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_an_update_is_a_few_launches(card, name, counts):
    with card.activate():
        update, draw, _ = updates.build(name, 16, card.torch)
        update, data = fuse(update), [draw().to(card.torch) for _ in range(7)]
        for batch in data[:-1]:
            update(batch)
        counts.clear()
        update(data[-1])
    assert update.plan.path == "fused"
    assert counts["replays"] <= 2 and counts["uploads"] == 1
    assert counts["launches"] <= 17 + 2  # torch's two give a graph its generator's seed and offset.
    assert counts["synchronisations"] <= 1


@pytest.mark.filterwarnings("error:torchrl_ext")
@pytest.mark.parametrize(
    "command",
    [
        "ppo --env=torch:Pendulum --iterations=2 --num-envs=4 --steps=8 --epochs=2",
        "dqn 80 --frames-per-batch=40 --updates=3",
        "sac 12 --frames-per-batch=4 --random-frames=8 --batch-size=4 --width=8",
        "td3 16 --frames-per-batch=4 --random-frames=8 --batch-size=4 --width=8",
        "mappo --iterations=1 --num-envs=2 --epochs=4",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_script_runs(card, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    returns = returns_of(command, f"--device={card}")
    assert returns and all(map(math.isfinite, returns))


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("in_python", [False, pytest.param(True, marks=pytest.mark.also_simulated)])
def test_episodes_that_start_anywhere(card, kind, in_python):
    def script(wrap):
        options = {"python_based": in_python, "default_recurrent_mode": True}
        core = kind(3, 4, in_key="x", out_key="y", **options).to(card.torch)
        optimizer = optim.SGD(core.parameters(), 0.1)

        @wrap
        def update(x, starts):
            batch = core(TensorDict(x=x, is_init=starts, batch_size=(4, 6)))
            optimizer.zero_grad()
            batch["y"].square().mean().backward()
            optimizer.step()

        for _ in range(8):
            update(torch.randn(4, 6, 3).to(card.torch), (torch.rand(4, 6, 1) < 0.4).to(card.torch))
        return core.state_dict()

    with card.activate():
        compare(script)


@pytest.mark.also_simulated
@pytest.mark.parametrize("in_one_call", [False, True])
def test_a_branch_that_is_not_taken_draws_nothing(card, in_one_call):
    def script(wrap):
        scale = torch.ones(4, device=card.torch)

        @wrap
        def explore(dones):
            if dones.sum() > 0:
                scale.copy_(torch.where(dones, torch.rand_like(scale), scale))
            return torch.randn_like(scale) * scale

        rows = (torch.rand(24, 4) < 0.15).to(card.torch)
        actions = explore.map(rows) if in_one_call else list(map(explore, rows))
        return actions, torch.rand(3, device=card.torch)

    with card.activate():
        compare(script)


@pytest.mark.also_simulated
@pytest.mark.parametrize("counts_on_host", [False, True])
def test_a_call_like_the_last_goes_the_short_way_and_misses_nothing(
    card, counts_on_host, monkeypatch
):
    long_ways, run = [], Calls.run
    monkeypatch.setattr(Calls, "run", lambda *a, **k: long_ways.append(1) or run(*a, **k))

    def script(wrap):
        learner = Learner(optim.Adam if counts_on_host else optim.SGD, card.torch, lr=0.01)
        bias, seen = learner.model[0].bias, []

        @wrap
        def update(x):
            loss = learner.update(x + torch.rand_like(x))
            return loss * 2 if (x > 20).any() else loss

        for i, x in enumerate(batches(30)):
            seen.append(update(x.to(card.torch) + 30 * (i == 28)))
            if i == 12:
                seen.append(bias.grad.view(2, -1))
            if i == 16:
                bias.detach().mul_(3)
            if i == 20:
                bias.data = bias.data + 1
        return seen, learner.state()

    with card.activate():
        compare(script)
    assert len(long_ways) <= 10
