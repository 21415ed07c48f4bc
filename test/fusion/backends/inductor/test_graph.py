"""Ops on strided memory as a function of tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ir import CPU, Graph, aten
from torch.fx.experimental.proxy_tensor import make_fx

from torchrl_ext.fusion.backends.inductor.graph import TensorFunction
from torchrl_ext.fusion.ir.interpreter import Scratch, bind
from torchrl_ext.fusion.ir.ops import Buffer, Constant, View


def check(g, state, results):
    """Compares the results and the state with the interpreter's. Returns the FX graph's code."""
    storages = {g.layout.slots[i].buffer: t.untyped_storage() for i, t in enumerate(state.values())}
    constants = (b for op in g.nodes for b in op.buffers if b.kind == "const")
    storages |= {buffer: buffer.name.tensor.untyped_storage() for buffer in constants}
    expected = Scratch(g.nodes, storages.__getitem__)
    for op in g.nodes:
        bind(op, expected)()
    kept = {view: expected(view).clone() for view in (*results, *g.layout.slots)}
    function = TensorFunction(g.nodes, {view.buffer for view in results})
    storages |= {view.buffer: torch.zeros(999).untyped_storage() for view in results}
    inputs = [view.over(storages[view.buffer]) for view in function.inputs]
    code = make_fx(lambda *tensors: function(*tensors))(*inputs).code
    for view, value in kept.items():
        assert torch.equal(view.over(storages[view.buffer]), value)
    return code


PARTS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(1, 2)), min_size=3, max_size=3
)


@pytest.mark.slow
@given(st.permutations(range(3)), PARTS, st.integers(0, 9))
def test_any_slice_of_state_or_of_a_result_is_read_and_written_without_as_strided(
    order, parts, shift
):
    state = {"flat": torch.arange(4 * 4 * 6 + 9.0)}
    slices = tuple(slice(start, start + size, step) for start, size, step in parts)
    part = state["flat"][shift : shift + 96].view(4, 4, 6)[slices].permute(order)
    g = Graph(state)
    doubled = g.op(aten.mul.Scalar, g.flat, 2)
    view = View.of(g.flat.buffer, part)
    g.in_place(aten.add_.Tensor, view._replace(buffer=doubled.buffer), view)
    g.in_place(aten.neg_.default, view)
    repeated = view._replace(size=(2, *view.size), stride=(0, *view.stride))
    code = check(
        g, state, [doubled, g.op(aten.clone.default, repeated), g.op(aten.neg.default, view)]
    )
    assert "as_strided" not in code


def test_overlapping_windows_other_dtypes_and_cpu_numbers():
    g = Graph(state := {"x": torch.arange(8.0), "flags": torch.tensor([True, False])})
    windows = g.op(aten.sum.dim_IntList, g.x._replace(size=(6, 3), stride=(1, 1)), (1,))
    bits = g.op(aten.add.Scalar, windows._replace(dtype=torch.int32), 1)
    g.in_place(aten.logical_and_.default, g.flags, g.op(aten.logical_not.default, g.flags))
    two = Constant(torch.tensor(2.0)).view
    assert "full" in check(g, state, [windows, bits, g.op(aten.mul.Tensor, g.x, two)])


def test_parts_of_a_buffer_that_do_not_overlap_are_separate_aligned_arguments():
    g = Graph({"x": torch.zeros(32)})
    for offset, size in ((1, 2), (3, 3), (17, 4)):
        g.in_place(aten.add_.Scalar, g.x._replace(offset=offset, size=(size,)), 1)
    inputs = TensorFunction(g.nodes, set()).inputs
    assert [(view.offset, *view.size) for view in inputs] == [(0, 6), (16, 5)]
    assert {view.buffer for view in inputs} == {Buffer("state", 0, CPU)}


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "is_written_out"),
    [(12, 3, 12, True), (12, 40, 1, True), (9, 9, 9, False), (1, 513, 2, False)],
)
def test_only_a_thin_matrix_multiplication_is_written_out(rows, inner, columns, is_written_out):
    sizes = {"bias": [columns], "left": [rows, inner], "right": [inner, columns]}
    g = Graph(state := {name: torch.randint(-4, 5, size).float() for name, size in sizes.items()})
    results = [g.op(aten.mm.default, g.left, g.right)]
    results.append(g.op(aten.addmm.default, g.bias, g.left, g.right))
    assert ("mm" not in check(g, state, results)) == is_written_out
