"""A simulated `npu` with two cards and no float64. `install` changes the process for good.

Ops compute real values on the host, and are as strict as a real card about the rest:

- tensors of different devices do not mix, and fresh memory holds NaN;
- a non-blocking download holds NaN until the host has waited for its stream;
- refilling the source of a non-blocking upload before that wait is an error;
- what a side stream writes reaches other streams only once they have waited for it;
- a graph replays the captured ops at the captured addresses, and capture allows no host read;
- a CPU index is uploaded by the op that takes it, which capture does not allow either;
- a failed capture leaves its generators unusable until another succeeds, as in torch_npu 2.11;
- no capture begins under TASK_QUEUE_ENABLE=2.

Single ops have the faults that they have on Ascend or MPS: see the sets below and npu_ops.py.

`counts` tallies ops, copies, waits, host reads, streams, captures and replays. Two of its keys
are totals. "launches" are the ops and copies outside any graph. "synchronisations" are all that
make the host wait: reads, waits, and copies to or from the host unless pinned and non-blocking.
"""

import collections
import contextlib
import ctypes
import hashlib
import os
import random
import subprocess
import sys
import types
import warnings
from functools import partial
from pathlib import Path

import filelock
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from support import npu_ops

aten = torch.ops.aten
CARDS = 2
HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
UNCAPTURABLE = {"bernoulli", "bernoulli_", "exponential_", "randperm"}
OLD_STYLE = {"npu_lstm_cell", "npu_lstm_cell_backward"}  # "aclop" kernels, which capture refuses.
SILENT_IN_CAPTURE = {"normal"}  # They launch nothing there, and raise nothing.
NONDETERMINISTIC = {"linalg_vector_norm"}
# Their `out=` forms have no kernel, and run on the CPU.
WITHOUT_OUT = {
    "threshold_backward": "threshold_backward.grad_input",
    "gelu_backward": "gelu_backward.grad_input",
    "index.Tensor": "index.Tensor_out",
    "scatter_add": "scatter_add.out",
    "max": "max.unary_out",
    "min": "min.unary_out",
    "std.correction": "std.correction_out",
    "var.correction": "var.correction_out",
}
VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "is_set_to", "set_.source_Tensor"]
VIEWS += ["set_.source_Storage", "set_.source_Storage_storage_offset"]

counts = collections.Counter()
default_generators = []
backend = None
_libraries = []
_current_streams = []
_streams = []
_capturing = None
_stuck_generators = set()
_jitter = random.Random(os.environ.get("RANK", "0"))
matmul = types.SimpleNamespace(allow_hf32=False)


def _on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _host(tensor):
    """The same memory, as a host tensor that keeps it alive."""
    if not _on_card(tensor):
        return tensor
    memory, cpu = tensor.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), cpu, memory.nbytes())
    alias.owner = memory
    return torch.empty(0, dtype=tensor.dtype).set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _count_wait(kind):
    counts[kind] += 1
    counts["synchronisations"] += 1


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return backend.current_card() if index is None else index


class Stream:
    """`late` holds what has been queued, and what the host or other streams cannot yet see."""

    # The stream that worked last, whose late writes are in memory, and the values under them.
    shown, covered = None, []

    def __init__(self, device=None):
        self.index, self.late, self.queued = _index(device), [], 0
        self.is_default = len(_streams) < CARDS
        _streams.append(self)
        counts["streams"] += 1

    def defer(self, kind, tensor, value):
        self.queued += 1
        self.late.append((self.queued, kind, tensor, value))

    def finish(self, upto=float("inf"), kinds=("write", "download", "upload")):
        Stream.hide()
        due = [entry for entry in self.late if entry[0] <= upto and entry[1] in kinds]
        self.late = [entry for entry in self.late if entry[0] > upto or entry[1] not in kinds]
        for _, kind, tensor, value in due:
            if kind != "upload":
                tensor.copy_(value)
            elif not torch.equal(tensor, value):
                raise RuntimeError("a pinned buffer was refilled before its upload had finished")

    def synchronize(self):
        _refuse_in_capture("a stream synchronisation")
        _count_wait("stream syncs")
        self.finish()

    @contextlib.contextmanager
    def working(self):
        """Lets the stream see its own writes. Yields what is told of each tensor to be written."""

        def touch(tensor):
            if not self.is_default:
                Stream.covered.append((tensor, tensor.clone()))

        if Stream.shown is not self:
            Stream.hide()
            Stream.shown = self
            for _, kind, tensor, value in self.late:
                if kind == "write":
                    touch(tensor)
                    tensor.copy_(value)
        earlier = len(Stream.covered)
        try:
            yield touch
        finally:
            for tensor, _ in Stream.covered[earlier:]:
                self.defer("write", tensor, tensor.clone())

    @staticmethod
    def hide():
        """Takes the shown stream's writes out of memory again, before anything else looks."""
        while Stream.covered:
            tensor, old = Stream.covered.pop()
            tensor.copy_(old)
        Stream.shown = None


