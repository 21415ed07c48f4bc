"""Config keys: declaring them, checking what people type for them, and listing them."""

from __future__ import annotations

import copy
import dataclasses
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from torchrl_ext.errors import UsageError, nearest

_NULLS = ("", "~", "null")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def key(
    default: Any,
    meaning: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
) -> Any:
    """A field of a config dataclass. The bounds also apply to each item of a list."""
    metadata = {"meaning": meaning, "low": low, "above": above, "high": high}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def derived(default: Any) -> Any:
    """A field that is no key: loading fills it in, and it is neither listed nor saved."""
    return dataclasses.field(default=default, compare=False, metadata={"derived": True})


def _keys(section: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(section) if "derived" not in field.metadata]


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted name, the value and the meaning of every key."""
    for field in _keys(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata.get("meaning", "")


def assign(config: Any, name: str, value: Any) -> None:
    """Set one dotted key, or a whole section from a mapping."""
    section, (head, *rest) = config, name.split(".")
    while True:
        fields = {field.name: field for field in _keys(section)}
        if head not in fields:
            raise _unknown(config, name)
        current = getattr(section, head)
        if not (rest and dataclasses.is_dataclass(current)):
            break
        section, head, rest = current, rest[0], rest[1:]
    if dataclasses.is_dataclass(current):
        if isinstance(value, Mapping):
            for inner, item in value.items():
                assign(config, f"{name}.{inner}", item)
        elif not is_null(value):
            example = next(leaves(current, name + "."))[0]
            raise UsageError(f"{name} is a section, not a value. Set its keys, such as {example}.")
    elif (
        rest and isinstance(current, dict) and _holds_anything(get_type_hints(type(section))[head])
    ):
        for part in rest[:-1]:
            current = current.setdefault(part, {})
            if not isinstance(current, dict):
                raise UsageError(f"{name} cannot be set, because {part} is not a mapping.")
        current[rest[-1]] = untyped(name, value)
    elif rest and any(_origin(k) is dict for k in _options(get_type_hints(type(section))[head])):
        merged = {**(current if isinstance(current, dict) else {}), ".".join(rest): value}
        assign(section, head, merged)
    elif rest:
        raise _unknown(config, name)
    else:
        kind = get_type_hints(type(section))[head]
        value = _convert(name, value, kind, fields[head].metadata)
        if "fixed" in fields[head].metadata and value != current:
            raise UsageError(f"{name} is {current}, as the algorithm's class says. Leave it out.")
        setattr(section, head, value)


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _origin(kind: Any) -> Any:
    """Such as `list` for `list[int]`, `list` and `Sequence[int]`."""
    origin = get_origin(kind) or kind
    return {Sequence: list, Mapping: dict}.get(origin, origin)


def _item(kind: Any) -> Any:
    """That of each item of a list, or of each value of a mapping."""
    return next((each for each in reversed(get_args(kind)) if each is not ...), Any)


def _holds_anything(kind: Any) -> bool:
    return kind is Any or (_origin(kind) is dict and _item(kind) is Any)


class Typed(str):
    """A scalar as it was typed, without quotes. The key that it is for decides what it means."""

    def parsed(self) -> Any:
        word = self.lower()
        if word in (*_NULLS, "none"):
            return None
        if word in _TRUTH:
            return _TRUTH[word]
        if word.lstrip("+-") in (".inf", ".nan"):
            return float(word.replace(".", ""))
        if not any(map(str.isdigit, word)):  # Python would read "nan" and "infinity".
            return str(self)
        for kind in (int, float):
            try:
                number = kind(word)
            except ValueError:
                continue
            # 1e3 is a whole number, as under any other key. Floats are saved so from 1e16 on.
            return int(number) if "e" in word and abs(number) < 1e15 and number % 1 == 0 else number
        return str(self)


def _is_list(value: Any) -> bool:
    """Also Hydra's."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_null(value: Any) -> bool:
    """Whether nothing was given. The word "none" is null only where it cannot be text."""
    return value is None or (isinstance(value, Typed) and value.lower() in _NULLS)


