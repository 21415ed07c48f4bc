"""Rules for ops that combine the elements along some dimensions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import (
    C_TYPES,
    Code,
    Split,
    collapse,
    loops,
    outermost_first,
    position,
    unsqueeze,
)
from torchrl_ext.fusion.ir.ops import View

UNROLL = 8  # Up to this many elements are combined in one expression, which fuses with others.

COMBINE = {
    "sum": "({0} + {1})",
    "amax": "rx::max({0}, {1})",
    "amin": "rx::min({0}, {1})",
    "any": "({0} | {1})",
    "all": "({0} & {1})",
}
# {0} is the prediction less the target, and {1} where the loss turns from square to straight.
LOSSES = {
    "mse_loss": "{0} * {0}",
    "mse_loss_backward": "2 * {0}",
    "smooth_l1_loss": "rx::abs({0}) < {1} ? 0.5f * {0} * {0} / {1} : rx::abs({0}) - 0.5f * {1}",
    "smooth_l1_loss_backward": "{0} <= -{1} ? -1 : {0} >= {1} ? 1 : {0} / {1}",
    "huber_loss": "rx::abs({0}) < {1} ? 0.5f * {0} * {0} : {1} * (rx::abs({0}) - 0.5f * {1})",
    "huber_loss_backward": "{0} < -{1} ? -{1} : {0} > {1} ? {1} : {0}",
}


def _dims(call: Call, source: View) -> list[int]:
    dims = call.arguments.get("dim")
    rank = len(source.size)
    if dims is None or (dims == () and call.name not in ("any", "all")) or not rank:
        return list(range(rank))
    return sorted(d % rank for d in ((dims,) if isinstance(dims, int) else dims))


def _keeping(view: View, source: View, dims: list[int]) -> View:
    """The result of a reduction, with the reduced dimensions kept."""
    if len(view.size) < len(source.size):
        for dim in dims:
            view = unsqueeze(view, dim)
    return view


def _shrunk(call: Call, source: View, dims: list[int]) -> View:
    size = tuple(1 if d in dims else n for d, n in enumerate(source.size))
    return call.temporary(source.dtype, size)


def reduce(call: Call, kind: str, out: View, source: View, dims: list[int]) -> View:
    """Combine along `dims` into `out`, which has as many dimensions as `source`."""
    count = source.numel // out.numel
    if count <= UNROLL:
        parts = []
        for index in itertools.product(*(range(source.size[d]) for d in dims)):
            shift = sum(i * source.stride[d] for i, d in zip(index, dims, strict=True))
            parts.append(source._replace(size=out.size, offset=source.offset + shift))
        expression = "{0}"
        for i in range(1, count):
            expression = COMBINE[kind].format(expression, f"{{{i}}}")
        return call.map(out, expression, *parts, dtype=out.dtype)
    call.primitives.append(reduction(kind, out, source, dims))
    return out


def reduction(kind: str, out: View, source: View, dims: list[int]) -> Code:
    summed = kind == "sum" and out.dtype.is_floating_point
    splits = [
        Split((None if dim in dims else dim, dim))
        for dim in outermost_first(source)
        if summed or dim not in dims
    ]
    body = partial(_reduction, kind, dims)
    return Code(body, (out,), (source,), splits=splits, cycles=source.numel / 2)


def _reduction(kind: str, dims: list[int], out: View, source: View) -> str:
    count = source.numel // out.numel
    kept, (kept_in, kept_out) = collapse(out.size, [source.stride, out.stride])
    gone, (gone_in,) = collapse([source.size[d] for d in dims], [[source.stride[d] for d in dims]])
    gone, gone_in = gone or [1], gone_in or [0]  # The last tile may have a single row.
    result = C_TYPES[out.dtype]
    total = {"float": "double" if kind == "sum" and count > 256 else "float", "bool": "u8"}
    accumulator = total.get(result, result)
    element = f"({accumulator})({result})$1[{position(kept_in)} + {position(gone_in, 'r')}]"
    first = f"({result})$1[{position(kept_in)}]"
    start = {"sum": "0", "any": "0", "all": "1"}.get(kind, first)
    target = f"$0[{position(kept_out)}]"
    if kept and kept_in[-1] < gone_in[-1] and kept[-1] <= 4096:  # Whole rows are combined.
        lane = f"i{len(kept) - 1}"
        row = f"for (i64 {lane} = 0; {lane} < {kept[-1]}; ++{lane})"
        return (
            f"{loops(kept[:-1])}{{ {accumulator} a[{kept[-1]}]; {row} a[{lane}] = {start}; "
            f"{loops(gone, 'r')}{row} a[{lane}] = {COMBINE[kind].format(f'a[{lane}]', element)}; "
            f"{row} {target} = a[{lane}]; }}"
        )
    simd = '_Pragma("omp simd reduction(+:a)") ' if kind == "sum" and result != "bool" else ""
    last = f"r{len(gone) - 1}"
    return (
        f"{loops(kept)}{{ {accumulator} a = {start}; {loops(gone[:-1], 'r')}{{ {simd}"
        f"for (i64 {last} = 0; {last} < {gone[-1]}; ++{last}) "
        f"a = {COMBINE[kind].format('a', element)}; }} {target} = a; }}"
    )


def _plain(call: Call) -> None:
    kind = {"max": "amax", "min": "amin", "_is_all_true": "all"}.get(call.name, call.name)
    source = call["self"]
    if call.name in ("max", "min") and len(call.op.outputs) == 2:
        _best(call, kind)
        return
    require("other" not in call.arguments and len(call.op.outputs) == 1)
    require(call.out.dtype is torch.bool or kind not in ("any", "all"))
    dims = _dims(call, source)
    reduce(call, kind, _keeping(call.out, source, dims), source, dims)


def _best(call: Call, kind: str) -> None:
    """`max` and `min` along a dimension give the values and their positions."""
    source, dims = call["self"], _dims(call, call["self"])
    require(source.size and source.dtype is not torch.bool and not call.op.writes)
    values, positions = (_keeping(view, source, dims) for view in call.op.outputs)
    reduce(call, kind, values, source, dims)
    arg_best(call, positions, source, dims[0], ">" if kind == "amax" else "<")


def _mean_of(call: Call, out: View, source: View, dims: list[int], lost: float = 0) -> View:
    require(out.dtype == source.dtype and source.numel // out.numel > lost)
    total = reduce(call, "sum", _shrunk(call, source, dims), source, dims)
    return call.map(out, "{0} / {1}", total, source.numel // out.numel - lost, dtype=out.dtype)


def _mean(call: Call) -> None:
    """Summed in float64, so that equal values are their own mean, as they have no variance.

    Otherwise `(x - x.mean()) / (x.std() + 1e-8)` would make hundreds out of a rounding error.
    """
    source, dims = call["self"], _dims(call, call["self"])
    out = _keeping(call.out, source, dims)
    require(out.dtype == source.dtype and source.numel)
    total = reduce(call, "sum", call.temporary(torch.float64, out.size), source, dims)
    call.map(out, "{0} / {1}", total, source.numel // out.numel, dtype=torch.float64)


def _like(call: Call, source: View) -> View:
    return call.temporary(source.dtype, source.size)


def _deviations(call: Call, source: View, dims: list[int], dtype: torch.dtype) -> tuple[View, ...]:
    """Each element less the mean, then the first element and the mean's distance from that.

    Measured from the first element, equal values deviate by exactly zero, as in Welford's method.
    """
    first = source._replace(size=_shrunk(call, source, dims).size)
    shifted = call.map(call.temporary(dtype, source.size), "{0} - {1}", source, first, dtype=dtype)
    rest = _mean_of(call, _shrunk(call, shifted, dims), shifted, dims)
    return call.map(_like(call, shifted), "{0} - {1}", shifted, rest), first, rest


def _spread(call: Call) -> None:
    """In float64, as torch computes it, so that the squares of huge values fit."""
    source, dims = call["self"], _dims(call, call["self"])
    correction = 1 if call["correction"] is None else call["correction"]
    deviations, *_ = _deviations(call, source, dims, torch.float64)
    squares = call.map(_like(call, deviations), "{0} * {0}", deviations)
    variance = _mean_of(call, _shrunk(call, squares, dims), squares, dims, correction)
    expression = "rx::sqrt({0})" if call.name == "std" else "{0}"
    call.map(_keeping(call.out, source, dims), expression, variance)


def _norm(call: Call) -> None:
    source, dims = call["self"], _dims(call, call["self"])
    require(call["ord"] == 2 and call.out.dtype == source.dtype)
    if source.numel == call.out.numel:  # torch does not square a single element.
        call.map(_keeping(call.out, source, dims), "rx::abs({0})", source)
        return
    squares = call.map(_like(call, source), "{0} * {0}", source)
    total = reduce(call, "sum", _shrunk(call, source, dims), squares, dims)
    call.map(_keeping(call.out, source, dims), "rx::sqrt({0})", total)


def _softmax(call: Call) -> None:
    source, dims = call["self"], _dims(call, call["self"])
    require(call.out.dtype == source.dtype)
    top = reduce(call, "amax", _shrunk(call, source, dims), source, dims)
    if call.name == "logsumexp":
        finite = "rx::abs({0}) == __builtin_inf() ? 0 : {0}"
        top = call.map(_shrunk(call, source, dims), finite, top)
    powers = call.map(_like(call, source), "rx::exp({0} - {1})", source, top)
    total = reduce(call, "sum", _shrunk(call, source, dims), powers, dims)
    if call.name == "_softmax":
        call.map(call.out, "{0} / {1}", powers, total)
    elif call.name == "logsumexp":
        call.map(_keeping(call.out, source, dims), "rx::log({0}) + {1}", total, top)
    else:
        log = call.map(_shrunk(call, source, dims), "rx::log({0})", total)
        call.map(call.out, "{0} - {1} - {2}", source, top, log)


def _softmax_backward(call: Call) -> None:
    grad, output = call["grad_output"], call["output"]
    dims = _dims(call, output)
    require(call.out.dtype == grad.dtype == output.dtype)
    if call.name == "_softmax_backward_data":
        summed = call.map(_like(call, grad), "{0} * {1}", grad, output)
        expression = "{1} * ({0} - {2})"
    else:
        summed, expression = grad, "{0} - rx::exp({1}) * {2}"
    total = reduce(call, "sum", _shrunk(call, grad, dims), summed, dims)
    call.map(call.out, expression, grad, output, total)


def _layer_norm(call: Call) -> None:
    source = call["input"]
    out, mean, inverse = call.op.outputs
    dims = list(range(len(source.size)))[-len(call["normalized_shape"]) :]
    deviations, first, rest = _deviations(call, source, dims, source.dtype)
    call.map(mean, "{0} + {1}", first, rest)
    squares = call.map(_like(call, source), "{0} * {0}", deviations)
    variance = _mean_of(call, _shrunk(call, source, dims), squares, dims)
    call.map(inverse, "1 / rx::sqrt({0} + {1})", variance, call["eps"], dtype=out.dtype)
    affine = call["weight"] or 1, call["bias"] or 0
    call.map(out, "{0} * {1} * {2} + {3}", deviations, inverse, *affine, dtype=out.dtype)


def arg_best(call: Call, out: View, source: View, dim: int, beats: str) -> None:
    """The first position of the best element along a dimension; NaN beats everything."""

    def body(out: View, source: View) -> str:
        kept, (kept_in, kept_out) = collapse(out.size, [source.stride, out.stride])
        return (
            f"{loops(kept)}{{ auto *x = $1 + {position(kept_in)}; auto best = x[0]; i32 at = 0; "
            f"for (i32 k = 1; k < {source.size[dim]}; ++k) {{ "
            f"auto v = x[(i64)k * {source.stride[dim]}]; "
            f"bool wins = (v {beats} best) | ((v != v) & (best == best)); "
            f"at = wins ? k : at; best = wins ? v : best; }} $0[{position(kept_out)}] = at; }}"
        )

    _scan(call, body, out, source, dim)


def _scan(call: Call, body: Callable[..., str], out: View, source: View, dim: int) -> None:
    """Code that goes along one dimension in order, and so can be cut along any other."""
    splits = [Split((other, other)) for other in outermost_first(source) if other != dim]
    call.code(body, (out,), source, splits=splits, cycles=source.numel)


def _arg(call: Call) -> None:
    source, dims = call["self"], _dims(call, call["self"])
    out = call.out
    if len(dims) > 1 and source.contiguous and source.numel < 1 << 31:  # Over all elements.
        source, dims = source._replace(size=(source.numel,), stride=(1,)), [0]
        out = out._replace(size=(), stride=())
    require(len(dims) == 1)
    out = _keeping(out, source, dims)
    arg_best(call, out, source, dims[0], ">" if call.name == "argmax" else "<")


def _cumsum(call: Call) -> None:
    source, out = call["self"], call.out
    require(source.size and not call.op.writes and out.dtype is not torch.bool)
    (dim,) = _dims(call, source)

    def body(out: View, source: View) -> str:
        size = [1 if d == dim else n for d, n in enumerate(source.size)]
        kept, (kept_in, kept_out) = collapse(size, [source.stride, out.stride])
        return (
            f"{loops(kept)}{{ {'double' if out.dtype.is_floating_point else 'i64'} a = 0; "
            f"for (i64 k = 0; k < {source.size[dim]}; ++k) "
            f"$0[{position(kept_out)} + k * {out.stride[dim]}] = "
            f"a += ({C_TYPES[out.dtype]})$1[{position(kept_in)} + k * {source.stride[dim]}]; }}"
        )

    _scan(call, body, out, source, dim)


def _loss(call: Call) -> None:
    """A distance to a target, or its gradient. The reduction is 0 (none), 1 (mean) or 2 (sum)."""
    prediction, target, out = call["self"], call["target"], call.out
    require(prediction.size == target.size and prediction.dtype == target.dtype == out.dtype)
    bend = call.arguments.get("beta", call.arguments.get("delta"))
    require(not call.op.writes and (bend is None or bend > 0))
    gap = call.map(_like(call, target), "{0} - {1}", prediction, target)
    operands = [gap] if bend is None else [gap, float(bend)]
    if call.name.endswith("_backward"):
        slope = call.map(_like(call, gap), LOSSES[call.name], *operands)
        share = 1 / gap.numel if call["reduction"] == 1 else 1.0
        call.map(out, "{0} * {1} * {2}", share, slope, call["grad_output"])
    elif not call["reduction"]:
        call.map(out, LOSSES[call.name], *operands)
    else:
        each = call.map(_like(call, gap), LOSSES[call.name], *operands)
        dims = list(range(len(gap.size)))
        if call["reduction"] == 1:
            _mean_of(call, _keeping(out, each, dims), each, dims)
        else:
            reduce(call, "sum", _keeping(out, each, dims), each, dims)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*COMBINE, "max", "min", "_is_all_true"), _plain),
    **dict.fromkeys(("var", "std"), _spread),
    **dict.fromkeys(("_softmax", "_log_softmax", "logsumexp"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    **dict.fromkeys(("argmax", "argmin"), _arg),
    **dict.fromkeys(LOSSES, _loss),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "cumsum": _cumsum,
}
