"""Keeps the work that gives values with the `CUDAGraph` that captured its launches."""

import torch

from support.cuda import runtime

CPU = torch.device("cpu")
_PLAIN_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

_tape = None  # That of the capture under way.


class Tape:
    """The work of one graph, and how far it has drawn from each generator."""

    def __init__(self):
        self.work, self.generators, self.drawn, self.starts = [], {}, {}, {}

    def reserve(self, generator, count):
        """A function that gives the generator's offset for this draw, in each replay."""
        key = generator._cdata
        self.generators[key], earlier = generator, self.drawn.get(key, 0)
        self.drawn[key] = earlier + count
        return lambda starts=self.starts: starts[key] + earlier


def on_host(value):
    """A tensor's memory as a CPU tensor. Like a graph's pointer, it does not keep that alive."""
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    memory = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    empty = torch.empty(0, dtype=value.dtype, device=CPU)
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())


def current_tape():
    """The tape that takes this thread's launches, if they are being captured."""
    if runtime.is_capturing() and runtime.captures(torch.cuda.current_stream().cuda_stream):
        return _tape
    return None


def launch(work):
    """Do the work now, or in each replay."""
    if (tape := current_tape()) is None:
        compute([work])
    else:
        tape.work.append(work)


def compute(works):
    """As a GPU does: whatever modes the host is in, and unseen by autograd."""
    with (
        torch._C._ForceDispatchKeyGuard(*_PLAIN_KEYS),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        for work in works:
            work()


def differentiable():
    """A block inside `compute` in which autograd works."""
    return torch._C._ForceDispatchKeyGuard(*_PLAIN_KEYS)


def join(_):
    graph_class = torch.cuda.CUDAGraph
    real_begin, real_replay = graph_class.capture_begin, graph_class.replay

    def capture_begin(graph, *args, **kwargs):
        global _tape
        real_begin(graph, *args, **kwargs)
        graph.tape = _tape = Tape()

    def replay(graph):
        tape = graph.tape
        tape.starts.update({key: each.get_offset() for key, each in tape.generators.items()})
        real_replay(graph)
        compute(tape.work)

    graph_class.capture_begin, graph_class.replay = capture_begin, replay