def _unknown(config: Any, name: str) -> UsageError:
    known = [dotted for dotted, _, _ in leaves(config)]
    same_end = [dotted for dotted in known if dotted.endswith("." + name.rpartition(".")[2])]
    hint = f" Did you mean {same_end[0]!r}?" if same_end else nearest(name, known)
    return UsageError(f"Unknown key {name!r}.{hint} --print-config lists every key.")


def _convert(name: str, value: Any, kind: Any, bounds: Mapping[str, Any]) -> Any:
    options = _options(kind)
    if Any in options or object in options:
        return untyped(name, value)
    if isinstance(value, Typed) and type(None) in options and value.lower() == "none":
        return None
    if is_null(value):
        if type(None) in options:
            return None
        if _origin(kind) is dict:
            return {}
        raise UsageError(f"{name} has no value. It must be {_describe(options)}.")
    for option in options:
        if _origin(option) is list and _is_list(value):
            return [_convert(name, item, _item(option), bounds) for item in value]
        if _origin(option) is tuple and _is_list(value):
            kinds = get_args(option)
            if not kinds or ... in kinds:
                kinds = (_item(option),) * len(value)
            if len(kinds) == len(value):
                return tuple(
                    _convert(name, *pair, bounds) for pair in zip(value, kinds, strict=True)
                )
        if _origin(option) is dict and isinstance(value, Mapping):
            inner = _item(option)
            return {str(k): _convert(f"{name}.{k}", v, inner, bounds) for k, v in value.items()}
        if option is float and not bounds and str(value).replace(".", "") in ("inf", "-inf"):
            return float(str(value).replace(".", ""))  # Only the user's keys have no metadata.
        if (converted := _scalar(value, option)) is not None:
            return _bounded(name, converted, bounds)
    words = [
        str(word)
        for option in options
        if get_origin(option) is Literal
        for word in get_args(option)
    ]
    hint = nearest(str(value).lower(), words)
    raise UsageError(f"{name} must be {_describe(options)}, not {value!r}.{hint}")


def _scalar(value: Any, kind: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else None
    if get_origin(kind) is Literal:
        typed = str(value).strip().lower()
        return next((each for each in get_args(kind) if str(each).lower() == typed), None)
    if kind is bool:
        return value if isinstance(value, bool) else _TRUTH.get(word or "")
    if kind is str:
        return str(value) if isinstance(value, str) or hasattr(value, "__fspath__") else None
    if kind not in (int, float) or isinstance(value, bool):
        return None
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    if not number.is_finite() or not math.isfinite(float(number)):
        return None
    return kind(number) if kind is float or number == number.to_integral_value() else None


def _bounded(name: str, value: Any, bounds: Mapping[str, Any]) -> Any:
    if isinstance(value, int | float):
        low, above, high = map(bounds.get, ("low", "above", "high"))
        high = 2**63 - 1 if high is None else high
        if low is not None and value < low:
            raise UsageError(f"{name} must be at least {low}, not {value}.")
        if above is not None and value <= above:
            raise UsageError(f"{name} must be above {above}, not {value}.")
        if value > high:
            raise UsageError(f"{name} must be at most {high}, not {value}.")
    return value


def untyped(name: str, value: Any) -> Any:
    """A value that no type is declared for. It has to survive being saved as YAML."""
    if isinstance(value, Typed):
        return value.parsed()
    if isinstance(value, Mapping):
        return {str(inner): untyped(f"{name}.{inner}", item) for inner, item in value.items()}
    if _is_list(value):
        return [untyped(name, item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UsageError(f"{name} must hold numbers, text, lists and mappings, not {value!r}.")


def _describe(options: tuple[Any, ...]) -> str:
    def one(kind: Any) -> str:
        if get_origin(kind) is Literal:
            return ", ".join(map(str, get_args(kind)))
        if _origin(kind) is tuple and get_args(kind) and ... not in get_args(kind):
            return f"a list of {len(get_args(kind))} items, such as [a, b]"
        if _origin(kind) in (list, tuple):
            each = "" if _item(kind) is Any else f", each item {one(_item(kind))}"
            return f"a list such as [a, b]{each}"
        return "a mapping" if _origin(kind) is dict else _NAMES.get(kind, "null")

    return " or ".join(map(one, options))
