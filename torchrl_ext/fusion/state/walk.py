"""Walks attributes, containers and closures from some roots, and describes all that it finds."""

from __future__ import annotations

import enum
import functools
import gc
import random
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.state import configs, kinds, skips
from torchrl_ext.fusion.state.hidden import HiddenObjects, Way
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.records import Probe, Referent, Size, contents_of
from torchrl_ext.fusion.state.refs import (
    AttributeRef,
    ConstantRef,
    GradientRef,
    ItemRef,
    Ref,
    Root,
    ScriptAttributeRef,
    TupleItemRef,
    WeakAttributeRef,
    WeakRef,
)
from torchrl_ext.fusion.state.undo_log import UndoLog
from torchrl_ext.fusion.state.words import GRADIENT_HOOKS

MAX_OBJECTS = 200_000
MAX_UNREAD_OBJECTS = 5000
MAX_DEPTH = 100

VALUES = (
    *(bool, int, str, bytes, type(None), type(...), type(NotImplemented), range, re.Pattern),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, np.dtype),
)
NUMBERS = (float, complex, np.generic, slice, torch.finfo, torch.iinfo, np.finfo, np.iinfo)
_CONTAINERS = (dict, list, deque, set, bytearray)
_CACHED: type = type(functools.cache(len))
# Wrappers, with the only attributes of theirs that matter.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    _CACHED: ("__wrapped__",),
}


class Slot(NamedTuple):
    """A place that holds a tensor, and its path from a root, such as "env.state"."""

    path: str
    ref: Ref


class Holder(NamedTuple):
    """A place that holds an object or a container. `slots` are those first found inside it."""

    path: str
    ref: Ref
    value: Any
    slots: range


class Span(NamedTuple):
    """The tokens that were found under an attribute which could be ignored.

    Attributes:
        is_own: Whether it is no module's, whose attributes libraries look up by computed names.
    """

    name: str
    tokens: slice
    is_own: bool = False


class LargeAttribute(BaseException):
    """A first walk gives up on an attribute that the step may not need. Its name is `args[0]`."""


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and self.value is other.value


def _is_unwatchable(function: object) -> bool:
    """No profile function sees C call C, so it may read the clock or a file unnoticed."""
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    is_pure = package in ("None", "torch", "numpy", "math", "builtins", "_operator")
    return type(function) is types.BuiltinFunctionType and (not is_pure or function is print)


def generator_id(generator: Any) -> int:
    """The same for all Python objects that wrap one generator."""
    return generator._cdata


