"""The values of Inductor's kernels, which are really compiled, tuned, loaded and launched.

They come from Triton's interpreter, which takes some 20 ms for a small kernel. A long run can set
`CUDA_STAND_IN_VALUES=torch`, and then gets them from the FX graph that Inductor was given.
"""

import copy
import functools
import itertools
import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language import standard
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from support.cuda import cuda_only, graphs, runtime
from support.cuda.graphs import on_host

# The functions of NVIDIA's libdevice, which the interpreter lacks, by their names in torch.
LIBDEVICE = {
    **{name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: name for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "pow")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: name for name in ("sqrt", "rsqrt", "erf", "erfc", "erfinv", "lgamma", "copysign")},
    **{name: name for name in ("floor", "ceil", "trunc", "fmod", "isnan", "isinf", "signbit")},
    **{"rint": "round", "nearbyint": "round", "mul_rn": "mul", "div_rn": "div", "add_rn": "add"},
}

interpreted = set()  # The names of the kernels that have run.


def _elementwise(name):
    def function(*operands):
        operands = [interpreter.interpreter_semantic.to_tensor(each) for each in operands]
        first, *_ = operands = tl.broadcast(*operands) if len(operands) == 2 else operands
        result = getattr(torch, name)(*(torch.tensor(each.handle.data) for each in operands))
        is_flag = result.dtype is torch.bool
        element = tl.int1 if is_flag else first.dtype
        data = result.numpy().astype(bool if is_flag else first.handle.data.dtype)
        kind = tl.block_type(element, first.shape) if first.type.is_block() else element
        return tl.tensor(interpreter.TensorHandle(data, element), kind)

    return function


_functions = {name: _elementwise(in_torch) for name, in_torch in LIBDEVICE.items()}
_as_python = functools.cache(interpreter.InterpretedFunction)


def _call_helper(function, *args, **kwargs):
    return _as_python(function.fn).rewrite()(*args, **kwargs)


def _interpret(function, values, grid, constants):
    """Triton is patched for this call alone, as the same process goes on compiling kernels."""
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(standard.zeros.fn).restore)  # For its helpers too.
        stack.enter_context(patch.multiple(triton_helpers.libdevice, create=True, **_functions))
        stack.enter_context(patch.object(JITFunction, "__call__", _call_helper))
        stack.enter_context(np.errstate(all="ignore"))
        _as_python(function).run(*values, grid=grid, warmup=False, **constants)
    interpreted.add(function.__name__)


@contextmanager
def _launching():
    """Says whether something further out sees to the values."""
    inside = runtime.give_values(True)
    try:
        yield inside
    finally:
        runtime.give_values(inside)


def join_kernels(heuristics):
    real_run = heuristics.CachingAutotuner.run

    def run(kernel, *args, stream, **kwargs):
        with _launching() as inside:
            real_run(kernel, *args, stream=stream, **kwargs)
        if inside:
            return
        if kernel.fn.fn is None:  # One that comes from the cache has no source.
            kernel.fn = kernel._reload_kernel().fn
        names, config = kernel.fn.arg_names, kernel.launchers[0].config
        constants = {name: value for name, value in config.kwargs.items() if name in names}
        variable = [name for name in names if name not in constants]
        extra = kernel.inductor_meta.get("extra_launcher_args", ())
        given = zip([*variable, *extra], args, strict=True)
        sizes = {name: value for name, value in given if isinstance(value, int)}
        grid = heuristics.GridExpr.from_meta(kernel.inductor_meta, config).eval_slow(sizes)
        values = on_host(args[: len(variable)])
        graphs.launch(functools.partial(_interpret, kernel.fn.fn, values, grid, constants))

    heuristics.CachingAutotuner.run = run


def _for_the_cpu(graph):
    graph = copy.deepcopy(graph)
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", graphs.CPU)
        name = str(node.target).removeprefix("aten.").partition(".")[0]
        if node.op == "call_function" and name in cuda_only.OPS:
            node.target = _with_cuda_layout(cuda_only.OPS[name], node.meta["val"])
    graph.recompile()
    return graph


def _with_cuda_layout(function, examples):
    """Its results get the strides that they have on CUDA. Those that it leaves out are zero."""

    def like(example, result):
        if example is None:
            return None
        tensor = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype)
        return tensor.copy_(result) if torch.is_tensor(result) else tensor.zero_()

    def complete(*args, **kwargs):
        results = function(*args, **kwargs)
        if torch.is_tensor(examples):
            return like(examples, results)
        return [like(*pair) for pair in itertools.zip_longest(examples, results)]

    complete.__module__ = __spec__.name  # FX would look for it in torch, by `__name__`.
    return complete


def join_compiler(module):
    real_compile = module.compile_fx

    def compile_fx(graph, inputs, **options):
        # It calls itself once it has applied the settings.
        if os.environ.get("CUDA_STAND_IN_VALUES") != "torch" or "config_patches" not in options:
            return real_compile(graph, inputs, **options)
        on_cpu = _for_the_cpu(graph)
        compiled = real_compile(graph, inputs, **options)

        def call(*tensors):
            """It is for graphs that return nothing, and write into their arguments."""
            with _launching():
                compiled(*tensors)
            graphs.launch(functools.partial(on_cpu.forward, *on_host(tensors)))

        return call

    module.compile_fx = compile_fx
