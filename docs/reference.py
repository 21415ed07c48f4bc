"""Writes api.md from the docstrings, and config.md from the config's schema and the commands."""

import argparse
import textwrap
from pathlib import Path

import griffe

from torchrl_ext.cli import COMMANDS
from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import load_config, preset_names
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.config.schema import leaves
from torchrl_ext.config.sweep import Options

DOCS = Path(__file__).parent
MODULES = ("", ".distributed", ".envs.mujoco", ".envs.newton")
NOTICE = "<!-- Written by docs/reference.py. Change its sources, and run `make docs`. -->"
HEADINGS = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)


def signature(name, function):
    words = []
    for each in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(word[0] == "*" for word in words):
            words.append("*")
        default = "" if stars or each.default is None else f"={each.default}"
        words += [f"{stars}{each.name}{default}"] * (each.name != "self")
    return f"{name}({', '.join(words)})"


def described(thing):
    for section in thing.docstring.parse("google", warnings=False, returns_multiple_items=False):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "examples":
            yield from (f"```pycon\n{code}\n```" for _, code in value)
        elif kind == "returns":
            yield f"**Returns:** {value[0].description}"
        else:
            names = (each.annotation if kind == "raises" else each.name for each in value)
            rows = [[f"`{n}`", each.description] for n, each in zip(names, value, strict=True)]
            yield table([HEADINGS[kind], "When" if kind == "raises" else "Meaning"], rows)


def entry(name, thing):
    """Of a class, what its docstring names is public: methods, and with "Args" the constructor."""
    yield f"### {name}"
    text = thing.docstring.value
    if thing.is_function or "Args:" in text:
        call = signature(name, thing if thing.is_function else thing["__init__"])
        yield f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"
    yield from described(thing)
    for member, method in thing.functions.items() if thing.is_class else ():
        if f"`{member}`" in text:
            yield f"**`{signature(f'{name}.{member}', method)}`**"
            yield from described(method)


def api():
    yield "# Python API"
    yield (
        "These names [keep working](architecture.md#what-stays-stable) in later releases. "
        "The examples leave out the progress that training prints."
    )
    package = griffe.load("torchrl_ext", search_paths=[DOCS.parent])
    for path in MODULES:
        module = package[path[1:]] if path else package
        yield f"## torchrl_ext{path}"
        for name in sorted(map(str, module.exports), key=lambda name: name[0].isupper()):
            yield from entry(name, module[name])


def keys(rows):
    cells = ([f"`{name}`", f"`{yaml_text.flow(value)}`", meaning] for name, value, meaning in rows)
    return table(["Key", "Default", "Meaning"], cells)


def argument(action):
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    usage = " ".join([*action.option_strings, value]).strip().replace(" | ", " or ")
    default = f"(default: {action.default})" if action.default else ""
    return [f"`{usage}`", f"{action.help or ''} {default}"]


def config():
    yield "# Commands and config keys"
    yield (
        "Give a key as `key=value` on the command line, in a [file](training.md#config-files), or "
        "in the `overrides` of `train`. `--print-config` shows the values that result."
    )
    yield "## Commands"
    for name, command in COMMANDS.items():
        command.configure(parser := argparse.ArgumentParser(add_help=False))
        yield f"### torchrl-ext {name}"
        yield command.__doc__
        yield table(["Argument", "Meaning"], map(argument, parser._actions))
    yield "## Keys of every algorithm"
    yield "The defaults are those of `ppo`. [Presets](#presets) change them."
    plain = {name: list(leaves(load_config(name))) for name in ALGORITHM_CONFIGS}
    yield keys(row for row in plain["ppo"] if not row[0].startswith("algo."))
    for name, rows in plain.items():
        yield f"## Keys of {name}"
        yield keys(row for row in rows if row[0].startswith("algo."))
    yield "## Presets"
    yield "Each row has what differs from the defaults above. See also [Returns](returns.md)."
    shared = {name: value for name, value, _ in plain["ppo"]}
    rows = []
    for preset in preset_names():
        own = plain[preset.partition("/")[0]]
        usual = shared | {name: value for name, value, _ in own if name.startswith("algo.")}
        changed = ((n, v) for n, v, _ in leaves(load_config(preset)) if v != usual[n])
        rows.append([f"`{preset}`", ", ".join(f"`{n}={yaml_text.flow(v)}`" for n, v in changed)])
    yield table(["Preset", "Sets"], rows)
    yield "## Keys of a sweep"
    yield "A [sweep](ray.md#sweeps) also has the sections `overrides`, `space` and `resources`."
    yield keys(leaves(Options()))


def pages():
    """The text of each page, by its path."""
    return {DOCS / f"{p.__name__}.md": "\n\n".join([NOTICE, *p()]) + "\n" for p in (api, config)}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
