"""Wraps each of torch's CUDA kernels: its real host code runs, and the CPU gives the values."""

import warnings
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_map

from support.cuda import cuda_only, graphs, runtime
from support.cuda.graphs import on_host

# They launch no kernel of their own. The ops and plain copies inside them give all values.
WITHOUT_KERNEL = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_efficientzerotensor", "is_pinned", "_pin_memory"),
    *("_fused_sdp_choice", "_use_cudnn_ctc_loss", "_cudnn_rnn_flatten_weight"),
}

COPY = torch.ops.aten.copy_.default  # It reads on the host, but makes nothing of what it reads.

_library = torch.library.Library("aten", "IMPL")


class Kernel:
    def __init__(self, op):
        self.op, self.real = op, torch.library.get_kernel(op, "CUDA")
        arguments, name = op._schema.arguments, op._schema.name.removeprefix("aten::")
        self.names = [each.name for each in arguments]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [each.name for each in arguments if each.is_out]
        self.tensor_places = [i for i, each in enumerate(arguments) if str(each.type) == "Tensor"]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
        self.random = torch.Tag.nondeterministic_seeded in op.tags or "generator" in self.names
        self.on_cpu = cuda_only.OPS.get(name, op)
        self.draws = {}  # How far a call moves its generator, by the sizes of its tensors.

    def __call__(self, keys, *args, **kwargs):
        wrapped = self._wrap_numbers(args)
        if runtime.give_values(True):  # It is part of another op.
            return self.real.call_boxed(keys, *wrapped, **kwargs)
        try:
            args = args if self.takes_numbers else wrapped
            return self._call(lambda: self.real.call_boxed(keys, *wrapped, **kwargs), args, kwargs)
        finally:
            runtime.give_values(False)

    def _wrap_numbers(self, args):
        """The dispatcher gives Python a number where C++ had a tensor made of it."""
        for i in self.tensor_places:
            if i < len(args) and isinstance(args[i], int | float | complex):
                like = next((each for each in args if torch.is_tensor(each)), args[i])
                number = torch.tensor(args[i], dtype=torch.result_type(like, args[i]), device="cpu")
                args = (*args[:i], number, *args[i + 1 :])
        return args

    def _call(self, real, args, kwargs):
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        tape, downloads = graphs.current_tape(), runtime.books.downloads
        generator = self._generator(given) if self.random else None
        start = generator.get_offset() if generator and not tape else None
        try:
            result = real()
        except RuntimeError:
            if tape or runtime.books.downloads == downloads or self.op is COPY:
                raise
            result = None  # Its host code has read a value that no kernel had computed.
            if generator:  # So it did not get as far as drawing.
                generator.set_offset(start + 4)
        seed = generator and self._seed(generator, given, tape, start)
        # A graph keeps this, so it must hold none of the tensors.
        values = partial(self._values, len(args), list(kwargs), seed)
        inputs = on_host([*args, *kwargs.values()])
        if runtime.books.downloads != downloads and self.op is not COPY:
            return self._after_host_read(values, inputs, given)
        if tape and self.op is not COPY:  # A kernel takes a CPU scalar by value.
            originals = [*args, *kwargs.values()]
            inputs = [_kept(*pair) for pair in zip(originals, inputs, strict=True)]
        in_place = [tensor for name in self.written for tensor in _leaves(given.get(name))]
        outputs = [
            None if any(each is tensor for tensor in in_place) else on_host(each)
            for each in _leaves(result)
        ]
        graphs.launch(lambda: _fill(outputs, values(inputs)))
        return result

    def _values(self, positional, keywords, seed, inputs):
        inputs = [None if isinstance(each, torch.Generator) else each for each in inputs]
        named = dict(zip(keywords, inputs[positional:], strict=True))
        with nullcontext() if seed is None else cuda_only.seeded(seed()):
            return self.on_cpu(*inputs[:positional], **named)

    def _generator(self, given):
        places = [x.device for x in _leaves([*given.values()]) if torch.is_tensor(x) and x.is_cuda]
        index = places[0].index if places else torch.cuda.current_device()
        return given.get("generator") or torch.cuda.default_generators[index]

    def _seed(self, generator, given, tape, start):
        """A function that gives a seed for the CPU, from the generator's seed and offset.

        A capture cannot ask for the offset, so it goes by an uncaptured call of the same sizes.
        """
        key = repr([getattr(x, "shape", x) for x in _leaves([*given.values()]) if _sizes_a_draw(x)])
        if tape:
            offset = tape.reserve(generator, self.draws.get(key, 4))
        else:
            self.draws[key] = generator.get_offset() - start
        return lambda: (
            hash((generator.initial_seed(), offset() if start is None else start)) % 2**62
        )

    def _after_host_read(self, values, inputs, given):
        """Sizes and numbers may depend on what it read, so the CPU's results count as they are."""
        for i, name in enumerate(given):
            if name in self.outs:
                inputs[i] = inputs[i].new_empty(0)
        found = []
        graphs.compute([lambda: found.append(values(inputs))])
        device = next(
            x.device for x in _leaves([*given.values()]) if torch.is_tensor(x) and x.is_cuda
        )
        targets = iter([given[name] for name in self.written])

        def place(value):
            if not torch.is_tensor(value):
                return value
            target = next(targets, None)
            if target is None:
                target = torch.empty_like(value, device=device)
            on_host(target.resize_(value.shape)).copy_(value)
            return target

        return tree_map(place, found[0])


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _sizes_a_draw(value):
    return torch.is_tensor(value) or (type(value) is float and value == 0)  # As a dropout of 0.


def _kept(original, alias):
    return original.clone() if torch.is_tensor(original) and original.is_cpu else alias


def _fill(outputs, values):
    for output, value in zip(outputs, _leaves(values), strict=False):
        if not torch.is_tensor(output) or value is None or not output.numel():
            continue
        if not torch.is_tensor(value):
            output.fill_(value)
        else:
            output.copy_(value if value.shape == output.shape else value.reshape(output.shape))


def _number_to_a_power(keys, base, exponent, **out):
    """torch puts the number into a kind of GPU tensor that it cannot hand to Python."""
    dtype = torch.result_type(base, exponent)
    return torch.pow(torch.full((), base, dtype=dtype, device=exponent.device), exponent, **out)


def join(_):
    kernels = {}
    for full in ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]:
        namespace, _, name = full.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in WITHOUT_KERNEL:
            kernels[name] = Kernel(getattr(getattr(torch.ops.aten, packet), overload or "default"))
    kernels["pow.Scalar"] = kernels["pow.Scalar_out"] = _number_to_a_power
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
