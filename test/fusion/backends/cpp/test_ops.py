"""Native code against torch, op by op."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import fused_rows

from torchrl_ext.fusion.backends.cpp import bfloat16
from torchrl_ext.fusion.backends.cpp.backend import RULES, CppBackend
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.runtime import checking

aten = torch.ops.aten
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    1e-30,
    1e-42,
    88.0,
    -110.0,
    1e6,
    torch.inf,
    -torch.inf,
    torch.nan,
]


@pytest.fixture(autouse=True)
def lowered(monkeypatch):
    """The ops that became native code. The program's own check is off, so that it mends nothing."""
    names, lower = set(), CppBackend.lower

    def spy(self, op, invariant):
        primitives = lower(self, op, invariant)
        if primitives is not None:
            names.add(schemas.name_of(op.target).removesuffix("_"))
        return primitives

    monkeypatch.setattr(CppBackend, "lower", spy)
    monkeypatch.setattr(checking, "first_difference", lambda *_: None)
    return names


def check(function, *inputs, rtol=2e-6, atol=2e-6):
    torch.manual_seed(1)
    expected = [function(*(tensor.clone() for tensor in inputs)) for _ in range(4)]
    state = torch.get_rng_state()
    torch.manual_seed(1)
    loop, rows = fused_rows(function, inputs)
    assert loop.builder.compiled and loop._tree.traces == 2, "the last steps were not replayed"
    torch.testing.assert_close(
        rows, [list(row) for row in expected], rtol=rtol, atol=atol, equal_nan=True
    )
    assert torch.equal(torch.get_rng_state()[:5016], state[:5016])


def unary(x):
    names = "exp expm1 log log1p sqrt sin cos tan tanh sigmoid asin acos atan atanh erf floor ceil"
    names += " trunc round reciprocal rsqrt neg abs sign sgn relu isnan isinf logical_not"
    activations = [F.silu(x), F.leaky_relu(x, 0.2), F.elu(x, 1.5), F.softplus(x, 2), F.hardtanh(x)]
    powers = [x**p for p in (1, 2, 3, -1, -2, 1.7)]
    return [
        *(getattr(torch, name)(x) for name in names.split()),
        *activations,
        *powers,
        x.abs() ** 0.5,
    ]


def binary(x, y):
    names = "add sub mul maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor"
    results = [getattr(torch, name)(x, y) for name in names.split()]
    results += [
        x + 2,
        x * 0.5,
        x / 3,
        2 - x,
        x > 0.5,
        x.clamp(0, 1),
        x.clamp_min(1),
        x.clamp_max(y),
        torch.logaddexp(x.float(), y.float()),
    ]
    results += [torch.where(x > y, x, y), x.masked_fill(x > y, 3), x.float(), x.bool(), x / y]
    return [
        *results,
        x % 3,
        torch.add(x, y, alpha=2),
        torch.stack([x, x]),
        torch.cat([x, x * 2], -1),
    ]


def integers(x, y):
    return [
        x & y,
        x | y,
        x ^ y,
        ~x,
        ~(x > y),
        x // (y.abs() + 1),
        x // -3,
        x % -3,
        x**2,
        (x > 0) & (y > 0),
    ]


def mixes(x, y):
    results = [
        torch.atan2(x, y),
        torch.fmod(x, y),
        x.lerp(y, 0.2),
        x.lerp(y, 0.9),
        x.addcmul(x, y, value=2),
    ]
    results += [x.addcdiv(x, y), aten.tanh_backward(x, y), aten.sigmoid_backward(x, y)]
    results += [
        aten.silu_backward(x, y),
        aten.softplus_backward(x, y, 1, 20),
        aten.threshold_backward(x, y, 0),
    ]
    return results + [aten.elu_backward(x, 1.5, 1, 1, result, y) for result in (False, True)]


def fills(x):
    results = [
        torch.zeros(2),
        torch.ones(2),
        torch.full((2,), 2.5),
        torch.scalar_tensor(3),
        x.clone(),
    ]
    results += [
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, -4),
        x.new_zeros(2),
        x.new_ones(2),
    ]
    results += [
        x.new_full((2,), 7),
        x.clone().zero_(),
        x.clone().fill_(2),
        x.clone().copy_(x[0] > 0),
    ]
    return [*results, x.roll(2, -1), x.roll(-1, 0)]


