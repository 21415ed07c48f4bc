"""No gradient is lost on its way into or out of a fused function."""

import types

import pytest
import torch
from support.twins import Learner, batches, compare

from torchrl_ext import fuse

pytestmark = pytest.mark.usefixtures("uncompiled")

# Each lets `value` out of the function, or gives it back to the caller.
WAYS_OUT = {
    "result": (lambda held, info, value: value, lambda held, info, result: result),
    "attribute": (lambda held, info, value: setattr(held, "x", value), lambda held, *_: held.x),
    "list": (lambda held, info, value: held.log.append(value), lambda held, *_: held.log[-1]),
    "argument": (lambda held, info, value: info.update(x=value), lambda held, info, _: info["x"]),
    "in place": (lambda held, info, value: held.x.copy_(value).shape, lambda held, *_: held.x),
}


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize("first", [0, 6])
def test_a_tensor_that_leaves_keeps_its_gradient(way, first):
    let_out, take = WAYS_OUT[way]

    def script(wrap):
        learner, held = Learner(), types.SimpleNamespace(x=torch.zeros(()), log=[])

        @wrap
        def forward(x, info, i):
            loss = learner.loss(x)
            return let_out(held, info, loss if i >= first else loss.detach())

        for i, x in enumerate(batches(12)):
            held.x.detach_()
            if (loss := take(held, info := {}, forward(x, info, i))).requires_grad:
                loss.backward()
        return learner.state()

    compare(script, "needs a gradient")


@pytest.mark.parametrize("way", ["argument", "attribute"])
def test_a_tensor_that_comes_to_have_a_history_keeps_its_gradient(way):
    def script(wrap):
        learner, held = Learner(), types.SimpleNamespace(x=None)
        finish = wrap(lambda x: learner.model[1:](held.x if x is None else x).sum().backward())
        for i, x in enumerate(batches(10)):
            with torch.set_grad_enabled(i > 4):
                held.x = learner.model[0](x)
            finish(held.x if way == "argument" else None)
        return learner.state()

    compare(script, "flows into a tensor from outside")


@pytest.mark.parametrize("retain", [False, True])
def test_a_loss_takes_a_second_backward_pass_only_if_it_does_plainly(retain):
    def script(wrap):
        learner, seen = Learner(), []

        @wrap
        def backward(x):
            (loss := learner.loss(x)).backward(retain_graph=retain)
            return loss

        for x in batches(5):
            loss = backward(x)
            seen.append(repr(loss.grad_fn).split()[0])
            try:
                torch.autograd.grad(loss, learner.model[0].weight, allow_unused=True)
            except RuntimeError as error:
                seen.append("a second time" in str(error))
        return seen, learner.state()

    compare(script, "needs a gradient" if retain else None)


def test_a_result_may_be_differentiated_where_its_graph_is_still_whole():
    def script(wrap):
        learner, shift = Learner(), torch.zeros(1, requires_grad=True)

        @wrap
        def backward(x):
            (loss := learner.loss(x)).backward()
            return loss + shift

        return [torch.autograd.grad(backward(x), shift) for x in batches(4)]

    compare(script, "needs a gradient")


def test_a_gradient_that_is_made_by_hand_is_left_in_its_tensor():
    def script(wrap):
        weight = torch.zeros(3)
        optimizer = torch.optim.SGD([weight], 0.1)
        estimate = wrap(lambda x: setattr(weight, "grad", x.mean(0)))
        for x in batches(7):
            estimate(x)
            optimizer.step()
        return weight

    assert "one graph" in compare(script)[0].plan.reason


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("way", ["register_hook", "register_prehook"])
def test_a_hook_on_an_accumulator_runs_once_a_call(way, first):
    def script(wrap):
        learner, calls = Learner(), []
        update = wrap(learner.update)
        for i, x in enumerate(batches(8)):
            if i == first:
                node = torch.autograd.graph.get_gradient_edge(learner.model[0].weight).node
                getattr(node, way)(lambda *_: calls.append(1))
            update(x)
        return calls, learner.state()

    compare(script, "a hook is on the node that accumulates")


def test_a_hook_on_the_accumulator_of_a_weight_that_is_frozen_between_calls():
    def script(wrap):
        weight, calls = torch.nn.Parameter(torch.ones(3)), []
        node = torch.autograd.graph.get_gradient_edge(weight).node

        def update(x):
            (weight.requires_grad_() * x).sum().backward()
            weight.requires_grad_(False)

        update = wrap(update)
        for i, x in enumerate(batches(10)):
            if i == 7:
                node.register_hook(lambda *_: calls.append(1))
            update(x)
        return calls, weight.grad, weight.requires_grad

    compare(script, "a hook is on the node that accumulates")


def test_a_hook_on_an_accumulator_is_nothing_to_a_forward_pass():
    def script(wrap):
        model = Learner().model
        node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
        node.register_hook(lambda *_: None)
        return list(map(wrap(torch.no_grad()(lambda x: model(x))), batches(5)))

    compare(script)


