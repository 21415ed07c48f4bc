"""Runs the generated kernels on 64-bit Arm, under qemu, in place of the host's own."""

import shlex
import struct
import subprocess
from itertools import groupby

import numpy as np
import torch

from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.driver import runtime_sources
from torchrl_ext.fusion.backends.cpp.tiling import TiledKernel
from torchrl_ext.fusion.errors import KernelFault
from torchrl_ext.fusion.ir.interpreter import as_bytes

# A request is some blocks of memory and calls on them. The answer is a fault and those blocks.
SERVER = """
#include <stdio.h>
#include <stdlib.h>
int (*const functions[])(char **, const double *) = {%s};
static i64 word() { i64 x; if (fread(&x, 8, 1, stdin) != 1) exit(0); return x; }
int main() {
  for (;;) {
    static char *blocks[4096], *pointers[4096];
    static i64 sizes[4096];
    static double scalars[4096];
    i64 count = word();
    for (i64 i = 0; i < count; ++i)
      sizes[i] = word(), fread(blocks[i] = (char *)malloc(sizes[i]), 1, sizes[i], stdin);
    i64 fault = 0;
    for (i64 calls = word(); calls--;) {
      i64 function = word();
      for (i64 i = 0, n = word(); i < n; ++i) pointers[i] = blocks[word()], pointers[i] += word();
      fread(scalars, 8, word(), stdin);
      if (!fault) fault = functions[function](pointers, scalars);
    }
    fwrite(&fault, 8, 1, stdout);
    for (i64 i = 0; i < count; ++i) fwrite(blocks[i], 1, sizes[i], stdout), free(blocks[i]);
    fflush(stdout);
  }
}
"""


def build(command, sources, *flags, more=""):
    """What the compiler prints. The sources' functions are called f0, f1 and so on."""
    text = compiler.read(*compiler.HEADERS)
    text += "".join(source.replace("NAME", f"f{i}") for i, source in enumerate(sources))
    flags += () if "clang" in command else compiler.GCC_FLAGS
    whole = [*shlex.split(command), *compiler.FLAGS, *flags, "-x", "c++", "-"]
    return compiler._run(whole, text + more)


def functions_of(kernels):
    return [f for k in kernels for f in (k.functions if isinstance(k, TiledKernel) else [k])]


def calls_of_tiles(kernel, starts):
    """Each function in turn, with the block and the offset of each of its pointers."""
    for tile in range(kernel.tiles):
        for function, pointers in kernel.calls if tile + 1 < kernel.tiles else kernel.last_calls:
            yield function, [(i, starts[i] + offset + tile * step) for i, offset, step in pointers]


def words(*values):
    return struct.pack(f"{len(values)}q", *values)


class Emulator:
    """Has the `load` and `bind` of a back end."""

    def __init__(self, command, folder):
        self._command, self._folder, self._servers, self._functions = command, folder, [], {}

    def load(self, kernels):
        sources = {each.source for each in functions_of(kernels)} - self._functions.keys()
        if sources := sorted(sources):
            program = str(self._folder / f"server{len(self._servers)}")
            main = SERVER % ", ".join(f"f{i}" for i in range(len(sources)))
            everything = [*sources, *runtime_sources()]
            build(self._command, everything, "-static", "-o", program, more=main)
            self._servers.append(subprocess.Popen(["qemu-aarch64", program], stdin=-1, stdout=-1))
            self._functions |= {source: (self._servers[-1], i) for i, source in enumerate(sources)}

    def bind(self, kernel, tensor):
        blocks = [as_bytes(tensor(view).untyped_storage()) for view in kernel.operands]
        starts = [
            tensor(v).data_ptr() - b.data_ptr()
            for v, b in zip(kernel.operands, blocks, strict=True)
        ]
        if isinstance(kernel, TiledKernel):
            blocks.append(torch.empty(kernel.scratch_bytes, dtype=torch.uint8))  # At index SCRATCH.
            calls = list(calls_of_tiles(kernel, [*starts, 0]))
        else:
            calls = [(kernel, list(enumerate(starts)))]

        def launch():
            for server, run in groupby(calls, lambda call: self._functions[call[0].source][0]):
                self._request(server, blocks, list(run))

        return launch

    def _request(self, server, blocks, calls):
        used = {blocks[i].data_ptr(): blocks[i] for _, places in calls for i, _ in places}
        request = [words(len(used)), *(words(len(b)) + b.numpy().tobytes() for b in used.values())]
        request.append(words(len(calls)))
        for function, places in calls:
            request.append(words(self._functions[function.source][1], len(places)))
            request += [words(list(used).index(blocks[i].data_ptr()), at) for i, at in places]
            request.append(words(len(function.scalars)))
            request.append(np.array(function.scalars, np.float64).tobytes())
        server.stdin.write(b"".join(request))
        server.stdin.flush()
        fault = server.stdout.read(8)
        for block in used.values():
            assert server.stdout.readinto(block.numpy()) == len(block)
        if fault != words(0):
            raise KernelFault

    def close(self):
        for server in self._servers:
            server.communicate()
