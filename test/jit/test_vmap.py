"""`torch.vmap` inside a fused function, or as one."""

import copy

import pytest
import torch
from support.twins import batches, compare
from torch import nn
from torch.func import functional_call, grad, stack_module_state

pytestmark = pytest.mark.usefixtures("ample_allowance")

WITH_NUMBERS = {
    "angle": lambda x: (x + 3.14) % 6.28 - torch.where(x > 0, 1.0, 2.0),
    "first operand": lambda x: (1 - x) * (2 / (x.abs() + 1)) + 2**x + torch.sub(1.5, x),
    "comparisons": lambda x: ((x > 0.5) | (x <= -1) | (x == 0)) * 2 + True,
    "bounds": lambda x: x.clamp(-0.5, 1) + x.masked_fill(x > 0, 3) + x // 0.3,
    "integers": lambda x: (x.long() + 2) * 1.5 + (x.int() % 3) / 2 + (x.long() & 1),
    "doubles": lambda x: x.double() * 0.1 + torch.where(x > 0, x, 0.1),
    "no tensor": lambda x: x + torch.add(1, 2.5),
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_numbers_beside_scalars(name):
    def script(wrap):
        step = wrap(torch.vmap(WITH_NUMBERS[name]))
        return [step(torch.randn(8)) for _ in range(5)]

    compare(script)


@pytest.mark.usefixtures("uncompiled")
def test_a_number_that_changes(looks):
    def script(wrap):
        step = wrap(lambda x, scale: torch.vmap(lambda each: each * scale + 1)(x))
        return [step(torch.randn(8), 0.5 * i) for i in range(8)]

    compare(script)
    assert looks.count("trace") == 2


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("randomness", ["different", "same"])
def test_random_numbers(randomness):
    def noisy(x):
        drawn = torch.randn_like(x) + torch.rand(()) + torch.randint(5, (3,))
        return nn.functional.dropout(x, 0.5) + drawn

    def script(wrap):
        return list(map(wrap(torch.vmap(noisy, randomness=randomness)), batches(5)))

    compare(script)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_an_ensemble_learns(dropout, looks):
    def member():
        layers = nn.Linear(3, 8), nn.LayerNorm(8), nn.Dropout(dropout), nn.ReLU(), nn.Linear(8, 1)
        return nn.Sequential(*layers)

    def script(wrap):
        members = [member() for _ in range(3)]
        parameters, buffers = stack_module_state(members)
        skeleton = copy.deepcopy(members[0]).to("meta")
        optimizer = torch.optim.Adam(parameters.values(), 1e-2, eps=1e-4)

        def predict(parameters, buffers, x):
            return functional_call(skeleton, (parameters, buffers), (x,))

        @wrap
        def update(x):
            values = torch.vmap(predict, (0, 0, None), randomness="different")(
                parameters, buffers, x
            )
            loss = (values - x.sum(-1, True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        losses = list(map(update, batches(8)))
        return losses, parameters, [each.grad for each in parameters.values()]

    (update,) = compare(script)
    assert "one graph" in update.plan.reason and looks.count("trace") <= 2


@pytest.mark.usefixtures("uncompiled")
def test_gradients_of_each_sample():
    def script(wrap):
        model = nn.Linear(3, 2)
        weights = {name: each.detach() for name, each in model.named_parameters()}

        def loss(weights, x):
            return functional_call(model, weights, (x,)).square().sum() * 0.5

        gradients = wrap(lambda x: torch.vmap(grad(loss), (None, 0))(weights, x))
        return list(map(gradients, batches(5)))

    (gradients,) = compare(script)
    assert "one graph" in gradients.plan.reason


@pytest.mark.usefixtures("uncompiled")
def test_nested_maps_with_other_dimensions():
    def script(wrap):
        inner = torch.vmap(lambda a, b: a * b + 0.5, (0, None))
        outer = wrap(torch.vmap(inner, (1, 0), out_dims=1, chunk_size=2))
        return [outer(x, x[0]) for x in batches(5)]

    compare(script)