class Walk:
    """What has been found so far. It runs none of the user's code, and skips only by `skips`.

    Args:
        sealed: Says which objects are not to be entered.
        names: Says which attributes to leave out.
        with_gradients: Whether the `grad` of each parameter is a slot too, and whether a tensor
            has a history counts.
        followed: The paths for `skips.followed`.

    Attributes:
        tokens: The path and the description of each object that was found.
        slots: The places that hold tensors. `tensors` has those, in the same order.
        gradients: The positions of the slots that are gradients, with their parameters.
        numbers: The places that hold an int or a float, by path.
        places: Those that are followed, each with the form of its value.
        followed_refs: All at a followed path, whatever they hold.
        cells: The variables of closures, with their paths.
        caches: The user's functions under `lru_cache`, by id.
        libraries: The modules and classes of libraries that were met, by id.
        generators: torch's generators, by path. `samplers` has those of NumPy and of Python.
        unready: Whether some tensor is waiting for its shape or its values.
        may_give_up: Whether to raise `LargeAttribute`.
        objects: Watches all containers and references that were found.
    """

    def __init__(
        self, sealed: skips.Sealed, names: Names, with_gradients: bool, followed: Collection[str]
    ) -> None:
        self.sealed, self.names, self.with_gradients = sealed, names, with_gradients
        self.followed = followed
        self.places: dict[str, tuple[Ref, Hashable]] = {}
        self.cells: list[Root] = []
        self.followed_refs: dict[str, Ref] = {}
        self.caches: dict[int, Any] = {}
        self.libraries: dict[int, Any] = {}
        self.gradients: dict[int, Tensor] = {}
        self.numbers: dict[str, Ref] = {}
        self.tokens: list[tuple[str, object]] = []
        self.slots: list[Slot] = []
        self.tensors: list[Tensor] = []
        self.holders: list[Holder] = []
        self.spans: list[Span] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.generators: dict[str, torch.Generator] = {}
        self.samplers: dict[str, Any] = {}
        self.modules: list[types.ModuleType] = []
        self.hidden = HiddenObjects()
        self.unready = self.may_give_up = False
        self._unread: Span | None = None  # The outermost one that the walk is inside.
        self.objects = UndoLog()
        self._left_out: list[tuple[Way, Ref, str]] = []
        self._seen: dict[int, tuple[str, object]] = {}
        self._way = Way()
        self._plumbing: list[tuple[type, str]] = []
        self._weak: dict[int, WeakRef] = {}

    def start_at(self, ref: Ref, path: str, way: Way | None = None) -> None:
        self._way = way or Way()
        if isinstance(ref, WeakRef):
            self._weak[id(ref.get())] = ref
        try:
            self._watch(ref, path, 0)
        except Exception as error:
            raise Unfusable(f"the state under {path} cannot be read ({error!r:.200})") from error

    def catch_up(self) -> None:
        """Visit the attributes that were left out, and are ignored no longer."""
        plumbing, self._plumbing = self._plumbing, []
        for cls, name in plumbing:
            if skips.class_plumbing(name, (member := AttributeRef(cls, name)).get(), self.names):
                self._plumbing.append((cls, name))
            else:
                self.start_at(member, f"{cls.__qualname__}.{name}")
        waiting, self._left_out = self._left_out, []
        for way, ref, path in waiting:
            if way.name in self.names.ignored:
                self._left_out.append((way, ref, path))
            else:
                self.start_at(ref, path, way)

    def _watch(self, ref: Ref, path: str, depth: int) -> None:
        """Visit a reference that lies in no container."""
        value = ref.get()
        if not isinstance(ref, ConstantRef | WeakRef):
            self.objects.watch(Referent(ref))
        self._visit(value, ref, path, depth)

    def _visit(self, value: Any, ref: Ref, path: str, depth: int) -> None:
        if path in self.followed and isinstance(ref, ItemRef | AttributeRef):
            self.followed_refs[path] = ref
            is_kept = skips.KEPT + path in self.followed
            if (form := skips.kept(value) if is_kept else skips.followed(value)) is not None:
                self.places[path] = ref, form
                if self.with_gradients:  # A loop has to see what a simulator assigns in mid-run.
                    self.objects.pass_over(ref)
                self.tokens.append((path, ("followed", form)))
                return
        if (kind := type(value)) is int or issubclass(kind, float):
            self.numbers[path] = ref
        if issubclass(kind, VALUES):
            self.tokens.append((path, (kind, value)))
            if kind.__dictoffset__:
                self._enter_extras(value, path, depth + 1)
            return
        if (unread := self._unread) and (
            depth > MAX_DEPTH or len(self.tokens) > unread.tokens.start + MAX_UNREAD_OBJECTS
        ):
            raise LargeAttribute(unread.name)
        if depth > MAX_DEPTH or len(self.tokens) > MAX_OBJECTS:
            raise Unfusable(
                f"{path[:200]} leads to more than {MAX_OBJECTS:,} objects or {MAX_DEPTH} levels"
            )
        index = len(self.tokens)
        self.tokens.append((path, None))
        self.tokens[index] = (path, self._describe(value, ref, path, depth + 1))

    def _describe(self, value: Any, ref: Ref, path: str, depth: int) -> object:
        """Visit what a value holds, and return its token."""
        kind = type(value)
        if issubclass(kind, (*NUMBERS, enum.Enum)) and kind.__dictoffset__:
            self._enter_extras(value, path, depth)
        if issubclass(kind, NUMBERS):
            return kind, float.__repr__(value) if issubclass(kind, float) else repr(value)
        if issubclass(kind, Tensor):
            return self._describe_tensor(value, ref, path, depth)
        if issubclass(kind, tuple | frozenset):
            items = contents_of(value)
            for i, item in enumerate(items):
                member = TupleItemRef(ref, i) if issubclass(kind, tuple) else ConstantRef(item)
                self._visit(item, member, f"{path}[{i}]", depth)
            self._visit_type(value, path, depth)
            return kind, len(items)
        if issubclass(kind, enum.Enum):
            self._watch(ConstantRef(value._value_), path + ".value", depth)
            return _Identity(value)
        if kind is functools.partial and _is_unwatchable(value.func):
            self.hidden.link(self._way, value, path)
            self.hidden.add(value)
        if kind is _CACHED and not kinds.is_library(getattr(value, "__module__", None)):
            self.caches[id(value)] = value
        if kind in PARTS:
            for name in PARTS[kind]:
                self._watch(ConstantRef(getattr(value, name)), f"{path}.{name}", depth)
            return kind
        if skips.sealed(value, self.sealed):
            return _Identity(value)
        if issubclass(kind, weakref.ref):
            self._watch(ConstantRef(weakref.ref.__call__(value)), f"{path}()", depth)
            return kind
        self.hidden.link(outer := self._way, value, path)
        first, kept = len(self.slots), None if id(value) in self._weak else value
        if id(value) in self._seen:
            token: object = "the same as", self._seen[id(value)][0]
        else:
            self._seen[id(value)], self._way = (path, kept), Way(id(value))
            token = self._enter(value, path, depth)
            self._way = outer
        self.holders.append(Holder(path, ref, kept, range(first, len(self.slots))))
        return token

    def _enter_extras(self, value: object, path: str, depth: int) -> None:
        """The attributes and the class of the user's own number, string or enum's member."""
        if not skips.library_code(type(value)) and id(value) not in self._seen:
            self._seen[id(value)] = path, value
            self.objects.add(attributes := kinds.namespace(value))
            own = {k: v for k, v in attributes.items() if not k.startswith("_") or k[-1] != "_"}
            self._visit_members(own, attributes, path, depth, of_user=True)
            self._visit_type(value, path, depth)

    def _describe_tensor(self, tensor: Tensor, ref: Ref, path: str, depth: int) -> object:
        if not is_plain(tensor):
            with torch._C.DisableTorchFunction():
                self.unready |= torch.nn.parameter.is_lazy(tensor) or tensor.is_meta
            return _Identity(tensor)
        self.slots.append(Slot(path, ref))
        self.tensors.append(tensor)
        learnt = tensor.requires_grad and kinds.is_leaf(tensor)
        slots, (first, _) = len(self.slots), self._seen.get(id(tensor), (None, None))
        if first is None:
            has_gradient = learnt or type(tensor) is not Tensor or f"{path}.grad" in self.followed
            if self.with_gradients and has_gradient and tensor.numel():
                self._seen[id(tensor)] = (path, tensor)
                self._enter_gradient(tensor, path, depth)
            if vars(tensor):
                self._seen[id(tensor)] = (path, tensor)
                self._enter_attributes(vars(tensor), path, depth)
        has_history = self.with_gradients and not kinds.is_leaf(tensor)
        is_lazy = tensor.is_conj() or tensor.is_neg()  # No view describes those.
        return type(tensor), learnt, has_history, is_lazy, first, len(self.slots) - slots

    def _enter_gradient(self, leaf: Tensor, path: str, depth: int) -> None:
        if not is_plain(gradient := (ref := GradientRef(leaf)).get()):
            raise Unfusable(f"{path} has a gradient that is sparse or of a subclass")
        self.gradients[len(self.slots)] = leaf
        self.slots.append(Slot(f"{path}.grad", ref))
        self.tensors.append(gradient)
        for name in GRADIENT_HOOKS if leaf.requires_grad else ():
            self.objects.watch(Probe(leaf, name))
            if (hooks := getattr(leaf, name)) is not None:
                self._visit(hooks, ConstantRef(hooks), f"{path}.{name}", depth)

    def _enter(self, value: Any, path: str, depth: int) -> object:
        kind: Any = type(value)
        if issubclass(kind, torch.Generator):
            self.generators[path] = value
            return generator_id(value)
        if issubclass(kind, np.random.Generator | np.random.RandomState | random.Random):
            self.samplers[path] = value
        elif issubclass(kind, np.ndarray):
            return self._enter_array(value, path)
        elif issubclass(kind, types.ModuleType):
            return self._enter_module(value)
        elif issubclass(kind, type):
            self._enter_class(value, depth)
        elif kind is types.FunctionType:
            return self._enter_function(value, path, depth)
        elif issubclass(kind, types.BuiltinMethodType | types.MethodWrapperType):
            self._watch(ConstantRef(value.__self__), path + ".__self__", depth)
            return value.__name__
        elif kind is types.MappingProxyType:
            self._watch(ConstantRef(gc.get_referents(value)[0]), path + ".mapping", depth)
            return kind
        elif issubclass(kind, kinds.SCRIPT_MODULE):
            self._enter_script(value, path, depth)
        elif configs.is_node(value):
            for name, ref in configs.places_in(value):
                self._watch(ref, path + name, depth)
            self._visit_type(value, path, depth)
            return kind
        elif not skips.machinery(kind):
            return self._enter_instance(value, path, depth)
        return _Identity(value)

    def _enter_array(self, array: np.ndarray, path: str) -> object:
        if skips.opaque(array):
            self.hidden.add(array)
            return _Identity(array)
        self.objects.add(array)
        self.arrays[path] = array
        return array.dtype, array.shape, array.tobytes()

    def _enter_module(self, module: types.ModuleType) -> object:
        """Its attributes become roots as code mentions them. Its size shows any that is new."""
        if skips.library_code(module):
            self.libraries[id(module)] = module
            return _Identity(module)
        self.modules.append(module)
        members = kinds.namespace(module)
        self.objects.watch(Size(members))
        return _Identity(module), len(members) - ("__warningregistry__" in members)

    def _enter_script(self, module: Any, path: str, depth: int) -> None:
        if (members := upstream.find("torch:_C._jit_debug_module_iterators")) is None:
            raise Unfusable(f"{path} is TorchScript, whose state this version of torch hides")
        for name, item in members(module)["named_attributes"]:
            if not isinstance(item, kinds.SCRIPT_MODULE):  # Those are among the `_modules`.
                self._watch(ScriptAttributeRef(module, name), f"{path}.{name}", depth)

    def _enter_class(self, cls: Any, depth: int) -> None:
        if skips.library_code(cls):
            self.libraries[id(cls)] = cls
            return
        members = dict(vars(cls))
        for name, value in vars(cls).items():
            if skips.class_plumbing(name, value, self.names):
                del members[name]
                self._plumbing.append((cls, name))
        self.objects.add(cls, skip=self.names.ignored)
        self.objects.watch(Probe(cls, "__mro__"))
        self._visit_members(members, cls, cls.__qualname__, depth, of_user=True)
        for base in cls.__bases__:
            self._watch(ConstantRef(base), f"{cls.__qualname__}({base.__qualname__})", depth)
        self._visit_type(cls, cls.__qualname__, depth)

    def _enter_function(self, function: types.FunctionType, path: str, depth: int) -> object:
        code, outer = function.__code__, self._way
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._way = Way(id(function), name)
            self.cells.append(root := Root(f"{path}.{name}", AttributeRef(cell, "cell_contents")))
            self._watch(root.ref, root.path, depth)
        if not skips.library_code(function):
            self._way = Way(id(function), code.co_name)
            self._enter_attributes(vars(function), path, depth)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._watch(AttributeRef(function, name), f"{path}[{name}]", depth)
            self.objects.watch(Probe(function, "__code__"))
        self._way = outer
        return _Identity(code), id(function.__globals__)

    def _enter_instance(self, value: Any, path: str, depth: int) -> object:
        kind: Any = type(value)
        items = contents_of(value) if issubclass(kind, _CONTAINERS) else None
        if items is not None:
            self._enter_container(value, items, path, depth)
        elif skips.opaque(value):
            self.hidden.add(value)
            return _Identity(value)
        own = not skips.library_code(kind)
        probed = own or issubclass(kind, torch.nn.Module)
        if kind.__dictoffset__ and kind.__module__ != "collections":
            of_user = own or issubclass(kind, torch.nn.Module | types.SimpleNamespace)
            # TorchScript reads its attributes in C++, where no name is seen.
            of_user &= not issubclass(kind, kinds.SCRIPT_WRAPPER)
            if kind is types.SimpleNamespace and self.with_gradients:
                # Its `==` and its `repr` name nothing, and a function can follow a number.
                self.names.keep(n for n, each in vars(value).items() if skips.is_number(each))
            self._enter_attributes(kinds.namespace(value), path, depth, of_user)
            if probed:
                self._probe(value, "__dict__")
        for name in kinds.instance_layout(kind)[1]:
            self._watch(AttributeRef(value, name), f"{path}.{name}", depth)
        if probed:
            self._probe(value, "__class__")
        self._visit_type(value, path, depth)
        return kind if items is None else (kind, len(items))

    def _probe(self, value: object, name: str) -> None:
        if (root := self._weak.get(id(value))) is None:
            self.objects.watch(Probe(value, name))
        else:
            self.objects.watch(Referent(WeakAttributeRef(root, name)))

    def _enter_container(self, container: Any, items: Any, path: str, depth: int) -> None:
        self.objects.add(container)
        if issubclass(type(container), defaultdict):
            factory = AttributeRef(container, "default_factory")
            self._watch(factory, f"{path}.default_factory", depth)
        if not isinstance(items, dict):
            unordered = issubclass(type(container), set)
            for i, item in enumerate(items):
                ref = ConstantRef(item) if unordered else ItemRef(container, i)
                self._visit(item, ref, f"{path}[{i}]", depth)
            return
        for i, (key, item) in enumerate(items.items()):
            if issubclass(type(key), str):
                if type(key).__dictoffset__:
                    self._enter_extras(key, f"{path}[key {i}]", depth)
                self._visit(item, ItemRef(container, key), f"{path}[{key!r}]", depth)
            else:
                self._visit(key, ConstantRef(key), f"{path}[key {i}]", depth)
                self._visit(item, ItemRef(container, key), f"{path}[value {i}]", depth)

    def _visit_type(self, value: object, path: str, depth: int) -> None:
        kind: Any = type(value)
        if skips.library_code(kind):
            self.libraries[id(kind)] = kind
        else:
            self._watch(ConstantRef(kind), f"type({path})", depth)

    def _enter_attributes(
        self, attributes: dict[str, Any], path: str, depth: int, of_user: bool = False
    ) -> None:
        self.objects.add(attributes, skip=self.names.ignored if of_user else ())
        self._visit_members(dict(attributes), attributes, path, depth, of_user)

    def _visit_members(
        self, members: Mapping[str, Any], owner: Any, path: str, depth: int, of_user: bool
    ) -> None:
        """`of_user` says that users put attributes of their own here, which a step may not read."""
        outer, make_ref = self._way, ItemRef if type(owner) is dict else AttributeRef
        is_own = type(owner) is dict and kinds.REGISTRIES.isdisjoint(members)
        for name, value in members.items():
            ref, inner = make_ref(owner, name), f"{path}.{name}"
            # Python and torch use these without naming them.
            registry = name in kinds.REGISTRIES and issubclass(type(value), dict)
            implicit = registry or name.startswith("__")
            self._way = Way(outer.owner, None if implicit else name, of_user)
            if registry:  # Named as the user reads them.
                self.objects.add(value)
                for key, item in contents_of(value).items():
                    self._visit(item, ItemRef(value, key), f"{path}.{key}", depth)
            elif implicit or not of_user or not skips.unmentioned_attribute(name, self.names):
                self._visit(value, ref, inner, depth)
            elif name in self.names.ignored:
                self._left_out.append((self._way, ref, inner))
            else:
                self._visit_unread(name, value, ref, inner, depth, is_own)
        self._way = outer

    def _visit_unread(
        self, name: str, value: Any, ref: Ref, path: str, depth: int, is_own: bool
    ) -> None:
        start, outer = len(self.tokens), self._unread
        self._unread = outer or (Span(name, slice(start, None)) if self.may_give_up else None)
        self._visit(value, ref, path, depth)
        self._unread = outer
        self.spans.append(Span(name, slice(start, len(self.tokens)), is_own))
