"""The C++ of a program gives NumPy's results, whatever an env's place among the lanes."""

import contextvars

import numpy as np
import pytest

from torchrl_ext.envs.compiled.graph import build, cpp, lanes
from torchrl_ext.envs.compiled.graph.nodes import BOOL, DOUBLE, FLOAT, INT, computed
from torchrl_ext.envs.compiled.graph.program import FAULT, Column, Fault, Program

X = ("x",)
SPECIAL = [0.0, 5e-324, 1e-310, 1e-40, 1e-17, 0.1, 0.5, 1, 3, np.pi, 709.7, 745, 2.0**30, 2.0**53]
SPECIAL = np.array([*SPECIAL, 1e22, 1e39, 1.7e308, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
PAIRS = np.stack(np.meshgrid(SPECIAL, SPECIAL), -1).reshape(-1, 2)
INEXACT = sorted(lanes.FUNCTIONS - {"remainder"})
MARGIN = 40  # Rows around an output, which have to stay as they are.


def program_of(results):
    def make():
        build.current.set(build.Graph())
        pair = build.read(X, 0, 2, DOUBLE)
        a, b = (build.take(pair, build.constant(i)) for i in range(2))
        nodes = {(name,): node for name, node in results(pair, a, b).items()}
        outputs = {key: Column((node.size,), node.dtype) for key, node in nodes.items()}
        writes = [(key, 0, node) for key, node in nodes.items()]
        faults = [Fault(build.apply("less", a, b), None, "")]
        return Program({X: Column((2,), DOUBLE)}, outputs, writes, faults)

    return contextvars.copy_context().run(make)


def exact(pair, a, b):
    ops = ("add", "divide", "remainder", "floor_divide", "minimum", "maximum", "less", "equal")
    narrow = build.cast(a, FLOAT), build.cast(b, FLOAT)
    results = {op: build.apply(op, a, b) for op in ops}
    results |= {f"{op} 32": build.apply(op, *narrow) for op in ops}
    is_less, product = results["less"], build.apply("multiply", a, b)
    at = build.cast(is_less, INT)
    wide = build.apply("multiply", build.constant(np.arange(20), DOUBLE), product)
    taken = build.apply("add", build.take(wide, build.apply("add", at, at)), a)
    small = build.put(build.concat([pair, taken], DOUBLE), build.constant(1), product)
    is_low = build.cast(build.apply("less", pair, product), INT)
    places = build.apply("add", build.apply("multiply", is_low, build.constant([2, 3])), at)
    for length in (3, 8, 11, 16):
        row = build.take(build.concat([small, pair], DOUBLE), build.constant(np.arange(length) % 5))
        row = build.apply("divide", row, build.constant(np.arange(length) + 3, DOUBLE))
        results |= {f"{x} of {length}": build.reduce(x, row, length) for x in ("add", "argmax")}
    return results | {
        "running": build.accumulate("multiply", small, 3),
        "picked": build.take(small, build.apply("subtract", places, build.constant(1))),
        "first flag": build.reduce("argmax", build.apply("less", small, b), 3),
        "round trip": build.cast(build.cast(pair, FLOAT), DOUBLE),
        "not contracted": build.apply("add", product, a),
        "angle": build.apply("remainder", a, build.constant(2 * np.pi, DOUBLE)),
        "flag": build.select(is_less, results["less 32"], build.cast(b, BOOL)),
        "wide": wide,
        "changed": build.put(wide, at, taken),
        "small": build.apply("negative", small),
    }


def inexact(pair, a, b):
    results = {op: build.apply(op, a) for op in INEXACT}
    return results | {f"{op} 32": build.apply(op, build.cast(a, FLOAT)) for op in INEXACT}


def runner(program):
    native = cpp.NativeProgram(program)
    cpp.load([native])

    def run(rows, more=None):
        columns = program.outputs | {FAULT: Column((1,), BOOL)}
        count = len(rows)
        padded = {k: np.ones((count + 2 * MARGIN, *x.shape), x.dtype) for k, x in columns.items()}
        outputs = {key: x[MARGIN:-MARGIN] for key, x in padded.items()}
        faults = native.bind({X: np.ascontiguousarray(rows)} | (more or {}), outputs)()
        assert faults == outputs[FAULT].sum()
        assert all((x[:MARGIN] == 1).all() and (x[-MARGIN:] == 1).all() for x in padded.values())
        return outputs

    return run


def in_numpy(program, row):
    values = {}
    for node in program.nodes():
        if node.op == "read":
            values[node] = row[node.detail[1] :][: node.size]
        elif node.is_constant:
            values[node] = node.detail
        else:
            values[node] = computed(
                node.op, [values[x] for x in node.args], node.dtype, node.detail
            )
    return {key: values[node] for key, _, node in program.writes}


def assert_same(ours, theirs, name, signs=True):
    np.testing.assert_array_equal(ours, theirs, err_msg=name)
    if signs and ours.dtype.kind == "f":
        assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(ours)].all(), name


@pytest.mark.parametrize("in_lanes", [True, False])
def test_exact_ops_give_numpys_bits(in_lanes, monkeypatch):
    if not in_lanes:
        monkeypatch.setattr(lanes, "MAX_NODES", 0)
    program = program_of(exact)
    kinds = {stage.kind for stage in lanes.staged(program)[1]}
    assert kinds == (set(lanes.Kind) if in_lanes else {lanes.Kind.SCALAR})
    rows = np.concatenate([PAIRS, np.random.default_rng(0).normal(0, 10, (301, 2))])
    expected = [in_numpy(program, row) for row in rows]
    outputs = runner(program)(rows)
    for key in program.outputs:
        # Which of two zeros NumPy's minimum gives depends on the CPU.
        signs = not key[0].startswith(("minimum", "maximum"))
        assert_same(outputs[key], np.stack([x[key] for x in expected]), key[0], signs)


@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
def test_remainders_beside_whole_multiples_are_exact(dtype):
    rng, count = np.random.default_rng(0), 50_000
    b = (rng.normal(size=count) * 10.0 ** rng.integers(-9, 9, count)).astype(dtype)
    a = (b * np.rint(rng.normal(size=count) * 2.0 ** rng.integers(0, 60, count))).astype(dtype)
    a += np.spacing(a) * rng.integers(-1, 2, count).astype(dtype)
    name = "remainder" if dtype == DOUBLE else "remainder 32"
    outputs = runner(program_of(exact))(np.stack([a, b], 1).astype(DOUBLE))
    assert_same(outputs[name,][:, 0], a % b, name)


@pytest.mark.parametrize("op", INEXACT)
@pytest.mark.parametrize("dtype", [FLOAT, DOUBLE])
def test_functions_are_within_one_ulp(op, dtype):
    rng, count = np.random.default_rng(0), 20_000
    spread = rng.normal(size=count) * 2.0 ** rng.integers(-60, 40, count)
    quarters = np.rint(2 ** rng.uniform(0, 31, count)) * (np.pi / 2)
    usual = [rng.uniform(-size, size, count) for size in (1, 8, 800)]
    with np.errstate(all="ignore"):
        x = np.concatenate([SPECIAL, spread, 1 + spread, quarters, *usual]).astype(dtype)
        true = getattr(np, op)(x.astype(np.longdouble))
        rounded = true.astype(dtype)
    outputs = runner(program_of(inexact))(np.stack([x, x], 1).astype(DOUBLE))
    ours = outputs[op if dtype == DOUBLE else f"{op} 32",][:, 0]
    is_plain = np.isfinite(rounded) & (true != 0)
    assert_same(ours[~is_plain], rounded[~is_plain], op)
    errors = abs(ours[is_plain] - true[is_plain]) / np.spacing(abs(rounded[is_plain]))
    assert errors.max() <= 1


@pytest.mark.parametrize("results", [exact, inexact])
@pytest.mark.parametrize("count", [0, 1, 7, 31, 32, 33, 65, 201])
def test_an_env_does_not_depend_on_the_others(results, count):
    run, rng = runner(program_of(results)), np.random.default_rng(count)
    rows = np.concatenate([PAIRS, rng.normal(0, 10, PAIRS.shape)])
    chosen, mask = rng.permutation(len(rows))[:count], rng.random(count) < 0.6
    expected = {key: x[chosen] for key, x in run(rows).items()}
    before = {key: np.zeros_like(x) for key, x in expected.items()}
    plain, masked = run(rows[chosen]), run(rows[chosen], before | {cpp.MASK: mask})
    for key, x in expected.items():
        assert plain[key].tobytes() == x.tobytes(), key
        assert masked[key].tobytes() == np.where(mask[:, None], x, before[key]).tobytes(), key