def reductions(x):
    results = [
        x.sum(),
        x.mean(),
        x.max(),
        x.min(),
        x.std(),
        x.norm(),
        (x > 2).any(),
        (x > -2).all(),
    ]
    results += [
        (x > 0).sum(),
        aten._is_all_true(x > -9),
        F.layer_norm(x, x.shape[-1:], x[0, 0], x[1, 1]),
    ]
    for dim in range(x.ndim):
        results += [
            x.sum(dim),
            x.mean(dim, True),
            x.amax(dim),
            x.amin(dim),
            x.var(dim),
            x.cumsum(dim),
        ]
        results += [
            x.softmax(dim),
            x.log_softmax(dim),
            x.logsumexp(dim),
            x.argmax(dim),
            x.argmin(dim),
        ]
        results += [(x > 1).any(dim), (x > -1).all(dim, True), (x > 0).cumsum(dim)]
        results += [aten._softmax_backward_data(x, x.sin(), dim, x.dtype)]
        results += [aten._log_softmax_backward_data(x, x.sin(), dim, x.dtype)]
    return [*results, x.sum((0, 2))]


def lookups(x, index):
    rows, picks = index[:, 0] - 2, index.unsqueeze(-1).expand(-1, -1, 2)
    masked = x.clone()
    masked[x[:, :, 0] > 0] = torch.tensor([1.0, 2.0])
    results = [x.gather(1, picks), x.index_select(0, index[0]), x[rows], x[:, index], masked]
    results += [
        x.scatter(1, picks, 5.0),
        x.scatter_add(1, picks, x.cos()),
        x.scatter(1, picks[:, :1], -x),
    ]
    return [
        *results,
        aten.select_backward(x, (4, 3, 5, 2), 1, -1),
        aten.slice_backward(x, (4, 9, 2), 1, 2, 7, 1),
    ]


def draws(x):
    weights, size = x.abs() + 0.1, x.shape
    results = [torch.rand(size), torch.rand_like(x), x.clone().uniform_(-2, 3), torch.randn(size)]
    results += [
        torch.randn_like(x),
        x.clone().normal_(1, 2),
        torch.normal(x, weights),
        torch.randn(3),
    ]
    results += [
        torch.randint(-3, 50, size),
        torch.randint_like(x.long(), 9),
        x.clone().exponential_(2),
    ]
    return [
        *results,
        torch.bernoulli(x.sigmoid()),
        torch.multinomial(weights, 1),
        torch.multinomial(weights[0], 1),
    ]


def products(a, b):
    return [
        a @ b,
        F.linear(a, b.t().contiguous(), b[0]),
        a.t().contiguous().t() @ b,
        (a * 2) @ (b * 2),
        torch.stack([a, -a]) @ torch.stack([b.t(), b.t() + 1]).mT,
    ]


def distances(x, y):
    results = [*x.max(1), *y.min(0, True), *(x > 0).long().max(1)]
    for reduction in range(3):
        for name, *bend in [["mse_loss"], ["smooth_l1_loss", 0.7], ["huber_loss", 1.5]]:
            loss = getattr(aten, name)(x, y, reduction, *bend)
            results += [loss, getattr(aten, f"{name}_backward")(loss / 7, x, y, reduction, *bend)]
    return results


def lists(x, y):
    pair, others, own = [x, y[0]], [y, x[1]], [x.clone(), y[0].clone()]
    results = [
        *torch._foreach_norm(pair),
        *torch._foreach_norm(pair, 1),
        *torch._foreach_pow(pair, 2),
    ]
    for name in ("abs", "exp", "log", "neg", "reciprocal", "sqrt"):
        results += getattr(torch, f"_foreach_{name}")(pair)
    for name in ("add", "sub", "mul", "div"):
        for operand in (others, 1.5, [2.0, -3.0]):
            results += getattr(torch, f"_foreach_{name}")(pair, operand)
    results += [*torch._foreach_clamp_min(pair, 0), *torch._foreach_clamp_max(pair, 0.5)]
    results += [*torch._foreach_lerp(pair, others, 0.2), *torch._foreach_lerp(pair, others, pair)]
    torch._foreach_zero_(own)
    torch._foreach_copy_(own[:1], pair[:1], False)
    torch._foreach_add_(own, others, alpha=0.5)
    torch._foreach_mul_(own, x.sum())
    torch._foreach_lerp_(own, pair, [0.1, 0.7])
    return [*results, *own]


