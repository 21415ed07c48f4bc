"""A call to a replay buffer, to the ranks or to a logger, as a host callback of a graph."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.distributed.collectives import bind_sum
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.fusion import (
    HostCallback,
    Key,
    RecordedCall,
    Shortcut,
    Stack,
    Unfusable,
    UnguardedCall,
    extent_of,
    overlaps,
    version_of,
)
from torchrl_ext.jit.history import with_history
from torchrl_ext.jit.numbers import Number, tensor_of
from torchrl_ext.jit.pytree import Contents, Flattener, Structure, Unflattener, apply_edits

_AS_IT_IS = "as it is"  # The key of a result that no graph can take.


class Exchanged(NamedTuple):
    """A tensor, with its version count then, or a container.

    Attributes:
        is_record: Whether it only tells of something: a logger's argument, or a sampler's indices.
    """

    value: Any
    version: int
    is_record: bool


class Alias(NamedTuple):
    """An operand of a function of values, in whose memory the result lies, as it was then."""

    method: Method
    operand: Tensor
    version: int
    values: Tensor


class Answers:
    """Sees to it that each call is made once, however often the function is run or replayed.

    Attributes:
        ready: Calls that were made already. They answer the next ones.
        made: In an audit, all calls of the run under way.
        closed: Whether no further call may be made.
        generators: Those whose states go with each call in `made`.
        exchanged: What the real function has given and got.
        witness: Is shown the arguments of each call in `made`.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.ready: deque[RecordedCall] = deque()
        self.made: list[RecordedCall] | None = None
        self.closed = False
        self.exchanged: list[Exchanged] = []
        self.aliases: list[Alias] = []
        self.generators: Callable[[], list[torch.Generator]] = list
        self.witness: Callable[[Method, Any], None] = lambda *_: None

    def expected(self, service: Any, name: str) -> Method:
        """The method of the next answer. A rehearsal repeats the real call's calls, in order."""
        method = self.ready[0].callback if self.ready else None
        if not isinstance(method, Method) or method.service is not service or method.name != name:
            raise Unfusable(f"a replay of the step calls {name}(), and the function does not")
        return method

    def take(self, method: Method) -> TensorDictBase | None:
        for i, call in enumerate(self.ready):
            if call.callback is method:
                del self.ready[i]
                return call.repeat(method, TensorDict())
        return None

    def note(self, method: Method, result: TensorDictBase) -> None:
        if self.made is not None:
            states = [(each, each.get_state()) for each in self.generators()]
            self.made.append(RecordedCall(method, TensorDict(), result.clone(), states))


