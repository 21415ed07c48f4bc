"""What goes into a fused function and comes out of it."""

import enum
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.twins import Learner, Plain, assert_same, batches, compare, run_fused
from tensordict import TensorDict

from torchrl_ext import UsageError, fuse
from torchrl_ext.jit.pytree import Flattener, Unflattener

pytestmark = pytest.mark.usefixtures("uncompiled")

Pair = namedtuple("Pair", "left right")


def data(size=4):
    inner = {"reward": torch.randn(size, 1)}
    return TensorDict(x=torch.randn(3, size).t(), old=torch.ones(size), next=inner, batch_size=size)


LEAVES = st.one_of(
    st.sampled_from([None, True, "text", torch.float32, -0.0, 1 << 70]),
    st.integers(0, 3).map(torch.ones),
    st.builds(data),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from(["b", "a", 1, ("c", "d")]), inner),
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(TREES)
def test_any_tree_is_built_again_as_it_was(tree):
    flat = Flattener()
    structure = flat.add([tree, tree])
    assert hash(structure) == hash(Flattener().add([tree, tree]))
    assert_same(Unflattener(flat.leaves).build(structure), [tree, tree])


def test_results_are_the_callers_and_arguments_keep_their_identity():
    def script(wrap):
        total = torch.zeros(3)

        @wrap
        def add(batch, pair, *, scale):
            total.add_(batch["x"].sum(0) * scale)
            return {"total": total.clone(), "given": (batch, pair.left), "best": batch["x"].max(0)}

        results = []
        for _ in range(5):
            batch, pair = data(), Pair(torch.randn(2), "name")
            results.append(add(batch, pair, scale=2))
            assert results[-1]["given"][0] is batch and results[-1]["given"][1] is pair.left
        return results

    compare(script)


def test_what_a_mask_selects_can_be_returned_and_logged():
    def script(wrap):
        log = []

        def select(x, mask):
            log.append(2 * x[mask])
            return {"mean": x.mean(), "part": x[mask]}

        select = wrap(select)
        return [select(torch.randn(8), (torch.arange(8) < 3).roll(i)) for i in range(10)], log

    compare(script)


def test_what_it_writes_into_arguments_arrives():
    def script(wrap):
        @wrap
        def write(batch, info, others):
            batch["next", "reward"].mul_(2)
            batch["next", "value"] = batch["x"].sum(-1)
            batch["new", "alias"] = batch["x"]
            del batch["old"]
            info["mean"] = batch["x"].mean().item()
            others.append(others.pop(0) + 1)

        calls = [(data(), {}, [torch.randn(2), 5]) for _ in range(5)]
        rewards = [batch["next", "reward"] for batch, *_ in calls]
        for arguments in calls:
            write(*arguments)
            assert arguments[0]["new", "alias"] is arguments[0]["x"]
        return calls, rewards

    compare(script)


def test_an_argument_that_it_keeps_is_not_overwritten_by_the_next():
    def script(wrap):
        kept = {"last": torch.zeros(5, 3)}

        @wrap
        def difference(x):
            change, kept["last"] = x - kept["last"], x
            return change

        return list(map(difference, batches(6))), kept

    compare(script)


def test_arguments_that_share_written_memory_are_left_to_python():
    def script(wrap):
        @wrap
        def shift(first, second):
            first += 1
            return second.sum()

        results = [shift(torch.ones(2), torch.ones(2)) for _ in range(3)]
        whole = torch.zeros(3)
        return results, shift(whole[:2], whole[1:]), whole

    compare(script, "shares")


def test_an_argument_that_is_a_view_of_written_state_is_left_to_python():
    def script(wrap):
        state = torch.zeros(4)
        read = wrap(lambda part: state.add_(1).sum() + part)
        return [read(state[:2]) for _ in range(4)]

    compare(script, "shares")


def test_an_argument_that_lies_in_the_same_array_as_written_state_is_left_to_python():
    def script(wrap):
        state = torch.from_numpy(array := np.zeros(4))
        read = wrap(lambda part: state.add_(1).sum() + part)
        return [read(torch.from_numpy(array[2:] if i > 3 else np.ones(2))) for i in range(6)]

    compare(script, "shares")


