"""A call like the one before it takes a short way. Whatever changes late is still noticed."""

import os
import signal
import types
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.threads import on_threads
from support.twins import Learner, batches, compare
from tensordict import TensorDict

from torchrl_ext import fuse
from torchrl_ext.jit.arguments import Arguments, Call
from torchrl_ext.jit.calls import Calls
from torchrl_ext.jit.pattern import Pattern
from torchrl_ext.jit.unseen import Unseen

LATE = 9  # Calls are steady by then, and the next audit is far off.


@pytest.fixture
def counts(monkeypatch):
    """How often a call has gone the long way, and how often old state was overwritten."""
    seen = {"run": 0, "overwrite": 0}

    def count(owner, name):
        plain = getattr(owner, name)

        def counted(*args, **kwargs):
            seen[name] += 1
            return plain(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(Calls, "run")
    count(Unseen, "overwrite")
    return seen


def test_an_update_goes_the_short_way_and_reuses_its_gradients(counts):
    def train(wrap):
        return list(map(wrap((learner := Learner()).update), batches(20))), learner.state()

    compare(train)
    assert counts["run"] <= 4 and counts["overwrite"] >= 14


HOLDS = {
    "itself": lambda tensor: tensor,
    "a view": lambda tensor: tensor.view(-1),
    "a detached alias": lambda tensor: tensor.detach(),
    "its data": lambda tensor: tensor.data,
    "an array": lambda tensor: tensor.numpy(),
    "its storage": lambda tensor: tensor.untyped_storage(),
    "a node of autograd": lambda tensor: (tensor * torch.ones((), requires_grad=True)).grad_fn,
}


def read(held):
    if isinstance(held, torch.UntypedStorage):
        return torch.empty(0).set_(held).clone()
    return torch.as_tensor(getattr(held, "_saved_self", held)).clone()


@pytest.mark.parametrize("way", HOLDS)
def test_a_gradient_that_is_held_keeps_its_values(way):
    def train(wrap):
        update, held = wrap((learner := Learner()).update), None
        for i, x in enumerate(batches(LATE + 3)):
            update(x)
            held = HOLDS[way](learner.model[0].weight.grad) if i == LATE else held
        return read(held), learner.state()

    compare(train)


@pytest.mark.parametrize("take", [lambda each: each, vars, lambda each: each.loc, weakref.ref])
def test_an_object_that_a_call_leaves_keeps_its_values_once_it_is_held(take, counts):
    def act(wrap):
        agent, model, held = types.SimpleNamespace(), Learner().model, None

        @wrap
        @torch.no_grad()
        def sample(x):
            mean = model(x) + (agent.last.loc if hasattr(agent, "last") else 0) / 2
            agent.last = torch.distributions.Normal(mean, 1.0, validate_args=False)
            return agent.last.rsample()

        for i, x in enumerate(batches(LATE + 3)):
            sample(x)
            held = take(agent.last) if i == LATE else held
        if type(held) is weakref.ref:
            return held() is agent.last
        return held["loc"] if type(held) is dict else getattr(held, "loc", held), agent.last.loc

    compare(act)
    assert counts["overwrite"] >= 4


@pytest.mark.parametrize("pack", [tuple, lambda pair: ([pair[0]], pair[1]), lambda p: {"a": p}])
def test_a_tuple_that_a_call_leaves_keeps_its_values_once_it_is_held(pack):
    def act(wrap):
        agent, kept = types.SimpleNamespace(), []

        @wrap
        def remember(x):
            agent.state = pack((x + 1, x * 2))

        for i, x in enumerate(batches(LATE + 3)):
            remember(x)
            if i >= LATE:
                kept.append(agent.state)
        return kept

    compare(act)


def test_a_result_may_hold_one_tensor_twice():
    def script(wrap):
        @wrap
        def terms(x, y):
            total = x.sum()
            return {"loss": total, "other": y.sum(), "third": y.max(), "again": total}

        results = [terms(x, x + 1) for x in batches(LATE)]
        return results, [each["loss"] is each["again"] for each in results]

    compare(script)


def test_a_replaced_tensor_is_known_when_it_comes_back_as_an_argument():
    def script(wrap):
        own = types.SimpleNamespace(total=torch.zeros(3), flag=True)
        add = wrap(lambda x: own.total.add_(1 if own.flag else 2).sum() + x.sum())
        results = []
        for i, flag in enumerate([True, True, False, False, True, True, False]):
            own.flag, own.total = flag, torch.ones(3) if i == 6 else own.total
            results.append(add(torch.ones(3)))
        own.flag = True
        return results, add(own.total)

    compare(script, "shares with another tensor")


def set_attribute(learner):
    learner.model[1] = torch.nn.ReLU()


def swap_class(learner):
    learner.model[1].__class__ = torch.nn.Sigmoid


def move_weight(learner):
    learner.model[0].weight.data = torch.ones(8, 3)


CHANGES = {
    "a module": set_attribute,
    "a class": swap_class,
    "a weight's memory": move_weight,
    "a frozen weight": lambda learner: learner.model[0].bias.requires_grad_(False),
    "a hook": lambda learner: learner.model[0].bias.register_hook(lambda grad: -grad),
    "a rate": lambda learner: learner.optimizer.param_groups[0].update(lr=0.3),
    "cleared gradients": lambda learner: learner.optimizer.zero_grad(),
    "an edited gradient": lambda learner: learner.model[0].bias.grad.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_late_change_to(change):
    def train(wrap):
        update, losses = wrap((learner := Learner()).update), []
        for i, x in enumerate(batches(LATE + 5)):
            if i == LATE:
                CHANGES[change](learner)
            losses.append(update(x))
        return losses, learner.state()

    compare(train)


def test_an_index_out_of_range_raises_and_changes_nothing():
    def train(wrap):
        learner, data, errors = Learner(), torch.randn(20, 3), 0
        update = wrap(lambda index: learner.update(data[index] + torch.rand(3)))
        for i in range(LATE + 3):
            try:
                update(torch.tensor([1, 99 if i == LATE else i]))
            except IndexError:
                errors += 1
        return errors, learner.state()

    compare(train)


def test_a_forked_child_goes_on_without_the_pool_of_threads():
    weights = torch.randn(256, 256)
    product, x = fuse(lambda x: (x @ weights).tanh().sum().item()), torch.randn(512, 256)
    with on_threads(2):
        expected = [product(x) for _ in range(LATE)][-1]
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(product(x) != expected)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("writes", [False, True])
def test_a_large_argument_is_read_where_it_lies_unless_it_is_written(writes, monkeypatch):
    monkeypatch.setattr("torchrl_ext.fusion.state.moment.MAX_SAVED_BYTES", 1 << 16)

    def script(wrap):
        @wrap
        def pick(table, index):
            if writes:
                table.data[index] += 1
            return table[index].sum(0)

        tables = [torch.randn(1 << 16, 4) for _ in range(2)]
        results = [pick(tables[i // 5 % 2], torch.tensor([i, 7 + i])) for i in range(16)]
        return results, tables

    (fused,) = compare(script)
    assert (fused._calls._latest.load_cost < 10) != writes


shared = torch.zeros(2)
leaves = st.sampled_from(
    [
        *(shared, torch.ones(2), torch.ones(3), torch.ones(2).long(), torch.ones(4)[::2]),
        *(torch.ones(2, requires_grad=True), torch.nn.Parameter(shared, requires_grad=False)),
        *(1, True, 1.0, float("1.0"), 0.0, -0.0, "a", None, len),
    ]
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(st.sampled_from(["a", "b", 1]), inner, max_size=2),
        st.sampled_from([[], [2]]).map(lambda size: TensorDict(a=shared, batch_size=size)),
    ),
    max_leaves=3,
)


@given(st.lists(values, min_size=3, max_size=3), st.integers(0, 2), st.booleans())
def test_a_pattern_matches_only_what_flattens_alike(three, changed, by_name):
    def call(first, second):
        return Call(len, (first,), {"x": second}) if by_name else Call(len, (first, second), {})

    pair = three[:2]
    sample = Arguments(call(*pair))
    pair[changed : changed + 1] = [three[2]] * (changed < 2)
    other, pattern = Arguments(call(*pair)), Pattern(sample)
    if not pattern.is_usable:
        return
    flat = pattern.match(other.call.args, other.call.kwargs)
    if changed == 2:
        assert flat is not None
    if flat is not None:
        assert (other.structure, other.objects) == (sample.structure, sample.objects)
        assert list(map(id, flat.nodes)) == list(map(id, other.nodes))
        assert list(map(id, flat.leaves)) == list(map(id, other.leaves))