class Method(HostCallback):
    """One method, as one line calls it. The one key of its TensorDicts says how to read the leaves.

    Args:
        service: The object, or the module of a function.
        name: The method's.
        function: The real one.
        logs: Whether it only shows its arguments to someone.
        with_gradients: Whether autograd is on at that line.
        answers: Those of the fused function.

    Attributes:
        obstacle: Why a graph cannot make its latest call.
        is_pure: Whether it is a function of values, which keeps nothing that it is given.
        stack: Where the function makes such a call.
    """

    def __init__(
        self,
        service: Any,
        name: str,
        function: Callable[..., Any],
        logs: bool,
        with_gradients: bool,
        answers: Answers,
    ) -> None:
        self.service, self.name, self.logs = service, name, logs
        self.obstacle: str | None = None
        self.is_pure = False
        self.stack: Stack = ()
        self._function, self._with_gradients, self._answers = function, with_gradients, answers
        self._in_place = isinstance(service, Ranks) and name.endswith("_")
        self._forms: dict[tuple[Structure, tuple[Any, ...]], int] = {}
        self._kept: tuple[Any, BaseException | None] = None, None

    def __str__(self) -> str:
        if self.is_pure or isinstance(self.service, types.ModuleType):
            return self.name
        return f"{type(self.service).__name__}.{self.name}"

    def for_function(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """The real function's call. It gets what the method gives, or else the recorded answer."""
        answers = self._answers
        if answers.made is not None:
            answers.witness(self, (args, kwargs))
        if (result := answers.take(self)) is not None:
            answers.note(self, result)
            return self._deliver(result, args, kwargs, traced=False)
        value, error, result = self._call_really(args, kwargs)
        answers.note(self, result)
        if error is not None:
            raise error
        if self.is_pure:
            extents = [extent_of(each) for each in _tensors_of(value, {})]
            shared = (
                each for each in _tensors_of(args, kwargs) if overlaps(extent_of(each), extents)
            )
            answers.aliases += [Alias(self, t, version_of(t), t.detach().clone()) for t in shared]
            return value
        given = set(map(id, _nodes_of(args, kwargs)))
        for each in _nodes_of((value, args), kwargs):
            version, is_index = 0, False
            if isinstance(each, Tensor):
                version = version_of(each)
                is_index = each.dtype is torch.int64 and id(each) not in given
            answers.exchanged.append(Exchanged(each, version, self.logs or is_index))
        return value

    def for_rehearsal(
        self, call: Callable[..., TensorDictBase], args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, set[int]]:
        """The same in a trace. Also gives the marks in its texts."""
        flat = Flattener()
        given = self._pack(flat, (args, kwargs), histories=self.logs or self.is_pure)
        flat.refuse_objects(f"gives {self}")
        result = call(self, given)
        if result.get(_AS_IT_IS) is not None:
            raise Unfusable(f"a replay of the step calls {self} otherwise than the function")
        return self._deliver(result, args, kwargs, traced=True), flat.texts

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        """A graph's call. After an error it stops, so that the real function can be given that."""
        answers = self._answers
        if (result := answers.take(self)) is None and answers.closed:
            return TensorDict({_AS_IT_IS: TensorDict()})
        if answers.made is not None:
            answers.witness(self, self._unpack(data))
        if result is None:
            with torch.set_grad_enabled(self._with_gradients):
                *_, result = self._call_really(*self._unpack(data))
        answers.note(self, result)
        return result

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError("A function has no dry runs.")

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        if not isinstance(ranks := self.service, Ranks) or self.name != "average_":
            return None
        ((key, source),), (target,) = inputs.items(), outputs.values()
        add_up = bind_sum(ranks, source, target)

        def average() -> TensorDictBase | None:
            if self._answers.made is not None:
                return self(TensorDict({key: source.clone()}))
            add_up()
            target.div_(ranks.world_size)
            return None

        return UnguardedCall(average)

    def _call_really(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, TensorDictBase]:
        """The real call: its result, its error, and what a graph is to make of them."""
        value, error = None, None
        given = _nodes_of(args, kwargs)
        contents = Contents(given)
        tensors = [node for node in given if isinstance(node, Tensor)]
        versions = list(map(version_of, tensors))
        foreign = (t for t in tensors if self.is_pure and not t.untyped_storage().resizable())
        arrays = [(each, each.clone()) for each in foreign]  # NumPy counts no writes.
        try:
            value = self._function(*args, **kwargs)
        except BaseException as raised:
            error = raised
        try:
            if error is not None:
                raise Unfusable(f"{self} raises {error!r:.80}. Catch that outside")
            is_written = versions != list(map(version_of, tensors)) and not self._in_place
            is_written |= self.is_pure and not all(_has_values(*each) for each in arrays)
            if is_written or not contents.keep_their_forms():
                raise Unfusable(f"{self} writes its argument. Keep to tensors that it may have")
            if self.name in ("add", "extend") and any(t.requires_grad for t in tensors):
                raise Unfusable(f"{self} is given a tensor that needs a gradient. Detach it")
            return value, None, self._pack_result(value, given, contents)
        except Unfusable as refusal:
            self.obstacle, self._kept = str(refusal), (value, error)
            return value, error, TensorDict({_AS_IT_IS: TensorDict()})

    def _pack_result(self, value: Any, given: list[Any], contents: Contents) -> TensorDictBase:
        flat = Flattener(lambda _: True, () if self._in_place else given)
        edits = [(str(position), entries) for position, entries in contents.edits()]
        result = self._pack(flat, (value, edits), histories=False)
        flat.refuse_objects(f"calls {self}, which returns")
        tensors = [leaf for leaf in flat.leaves if isinstance(leaf, Tensor)]
        if not self._in_place and any(each.requires_grad for each in tensors):
            raise Unfusable(f"{self} returns a tensor that needs a gradient. Call it outside")
        return result

    def _deliver(self, result: TensorDictBase, args: Any, kwargs: Any, traced: bool) -> Any:
        if result.get(_AS_IT_IS) is not None:
            (value, error), self._kept = self._kept, (None, None)
            if error is not None:
                raise error
            return value
        given = _nodes_of(args, kwargs)
        value, edits = self._unpack(result, () if self._in_place else given, traced)
        apply_edits(given, [(int(position), entries) for position, entries in edits])
        return given[0].copy_(value) if self._in_place else value

    def _pack(self, flat: Flattener, value: Any, histories: bool) -> TensorDictBase:
        structure = flat.add(value)
        tags = tuple(_tag(leaf, histories) for leaf in flat.leaves)
        index = self._forms.setdefault((structure, tags), len(self._forms))
        leaves = (t.detach() if isinstance(t, Tensor) else tensor_of(t) for t in flat.leaves)
        return TensorDict({str(index): TensorDict({str(i): t for i, t in enumerate(leaves)})})

    def _unpack(self, data: TensorDictBase, seen: Any = (), traced: bool = False) -> Any:
        ((index, entries),) = data.items()
        structure, tags = list(self._forms)[int(index)]
        leaves = [entries.get(str(i)) for i in range(len(tags))]
        for i, tag in enumerate(tags):
            if tag is torch.nn.Parameter or tag is Tensor:
                leaves[i] = (leaves[i] if tag is Tensor else tag(leaves[i])).requires_grad_()
            elif isinstance(tag, str):
                leaves[i] = with_history(leaves[i], tag)
            elif tag is not None and traced:
                leaves[i] = Number(leaves[i], tag)
        return Unflattener(leaves, seen=seen, appended=[] if traced else None).build(structure)


def called_from(frame: types.FrameType, function: Any) -> Callable[..., Any]:
    """The function, called by a frame that looks like this one, which logs and warnings name."""
    forward = lambda *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    path, name, line = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno
    code = forward.__code__.replace(co_filename=path, co_name=name, co_firstlineno=line)
    return types.FunctionType(code, frame.f_globals, closure=forward.__closure__)


def _nodes_of(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    flat = Flattener()
    try:
        flat.add((args, tuple(kwargs.values())))
    except Unfusable:  # They are too many, which a rehearsal will say.
        return []
    return flat.nodes


def _tensors_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in _nodes_of(args, kwargs) if isinstance(each, Tensor)]


def _has_values(tensor: Tensor, values: Tensor) -> bool:
    return bool(tensor.isclose(values, 0, 0, equal_nan=True).all())


def _tag(leaf: Any, histories: bool) -> Any:
    """A number's type, or what a tensor shows in print: its history's name, or a leaf's type."""
    if not isinstance(leaf, Tensor):
        return leaf.__class__
    if not histories or not leaf.requires_grad:
        return None
    return type(leaf) if leaf.is_leaf else type(leaf.grad_fn).__name__
