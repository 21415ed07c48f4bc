"""Views, tree specs and the interpreter's scratch memory."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ir import CPU, Graph, aten
from tensordict import TensorDict

from torchrl_ext.fusion import flatten, unflatten
from torchrl_ext.fusion.ir.interpreter import Scratch, bind
from torchrl_ext.fusion.ir.ops import Buffer, View


@given(st.permutations(range(3)), st.lists(st.slices(4), min_size=3, max_size=3))
def test_a_view_describes_its_tensor(order, slices):
    base = torch.arange(64).view(4, 4, 4)
    tensor = base[tuple(slice(s.start, s.stop, abs(s.step or 1)) for s in slices)].permute(order)
    view = View.of(Buffer("temp", 0, CPU), tensor)
    assert torch.equal(view.over(base.untyped_storage()), tensor)
    assert view.extent == (8 * (tensor.max() + 1) if tensor.numel() else 0)
    assert view.contiguous == tensor.is_contiguous() or not tensor.numel()


def test_a_tree_spec_ignores_the_order_of_keys_and_gives_the_data_back():
    data = TensorDict({"b": torch.ones(2), "a": {"c": torch.zeros(2, 3)}}, [2], names=["env"])
    spec, tensors = flatten(data)
    assert list(spec.leaves) == [("a", "c"), ("b",)]
    assert flatten(data.select("a").update(data))[0] == spec != flatten(data.double())[0]
    again = unflatten(spec, tensors)
    assert again["a", "c"] is data["a", "c"] and again.names == ["env"]


def test_ops_in_scratch_memory_leave_their_inputs_alone():
    g = Graph({"x": (x := torch.ones(3))})
    g.in_place(aten.mul_.Scalar, g.x, 2)
    total = g.op(aten.sum.default, g.x)
    scratch = Scratch(g.nodes, lambda _: x.untyped_storage())
    for op in g.nodes:
        bind(op, scratch)()
    assert scratch(total) == 6 and x.tolist() == [1, 1, 1]
