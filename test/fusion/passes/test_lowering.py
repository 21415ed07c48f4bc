"""Scheduling and memory planning."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ir import (
    CARD,
    EAGER,
    Graph,
    aten,
    counter,
    counter_state,
    merge,
    names,
    program,
    run,
)

from torchrl_ext.fusion.backends.eager import EagerBackend
from torchrl_ext.fusion.passes.dead_code import eliminate_dead_code
from torchrl_ext.fusion.passes.memory_planning import plan_memory
from torchrl_ext.fusion.passes.scheduling import schedule


class Trigonometry(EagerBackend):
    """Takes only sines and cosines, and notes what it is told."""

    name, suffix = "trigonometry", ".txt"

    def __init__(self):
        self.invariant, self.live_out = None, []

    def lower(self, op, invariant):
        self.invariant = invariant
        return [op] if names([op])[0] in ("sin", "cos") else None

    def fuse(self, lowered, live_out):
        self.live_out.append(live_out)
        return super().fuse(lowered, live_out)


def runs(scheduled):
    return [(each.backend.name, names(each.ops)) for each in scheduled.runs()]


def test_ops_in_a_row_go_to_the_first_back_end_that_takes_them_and_are_cut_by_device():
    g = Graph({"x": torch.zeros(2), "y": torch.zeros(2, device=CARD)})
    wave = g.op(aten.cos.default, g.op(aten.sin.default, g.x))
    tree = merge(g.trace(g.op(aten.exp.default, wave), g.op(aten.exp.default, g.y)))
    scheduled = schedule(tree, [backend := Trigonometry(), EAGER])
    assert runs(scheduled) == [("trigonometry", ["sin", "cos"]), *[("eager", ["exp"])] * 2]
    assert backend.live_out == [{wave.buffer, g.y.buffer}]
    assert next(scheduled.runs()).checked == [wave]


@pytest.mark.parametrize("hoist", [False, True])
def test_what_a_step_writes_is_backed_up_and_what_it_only_reads_is_invariant(hoist):
    state = {**counter_state(), "weight": torch.ones(())}
    tree, backend = merge(counter(state, True)), Trigonometry()
    (begin,) = schedule(tree, [backend, EAGER], hoist=hoist).begins.values()
    assert [(b.original.kind, b.original.name, b.nbytes) for b in begin.backups] == [
        ("external", 1, 4)
    ]
    assert {buffer.name for buffer in backend.invariant} == ({2} if hoist else set())


def test_a_small_write_to_a_huge_tensor_goes_through_a_journal():
    g = Graph({"table": torch.zeros(1 << 21)})
    g.in_place(aten.add_.Scalar, first := g.table._replace(size=(1,)), 1)
    scheduled = schedule(merge(g.trace(first)), [EAGER])
    assert [begin.backups for begin in scheduled.begins.values()] == [[]]
    assert next(scheduled.runs()).journaled == {first.buffer}


def test_two_slots_can_swap():
    g = Graph(state := {"a": torch.tensor(1), "b": torch.tensor(2)})
    tree = merge(g.trace(g.a, a=g.b, b=g.a))
    assert run(program(tree), tree, state, 3)[1] == [[1, 2, 1]]
    assert (state["a"], state["b"]) == (2, 1)


def test_a_chain_of_any_length_needs_two_temporaries():
    g = Graph({"x": torch.zeros(100)})
    x = g.x
    for _ in range(20):
        x = g.op(aten.sin.default, x)
    plan = plan_memory(schedule(merge(g.trace(x)), [EAGER]))
    assert [(each.kind, size) for each, size in plan.sizes.items()] == [("work", 448)] * 2


PICKS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), max_size=12)


@given(PICKS, PICKS, PICKS, st.booleans())
def test_shared_memory_never_changes_a_result(before, if_false, if_true, taken):
    """Random programs of sums, some in place, around a branch."""
    state = {"x": torch.tensor([1, 2]), "flag": torch.tensor(taken)}

    def trace(outcome):
        g = Graph(state)
        views, values = [g.op(aten.clone.default, g.x)], [state["x"].clone()]
        for part, picks in enumerate([before, if_true if outcome else if_false]):
            if part:
                g.guard(g.flag, outcome)
            for left, right, in_place in picks:
                left, right = left % len(views), right % len(views)
                if in_place:
                    g.in_place(aten.add_.Tensor, views[left], views[right])
                    values[left] += values[right]
                else:
                    views.append(g.op(aten.add.Tensor, views[left], views[right]))
                    values.append(values[left] + values[right])
        return g.trace(views[-1], views[len(views) // 2]), [values[-1], values[len(views) // 2]]

    tree = merge(trace(False)[0], trace(True)[0])
    _, columns = run(program(eliminate_dead_code(tree)), tree, state, 2)
    assert columns == [[value.tolist()] * 2 for value in trace(taken)[1]]