class Event:
    stream, position = None, 0

    def record(self, stream=None):
        self.stream = stream or current_stream()
        self.position = self.stream.queued

    def query(self):
        return self.stream is None or all(entry[0] > self.position for entry in self.stream.late)

    def synchronize(self):
        _refuse_in_capture("an event synchronisation")
        _count_wait("event syncs")
        if self.stream is not None:
            self.stream.finish(self.position)

    def wait(self, stream=None):
        if self.stream is not None:
            self.stream.finish(self.position, kinds=("write",))


class NPUGraph:
    def __init__(self):
        self.calls, self.generators, self.invalid = [], [], False

    def register_generator_state(self, generator):
        self.generators.append(generator._cdata)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        global _capturing
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("no graph can be captured with TASK_QUEUE_ENABLE = 2")
        self.stream = current_stream()
        if self.stream.is_default:
            raise RuntimeError("a graph must be captured on a side stream")
        self.generators.append(default_generators[self.stream.index]._cdata)
        _stuck_generators.update(self.generators)
        _capturing = self

    def capture_end(self):
        global _capturing
        _capturing = None
        if self.invalid:
            raise RuntimeError("operation failed due to a previous error during capture")
        _stuck_generators.difference_update(self.generators)
        counts["captures"] += 1

    def reset(self):
        self.calls.clear()

    def replay(self):
        counts["replays"] += 1
        with current_stream(self.stream.index).working() as touch:
            for call in self.calls:
                call(touch)


def _refuse_in_capture(what):
    if _capturing is not None:
        _capturing.invalid = True
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")


def current_stream(device=None):
    return _current_streams[_index(device)]


@contextlib.contextmanager
def device(chosen):
    old = backend.current_card()
    backend.choose_card(_index(chosen))
    try:
        yield
    finally:
        backend.choose_card(old)


@contextlib.contextmanager
def stream(chosen):
    old, _current_streams[chosen.index] = _current_streams[chosen.index], chosen
    try:
        with device(chosen.index):
            yield
    finally:
        _current_streams[chosen.index] = old


def synchronize(device=None):
    _refuse_in_capture("a device synchronisation")
    _count_wait("device syncs")
    for each in _streams:
        if each.index == _index(device):
            each.finish()


def empty_cache():
    """The simulated allocator keeps no free blocks."""
    _refuse_in_capture("emptying the cache")


def _launch(index, call):
    if _capturing is None:
        counts["launches"] += 1
        with current_stream(index).working() as touch:
            call(touch)
    elif current_stream(index) is _capturing.stream:
        _capturing.calls.append(call)
    else:
        raise RuntimeError("work was sent to another stream or card during a capture")


def _copy(source, target, non_blocking=False):
    here, there = _host(source), _host(target)
    if _on_card(source) and _on_card(target):
        _launch(target.device.index, lambda touch: (touch(there), there.copy_(here)))
        return target
    _refuse_in_capture("a copy between the host and a card")
    queue = current_stream((target if _on_card(target) else source).device)
    on_host = source if _on_card(target) else target
    counts["synchronisations"] += not (non_blocking and on_host.is_pinned())
    counts["launches"] += on_host is target  # `_launch` counts an upload.
    if _on_card(target):
        counts["uploads"] += 1
        _launch(queue.index, lambda touch: (touch(there), there.copy_(here)))
        if non_blocking and source.is_pinned():
            queue.defer("upload", here, here.clone())
    elif non_blocking:
        counts["downloads"] += 1
        with queue.working():
            queue.defer("download", there, here.clone())
        there.fill_(torch.nan if there.is_floating_point() else 1)
    else:
        counts["blocking downloads"] += 1
        queue.finish()
        there.copy_(here)
    return target


