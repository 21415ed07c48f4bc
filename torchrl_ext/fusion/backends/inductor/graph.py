"""From ops on strided memory back to a function of tensors, which a tensor compiler can fuse.

`as_strided` would describe each view at once, but makes the compiler write its source to memory. So
views are spelt out as the slices, reshapes and permutations that they once were.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Op, View, map_views, on_cpu

ALIGNMENT = 16  # Compiled kernels take their arguments to be aligned like this.
THIN, LONGEST_SUM = 8, 512  # For a matrix multiplication that is written out.
_VARIANCES = {"var", "std", "var_mean", "std_mean", "native_layer_norm"}


class TensorFunction:
    """Some ops as a function that takes flat tensors, and writes its results into them.

    Args:
        ops: The ops.
        live_out: The temporaries that are read after them.

    Attributes:
        inputs: The flat view for each argument. No two overlap.
    """

    def __init__(self, ops: Sequence[Op], live_out: set[Buffer]) -> None:
        self._ops = ops
        made = {view.buffer: view for op in ops for view in op.results if view is not None}
        self._extents: dict[Buffer, int] = defaultdict(int)
        given: dict[Buffer, list[View]] = defaultdict(list)
        for view in (view for op in ops for view in (*op.reads, *op.outputs)):
            self._extents[view.buffer] = max(self._extents[view.buffer], view.extent)
            if view.buffer not in made and view.numel and not is_number(view):
                given[view.buffer].append(view)
        self._outputs = [
            view.whole(self._extents[buffer])
            for buffer, view in made.items()
            if view.numel and (buffer in live_out or buffer.kind != "temp")
        ]
        self.inputs = [region for views in given.values() for region in _regions(views)]
        self.inputs += self._outputs

    def __call__(self, *tensors: Tensor) -> tuple[()]:
        count = len(tensors) - len(self._outputs)
        memory = _Memory(tensors[0].device)
        for view, tensor in zip(self.inputs[:count], tensors, strict=False):
            memory.regions[view.buffer].append((view.byte_offset, tensor))
        for op in self._ops:
            for made, value in zip(op.results, _call(op, memory), strict=False):
                if made is not None and made.numel:
                    memory.define(made, value, self._extents[made.buffer])
        for view, tensor in zip(self._outputs, tensors[count:], strict=True):
            tensor.copy_(_as_it_is_now(memory.load(view)))
        return ()


class _Memory:
    """The tensor for each view. Views of one buffer alias each other, so in-place ops just work.

    It avoids every op that would change nothing, as each costs time in all stages of compiling.

    Attributes:
        regions: For each buffer, its contiguous tensors and the bytes at which they begin.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.regions: dict[Buffer, list[tuple[int, Tensor]]] = defaultdict(list)
        self._views: dict[View, Tensor] = {}

    def define(self, view: View, value: Tensor, extent: int) -> None:
        """Make a new buffer of `extent` bytes, given the value of a view of it."""
        order, value = view.memory_order, value.to(view.dtype)
        if order is None or view.offset or view.extent != extent:
            self.regions[view.buffer] = [(0, value.new_zeros(-(-extent // view.dtype.itemsize)))]
            self.load(view).copy_(value)
        else:
            value = value if view.contiguous else value.permute(order)
            self.regions[view.buffer] = [(0, value.contiguous())]

    def load(self, view: View) -> Tensor:
        if view not in self._views:
            self._views[view] = self._find(view)
        return self._views[view]

    def _find(self, view: View) -> Tensor:
        if is_number(view):
            constant: Any = view.buffer.name
            return torch.full((), constant.number, dtype=view.dtype, device=self.device)
        if not view.numel:
            return torch.zeros(view.size, dtype=view.dtype, device=self.device)
        start, tensor = [r for r in self.regions[view.buffer] if r[0] <= view.byte_offset][-1]
        if tensor.dtype is not view.dtype:
            tensor = _shaped(tensor, (tensor.numel(),)).view(view.dtype)
        if view.contiguous and view.numel == tensor.numel():
            return _shaped(tensor, view.size)
        offset = (view.byte_offset - start) // view.dtype.itemsize
        return _view_of(_shaped(tensor, (tensor.numel(),)), view, offset)


def is_number(view: View) -> bool:
    """Whether a view is a constant without dimensions on the CPU, and so needs no argument."""
    constant = view.buffer.name
    scalar = isinstance(constant, Constant) and constant.number is not None
    return scalar and on_cpu(view.buffer) and not view.size


def _call(op: Op, memory: _Memory) -> list[Any]:
    if schemas.only_allocates(op.target):
        return [torch.zeros(v.size, dtype=v.dtype, device=memory.device) for v in op.outputs]
    args = map_views(memory.load, op.args)
    kwargs = {name: map_views(memory.load, value) for name, value in op.kwargs.items()}
    if "device" in schemas.arguments(op.target, op.args, op.kwargs):
        kwargs["device"] = memory.device
    if op.target is torch.ops.aten.copy_.default:
        return [args[0].copy_(_as_it_is_now(args[1]))]
    if _is_thin_matmul(op, args, kwargs):
        *bias, left, right = args
        return [sum(bias, (left.unsqueeze(2) * right).sum(1))]
    if schemas.name_of(op.target) in _VARIANCES and not op.writes:
        return _shifted_variance(op, args, kwargs)
    # torch cannot trace every in-place op, such as `logical_and_`.
    if op.writes and (functional := schemas.functional_variant(op.target)) is not None:
        return [args[0].copy_(_as_it_is_now(functional(*args, **kwargs)))]
    return schemas.flat_results(op.target(*args, **kwargs))


def _is_thin_matmul(op: Op, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """As in a network's first and last layers. Written out, it fuses with the ops around it.

    A library takes up to four launches for one, but is far better at long sums, as over a batch.
    In half precision, each product would be rounded.
    """
    if op.target not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or kwargs:
        return False
    left, right = args[-2:]
    is_thin = min(*left.shape, *right.shape) <= THIN and len(right) <= LONGEST_SUM
    return is_thin and left.dtype is torch.float32


def _shifted_variance(op: Op, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Inductor subtracts a rounded mean, and so finds a variance in equal values. torch does not.

    Measured from their first element, equal values are all zero.
    """
    named, source = schemas.arguments(op.target, op.args, op.kwargs), args[0]
    if "normalized_shape" in named:
        dims = list(range(source.ndim))[-len(named["normalized_shape"]) :]
    else:
        dims = list(named.get("dim") or range(source.ndim))
    first = source
    for dim in dims if source.ndim and source.numel() else ():
        first = first.narrow(dim, 0, 1)
    results = schemas.flat_results(op.target(source - first, *args[1:], **kwargs))
    if len(results) > 1:  # The second is the mean.
        results[1] = results[1] + first.reshape(results[1].shape)
    return results


def _as_it_is_now(value: Tensor) -> Tensor:
    """A copy that Inductor keeps, and that costs nothing in a kernel.

    Inductor drops plain copies, and writes to arguments last, in their order. So
    `b.copy_(a); a.add_(1)` would put the new `a` into `b`.
    """
    return torch.where(value == value, value, value)


def _shaped(tensor: Tensor, size: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(size) else tensor.view(size)


def _regions(views: list[View]) -> list[View]:
    """Flat views that cover these. Parts of a buffer that do not overlap get one each."""
    regions: list[tuple[int, int, torch.dtype]] = []
    for view in sorted(views, key=lambda view: view.byte_offset):
        start, end, dtype = view.byte_offset // ALIGNMENT * ALIGNMENT, view.extent, view.dtype
        if regions and start < regions[-1][1]:
            start, earlier_end, dtype = regions.pop()
            end = max(end, earlier_end)
        regions.append((start, end, dtype if end % dtype.itemsize == 0 else torch.uint8))
    buffer = views[0].buffer
    return [
        View(buffer, dtype, ((end - start) // dtype.itemsize,), (1,), start // dtype.itemsize)
        for start, end, dtype in regions
    ]


def _view_of(flat: Tensor, view: View, offset: int) -> Tensor:
    """The tensor with the view's sizes and strides that begins at an element of a flat one."""
    dims = [d for d, n in enumerate(view.size) if n > 1 and view.stride[d]]
    dims.sort(key=lambda d: -view.stride[d])
    # Cut into rows of each stride in turn, the memory is a dense tensor. The view is a slice of it.
    strides = [*(view.stride[d] for d in dims), 1]
    sizes = [*(view.size[d] for d in dims), 1]
    shape = [sizes[0], *(outer // inner for outer, inner in pairwise(strides))]
    length = sizes[0] * strides[0]
    start = min(offset, len(flat) - length)
    firsts = [(offset - start) // stride % n for stride, n in zip(strides, shape, strict=True)]
    if (
        start < 0
        or any(outer % inner for outer, inner in pairwise(strides))
        or any(first + size > n for first, size, n in zip(firsts, sizes, shape, strict=True))
    ):
        return flat.as_strided(view.size, view.stride, offset)
    tensor = _shaped(flat if length == len(flat) else flat.narrow(0, start, length), shape)
    for d, (first, size) in enumerate(zip(firsts, sizes, strict=True)):
        tensor = tensor if size == shape[d] else tensor.narrow(d, first, size)
    if dims != sorted(dims):
        tensor = tensor.permute([*map(dims.index, sorted(dims)), len(dims)])
    tensor = _shaped(tensor, [n if d in dims else 1 for d, n in enumerate(view.size)])
    return tensor if tensor.shape == view.size else tensor.expand(view.size)
