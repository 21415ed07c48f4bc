"""The compiler makes vector instructions of products and of the elementary functions."""

import re
import shlex

import pytest
import torch
import torch.nn.functional as F
from support import cross
from support.graphs import fused_rows

from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.backend import CppBackend

# Multiplications on Arm and on x86-64.
VECTOR = r"\bfm(?:ul|la|ls)(?:\s+v\d+)?\.4s|\bv?(?:mul|fn?m(?:add|sub)\d+)ps\b"
SCALAR = r"\bf(?:mul|n?madd|n?msub)\s+[sd]\d|\bv?(?:mul|fn?m(?:add|sub)\d+)s[sd]\b"
LIBM = r"\b(?:bl|callq?)\s+_?(?:exp|log|sin|cos|tanh|sqrt|fma)"

FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "atanh")},
    **{name: getattr(F, name) for name in ("sigmoid", "elu", "silu", "softplus")},
    "clamp": lambda x: torch.minimum((x * x).clamp(0.1, 0.9) * x, x.exp()),
    "mask": lambda x: (x * x != x).float() * x,
    "where": lambda x: torch.where(torch.where(x > 0.5, x < 0.7, x < 0.2), x * x, x),
    "product": lambda x: x @ x,
    "transposed product": lambda x: x.T @ x,
    "narrow product": lambda x: x @ x[:2].T,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_multiplication_is_scalar(name, request, monkeypatch):
    kernels, load = [], CppBackend.load
    monkeypatch.setattr(
        CppBackend, "load", lambda self, new: kernels.extend(new) or load(self, new)
    )
    fused_rows(lambda x: [FUNCTIONS[name](x)], [torch.rand(64, 64)])
    command = request.config.getoption("--arm") or shlex.join(compiler.find_compiler().command)
    sources = {each.source for each in cross.functions_of(kernels)}
    assembly = cross.build(command, sources, "-S", "-o", "-")
    assert re.search(VECTOR, assembly)
    assert not re.findall(f"{SCALAR}|{LIBM}", assembly)
