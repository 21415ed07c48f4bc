"""Rules for small float32 matrix products. Large ones are left to torch's BLAS."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import Split, narrow, transpose
from torchrl_ext.fusion.ir.ops import View

LANES = 16  # Rows are padded to the widest vector of any CPU.
MAX_SIDE = 1024 * 1024  # Elements of the smallest of the three matrices.
MAX_MATRICES = 16  # In a batch. Each is a launch of its own.
MAX_SUMMED = 1 << 14  # Elements of a result of which each tile may have a copy.
MULTIPLICATIONS_PER_CYCLE = 20
FIRST_CACHE, SECOND_CACHE = 1 << 14, 1 << 16  # Elements of a matrix that about fits in each.


def _product(call: Call) -> None:
    left, right = (call["mat1" if call.name == "addmm" else "self"], call["mat2"])
    (rows, depth), columns = left.size[-2:], right.size[-1]
    require(call.out.dtype is torch.float32 and left.dtype is torch.float32)
    require(min(rows * depth, depth * columns, rows * columns) <= MAX_SIDE)
    if call.name == "mm":
        _multiply(call, left, right, call.out)
    elif call.name == "bmm":  # As in an ensemble of critics.
        require(left.size[0] <= MAX_MATRICES and not call.op.writes)
        for i in range(left.size[0]):
            _multiply(call, *(_matrix(view, i) for view in (left, right, call.out)))
    else:
        require(call["alpha"] == 1 and call["beta"] == 1)
        call.map(call.out, "{0} + {1}", _multiply(call, left, right, None), call["self"])


def _matrix(view: View, index: int) -> View:
    offset = view.offset + index * view.stride[0]
    return view._replace(size=view.size[1:], stride=view.stride[1:], offset=offset)


def _multiply(call: Call, left: View, right: View, out: View | None) -> View:
    (rows, depth), columns = left.size, right.size[1]
    narrow_result = min(rows, columns) <= 4 or (rows <= LANES and not _packs(call, right, rows))
    if depth == 1:  # An outer product fuses with what follows.
        result = call.map(call.temporary(torch.float32, (rows, columns)), "{0} * {1}", left, right)
    elif narrow_result and depth >= LANES and left.stride[1] == right.stride[0] == 1:
        result = call.temporary(torch.float32, (rows, columns))
        _add_product(call, _dots, result, left, right)
    elif columns < min(rows, LANES) and left.stride[0] == 1 and rows % LANES == 0:
        result = transpose(_multiply(call, transpose(right), transpose(left), None))
    else:
        width = -(-columns // LANES) * LANES
        if width != columns or right.stride[1] != 1:
            right = _pack(call, right, width, rows)
        direct = out is not None and width == columns and out.contiguous and not call.op.writes
        padded = out if out and direct else call.temporary(torch.float32, (rows, width))
        _add_product(call, _gemm, padded, left, right)
        if direct:
            return padded
        result = narrow(padded, 1, 0, columns)
    return result if out is None else call.map(out, "{0}", result)


def _packs(call: Call, matrix: View, uses: int) -> bool:
    """Whether a copy of it would not be the main cost."""
    return matrix.buffer in call.invariant or uses >= 64 or matrix.numel <= FIRST_CACHE


def _pack(call: Call, matrix: View, width: int, uses: int) -> View:
    """A copy with contiguous rows, padded with zeros."""
    hoisted = matrix.buffer in call.invariant
    require(_packs(call, matrix, uses))
    pitch = width + LANES * (width % 128 == 0)  # Or the rows would share a few sets of the cache.
    packed = call.temporary(torch.float32, (matrix.size[0], pitch), "packed" if hoisted else "temp")
    return call.pack(narrow(packed, 1, 0, width), matrix, hoisted)


def _add_product(call: Call, body: Callable[..., str], out: View, left: View, right: View) -> None:
    (rows, depth), columns = left.size, out.size[1]
    splits = [
        Split((0, 0, None), _least_rows(right)),
        Split((1, None, 1), 64),
    ]
    if columns > 4 * rows:
        splits.reverse()
    if out.numel <= MAX_SUMMED:  # As for the gradient of a weight, whose depth is the minibatch.
        splits.insert(0 if depth > 4 * max(rows, columns) else 2, Split((None, 1, 0)))
    cycles = depth * out.numel / MULTIPLICATIONS_PER_CYCLE + (left.numel + right.numel) / 8
    call.code(body, (out,), left, right, splits=splits, cycles=cycles)


def _least_rows(shared: View) -> int:
    """Every tile reads all of one factor. The farther that lies, the more rows should use it."""
    return 32 if shared.numel <= FIRST_CACHE else 64 if shared.numel <= SECOND_CACHE else 128


def _gemm(out: View, left: View, right: View) -> str:
    shape = (*out.size, left.size[1], out.stride[0], *left.stride, right.stride[0])
    return f"rx::gemm<{', '.join(map(str, shape))}>($0, $1, $2);"


def _dots(out: View, left: View, right: View) -> str:
    shape = (*out.size, left.size[1], out.stride[0], left.stride[0], right.stride[1])
    return f"rx::dots<{', '.join(map(str, shape))}>($0, $1, $2);"


RULES: dict[str, Rule] = dict.fromkeys(("mm", "bmm", "addmm"), _product)
