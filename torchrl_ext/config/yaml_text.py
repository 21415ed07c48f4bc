"""YAML as people write it, and as we write it back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from torchrl_ext.config.schema import Typed, leaves
from torchrl_ext.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 10_000


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have.")
    return content


def read_file(path: Path) -> dict[str, Any]:
    """The mapping that a config or sweep file holds, as `parse` gives it."""
    value = parse(read_bytes(path), str(path))
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold lines of 'key: value', such as 'total_frames: 1e6'.")
    return value


def parse(text: str | bytes, origin: str) -> Any:
    """Lists, dicts, strings, and `Typed` for scalars without quotes. No tag is ever acted on."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # Before anything recurses.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_large(origin)
        node = yaml.compose(text, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{origin} is not plain text in UTF-8, at position {error.position} ({error.reason}). "
            "Save it as UTF-8, without control characters."
        ) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(
            f"{origin}{place} is not valid YAML: {problem}. Look there and just before it. Indents "
            "and the gap after a colon must be plain spaces, not tabs or no-break spaces."
        ) from None
    return Typed() if node is None else _build(node, origin, 0, iter(range(MAX_VALUES)))


def _build(node: yaml.Node, origin: str, depth: int, budget: Iterator[int]) -> Any:
    if depth > MAX_DEPTH or next(budget, None) is None:  # Aliases can loop or multiply.
        raise _too_large(origin)
    if "python/" in node.tag or node.tag.startswith("!"):
        raise UsageError(f"{origin}, line {node.start_mark.line + 1}: tags are not supported.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else Typed(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_build(item, origin, depth + 1, budget) for item in node.value]
    mapping: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for name, item in node.value:
        line = f"{origin}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise UsageError(f"{line}: a key must be plain text.")
        if name.value in mapping:
            raise UsageError(f"{line}: duplicate key {name.value!r}. Keep one of the two.")
        value = _build(item, origin, depth + 1, budget)
        if name.value != "<<" or name.style:
            mapping[name.value] = value
            continue
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise UsageError(f"{line}: '<<' merges mappings, as in '<<: *defaults'.")
            merged = source | merged
    return merged | mapping


def _too_large(origin: str) -> UsageError:
    return UsageError(
        f"{origin} is nested deeper than {MAX_DEPTH} or has over {MAX_VALUES:,} values."
    )


def dump(config: Any) -> str:
    """Every key with its value, and its meaning as a comment."""
    lines: list[str] = []
    section: list[str] = []
    for name, value, meaning in leaves(config):
        *parents, last = name.split(".")
        if parents and parents != section[: len(parents)]:
            lines.append(f"{'  ' * (len(parents) - 1)}{parents[-1]}:")
        section = parents
        line = f"{'  ' * len(parents)}{last}: {flow(value)}"
        lines.append(f"{line:<34}  # {meaning}" if meaning else line)
    return "\n".join(lines) + "\n"


def flow(value: Any) -> str:
    """A value as one line of YAML, which `parse` reads back as the same value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(k)}: {flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str):
        quoted = not isinstance(Typed(value).parsed(), str)
        style = '"' if quoted or not value.isprintable() else None
        text = yaml.safe_dump(
            [value],
            default_flow_style=True,
            default_style=style,
            allow_unicode=True,
            width=MAX_BYTES,
        )
        return text.strip()[1:-1]
    if isinstance(value, float):
        return yaml.safe_dump(value).partition("\n")[0]  # 1.0e-05, which every reader takes.
    return json.dumps(value)