def test_an_argument_is_told_from_an_equal_one():
    def script(wrap):
        goal = torch.ones(2)
        is_goal = wrap(lambda x: x is goal)
        return [is_goal(goal if i > 3 else torch.ones(2)) for i in range(6)]

    compare(script, "compares objects")


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, str, float])
def test_the_attributes_of_a_constant_are_state(base):
    def script(wrap):
        is_enum = issubclass(base, enum.Enum)
        mode = base("Mode", "A").A if is_enum else type("Mode", (base,), {})("1")
        scale, results = wrap(lambda x, mode: (x * mode.gain, mode)), []
        for i in range(10):
            mode.gain = 1.0 + (i > 5)
            result, same = scale(torch.ones(2), mode)
            results.append((result, same is mode))
        return results

    compare(script)


@pytest.mark.parametrize("kind", [np.float32, complex])
def test_a_zero_keeps_its_sign(kind):
    def script(wrap):
        signed = wrap(lambda x, zero: x.copysign(float(zero.real)))
        return [signed(torch.ones(2), kind(0.0 if i < 5 else -0.0)) for i in range(10)]

    compare(script)


def test_the_structure_of_the_result_may_depend_on_a_branch(looks):
    def script(wrap):
        @wrap
        def update(x, i):
            return {"a": x.sum(), "b": x * i} if i % 2 else (None, i)

        results = [update(x, i) for i, x in enumerate(batches(10))]
        looks.clear()
        results += [update(x, i) for i, x in enumerate(batches(30))]
        assert looks == []
        return results

    compare(script)


def test_modules_and_optimizers_as_arguments():
    def script(wrap):
        learners, update = [Learner(), Learner()], wrap(Learner.update)
        return [update(each, x) for x in batches(6) for each in learners], learners[1].state()

    compare(script)


@fuse
def double(x):
    return 2 * x


def test_a_fused_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(double)) is double


def test_one_fused_function_inside_another():
    def script(wrap):
        learner = Learner()
        inner = wrap(learner.update)
        outer = wrap(lambda x: [inner(part) for part in x.chunk(2)])
        return [(outer(x), inner(x)) for x in batches(6, 4)], learner.state()

    compare(script)


def test_repeat_and_map_are_loops_of_calls():
    def script(wrap):
        learner, history, whole = Learner(), [], data(12)

        @wrap
        def update(indices, batch):
            history.append(learner.update(batch[indices]["x"]).item())
            return indices[0]

        on_rows = wrap(lambda row: row.set("loss", learner.update(row["x"])[None].expand(3)))
        results = [update.map(torch.randperm(12).view(4, 3), whole) for _ in range(3)]
        results += [update.repeat(count, torch.arange(5), whole) for count in (0, 1, 7)]
        results += [on_rows.map(data(12).view(4, 3)) for _ in range(2)]
        return results, history, learner.state()

    compare(script)


@pytest.mark.parametrize(
    "mistake",
    [lambda: fuse(3), lambda: double.repeat(-1, 1), lambda: double.map([torch.ones(1)])],
)
def test_mistakes_are_named(mistake):
    with pytest.raises(UsageError, match="takes a"):
        mistake()


def test_a_result_may_be_an_object_that_the_call_has_replaced():
    def script(wrap):
        held = {"stats": {"row": torch.zeros(2)}}

        def swap(x):
            old, held["stats"] = held["stats"], {"row": x * 2}
            return old

        swap, results = wrap(swap), []
        for x in torch.randn(6, 2):
            old = held["stats"]
            results.append((swap(x) is old, old))
        return results, swap.map(torch.randn(4, 2))

    compare(script)


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z.conj(),
        lambda z: z.conj().imag,
        lambda z: (z * z.conj()).real,
        lambda z: (y := z * 2, y.conj()),
        lambda z: (y := z * 2, y.imag),
        lambda z: (y := z.abs(), y.view(torch.uint8)),
    ],
)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_view_that_is_more_than_its_strides_keeps_its_values(view, is_kept, uncompiled):
    def script(wrap):
        state = {"kept": view(torch.ones(3, dtype=torch.complex64))}

        @wrap
        def function(z):
            if is_kept:
                state["kept"] = view(z)
            return z.abs() * 2 + 1, None if is_kept else view(z)

        return [(function(torch.randn(3, dtype=torch.complex64)), state["kept"]) for _ in range(8)]

    torch.manual_seed(0)
    expected = script(Plain), torch.rand(1)
    actual, (function,), _ = run_fused(script)
    assert_same(actual, expected)
    assert "failed" not in function.plan.reason