def _copy_each(targets, sources, non_blocking=False):
    """It is one launch only for contiguous tensors of one dtype, on one card."""
    before = counts["launches"]
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)
    tensors = [*targets, *sources]
    alike = len({(t.dtype, t.device) for t in tensors}) == 1
    same_sizes = all(t.shape == s.shape for t, s in zip(targets, sources, strict=True))
    if alike and same_sizes and all(t.is_contiguous() for t in tensors):
        counts["launches"] = min(counts["launches"], before + 1)


def _resize(tensor, size, memory_format=None):
    if torch.Size(size) == tensor.shape:
        return tensor
    fresh = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    return tensor.set_(fresh.untyped_storage(), 0, fresh.shape, fresh.stride())


def _reads_on_host(name, args):
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return name in HOST_READS or (name == "normal" and torch.is_tensor(args[1]))


def _harmless(value):
    if not _on_card(value):
        return value
    return torch.full_like(
        _host(value), 0.5 if value.is_floating_point() else value.dtype is torch.bool
    )


def _run(op, *args, **kwargs):
    """Any op: checked, then computed on host aliases."""
    name = op._schema.name.partition("::")[2]
    tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
    indices = (
        [i for i in args[1] if i is not None]
        if name.strip("_").startswith("index") and isinstance(args[1], list)
        else []
    )
    places = {
        t.device for t in tensors if _on_card(t) or (t.ndim and not any(t is i for i in indices))
    }
    if kwargs.get("device") is not None:
        places, kwargs = (
            {torch.device("npu", _index(kwargs["device"]))},
            {**kwargs, "device": "cpu"},
        )
    if len(places) != 1:
        raise RuntimeError(f"{op} got tensors on {sorted(map(str, places))}")
    (place,) = places
    if _reads_on_host(name, args):
        _refuse_in_capture(f"{name}, which reads on the host,")
        _count_wait("host reads")
        current_stream(place).finish()
    if (indices or name == "where") and not all(map(_on_card, tensors)):
        _refuse_in_capture(f"{name} with a CPU tensor, which it uploads,")
        _count_wait("uploads")
        counts["launches"] += 1
    if op.name().removeprefix("aten::") in WITHOUT_OUT.values():
        _refuse_in_capture(f"{op}, which runs on the CPU,")
        _count_wait("cpu fallbacks")
    if _capturing is not None and name in UNCAPTURABLE:
        raise RuntimeError(f"{name} cannot take its generator's state during a capture")
    if _capturing is not None and name in OLD_STYLE:
        raise RuntimeError(f"{name} is an aclop, which cannot run during a capture")
    if name in ("mm", "addmm", "bmm"):
        counts["hf32 products" if matmul.allow_hf32 else "float32 products"] += 1
    generator = None
    if any(argument.name == "generator" for argument in op._schema.arguments):
        given = [
            value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Generator)
        ]
        generator = given[0] if given else default_generators[place.index]
        if generator.device.type != "npu":
            raise RuntimeError(f"{op} needs a generator of the card, not of {generator.device}")
        if _capturing is not None and generator._cdata not in _capturing.generators:
            raise RuntimeError("a generator that the graph does not know was used in a capture")
        if _capturing is None and generator._cdata in _stuck_generators:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    schema = op._schema.arguments
    given = {**dict(zip((argument.name for argument in schema), args, strict=False)), **kwargs}
    if not torch._C._should_allow_numbers_as_tensors(name):
        wanted = {argument.name for argument in schema if str(argument.type) == "Tensor"}
        given = {
            k: torch.as_tensor(v) if k in wanted and v is not None else v for k, v in given.items()
        }
    written = [a.name for a in schema if a.alias_info is not None and a.alias_info.is_write]
    inputs = tree_map(
        lambda v: v.clone() if torch.is_tensor(v) and not _on_card(v) else _host(v), given
    )

    def compute(values, advance):
        if name in NONDETERMINISTIC:
            return op(**values).mul_(1 + _jitter.randint(-2, 2) * 2**-23)
        if generator is None:
            return op(**values)
        stand_in = torch.Generator().set_state(generator.get_state())
        result = op(**{**values, "generator": stand_in})
        if advance:
            generator.set_state(stand_in.get_state())
        return result

    # A trial on copies finds the shapes, which a real kernel knows before it runs.
    with current_stream(place).working():
        trial = {k: tree_map(torch.clone, v) if k in written else v for k, v in inputs.items()}
        if _capturing is not None:  # Nothing has run yet, so the inputs hold nothing.
            trial = tree_map(_harmless, given)
        sample = compute(trial, advance=False)
    originals = {}
    for key in written:
        for tried, tensor in zip(tree_leaves(trial[key]), tree_leaves(given[key]), strict=True):
            originals[id(tried)] = _resize(tensor, tried.shape) if _on_card(tensor) else tensor
        inputs[key] = tree_map(_host, given[key])

    def place_result(value):
        if not torch.is_tensor(value) or id(value) in originals:
            return originals.get(id(value), value)
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=place)

    result = tree_map(place_result, sample)
    outputs = tree_leaves(tree_map(_host, result))

    def call(touch):
        for tensor in tree_leaves([inputs[key] for key in written]) + outputs:
            if torch.is_tensor(tensor):
                touch(tensor)
        for output, value in zip(outputs, tree_leaves(compute(inputs, advance=True)), strict=True):
            if torch.is_tensor(output) and output.data_ptr() != value.data_ptr():
                output.copy_(value)

    counts["ops"] += 1
    if _capturing is None or name not in SILENT_IN_CAPTURE:
        _launch(place.index, call)
    return result


