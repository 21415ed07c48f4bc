"""Work that is cut into tiles gives what torch gives, and the same on any number of threads."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import fused_rows
from support.threads import on_threads

from torchrl_ext.fusion.backends.cpp import stages, tiling
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.ir.ops import Buffer, View
from torchrl_ext.fusion.runtime import checking


@pytest.fixture(autouse=True)
def tiled(monkeypatch):
    """The tiled kernels of the last program. Its own check is off, so that it mends nothing."""
    found, load = [], CppBackend.load

    def spy(self, kernels):
        found[:] = [kernel for kernel in kernels if isinstance(kernel, tiling.TiledKernel)]
        return load(self, kernels)

    monkeypatch.setattr(CppBackend, "load", spy)
    monkeypatch.setattr(checking, "first_difference", lambda *_: None)
    return found


def check(function, *inputs, threads=(1, 2, 5)):
    torch.manual_seed(0)
    expected = [list(function(*(each.clone() for each in inputs))) for _ in range(4)]
    results = []
    for count in threads:
        torch.manual_seed(0)
        with on_threads(count):
            loop, rows = fused_rows(function, inputs)
        assert loop.builder.compiled and loop._tree.traces == 2
        results.append(rows[2:])
    torch.testing.assert_close(results[0], expected[2:], rtol=1e-4, atol=2e-4)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def gradients(x, target, first, second):
    hidden = torch.tanh(x @ first.T)
    error = (hidden @ second.T - target) / len(x)
    back = (error @ second) * (1 - hidden**2)
    return [error.square().sum(), error.T @ hidden, error.sum(0), back.T @ x, back.sum(0)]


@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(2048, 64, 1), (1025, 48, 6), (300, 256, 40), (3, 1024, 512)]
)
def test_the_gradients_of_a_network(tiled, rows, width, outputs):
    sizes = (rows, 20), (rows, outputs), (width, 20), (outputs, width)
    check(gradients, *(torch.randn(size) / 4 for size in sizes))
    assert tiled


def test_a_pass_forward_and_back_is_one_stage_whose_activations_stay_in_scratch(tiled):
    sizes = (4096, 20), (4096, 2), (64, 20), (2, 64)
    check(gradients, *map(torch.randn, sizes), threads=[1])
    (main,) = (kernel for kernel in tiled if len(kernel.calls) > 5)
    assert main.tiles >= 16 and main.scratch_bytes
    assert max(view.extent for view in main.views) < 4096 * 64 * 4


def test_a_policy_draws_torchs_numbers(tiled):
    def act(x, weight):
        logits = torch.tanh(x @ weight)[:, :3].log_softmax(-1)
        action = torch.multinomial(logits.exp(), 1)
        return [action, logits.gather(1, action), F.one_hot(action, 3), torch.randn_like(x) + x]

    check(act, torch.randn(1000, 8), torch.randn(8, 64))
    assert tiled


def shifted_in_place(x, y):
    x[1:] = x[:-1].clone() + y[1:]
    return x


def half_in_place(x, y):
    x[: len(x) // 2] += y[len(x) - len(x) // 2 :].tanh()
    return x


def column_in_place(x, y):
    x[:, 0] = y[:, -1].tanh()
    return x


OPS = [
    lambda x, y: x + y.tanh(),
    lambda x, y: x - y.mean(0),
    lambda x, y: x - y.mean(),
    lambda x, y: x + y.amax(1, keepdim=True),
    lambda x, y: x + y.amin(0),
    lambda x, y: x * y[0].tanh(),
    lambda x, y: x + y.roll(3, 0),
    lambda x, y: x + y.cumsum(0) / len(y),
    lambda x, y: x + y.cumsum(1) / y.shape[1],
    lambda x, y: x + y.T.contiguous().T,
    lambda x, y: x + y.T.reshape(y.shape),
    lambda x, y: x + y.flatten().tanh().view(y.shape),
    lambda x, y: x @ (y.T @ y / y.numel()).tanh() / x.shape[1],
    lambda x, y: x + y[(torch.arange(len(y)) * 7) % len(y)],
    lambda x, y: x.scatter_add(1, torch.zeros_like(y, dtype=torch.int64), y / y.shape[1]),
    lambda x, y: x.softmax(0) + y.softmax(1),
    lambda x, y: torch.stack([x, y]).tanh().sum(0),
    lambda x, y: torch.cat([x, y])[len(x) // 2 :][: len(x)],
    lambda x, y: x.mul_(y.tanh()),
    shifted_in_place,
    half_in_place,
    column_in_place,
]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.tuples(*map(st.sampled_from, (OPS, range(9), range(9)))), min_size=4, max_size=10),
    st.sampled_from([64, 65, 97, 160]),
    st.sampled_from([1, 3, 16, 64, 70]),
)
def test_any_mix_of_ops_that_keep_rows_apart_and_ops_that_do_not(program, rows, columns):
    def function(*values):
        values = list(values)
        for op, *picks in program:
            values.append(op(*(values[-1 - pick % len(values)] for pick in picks)))
        return [values[0], *values[-2:]]

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:  # Anything is worth tiling.
        patch.setattr(stages, "MIN_CYCLES", 0)
        for name in ("MIN_CYCLES", "CYCLES_PER_CALL", "CYCLES_PER_SUMMED"):
            patch.setattr(tiling, name, 0)
        check(function, *torch.randn(2, rows, columns), threads=(1, 3))


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_rows_are_said_to_own_their_bytes_only_if_they_do(data, size):
    stride = [data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 16])) for _ in size]
    dim, offset = data.draw(st.integers(0, len(size) - 1)), data.draw(st.integers(0, 12))
    view = View(Buffer("temp", 0, torch.device("cpu")), torch.int32, size, stride, offset)
    if nbytes := stages.row_bytes(view, dim):
        addresses = 4 * torch.arange(200).as_strided(size, stride, offset)
        for i, row in enumerate(addresses.unbind(dim)):
            assert (row // nbytes % size[dim] == i).all()
