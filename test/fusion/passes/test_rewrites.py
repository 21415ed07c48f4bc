"""The passes from tree to tree."""

import pytest
import torch
from support.ir import (
    CARD,
    CPU,
    EAGER,
    Graph,
    aten,
    counter,
    counter_state,
    merge,
    names,
    program,
    root,
    run,
)

from torchrl_ext.fusion.errors import NeedsHost
from torchrl_ext.fusion.ir.ops import Guard, on_cpu
from torchrl_ext.fusion.passes.constant_folding import fold_constants
from torchrl_ext.fusion.passes.dead_code import eliminate_dead_code
from torchrl_ext.fusion.passes.decomposition import decompose
from torchrl_ext.fusion.passes.guard_deferral import defer_guards
from torchrl_ext.fusion.passes.memory_planning import plan_memory
from torchrl_ext.fusion.passes.predication import PredicatedGraph
from torchrl_ext.fusion.passes.scheduling import schedule
from torchrl_ext.fusion.passes.simplification import simplify
from torchrl_ext.fusion.passes.write_back import write_back
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram


def test_dead_code_goes_but_writes_random_ops_and_what_a_branch_needs_stay():
    def trace(outcome):
        g = Graph({"x": torch.zeros(2), "flag": torch.tensor(True)})
        g.op(aten.cos.default, g.op(aten.sin.default, g.x))
        g.in_place(aten.neg_.default, g.op(aten.abs.default, g.x))
        g.op(aten.rand_like.default, g.x)
        g.in_place(aten.add_.Scalar, g.x, 1)
        later = g.op(aten.exp.default, g.x)
        g.guard(g.flag, outcome)
        return g.trace(later if outcome else g.x)

    tree = merge(trace(False))
    assert names(root(eliminate_dead_code(tree)).ops) == ["rand_like", "add_"]
    tree.add(trace(True))
    assert names(root(eliminate_dead_code(tree)).ops) == ["rand_like", "add_", "exp"]
    assert len(root(tree).ops) == 7


def test_a_rewritten_tree_takes_sizes_that_are_traced_later():
    def trace(count):
        g = Graph(state)
        g.guard(g.n, count, "count")
        return g.trace(g.op(aten.sum.default, g.op(aten.ones.default, (count,))))

    state = {"n": torch.tensor(5)}
    tree = merge(trace(8), trace(3))
    built = program(eliminate_dead_code(tree))
    assert run(built, tree, state, 1)[0].step == 0
    tree.add(trace(5))
    assert run(built, tree, state, 1)[1] == [[5]]


def predicated(tree):
    graph = PredicatedGraph(tree, next(iter(tree.roots)), CPU)
    assert not isinstance(root(graph.tree).end, Guard)
    step = write_back(eliminate_dead_code(simplify(graph.tree, hoist=True)), CPU)
    plan = plan_memory(schedule(step.tree, [EAGER], backups=False))
    return DeviceGraphProgram(graph, step, plan, pytest.fail)


def test_predicated_branches_give_what_real_ones_do():
    state = counter_state()
    tree = merge(counter(state, False), counter(state, True))
    assert run(predicated(tree), tree, state, 20)[1] == [([1, 2, 0] * 7)[:20]]
    assert (state["x"], state["total"]) == (2, 20)


def test_an_unseen_outcome_freezes_the_state_from_before_its_step():
    state = counter_state()
    tree = merge(counter(state, False))
    stop, rows = run(predicated(tree), tree, state, 20)
    assert (stop.step, rows, state["x"], state["total"]) == (2, [[1, 2]], 2, 2)


def test_the_step_that_stopped_is_left_the_random_numbers_that_it_drew():
    g = Graph(state := {"x": torch.zeros(())})
    drawn = g.op(aten.rand.default, ())
    g.guard(g.op(aten.lt.Scalar, drawn, 0.9), True)
    tree = merge(g.trace(drawn))
    torch.manual_seed(0)
    stop, (rows,) = run(predicated(tree), tree, state, 100)
    following = float(torch.rand(()))
    torch.manual_seed(0)
    assert stop.step > 8 and following >= 0.9
    assert [*rows, following] == [float(torch.rand(())) for _ in range(stop.step + 1)]