def transposes(x, y):
    return [x.mT.contiguous(), y + x.mT, y[0] * x[1].t(), x.mT.clone().add_(y), x[0] @ x[1].t()]


def test_each_rule_is_used_and_agrees_with_torch(lowered):
    special = torch.tensor(SPECIAL)
    check(unary, torch.cat([special, torch.randn(50) * 3]))
    check(binary, special[:, None], special)
    check(integers, torch.randint(-9, 9, (4, 9)), torch.randint(-9, 9, (9,)))
    check(mixes, torch.randn(20), torch.randn(20))
    check(fills, torch.randn(3, 5))
    check(reductions, torch.randn(40, 2, 11), rtol=1e-5, atol=1e-5)
    check(lookups, torch.randn(4, 5, 2), torch.randint(4, (4, 3)))
    check(draws, torch.randn(70, 5), rtol=1e-5, atol=1e-5)
    check(products, torch.randn(7, 20), torch.randn(20, 3), rtol=1e-5, atol=1e-5)
    check(distances, torch.randn(12, 9), torch.randn(12, 9), rtol=1e-5, atol=1e-5)
    check(lists, torch.randn(3, 4), torch.randn(3, 4), rtol=1e-5, atol=1e-5)
    check(transposes, torch.randn(2, 70, 83), torch.randn(2, 83, 70), rtol=1e-4, atol=1e-4)
    assert RULES.keys() - lowered == set()


def halves(x, y, weight):
    a, b, w = x.bfloat16(), y.bfloat16(), weight.bfloat16()
    results = [a.float(), a + b, a - b[0], a * 0.3, a / b, -a, a + y, a.T.contiguous(), b.sum(0)]
    results += [a.relu(), a.tanh(), a.sigmoid(), F.elu(a), F.silu(a), a.clone().mul_(b)]
    results += [torch.cat([a, b]), torch.stack([a, y]), aten.threshold_backward(b, a, 0)]
    results += [aten.tanh_backward(b, a), aten.sigmoid_backward(b, a), aten.silu_backward(b, a)]
    results += [aten.elu_backward(b, 1, 1, 1, False, a), aten.select_backward(b, (2, 20, 70), 0, 1)]
    return [*results, aten.slice_backward(b, (30, 70), 0, 2, 22, 1), F.linear(b, w, w[:, 0])]


def test_bfloat16_is_computed_in_float32_and_rounded_once(lowered):
    x, y = torch.randn(2, 20, 70)
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    check(halves, x, y, torch.randn(3, 70), rtol=2**-7, atol=1e-30)
    assert bfloat16.OPS - {"copy"} | {"addmm"} <= lowered


def test_floats_round_to_torchs_bfloat16():
    high, low = torch.arange(1 << 16)[:, None] << 16, torch.tensor([0, 0x7FFF, 0x8000, 0x8001])
    x = (high + low).to(torch.int32).view(torch.float32)
    check(lambda x: [x.bfloat16(), x.bfloat16() == 0.1], x, rtol=0, atol=0)


def test_few_rows_times_a_large_matrix_that_changes(lowered):
    check(lambda x, w: [x @ w.T], torch.randn(9, 203), torch.randn(150, 203), rtol=1e-4, atol=1e-4)
    assert "mm" in lowered


def test_elementary_functions_are_within_four_ulp():
    x = torch.cat(
        [
            torch.linspace(-20, 20, 400_001),
            torch.logspace(-20, 8, 100_000),
            -torch.logspace(-20, 0, 50_000),
        ]
    )
    functions = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.sin, torch.cos, torch.atanh]
    functions += [torch.sigmoid, torch.tanh]
    _, rows = fused_rows(lambda x: [function(x) for function in functions], [x])
    for function, actual in zip(functions, rows[-1], strict=True):
        expected = function(x.double()).float()
        torch.testing.assert_close(actual, expected, rtol=4 * 2**-23, atol=1e-37, equal_nan=True)


