"""TorchRL's recurrent modules over batches in which episodes start anywhere."""

import pytest
import torch
from support.twins import compare
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import OneHot
from torchrl.modules import (
    GRUModule,
    LSTMModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueModule,
    set_recurrent_mode,
)
from torchrl.objectives import ClipPPOLoss, DiscreteSACLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

from torchrl_ext.fusion import CallGraph

both_kinds = pytest.mark.parametrize("kind", [LSTMModule, GRUModule])


def network(core):
    return core.lstm if isinstance(core, LSTMModule) else core.gru


def batch_for(core, shape=(4, 18), rate=0.25, with_states=True):
    rnn = network(core)
    dtype, layers = rnn.weight_hh_l0.dtype, rnn.num_layers * (1 + rnn.bidirectional)
    batch = TensorDict(batch_size=shape).refine_names(..., "time")
    batch["x"] = torch.randn(*shape, 3, dtype=dtype)
    batch["is_init"] = torch.rand(*shape, 1) < rate
    if rate:
        batch["is_init"].view(-1)[2] = True
    for key in core.in_keys[1:-1] if with_states else ():
        batch[key] = torch.randn(*shape, layers, rnn.hidden_size, dtype=dtype)
    return batch


def strides(batch):
    return [each.squeeze().stride() for each in batch.values(True, True)]


def regression(core, wrap):
    """An update whose loss has the output and the states, and which also learns its inputs."""
    scale = nn.Parameter(torch.ones(()))
    parameters = [*core.parameters(), scale]
    optimizer = torch.optim.SGD(parameters, 0.1)

    @wrap
    def update(batch):
        batch = batch.apply(lambda each: each * scale if each.is_floating_point() else each)
        with set_recurrent_mode(True):
            batch = core(batch)
        loss = sum((batch[key] - 0.3).square().mean() for key in core.out_keys)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return batch.detach(), [each.grad.clone() for each in parameters]

    return update


OPTIONS = {
    "one layer": {},
    "three layers": {"num_layers": 3},
    "in Python": {"num_layers": 2, "python_based": True},
    "no bias": {"bias": False},
    "both ways": {"num_layers": 2, "bidirectional": True},
    "dropout": {"num_layers": 3, "dropout": 0.3},
    "dropout both ways": {"num_layers": 2, "dropout": 0.3, "bidirectional": True},
}


@both_kinds
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("rate", [0.4, 0])
@pytest.mark.usefixtures("uncompiled")
def test_outputs_states_gradients_and_random_numbers(kind, options, rate, looks):
    def script(wrap):
        core = kind(3, 4, in_key="x", out_key="y", **OPTIONS[options])
        update = regression(core, wrap)
        results = [update(batch_for(core, rate=rate)) for _ in range(4)]
        looks.clear()
        return results + [update(batch_for(core, rate=rate)) for _ in range(6)]

    (update,) = compare(script)
    assert "one graph" in update.plan.reason and looks == []


@both_kinds
@pytest.mark.parametrize("shape", [(20,), (1, 20), (2, 3, 17), (2, 3)])
@pytest.mark.parametrize("python_based", [False, True])
@pytest.mark.usefixtures("uncompiled")
def test_what_it_leaves_in_its_argument(kind, shape, python_based, looks):
    """There is one trace for the batches that TorchRL cuts, and one for the rest."""

    def script(wrap):
        core = kind(3, 4, in_key="x", out_key="y", python_based=python_based).double()
        call, left = wrap(core), []
        for rate in [0.3, 0.3, 0.3, 0, 0, 1, 0.5, 0, 0.1]:
            batch = batch_for(core, shape, rate, with_states=False)
            x = batch["x"]
            with torch.no_grad(), set_recurrent_mode(True):
                assert call(batch) is batch
            left += [batch, batch["x"] is x, strides(batch)]
        return left

    compare(script)
    assert looks.count("trace") <= 3  # The first is taken again for the second's results.


@both_kinds
@pytest.mark.parametrize("rate", [0.3, 0])
@pytest.mark.usefixtures("uncompiled")
def test_outputs_with_a_spent_history_stay_in_the_argument(kind, rate):
    def script(wrap):
        core = kind(3, 4, in_key="x", out_key="y", default_recurrent_mode=True)
        learn = wrap(lambda batch: core(batch)["y"].square().mean().backward())
        batches = [batch_for(core, rate=rate) for _ in range(6)]
        return list(map(learn, batches)), batches, [each.grad for each in core.parameters()]

    (learn,) = compare(script)
    assert "one graph" in learn.plan.reason


