"""Merging traces at their guards."""

import pytest
import torch
from support.ir import Graph, aten, counter, counter_state, merge, names, root

from torchrl_ext.fusion import Unfusable
from torchrl_ext.fusion.ir.printer import Printer
from torchrl_ext.fusion.ir.tree import MAX_PATHS


def test_traces_share_the_ops_before_a_guard_and_a_repeat_adds_nothing():
    state = counter_state()
    tree = merge(counter(state, False))
    assert root(tree).branch((), True) is None
    assert tree.add(counter(state, True))
    version = tree.version
    assert not tree.add(counter(state, False)) and tree.version == version
    assert names(root(tree).ops) == ["add_", "add", "gt"]
    assert [names(root(tree).branch((), value).ops) for value in (False, True)] == [[], ["mul"]]


def test_a_tree_is_printed_with_its_cases_and_the_paths_of_its_state():
    tree = merge(*(counter(counter_state(), wraps) for wraps in (False, True)))
    assert list(Printer(["env.x", "env.total"]).tree(tree)) == [
        "step from layout 1:",
        "  aten.add_.Scalar(env.total:float32[], 1)",
        "  t1:float32[] = aten.add.Scalar(env.x:float32[], 1)",
        "  t2:bool[] = aten.gt.Scalar(t1:float32[], 2)",
        "  switch aten._local_scalar_dense.default(t2:bool[]):  # the step",
        "    case False:",
        "      store out0 = t1:float32[]",
        "      rebind env.x = t1:float32[]",
        "    case True:",
        "      t3:float32[] = aten.mul.Scalar(t1:float32[], 0)",
        "      store out0 = t3:float32[]",
        "      rebind env.x = t3:float32[]",
    ]


@pytest.mark.parametrize("other", [2, True, 1.0])
def test_the_same_outcomes_must_lead_to_the_same_ops(other):
    def trace(number):
        g = Graph({"x": torch.zeros(2)})
        return g.trace(g.op(aten.add.Scalar, g.x, number))

    with pytest.raises(Unfusable, match="state that lies outside"):
        merge(trace(1), trace(other))


def sized(count, kind):
    g = Graph({"n": torch.tensor(0)})
    g.guard(g.n, count, kind)
    return g.trace(g.op(aten.sum.default, g.op(aten.ones.default, (count,))))


def test_paths_that_differ_only_in_sizes_share_a_block():
    tree = merge(sized(8, "count"), sized(3, "count"))
    version = tree.version
    assert tree.add(sized(5, "count")) and tree.version == version
    (block,) = root(tree).branches
    assert [block.variant(block.ops[0], (n,)).args for n in (8, 3, 5)] == [
        ((n,),) for n in (8, 3, 5)
    ]


def test_a_value_with_ever_new_outcomes_is_refused():
    tree = merge(*(sized(n + 1, "value") for n in range(MAX_PATHS)))
    with pytest.raises(Unfusable, match="too many outcomes"):
        tree.add(sized(99, "value"))