def softplus_slope(x):
    return aten.softplus_backward(torch.ones_like(x), x, 1.0, 20.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_reach_their_limits_where_torch_does(dtype):
    x = torch.cat([torch.linspace(0, 40, 20_001), torch.linspace(86, 105, 9_000)]).to(dtype)
    x = torch.cat([x, -x])
    functions = [torch.tanh, torch.erf, F.elu, torch.exp, torch.log1p, F.softplus]
    functions += [torch.sigmoid, lambda x: softplus_slope(x.clamp(max=16))]
    functions += [lambda x: torch.stack([x, 0 * x], -1).log_softmax(-1)]
    _, rows = fused_rows(lambda x: [function(x) for function in functions], [x])
    for function, actual in zip(functions, rows[-1], strict=True):
        expected = function(x)
        for limit in (0, 1, torch.inf):
            # Where an exponential overflows or underflows, its last bit may decide.
            assert (actual.abs() == limit).ne(expected.abs() == limit).sum() <= 2, (function, limit)


def test_tanh_is_right_to_the_last_bit_or_so_where_little_is_left_of_one():
    x = torch.linspace(7, 9.5, 100_000)
    _, rows = fused_rows(lambda x: [x.tanh()], [x])
    assert torch.equal(rows[-1][0] == 1, x.tanh() == 1)
    torch.testing.assert_close(rows[-1][0], x.tanh(), rtol=0, atol=2**-23)


def test_reductions_pass_nan_and_infinity_on():
    x = torch.randn(12, 3, 10)
    x[1, 1, 1], x[2, :, 3], x[3, 0] = torch.nan, torch.inf, -torch.inf
    check(
        lambda x: [f(x, d) for d in range(3) for f in (torch.amax, torch.argmax, torch.logsumexp)],
        x,
    )


DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8]


@st.composite
def strided(draw, size):
    """A recipe for a view of this size: some dimensions are broadcast, permuted or stepped."""
    size = [n if draw(st.booleans()) or draw(st.booleans()) else 1 for n in size]
    order, step = draw(st.permutations(range(len(size)))), draw(st.integers(1, 2))
    base = (torch.rand([size[d] * step + 1 for d in order]) * 9 + 1).to(
        draw(st.sampled_from(DTYPES))
    )
    inverse = [order.index(d) for d in range(len(size))]
    return base, lambda x: x[(slice(1, None, step),) * len(size)].permute(inverse)


@settings(max_examples=12)
@given(st.data(), st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_any_strides_and_dtypes(data, size):
    (x, view_x), (y, view_y) = data.draw(strided(size)), data.draw(strided(size))

    def function(x, y):
        a, b = view_x(x), view_y(y)
        results = [*binary(a, b), a.sum(0), a.amax(-1), a.argmax(0)]
        a.add_(1).mul_(a)
        return [*results, x]

    check(function, x, y)


@settings(max_examples=12)
@given(*[st.sampled_from([1, 2, 3, 6, 16, 17, 32, 70, 150])] * 3)
def test_products_of_any_size(rows, depth, columns):
    check(products, torch.randn(rows, depth), torch.randn(depth, columns), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [(1, 3), (4, 4), (3, 7), (300, 3)])
def test_draws_of_any_size_take_torchs_numbers(size):
    check(draws, torch.randn(size), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [3, 11, 300])
def test_variances_of_equal_values_are_zero_and_of_huge_ones_finite(count, dtype):
    equal = torch.tensor([[1234.567], [-0.1], [3e30]], dtype=dtype).repeat(1, count)
    huge = torch.arange(count, dtype=dtype)[None] * 1e19

    def spreads(equal, huge):
        norm = huge[:, 2:3].mul(9).norm(dim=-1)
        return equal.std(-1), equal.var(-1), F.layer_norm(equal[:2], (count,)), huge.std(-1), norm

    check(spreads, equal, huge, atol=0)