def _build():
    source = Path(__file__).with_name("npu_backend.cpp")
    digest = hashlib.sha256(
        source.read_bytes() + torch.__file__.encode() + torch.__version__.encode()
    )
    folder = Path(os.environ["TORCHRL_EXT_CACHE"])
    folder.mkdir(parents=True, exist_ok=True)
    library, home = folder / f"npu-{digest.hexdigest()[:16]}.lib", Path(torch.__file__).parent
    with filelock.FileLock(folder / "npu.lock"):
        if not library.exists():
            command = [
                os.environ.get("CXX", "c++"),
                "-std=c++20",
                "-shared",
                "-fPIC",
                "-w",
                str(source),
            ]
            command += [
                f"-I{home}/include",
                f"-L{home}/lib",
                "-lc10",
                "-ltorch_cpu",
                "-o",
                str(library),
            ]
            subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


def _install_hccl():
    """gloo under another name. Like HCCL, it takes only a card's tensors."""

    def make(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def collective(op):
        def run(tensors, group, *rest):
            counts["hccl"] += 1
            gloo = dist.ProcessGroup.unbox(group)._get_backend(tensors[0].device)
            Stream.hide()
            aliases = [_host(tensor) for tensor in tensors]
            options = dist.BroadcastOptions() if op == "broadcast" else dist.AllreduceOptions()
            work = getattr(gloo, op)(aliases, options)
            work.wait()
            return tensors, work.boxed()

        return run

    dist.Backend.register_backend("hccl", make, devices=["npu"])
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for op in ("allreduce", "broadcast"):
        with warnings.catch_warnings(action="ignore"):
            library.impl(op + "_", collective(op), "PrivateUse1", allow_override=True)


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _out_overloads():
    """Those that the card has kernels of its own for. Any other op goes to a catch-all."""
    for full in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = full.partition("::")
        if namespace == "aten" and name not in WITHOUT_OUT.values():
            yield from [name] * any(a.is_out for a in _overload(name)._schema.arguments)


def install():
    global backend
    backend = _build()
    backend.peak_bytes.restype = ctypes.c_longlong
    backend.install()
    module = sys.modules[__name__]
    vars(module).update(
        __name__="torch.npu",  # A part of torch, not user code that a trace has to watch.
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda: True,
        init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: CARDS,
        current_device=backend.current_card,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        get_device_properties=lambda _: types.SimpleNamespace(
            name="simulated", total_memory=1 << 30
        ),
        manual_seed_all=lambda seed: [g.manual_seed(seed) for g in default_generators],
    )
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", module)
    default_generators.extend(torch.Generator(f"npu:{index}") for index in range(CARDS))
    _current_streams.extend(Stream(index) for index in range(CARDS))
    torch.autograd.set_multithreading_enabled(False)  # The streams here belong to no thread.

    anything, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([anything, kernels])
    anything.fallback(_run, "PrivateUse1")
    anything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("_foreach_copy_", _copy_each, "PrivateUse1")
    kernels.impl("resize_", _resize, "PrivateUse1")
    for name in VIEWS:
        view, keys = _overload(name), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        kernels.impl(
            name, lambda *a, view=view, keys=keys: view.redispatch(keys, *a), "PrivateUse1"
        )
    for name in (*WITHOUT_OUT, "scatter_add_", *_out_overloads()):
        kernels.impl(name, partial(_run, _overload(name)), "PrivateUse1")
    _libraries.extend(npu_ops.install(_run))
    _install_hccl()
