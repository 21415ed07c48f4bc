"""Counts the device launches of a step and of an update, with no card.

Each workload runs on the CPU as it would on a card: predicated, and through the Inductor back end.
Inductor is then asked for the Triton code that it would give an H100. A launch is a generated
kernel, a library call, a random op or a copy.
"""

import argparse
import ast
import json
import logging
import os
import re
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))  # A checkout is enough.

import launching
import tasks
import torch
import wide
import workloads

from torchrl_ext import SyncDataCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import CPU
from torchrl_ext.devices.mps import Mps
from torchrl_ext.distributed import Ranks
from torchrl_ext.fusion import builder
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

COMPILE = InductorBackend.compile
CAPABILITY = 90


def collect(make, policy, envs):
    """Until some envs have been reset while others went on, if that happens at all."""
    options = {"frames_per_batch": 210 * envs, "auto_register_policy_transforms": False}
    collector = SyncDataCollector(make(envs), policy(), fuse=True, **options)
    collector.rollout()
    assert collector.plan.reason == "the whole step runs as one graph", collector.plan.reason


def update(algorithm, envs):
    settings = {
        "ppo": launching.task_settings(tasks.PENDULUM, envs),
        "sac": {"algo.random_frames": 0, "algo.buffer_frames": 1000},
    }[algorithm]
    config = load_config(algorithm, {**settings, "device": "cpu", "fuse": True}.items())
    learner = Learner(config, Ranks(CPU), None)
    assert learner.iterate(StopRequest())[0]["updates"]


WORKLOADS = {
    "cartpole": partial(collect, workloads.cartpole, workloads.discrete_policy),
    "pendulum": partial(collect, workloads.pendulum, workloads.continuous_policy),
    "wide": partial(collect, wide.wide, wide.policy),
    "ppo_update": partial(update, "ppo"),
    "sac_update": partial(update, "sac"),
}


def last_schedule(workload):
    """That of the last device graph that the workload builds. FX graphs stand in for their code."""
    with (
        mock.patch.dict(os.environ, TORCHRL_EXT_INDUCTOR="cpu"),
        mock.patch.object(InductorBackend, "compile", lambda _, graph, inputs: graph),
        mock.patch.object(builder, "DeviceGraphProgram", wraps=builder.DeviceGraphProgram) as made,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "torchrl_ext")
        torch.manual_seed(0)
        workload()
    return made.call_args.args[2].schedule


class Generated(BaseException):
    """Stops Inductor once it has written its code, which is the argument."""


def generated_code(kernel, device):
    """The module that Inductor writes for a kernel, with the settings that this device gets."""
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch.utils import _triton

    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    with ExitStack() as stack:
        # It would ask Triton's driver for the card.
        stack.enter_context(mock.patch.object(_triton, "triton_hash_with_backend", str))
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", stop))
        settings = {"cpu_backend": "triton", "fx_graph_cache": False, "compile_threads": 1}
        stack.enter_context(config.patch(settings))
        try:
            COMPILE(InductorBackend(device), *kernel.traced)
        except Generated as generated:
            return generated.args[0]
    raise RuntimeError("Inductor wrote no code")


def triton_code(kernel):
    """Triton functions, and a `call` of them."""
    return generated_code(kernel, CPU)


def metal_code(kernel):
    """Metal functions. The tensors lie on the CPU, which is lent the code generator of MPS."""
    from torch._inductor.codegen import common

    common.init_backend_registration()
    with mock.patch.dict(common.device_codegens, cpu=common.device_codegens["mps"]):
        return generated_code(kernel, Mps(0))


def metal_buffers(code):
    """How many buffers each Metal kernel of a module takes."""
    signatures = re.findall(r"kernel void \w+\((.*?)\) \{", code, re.DOTALL)
    return [len(re.findall(r"^\s*(?:device|constant) ", each, re.MULTILINE)) for each in signatures]


def launches_in(code):
    """By kind, the calls in the module's `call` that start work on the device."""
    (call,) = (n for n in ast.walk(ast.parse(code)) if getattr(n, "name", None) == "call")
    called = [ast.unparse(node.func) for node in ast.walk(call) if isinstance(node, ast.Call)]
    kinds = {
        "generated": r"triton_\w+\.run",
        "library": r"extern_kernels\..*|(torch\.ops\.)?aten\..*",
        "copy": r".*\.copy_",
        None: r"empty_strided_\w+|reinterpret_tensor|assert_\w+|args\.clear|get_raw_stream",
    }
    found = Counter()
    for name in called:
        (kind,) = [kind for kind, pattern in kinds.items() if re.fullmatch(pattern, name)] or [name]
        found[kind] += 1
    del found[None]
    return found


def count(schedule, on_code):
    found = Counter(copy=1)  # The runtime keeps the row.
    for run in schedule.runs():
        if run.backend.generates_code:
            for code in map(triton_code, run.kernels):
                found += launches_in(code)
                on_code(code)
        else:
            ops = (op for op in run.ops if not schemas.only_allocates(op.target))
            found.update("random" if op.rng else "library" for op in ops)
    return found


def compile_for_card(code):
    """Compile each Triton kernel of a module to machine code. Returns how many there were."""
    import triton
    from triton.backends.compiler import GPUTarget

    sources = re.findall(r"async_compile.triton\('(\w+)', \'\'\'(.*?)\'\'\'", code, re.DOTALL)
    for name, source in sources:
        decorator = re.search(
            r"@triton_heuristics\.\w+\((.*?)\n\)\n(?=@triton.jit)", source, re.DOTALL
        )
        signature = ast.literal_eval(re.search(r"'signature': ({.*?})", decorator[1])[1])
        plain = source.replace(decorator[0], "").replace("triton_helpers.set_driver_to_cpu()", "")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.py")).write_text(plain)
            function = runpy.run_path(str(path))[name]
            blocks = {each: 16 for each, kind in signature.items() if kind == "constexpr"}
            source = triton.compiler.ASTSource(function, signature, blocks)
            assert triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32)).asm["cubin"]
    return len(sources)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--envs", type=int, default=1024, help="for all but sac_update")
    parser.add_argument("--json", action="store_true", help="print only the totals, as one object")
    parser.add_argument("--compile", action="store_true", help="also compile each kernel for sm_90")
    parser.add_argument("--code", type=Path, metavar="DIR", help="save the generated modules there")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    totals = {}
    for name in options.names or WORKLOADS:
        modules = []
        found = count(last_schedule(partial(WORKLOADS[name], options.envs)), modules.append)
        totals[name] = found.total()
        if options.compile:
            assert sum(map(compile_for_card, modules)) > 0
        if options.code:
            options.code.mkdir(parents=True, exist_ok=True)
            (options.code / f"{name}.py").write_text("\n".join(modules))
        if not options.json:
            print(f"{name}: {found.total()}", dict(found), flush=True)
    if options.json:
        print(json.dumps(totals))


if __name__ == "__main__":
    main()
