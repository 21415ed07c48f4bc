"""Small graphs written by hand, for the tests of single stages."""

import itertools

import torch
from tensordict import TensorDict

from torchrl_ext.fusion import OutputBuffer, Snapshot, flatten
from torchrl_ext.fusion.backends.eager import EagerBackend
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Guard, Op, View, map_views
from torchrl_ext.fusion.ir.traces import Layout, StepResult, Trace
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.passes.memory_planning import plan_memory
from torchrl_ext.fusion.passes.scheduling import schedule
from torchrl_ext.fusion.runtime.program import Program

aten = torch.ops.aten
CPU = torch.device("cpu")
CARD = torch.device("meta")  # For passes, any device but the CPU is an accelerator.
EAGER = EagerBackend()
NO_CARRY = flatten(TensorDict())[0]


class Graph:
    """Writes one trace. The view of each tensor in `state` is an attribute of the same name."""

    def __init__(self, state):
        self.names, self.nodes, self.serial = list(state), [], itertools.count(1)
        views = [View.of(Buffer("state", i, t.device), t) for i, t in enumerate(state.values())]
        self.layout = Layout(NO_CARRY, tuple(views), tuple(t.nbytes for t in state.values()))
        self.generators = {}
        vars(self).update(zip(state, views, strict=True))

    def op(self, target, *args, **kwargs):
        examples = map_views(lambda view: view.empty().fill_(view.dtype.is_floating_point), args)
        example = target(*examples, **kwargs)
        result = View.of(Buffer("temp", next(self.serial), example.device), example)
        self.nodes.append(op := Op(target, args, kwargs, results=(result,)))
        if torch.Tag.nondeterministic_seeded in target.tags:
            op.rng = Buffer("rng", 0, CPU)
            self.generators[op.rng] = torch.default_generator
        return result

    def in_place(self, target, view, *args):
        self.nodes.append(Op(target, (view, *args), writes=(view,)))

    def constant(self, values):
        return self.op(aten.clone.default, Constant(torch.tensor(values)).view)

    def guard(self, view, outcome, kind="value"):
        self.nodes.append(Guard(kind, Op(aten._local_scalar_dense.default, (view,)), outcome))

    def trace(self, *row, **rebound):
        spec = flatten(
            TensorDict({f"out{i}": torch.empty(v.size, dtype=v.dtype) for i, v in enumerate(row)})
        )[0]
        pairs = zip(self.names, self.layout.slots, strict=True)
        sources = tuple(rebound.get(name, view).buffer for name, view in pairs)
        result = StepResult(spec, row, (), self.layout, sources)
        slots = set(map(self.names.index, rebound))
        return Trace(self.layout, self.nodes, result, slots, self.generators)


def merge(*traces):
    tree = Tree()
    for trace in traces:
        tree.add(trace)
    return tree


def root(tree):
    (block,) = tree.roots.values()
    return block


def names(ops):
    return [op.target.__name__.partition(".")[0] for op in ops]


def program(tree, backend=EAGER, **options):
    return Program(plan_memory(schedule(tree, [backend, EAGER], **options)))


def run(program, tree, state, steps):
    """Where the program stopped, and the rows before that, by column. It updates `state`."""
    snapshot, output = Snapshot.of({"state": state}, lambda _: False), OutputBuffer(steps)
    snapshot.mark()
    output.takes(tree.row_spec)
    stop = program.run(next(iter(tree.roots)), [], snapshot, output, 0)
    return stop, [column[: stop.step].tolist() for column in output.columns]


def counter(state, wraps):
    """`total += 1; x = x + 1; if x > 2: x = x * 0`, storing `x`, as traced on one branch."""
    g = Graph(state)
    g.in_place(aten.add_.Scalar, g.total, 1)
    x = g.op(aten.add.Scalar, g.x, 1)
    g.guard(g.op(aten.gt.Scalar, x, 2), wraps)
    x = g.op(aten.mul.Scalar, x, 0) if wraps else x
    return g.trace(x, x=x)


def counter_state(device=CPU):
    return {"x": torch.zeros((), device=device), "total": torch.zeros((), device=device)}
