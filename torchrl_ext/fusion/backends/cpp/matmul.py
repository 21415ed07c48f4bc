"""Rules for small float32 matrix products. Large ones are left to torch's BLAS."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, require
from torchrl_ext.fusion.backends.cpp.primitives import narrow, transpose
from torchrl_ext.fusion.ir.ops import View

LANES = 16  # Rows are padded to the widest vector of any CPU.
MAX_SIDE = 1024 * 1024  # Elements of the smallest of the three matrices.
MAX_MATRICES = 16  # In a batch. Each is a launch of its own.
MAX_SHARED_WORK = 1 << 22  # With more multiplications than this, threads pay.


def _product(call: Call) -> None:
    left, right = (call["mat1" if call.name == "addmm" else "self"], call["mat2"])
    (rows, depth), columns = left.size[-2:], right.size[-1]
    require(call.out.dtype is torch.float32 and left.dtype is torch.float32)
    require(min(rows * depth, depth * columns, rows * columns) <= MAX_SIDE)
    require(torch.get_num_threads() == 1 or rows * depth * columns <= MAX_SHARED_WORK)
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
    if min(rows, columns) <= 4 and depth >= LANES and left.stride[1] == right.stride[0] == 1:
        result = call.temporary(torch.float32, (rows, columns))
        shape = f"{rows}, {columns}, {depth}, {left.stride[0]}, {right.stride[1]}"
        call.code(f"rx::dots<{shape}>($0, $1, $2);", (result,), left, right)
    elif columns < min(rows, LANES) and left.stride[0] == 1 and rows % LANES == 0:
        result = transpose(_multiply(call, transpose(right), transpose(left), None))
    else:
        width = -(-columns // LANES) * LANES
        if width != columns or right.stride[1] != 1:
            right = _pack(call, right, width, rows)
        direct = out is not None and width == columns and out.contiguous and not call.op.writes
        padded = out if out and direct else call.temporary(torch.float32, (rows, width))
        shape = f"{rows}, {width}, {depth}, {left.stride[0]}, {left.stride[1]}, {right.stride[0]}"
        call.code(f"rx::gemm<{shape}>($0, $1, $2);", (padded,), left, right)
        if direct:
            return padded
        result = narrow(padded, 1, 0, columns)
    return result if out is None else call.map(out, "{0}", result)


def _pack(call: Call, matrix: View, width: int, uses: int) -> View:
    """A copy with contiguous rows, padded with zeros."""
    hoisted = matrix.buffer in call.invariant
    require(hoisted or uses >= 64 or matrix.numel <= 1 << 14)  # Or the copy is the main cost.
    packed = call.temporary(torch.float32, (matrix.size[0], width), "packed" if hoisted else "temp")
    shape = ", ".join(map(str, (*matrix.size, width, *matrix.stride)))
    call.code(f"rx::pack<{shape}>($0, $1);", (packed,), matrix, invariant=hoisted)
    return packed


RULES: dict[str, Callable[[Call], None]] = dict.fromkeys(("mm", "bmm", "addmm"), _product)
