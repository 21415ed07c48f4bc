"""Finds the kernels that a workload would launch on a GPU, with no GPU.

The workload runs on the CPU as it would on a GPU: predicated, and through the Inductor back end.
Inductor is then asked for the Triton or Metal code that it would write.
"""

import ast
import os
import re
import runpy
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import workloads
from workloads import training_tasks

from measuring import train_loop
from torchrl_ext import SyncDataCollector
from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import CPU
from torchrl_ext.devices.mps import Mps
from torchrl_ext.distributed import Ranks
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import builder
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

COMPILE = InductorBackend.compile
CAPABILITY = 90  # An H100's.
# By kind, the calls in Inductor's code that start work on the device, and those that start none.
LAUNCHES = {
    "generated": r"triton_\w+\.run",
    "library": r"extern_kernels\..*|(torch\.ops\.)?aten\..*",
    "copy": r".*\.copy_",
}
NO_LAUNCH = r"empty_strided_\w+|reinterpret_tensor|assert_\w+|args\.clear|get_raw_stream"


def collect(make, policy, envs):
    """Collect until some envs have been reset while others went on, if that happens at all."""
    options = {"frames_per_batch": 210 * envs, "auto_register_policy_transforms": False}
    collector = SyncDataCollector(make(envs), policy(), fuse=True, **options)
    collector.rollout()
    plan = collector.plan
    assert plan.path == "fused" and not plan.notes, plan.reason


def update(algorithm, envs):
    settings = {
        "ppo": train_loop.task_settings(training_tasks.PENDULUM, envs),
        "sac": {"algo.random_frames": 0, "algo.buffer_frames": 1000},
    }[algorithm]
    config = load_config(algorithm, {**settings, "device": "cpu", "fuse": True}.items())
    learner = Learner(config, Ranks(CPU), None)
    assert learner.iterate(StopRequest())[0]["updates"]


WORKLOADS = {
    "cartpole": partial(collect, workloads.cartpole, workloads.discrete_policy),
    "pendulum": partial(collect, workloads.pendulum, workloads.continuous_policy),
    "wide": partial(collect, workloads.wide, workloads.wide_policy),
    "ppo_update": partial(update, "ppo"),
    "sac_update": partial(update, "sac"),
}


def last_schedule(workload):
    """The schedule of the workload's last device graph, with FX graphs left uncompiled."""
    with (
        mock.patch.dict(os.environ, TORCHRL_EXT_INDUCTOR="cpu"),
        mock.patch.object(InductorBackend, "compile", lambda _, graph, inputs: graph),
        mock.patch.object(builder, "DeviceGraphProgram", wraps=builder.DeviceGraphProgram) as made,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", SlowPathWarning)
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
        # It would ask Triton's driver for the GPU.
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


def kind_of(name):
    """The kind of launch that a call is. An unknown call is a kind of its own."""
    for kind, pattern in LAUNCHES.items():
        if re.fullmatch(pattern, name):
            return kind
    return name


def launches_in(code):
    """By kind, the calls in the module's `call` that start work on the device."""
    (call,) = (n for n in ast.walk(ast.parse(code)) if getattr(n, "name", None) == "call")
    called = [ast.unparse(node.func) for node in ast.walk(call) if isinstance(node, ast.Call)]
    return Counter(kind_of(name) for name in called if not re.fullmatch(NO_LAUNCH, name))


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


def compile_for_gpu(code):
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
            path = Path(folder, "kernel.py")
            path.write_text(plain)
            function = runpy.run_path(str(path))[name]
            blocks = {each: 16 for each, kind in signature.items() if kind == "constexpr"}
            source = triton.compiler.ASTSource(function, signature, blocks)
            assert triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32)).asm["cubin"]
    return len(sources)
