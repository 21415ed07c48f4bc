"""The runtime and generated kernels compile and link for macOS on Apple silicon. Nothing is run.

Zig's clang does it on any system, as it comes with the headers and library stubs of macOS.
"""

import shlex
import struct
import sys

import pytest
import torch
import torch.nn.functional as F
from support.cross import functions_of
from support.graphs import fused_rows

from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.backend import CppBackend
from torchrl_ext.fusion.backends.cpp.driver import runtime_sources
from torchrl_ext.fusion.errors import CompileError

pytestmark = pytest.mark.extra("zig")

# Passes on the flags that the package gives it. On a Mac, "native" means an M1 or a later chip.
APPLE_CLANG = """
import os, sys
flags = ["-mcpu=apple_m1" if flag.endswith("=native") else flag for flag in sys.argv[1:]]
zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", "-nostdlib++"]
os.execv(sys.executable, zig + flags)
"""
MACH_O_64, ARM64, DYNAMIC_LIBRARY = 0xFEEDFACF, 0x0100000C, 6


@pytest.fixture
def apple_clang(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", shlex.join([sys.executable, "-c", APPLE_CLANG]))
        return compiler.find_compiler()


def step(x):
    """Calls on each header: matrix multiplications, elementary functions and random numbers."""
    hidden = F.elu(x @ x).tanh() + torch.randn_like(x)
    return [hidden.log_softmax(-1), hidden.double().sin().exp().std(0), torch.rand_like(x).sqrt()]


def test_the_runtime_and_kernels_become_a_library(apple_clang, monkeypatch, tmp_path):
    kernels = []
    load = CppBackend.load
    monkeypatch.setattr(
        CppBackend, "load", lambda self, new: kernels.extend(new) or load(self, new)
    )
    fused_rows(step, [torch.rand(64, 64)])
    assert kernels
    sources = [*runtime_sources(), *{function.source for function in functions_of(kernels)}]
    named = {f"function{index}": source for index, source in enumerate(sources)}

    compiler.link(apple_clang, named, tmp_path / "built.so")

    library = (tmp_path / "built.so").read_bytes()
    magic, processor, _, kind = struct.unpack_from("<4I", library)
    assert (magic, processor, kind) == (MACH_O_64, ARM64, DYNAMIC_LIBRARY)
    assert all(f"_{name}\0".encode() in library for name in named)


def test_a_function_that_only_linux_has_fails_to_link(apple_clang, tmp_path):
    source = 'extern "C" int sched_getcpu(); extern "C" int NAME() { return sched_getcpu(); }'
    with pytest.raises(CompileError, match="undefined symbol: _sched_getcpu"):
        compiler.link(apple_clang, {"function": source}, tmp_path / "built.so")
