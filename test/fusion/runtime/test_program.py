"""Programs, on every back end."""

import pytest
import torch
from support.ir import EAGER, Graph, aten, counter, counter_state, merge, program, run
from tensordict import TensorDict

from torchrl_ext.fusion import OutputBuffer
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.errors import Miscompiled
from torchrl_ext.fusion.runtime.checking import STRIKES


class WithoutDriver(CppBackend):
    """Generated kernels that Python launches, as those of a new back end would be."""

    def load(self, kernels):
        super().load(kernels)


@pytest.fixture(params=[lambda: EAGER, CppBackend, WithoutDriver], ids=["eager", "cpp", "launched"])
def backend(request):
    return request.param()


def test_branches_are_followed_and_state_is_written_back(backend):
    state = counter_state()
    tree, x, total = merge(counter(state, False), counter(state, True)), *state.values()
    assert run(program(tree, backend), tree, state, 8)[1] == [[1, 2, 0, 1, 2, 0, 1, 2]]
    assert state["total"] is total and total == 8
    assert state["x"] == 2 and x == 0  # As after `self.x = ...`, the old tensor keeps its value.


def test_a_step_that_meets_a_new_outcome_is_taken_back(backend):
    g = Graph(state := counter_state())
    drawn = g.op(aten.rand.default, (2,))
    g.in_place(aten.add_.Scalar, g.total, 1)
    g.guard(g.op(aten.lt.Scalar, g.total, 4), True)
    tree = merge(g.trace(drawn))
    torch.manual_seed(0)
    stop, (noise,) = run(program(tree, backend), tree, state, 9)
    following = torch.rand(2).tolist()
    torch.manual_seed(0)
    assert (stop.step, stop.error, state["total"]) == (3, None, 3)
    assert [*noise, following] == [torch.rand(2).tolist() for _ in range(4)]


def test_an_index_out_of_range_hands_the_step_to_python(backend):
    g = Graph(state := {"table": torch.arange(3.0), "i": torch.tensor([-1])})
    g.in_place(aten.add_.Scalar, g.i, 1)
    tree = merge(g.trace(g.op(aten.index_select.default, g.table, 0, g.i)))
    stop, rows = run(program(tree, backend), tree, state, 9)
    assert (stop.step, stop.error, rows, state["i"]) == (3, None, [[[0], [1], [2]]], 2)


def test_new_values_and_new_tensors_reach_kernels_that_were_hoisted(backend):
    g = Graph(state := {"x": torch.ones(2, 3), "weight": torch.ones(3, 5)})
    tree = merge(g.trace(g.op(aten.sum.default, g.op(aten.mm.default, g.x, g.weight))))
    built = program(tree, backend, hoist=True)
    assert run(built, tree, state, 2)[1] == [[30, 30]]
    state["weight"].mul_(2)
    assert run(built, tree, state, 2)[1] == [[60, 60]]
    state["weight"] = torch.full((3, 5), 3.0)
    assert run(built, tree, state, 2)[1] == [[90, 90]]


def test_a_wrong_kernel_gives_no_data_and_is_reported():
    class Idle(WithoutDriver):
        def bind(self, kernel, tensor):
            return tuple

    g = Graph(state := {"x": torch.ones(())})
    g.in_place(aten.add_.Scalar, g.x, 1)
    tree = merge(g.trace(g.x))
    stop, rows = run(program(tree, Idle()), tree, state, 9)
    assert isinstance(stop.error, Miscompiled) and rows == [list(range(2, STRIKES + 2))]


def test_an_output_buffer_stacks_rows_and_keeps_irregular_ones_apart():
    output = OutputBuffer(3)
    rows = [TensorDict({key: torch.full((2,), i)}, [2]) for i, key in enumerate("aba")]
    for step, row in enumerate(rows):
        output.write(step, row)
    assert list(output.irregular_rows) == [1]
    assert output.stacked()["a"][:, ::2].tolist() == [[0, 2], [0, 2]]
    assert all((mine == theirs).all() for mine, theirs in zip(output.rows(), rows, strict=True))
