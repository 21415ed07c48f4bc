"""Simplification, and the passes that prepare a step for a compiler."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ir import CPU, Graph, aten, merge, names, program, root, run

from torchrl_ext.fusion.passes.dead_code import eliminate_dead_code
from torchrl_ext.fusion.passes.random_hoisting import hoist_random
from torchrl_ext.fusion.passes.sampling import expand_multinomial
from torchrl_ext.fusion.passes.simplification import simplify


def simplified(trace, hoist=True):
    return root(eliminate_dead_code(simplify(merge(trace), hoist)))


def test_repeats_copies_casts_and_selects_that_do_nothing_go():
    g = Graph({"x": torch.zeros(4, 1), "done": torch.zeros(4, 1, dtype=torch.bool)})
    first = g.op(aten.sin.default, g.op(aten.clone.default, g.x))
    second = g.op(aten.sin.default, g.op(aten._to_copy.default, g.x, dtype=torch.float32))
    same = g.op(aten.where.self, g.done, first, second)
    ended = g.op(aten.bitwise_or.Tensor, *(g.op(aten.any.dim, g.done, -1) for _ in range(2)))
    block = simplified(g.trace(same, ended))
    assert names(block.ops) == ["sin"]
    assert [view.buffer for view in block.end.row] == [first.buffer, g.done.buffer]


def test_a_copy_of_what_may_change_stays():
    g = Graph({"x": torch.zeros(2), "y": torch.zeros(2)})
    copies = [g.op(aten.clone.default, view) for view in (g.x, g.y)]
    g.in_place(aten.add_.Scalar, g.x, 1)
    assert names(simplified(g.trace(*copies)).ops) == ["clone", "add_"]
    assert names(simplified(g.trace(*copies), hoist=False).ops) == ["clone", "clone", "add_"]


def test_a_guard_whose_outcome_is_known_goes():
    g = Graph({"done": torch.zeros(3, dtype=torch.bool)})
    g.guard(g.op(aten.any.default, g.op(aten.zeros_like.default, g.done)), False)
    for _ in range(2):
        g.guard(g.op(aten.any.default, g.done), True)
    block = simplified(g.trace(g.done))
    assert names(block.ops) == ["any"] and [each.branches for each in block.branches] == [[]]


KINDS = [
    "clone",
    "not",
    "and",
    "or",
    "where",
    "any",
    "true",
    "false",
    "write",
    "transpose",
    "guard",
]
STEPS = st.lists(st.tuples(st.sampled_from(KINDS), *[st.integers(0, 99)] * 3), max_size=16)


@settings(max_examples=300)
@given(STEPS, st.lists(st.booleans(), min_size=8, max_size=8))
def test_simplifying_never_changes_a_result(steps, bits):
    """Random programs on flags, which are written, viewed and guarded."""

    def make_state():
        return dict(zip("ab", map(torch.clone, torch.tensor(bits).view(2, 2, 2)), strict=True))

    g = Graph(state := make_state())
    pool = [(g.a, state["a"]), (g.b, state["b"])]

    def apply(target, *operands, extra=()):
        view = g.op(target, *(view for view, _ in operands), *extra)
        return view, view.over(torch.empty(4, dtype=torch.bool).untyped_storage()).copy_(
            target(*(t for _, t in operands), *extra)
        )

    for kind, *picks in steps:
        x, y, z = (pool[i % len(pool)] for i in picks)
        if kind == "write":
            g.in_place(aten.logical_not_.default, x[0])
            x[1].logical_not_()
        elif kind == "transpose":
            pool.append((x[0]._replace(stride=x[0].stride[::-1]), x[1].t()))
        elif kind in ("any", "guard"):
            flag = apply(aten.any.default, x)
            if kind == "guard":
                g.guard(flag[0], bool(flag[1]))
            pool.append(apply(aten.logical_and.default, flag, y))
        elif kind in ("true", "false"):
            pool.append(apply(aten.full_like.default, x, extra=[kind == "true"]))
        else:
            target, operands = {
                "clone": (aten.clone.default, [x]),
                "not": (aten.logical_not.default, [x]),
                "and": (aten.logical_and.default, [x, y]),
                "or": (aten.bitwise_or.Tensor, [x, y]),
                "where": (aten.where.self, [x, y, z]),
            }[kind]
            pool.append(apply(target, *operands))
    tree, fresh = merge(g.trace(*(view for view, _ in pool[-6:]))), make_state()
    _, columns = run(program(eliminate_dead_code(simplify(tree, hoist=True))), tree, fresh, 1)
    assert columns == [[tensor.tolist()] for _, tensor in pool[-6:]]
    assert all(torch.equal(fresh[name], state[name]) for name in state)


def seeded_run(tree, state, steps=3):
    torch.manual_seed(0)
    stop, columns = run(program(tree), tree, state, steps)
    return stop.step, columns, torch.rand(1)


def test_draws_move_to_the_front_in_order_but_not_past_one_that_depends_on_data():
    g = Graph(state := {"x": torch.full((20, 2), 0.5)})
    x = g.op(aten.mul.Tensor, g.op(aten.sin.default, g.x), g.op(aten.rand_like.default, g.x))
    normal = g.op(aten.randn.default, (20,))
    coins = g.op(aten.bernoulli.default, x)
    tree = merge(g.trace(normal, g.op(aten.neg.default, coins), g.op(aten.randint.low, 2, 9, (3,))))
    hoisted = hoist_random(tree)
    drawn = [(i, names([op])[0]) for i, op in enumerate(root(hoisted).ops) if op.rng]
    assert drawn == [(0, "uniform_"), (1, "normal_"), (6, "bernoulli"), (7, "random_")]
    assert seeded_run(hoisted, state) == seeded_run(tree, state)


@pytest.mark.parametrize("bad", [None, [-1, 2, 0], [0, 0, 0], [torch.nan, 1, 1], [torch.inf, 1, 1]])
def test_an_opened_multinomial_draws_torchs_samples_and_stops_at_bad_weights(bad):
    g = Graph(state := {"weights": torch.rand(30, 3)})
    tree = merge(g.trace(g.op(aten.multinomial.default, g.weights, 1, True)))
    opened = expand_multinomial(tree, CPU)
    assert "multinomial" not in names(op for block in opened.blocks() for op in block.ops)
    if bad:
        state["weights"][7] = torch.tensor(bad)
    assert seeded_run(opened, state) == seeded_run(tree, state)
    assert seeded_run(opened, state)[0] == (0 if bad else 3)