@both_kinds
@pytest.mark.usefixtures("uncompiled")
def test_a_nan_stays_in_its_episode_and_unused_states_are_not_read(kind):
    def script(wrap):
        core = kind(3, 4, in_key="x", out_key="y", default_recurrent_mode=True)
        call, batches = wrap(core), [batch_for(core) for _ in range(6)]
        for batch in batches[3:]:
            batch["x"][0, 0] = torch.nan
            batch[core.in_keys[1]][:, 1:][~batch["is_init"][:, 1:, 0]] = torch.nan
        with torch.no_grad():
            return list(map(call, batches))

    compare(script)


@both_kinds
def test_the_size_of_a_trace_does_not_grow_with_time(kind, monkeypatch):
    sizes, plain = [], CallGraph.trace

    def trace(graph, *args):
        plain(graph, *args)
        sizes[-1] = sum(len(block.ops) for block in graph.tree.blocks())

    def script(wrap):
        core, results = kind(3, 4, in_key="x", out_key="y"), []
        for steps in (40, 128):
            sizes.append(0)
            update = regression(core, wrap)
            results += [update(batch_for(core, (3, steps), 0.05)) for _ in range(5)]
        return results

    monkeypatch.setattr(CallGraph, "trace", trace)
    compare(script)
    assert 0 < sizes[-1] == sizes[-2] < 300


@pytest.mark.usefixtures("uncompiled")
def test_a_hook_on_the_network_is_not_left_out():
    def script(wrap):
        core = GRUModule(3, 4, in_key="x", out_key="y")
        core.gru.register_forward_hook(lambda _, given, result: (result[0] * 2, result[1]))
        update = regression(core, wrap)
        return [update(batch_for(core, (2, 4), 0)) for _ in range(5)]

    compare(script)


@pytest.mark.usefixtures("uncompiled")
def test_a_gradient_penalty_runs_plainly():
    def script(wrap):
        core = GRUModule(3, 4, in_key="x", out_key="y", default_recurrent_mode=True)

        @wrap
        def learn(batch):
            x = batch["x"].clone().requires_grad_()
            y = core(batch.copy().set("x", x))["y"]
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (y.mean() + 1e-6 * slope.square().sum()).backward()

        return [learn(batch_for(core)) for _ in range(3)], [p.grad for p in core.parameters()]

    compare(script, refusal="create_graph=True")


def head(out_key, size=2):
    return TensorDictModule(nn.Linear(4, size), ["y"], [out_key])


def policy(core):
    return ProbabilisticActor(
        TensorDictSequential(core(), head("logits")),
        in_keys=["logits"],
        distribution_class=OneHotCategorical,
        spec=OneHot(2),
        return_log_prob=True,
    )


def dqn(core):
    actor = TensorDictSequential(core(), head("action_value"), QValueModule(spec=OneHot(2)))
    loss = DQNLoss(actor, action_space=OneHot(2), delay_value=True)
    return loss, SoftUpdate(loss, tau=0.1).step


def ppo(core):
    critic = TensorDictSequential(core(), head("state_value", 1))
    loss = ClipPPOLoss(policy(core), critic)
    advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic, deactivate_vmap=True)
    loss.register_forward_pre_hook(lambda _, given: set_recurrent_mode(True)(advantage)(*given))
    return loss, lambda: None


def sac(core):
    critic = TensorDictSequential(core(), head("action_value"))
    loss = DiscreteSACLoss(policy(core), critic, action_space=OneHot(2), num_actions=2)
    return loss, SoftUpdate(loss, tau=0.1).step


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize(
    ("build", "python_based"), [(dqn, False), (dqn, True), (ppo, False), (ppo, True), (sac, True)]
)
def test_inside_a_loss(kind, build, python_based, looks):
    def core():
        return kind(3, 4, in_key="x", out_key="y", python_based=python_based)

    def draw(like):
        batch, following = batch_for(like, (4, 50), 0.1), batch_for(like, (4, 50), 0)
        done = batch["is_init"].roll(-1, 1)
        batch["next"] = following.update({"reward": torch.randn(4, 50, 1), "done": done})
        batch["action"], batch["action_log_prob"] = (
            OneHot(2).rand((4, 50)).long(),
            -torch.rand(4, 50),
        )
        return batch

    def script(wrap):
        (loss, after), like = build(core), core()
        optimizer = torch.optim.Adam(loss.parameters(), eps=1e-4)

        @wrap
        def update(batch):
            losses = loss(batch)
            total = sum(value for key, value in losses.items() if key.startswith("loss"))
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
            after()
            return total.item()

        values = [update(draw(like)) for _ in range(6)]
        looks.clear()
        return values + [update(draw(like)) for _ in range(10)], list(loss.parameters())

    (update,) = compare(script)
    assert update.plan.reason != "it is still being traced" and "trace" not in looks