def test_leaves_among_the_arguments_are_the_callers_own():
    def script(wrap):
        weight = torch.ones(3, requires_grad=True)

        @wrap
        def descend(x, leaves):
            (x @ leaves[0]).square().sum().backward()
            leaves[0].data -= 0.01 * leaves[0].grad

        for x in batches(5):
            descend(x, [weight])
        return weight, weight.grad, weight._version

    compare(script)


def test_what_an_inference_block_makes_stays_an_inference_tensor():
    def script(wrap):
        held = types.SimpleNamespace(hidden=torch.zeros(2, 3))

        @wrap
        @torch.inference_mode()
        def act(x):
            held.hidden = held.hidden + x
            action = held.hidden.t().tanh()
            return action, action[0]

        results = [act(x) for x in torch.randn(5, 2, 3)] + act.map(torch.randn(3, 2, 3))
        flags = [[each.is_inference() for each in pair] for pair in results]
        shared = [whole.data_ptr() == part.data_ptr() for whole, part in results]
        return results, flags, shared, held.hidden, held.hidden.is_inference()

    assert "one graph" in compare(script)[0].plan.reason


def test_an_inference_tensor_cannot_be_saved_for_the_backward_pass():
    update = fuse(Learner().update)
    for x in batches(5):
        update(x)
    with torch.inference_mode():
        x = x.clone()
    for _ in range(3):
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            update(x)


@pytest.mark.parametrize("at_first", [False, True])
def test_a_gradient_that_comes_and_goes_outside_is_used_when_it_is_there(at_first):
    def script(wrap):
        learner, log_std = Learner(), torch.nn.Parameter(torch.zeros(2))
        learner.optimizer.add_param_group({"params": [log_std]})
        step, seen = wrap(learner.optimizer.step), []
        for i, x in enumerate(batches(24)):
            learner.optimizer.zero_grad()
            learner.loss(x).backward()
            if (i % 8 < 6) == at_first:
                (log_std - 1).square().sum().backward()
            step()
            seen.append(log_std.detach().clone())
        return seen, learner.state()

    compare(script)


def test_a_gradient_that_is_transposed_where_it_lies():
    def script(wrap):
        weight = torch.nn.Parameter(torch.randn(3, 3))
        weight.grad = torch.randn(3, 3)
        step = wrap(torch.optim.SGD([weight], 0.1).step)
        step.repeat(5)
        weight.grad.data = weight.grad.data.t()
        return step.repeat(5), weight

    compare(script)


def test_of_two_parameters_in_one_memory_the_one_in_use_gets_the_gradient():
    def script(wrap):
        both = [first := torch.nn.Parameter(torch.randn(3)), torch.nn.Parameter(first.data)]
        held = types.SimpleNamespace(both=both, chosen=first)
        for each in both:
            each.grad = torch.zeros(3)
        descend = wrap(lambda: (len(held.both) * held.chosen).sum().backward())
        for held.chosen in [*both, *both]:
            descend.repeat(4)
        return [each.grad for each in both]

    compare(script)


def test_a_result_that_is_no_view_can_be_given_a_history():
    def script(wrap):
        transposed, bias = wrap(lambda x: x.t() * 2), torch.ones((), requires_grad=True)
        with torch.no_grad():
            results = list(map(transposed, torch.randn(6, 2, 3)))
        return [each.add_(bias).detach_() for each in results]

    compare(script)


def test_a_view_of_the_state_is_an_inference_tensor_only_while_that_is():
    def script(wrap):
        with torch.inference_mode():
            held = types.SimpleNamespace(table=torch.randn(4, 3))
        first = wrap(lambda: held.table[0])
        rows = first.repeat(4)
        held.table = held.table.clone()
        return [each.is_inference() for each in rows + first.repeat(4)]

    compare(script)


def test_a_head_that_is_reset_some_updates_before_its_optimiser():
    def script(wrap):
        learner = Learner(torch.optim.SGD)
        learner.mean = torch.zeros(())

        @wrap
        def update(x):
            (loss := learner.loss(x)).backward()
            learner.optimizer.step()
            learner.optimizer.zero_grad(False)
            learner.mean = learner.mean * 0.9 + loss.detach()

        for i, x in enumerate(batches(40)):
            if i % 20 == 10:
                learner.model[2] = torch.nn.Linear(8, 1)
            if i % 20 == 15:
                learner.optimizer = torch.optim.SGD(learner.model.parameters())
            update(x)
        return learner.state(), learner.mean

    compare(script)


@pytest.mark.parametrize("returns_it", [False, True])
def test_a_write_into_a_view_with_a_history_becomes_part_of_that(returns_it):
    def script(wrap):
        weight = torch.ones(3, requires_grad=True)
        halve = wrap(lambda row: row if row.mul_(0.5).ndim == returns_it else None)
        for x in torch.randn(6, 2, 3):
            halve((features := x * weight)[0])
            features.sum().backward()
        return weight.grad

    compare(script, "needs a gradient")
