"""Joins the stand-in to torch and to Inductor, each once it has been imported."""

import os
import sys
from importlib.machinery import PathFinder
from pkgutil import resolve_name

import support.cuda

# For a module, the functions that are called with it once it has been imported.
JOINS = {
    "torch": ["kernels:join", "graphs:join"],
    "torch._inductor.runtime.triton_heuristics": ["interpreter:join_kernels"],
    "torch._inductor.compile_fx": ["interpreter:join_compiler"],
}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in JOINS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_join(module):
            execute(module)
            for join in JOINS[name]:
                resolve_name(f"support.cuda.{join}")(module)
            _count_as_torch()

        spec.loader.exec_module = execute_and_join
        return spec


def _count_as_torch():
    """A trace watches users' code, which it knows by the name of its module. This is a driver's."""
    for name, module in list(sys.modules.items()):
        if name.startswith("support.cuda."):
            module.__name__ = f"torch.{name}"


def begin(libraries):
    if Finder in sys.meta_path:
        return
    support.cuda.ACTIVE = True
    os.environ["CUDA_STAND_IN"] = os.environ["TRITON_LIBCUDA_PATH"] = libraries
    os.environ["TORCH_CUDNN_V8_API_DISABLED"] = "1"  # native/cudnn.cpp has the older interface.
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"  # A real GPU must never load our empty kernels.
    # Nor may it use the block sizes that Inductor has chosen by the stand-in's clock.
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ.setdefault(name, os.path.join(sys.prefix, name))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    sys.meta_path.insert(0, Finder)
