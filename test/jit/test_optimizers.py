"""Optimisers, schedulers and gradients end as the plain function leaves them."""

import copy
from functools import partial

import pytest
import torch
from support.twins import Learner, batches, compare
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from torchrl_ext import fuse

NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "ASGD",
    "Rprop",
]
OPTIMIZERS = {
    **{name: getattr(optim, name) for name in NAMES},
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "fused Adam": partial(optim.Adam, fused=True),
    **{f"foreach {n}": partial(getattr(optim, n), foreach=True) for n in ("SGD", "AdamW", "NAdam")},
}
SCHEDULERS = {
    "linear": partial(schedulers.LinearLR, total_iters=30),
    "cosine": partial(schedulers.CosineAnnealingLR, T_max=30),
    "one cycle": partial(schedulers.OneCycleLR, max_lr=0.01, total_steps=99),
}


def settled(looks, count):
    """Batches, of which the second half must need no trace and no walk."""
    for i, x in enumerate(batches(count)):
        if i == count // 2:
            looks.clear()
        yield x
    assert looks == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_a_changing_rate_is_traced_once(name, looks):
    def script(wrap):
        learner, losses = Learner(OPTIMIZERS[name]), []
        update = wrap(learner.update)
        for x in settled(looks, 20):
            losses.append(update(x))
            learner.optimizer.param_groups[0]["lr"] *= 0.9
        return losses, learner.state()

    assert compare(script)[0].plan.compiled


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_between_calls(name, looks, uncompiled):
    def script(wrap):
        learner = Learner()
        update, scheduler = wrap(learner.update), SCHEDULERS[name](learner.optimizer)
        for x in settled(looks, 20):
            update(x)
            scheduler.step()
        return learner.state(), scheduler.get_last_lr()

    compare(script)


def test_a_rate_that_the_function_sets_from_an_argument(looks):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x, progress):
            for group in learner.optimizer.param_groups:
                group["lr"] = 0.01 * (1 - progress)
            return learner.update(x)

        return [update(x, i / 20) for i, x in enumerate(settled(looks, 20))], learner.state()

    compare(script)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("where", ["before", "after", "outside", "every third"])
def test_zero_grad_anywhere(where, to_none, looks, uncompiled):
    def script(wrap):
        learner, seen = Learner(), []
        zero = partial(learner.optimizer.zero_grad, to_none)

        @wrap
        def update(x, i):
            if where == "before":
                zero()
            learner.loss(x).backward()
            nn.utils.clip_grad_norm_(learner.model.parameters(), 0.5)
            if where != "every third" or i % 3 == 2:
                learner.optimizer.step()
                if where in ("after", "every third"):
                    zero()

        for i, x in enumerate(settled(looks, 24)):
            if where == "outside":
                zero()
            update(x, i)
            seen.append(learner.model[0].weight.grad)  # Kept, and so must not be overwritten.
        return seen, [each is seen[-1] for each in seen], learner.state()

    compare(script)


def test_two_functions_share_parameters_and_gradients(looks, uncompiled):
    def script(wrap):
        learner = Learner()
        backward, step = wrap(lambda x: learner.loss(x).backward()), wrap(learner.optimizer.step)
        for x in settled(looks, 16):
            learner.optimizer.zero_grad()
            backward(x)
            backward(-x)
            step()
        return learner.state()

    compare(script)


def test_gradients_that_are_views_of_one_tensor_stay_so(uncompiled):
    def script(wrap):
        learner = Learner()
        parameters = list(learner.model.parameters())
        flat = torch.zeros(sum(sizes := [p.numel() for p in parameters]))
        for parameter, part in zip(parameters, flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)

        @wrap
        def update(x):
            flat.zero_()
            learner.loss(x).backward()
            flat.clamp_(-0.1, 0.1)
            learner.optimizer.step()

        for x in batches(6):
            update(x)
        flat.mul_(2)
        return flat, learner.state()

    compare(script)


def test_sizes_modes_and_frozen_layers_come_and_go_without_new_traces(
    looks, uncompiled, monkeypatch
):
    # So small an update gains only once it is compiled.
    monkeypatch.setattr("torchrl_ext.fusion.Ledger.is_losing", lambda *_: False)

    def script(wrap):
        learner = Learner()
        learner.model.insert(1, nn.Dropout(0.3)).insert(1, nn.BatchNorm1d(8, affine=False))
        update, losses = wrap(learner.update), []
        for epoch in range(8):
            if epoch == 6:
                looks.clear()
            for training, frozen in [(True, False), (False, False), (True, True)]:
                learner.model.train(training)
                learner.model[0].requires_grad_(not frozen)
                losses += map(update, torch.randn(13, 3).split(5))
        assert looks == []
        return losses, learner.state()

    compare(script)


def test_load_state_dict_between_calls_needs_no_new_trace(looks):
    def script(wrap):
        learner = Learner()
        update = wrap(learner.update)
        for i, x in enumerate(batches(24)):
            update(x)
            learner.optimizer.param_groups[0]["lr"] *= 0.95
            if i == 6:
                saved = copy.deepcopy(learner.state())
            if i == 12:  # The first load has put the keys of a group in another order.
                looks.clear()
            if i in (10, 15, 20):
                learner.model.load_state_dict(saved[0])
                learner.optimizer.load_state_dict(copy.deepcopy(saved[2]))
        assert "trace" not in looks
        return learner.state()

    compare(script)


def test_copying_a_model_between_calls_needs_no_new_trace(looks, uncompiled):
    learner = Learner()
    learner.model.append(nn.Softsign())
    update = fuse(learner.update)
    update.map(torch.randn(4, 5, 3))
    looks.clear()
    nn.Softsign.__slotnames__ = []  # As the first `deepcopy` of a process leaves it.
    update.map(torch.randn(4, 5, 3))
    assert looks == []


def test_a_gradient_hook_that_is_added_or_changed_later(uncompiled):
    def script(wrap):
        learner, scale = Learner(optim.SGD, lr=0.1), [2.0]
        update = wrap(learner.update)
        for i, x in enumerate(batches(16)):
            if i == 5:
                learner.model[0].weight.register_hook(lambda gradient: gradient * scale[0])
            scale[0] = 0.5 if i > 10 else 2.0
            update(x)
        return learner.state()

    compare(script)


def test_a_gradient_penalty_and_half_precision(uncompiled):
    def script(wrap):
        learner = Learner()

        @wrap
        def update(x):
            x = x.detach().requires_grad_()
            with torch.autocast("cpu", torch.bfloat16):
                loss = learner.loss(x)
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            learner.optimizer.zero_grad()
            (loss + slope.square().sum()).backward()
            learner.optimizer.step()

        for x in batches(6):
            update(x)
        return learner.state()

    compare(script)


def test_autograd_refuses_a_graph_from_before_a_step(uncompiled):
    learner = Learner()
    update = fuse(learner.update)
    for x in batches(4):
        stale = learner.loss(x)
        update(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, lambda _, outputs: nn.LazyLinear(outputs)])
def test_recurrent_and_lazy_layers(layer, uncompiled):
    def script(wrap):
        model = layer(3, 4)
        optimizer = optim.SGD(model.parameters(), 0.1)

        @wrap
        def update(x):
            optimizer.zero_grad()
            model(x)[0].square().sum().backward()
            optimizer.step()

        for x in batches(6):
            update(x)
        return model.state_dict()

    compare(script)