def test_a_write_in_one_branch_happens_only_when_it_is_taken():
    def trace(odd):
        g = Graph(state)
        g.in_place(aten.logical_not_.default, g.odd)
        g.guard(g.odd, odd)
        g.in_place(aten.add_.Scalar, g.x, 1 if odd else 10)
        return g.trace(g.x)

    state = {"x": torch.zeros(()), "odd": torch.tensor(False)}
    tree = merge(trace(True), trace(False))
    assert run(predicated(tree), tree, state, 4)[1] == [[1, 11, 12, 22]]


def test_an_index_is_made_harmless_where_python_would_not_have_used_it():
    g = Graph({"x": torch.zeros(3, device=CARD), "i": torch.zeros(1, device=CARD).long()})
    g.guard(g.op(aten.lt.Scalar, g.i, 3), True)
    tree = merge(g.trace(g.op(aten.index_select.default, g.x, 0, g.i)))
    ops = root(PredicatedGraph(tree, g.layout, CARD).tree).ops
    at = names(ops).index("index_select")
    assert names(ops)[at - 1] == "masked_fill" and ops[at].args[2] == ops[at - 1].results[0]


def test_only_flags_can_be_predicated():
    g = Graph({"n": torch.tensor(2)})
    g.guard(g.n, 2)
    with pytest.raises(NeedsHost, match="needs the host at every step"):
        PredicatedGraph(merge(g.trace(g.n)), g.layout, CPU)


def test_an_index_from_the_cpu_becomes_an_upload_and_that_leaves_the_step_if_it_is_invariant():
    g = Graph({"x": torch.zeros(3, device=CARD), "i": torch.tensor([1]), "j": torch.tensor([1])})
    g.in_place(aten.add_.Scalar, g.j, 1)
    tree = decompose(merge(g.trace(*(g.op(aten.index.Tensor, g.x, (i,)) for i in (g.i, g.j)))))
    assert names(root(tree).ops) == ["add_", *["_to_copy", "index"] * 2]
    assert names(root(fold_constants(tree)).ops) == names(root(tree).ops)
    _, first, _, second, _ = root(fold_constants(tree, hoist=True)).ops
    assert first.reads[0].buffer == ("uploaded", 1, CARD) and second.reads == (g.j,)


def test_what_the_cpu_computes_from_constants_is_worked_out_for_each_branch():
    def trace(outcome):
        g = Graph({"x": torch.zeros(3, device=CARD), "flag": torch.tensor(True)})
        scale = g.op(aten.add.Scalar, g.constant(1.0), 1)
        g.guard(g.flag, outcome)
        g.in_place(aten.mul_.Scalar, scale, 10 if outcome else 100)
        return g.trace(g.op(aten.mul.Tensor, g.x, scale))

    folded = root(eliminate_dead_code(fold_constants(merge(trace(True), trace(False)))))
    assert folded.ops == [] and [names(block.ops) for block in folded.branches] == [["mul"]] * 2
    assert [block.ops[0].reads[1].buffer.name.tensor for block in folded.branches] == [20, 200]


def test_checks_on_a_card_are_read_once_with_the_download_after_them():
    g = Graph({"x": torch.zeros(2, device=CARD), "out": torch.zeros(2)})
    for limit in (1, 2):
        g.guard(g.op(aten.all.default, g.op(aten.lt.Scalar, g.x, limit)), True)
    action = g.op(aten.tanh.default, g.x)
    on_host = g.op(aten.empty_like.default, action, device=CPU)
    g.nodes[-1].target = aten._to_copy.default
    head = root(defer_guards(merge(g.trace(g.op(aten.neg.default, on_host)))))
    assert on_cpu(head.flag.buffer) and names(head.ops)[-3:] == ["tanh", "_to_copy", "_to_copy"]
    rest = head.branch((), True)
    assert names(rest.ops) == ["neg"] and not rest.branches and head.branch((), False) is None
