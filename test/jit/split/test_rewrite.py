"""Wherever a function is cut, it does the same things in the same order."""

import ast
import contextlib
import itertools
import linecache
import random
import runpy
import textwrap
import traceback

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from torchrl_ext.fusion import Ledger, Options
from torchrl_ext.jit.split.cuts import Cut, Place, Way
from torchrl_ext.jit.split.piece import Piece
from torchrl_ext.jit.split.source import source_of, walk_scope
from torchrl_ext.jit.split.splitter import Splitter

VARIABLES = ("a", "b", "c", "shared", "outer")
EXPRESSIONS = [
    *("V", "V", "3", "say(E)", "say(E)", "say(E, key=E)", "E + E", "(-E)", "(E < E)", "box.n"),
    *("(E if E % 2 else E)", "(E and E)", "(E or E or E)", "box.bump(E)", "row[E % 3]"),
    *("sum([say(i + V) for i in range(E % 3)])", "sum(V * a for a in (1, E))", "later()"),
    *("(lambda b: b + V)(E)", "(c := E)", "say(*[E, E])", "(E < E < E)", "(7 // (E % 5))"),
    *("len(row[E % 2 : E % 3])", "self.__secret", "super().get(E)", "len(f'{E}')"),
]
STATEMENTS = [
    *("V = E", "V = E", "V = E", "V += E", "c, a = E, E", "say(E)", "box.n = E", "box.n += E"),
    *("row[E % 3] = E", "row[E % 3] += E", "del b", "c: int = E", "if E % 7 == 0: return E"),
    *("later = lambda: V", "def later():\n  nonlocal a\n  a += 1\n  return a", "box = Box()"),
    *("if E % 2:\nB", "if E % 2:\nB\nelse:\nB", "for V in range(E % 3):\nL\nelse:\nB"),
    *("while again(E):\nL", "with suppress(Exception):\nB", "with box as V:\nB"),
    *("try:\nB\nexcept (ArithmeticError, NameError):\nB\nelse:\nB", "try:\nB\nfinally:\nB"),
    "match E % 3:\n  case 0: V = E\n  case c: say(c)",
]
JUMPS = ["if E % 2: break", "if E % 2: continue"]
TEMPLATE = """
def build(outer):
  class Agent(Base):
    __secret = 5
    def function(self, a, box, /, row, *, later=lambda: 1):
      nonlocal outer
      global shared
      b = c = 2
{}
      return say(a), say(c)
  return Agent().function, lambda: outer
"""
_files = itertools.count()


def draw_source(draw):
    def fill(text, depth):
        parts = []
        for letter in text:
            if letter == "V":
                letter = draw.choice(VARIABLES)
            elif letter == "E" and "Ex" not in text and "Er" not in text:
                letter = (
                    f"({fill(draw.choice(EXPRESSIONS[: 3 if depth > 1 else None]), depth + 1)})"
                )
            parts.append(letter)
        return "".join(parts)

    def block(depth, in_loop, least=1):
        lines = []
        for _ in range(draw.randint(least, least + 2)):
            statement = draw.choice(STATEMENTS[: 16 if depth > 1 else None] + JUMPS * 2 * in_loop)
            for line in statement.split("\n"):
                if line in ("B", "L"):
                    lines.append(textwrap.indent(block(depth + 1, in_loop or line == "L"), "  "))
                else:
                    lines.append(fill(line, 0))
        return "\n".join(lines)

    return TEMPLATE.format(textwrap.indent(block(0, False, 3), " " * 6))


def load(source):
    events = []

    def say(*values, key=0):
        events.append((values, key))
        return sum(values) + key + 1

    class Box:
        n = 1

        def bump(self, by):
            self.n += by
            return say(self.n)

        def __enter__(self):
            return say(10)

        def __exit__(self, *error):
            say(11)

    class Base:
        def get(self, value):
            return say(value, 12)

    scope = {"__name__": "program", "suppress": contextlib.suppress, "shared": 4}
    scope.update(
        say=say, again=lambda value: say(value) % 3 and len(events) < 500, Box=Box, Base=Base
    )
    path = f"<source {next(_files)}>"
    linecache.cache[path] = len(source), None, source.splitlines(True), path
    exec(compile(source, path, "exec"), scope)
    return scope, events


def outcomes(source, transform):
    scope, events = load(source)
    function, read_outer = scope["build"](6)
    function, found = transform(function), []
    for a in range(4):
        box, row = scope["Box"](), [1, 2, 3]
        try:
            result = function(a, box, row=row)
        except (ArithmeticError, NameError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            result = isinstance(error, NameError), frames[-1].lineno
        found.append((result, box.n, row, scope["shared"], read_outer(), list(events)))
    return found


def cut_at_random(function, draw):
    source, splitter = source_of(function.__code__), Splitter(Ledger(Options()))
    nodes = [each for each in walk_scope(source.node) if isinstance(each, ast.expr | ast.stmt)]
    for i, node in enumerate(draw.sample(nodes, draw.randint(1, 8))):
        splitter.cuts[i] = Cut((Place(source, node),), "", draw.choice(list(Way)))
    assert splitter.can_split(function)
    return splitter.split(function)


@settings(max_examples=250, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.integers(0, 1 << 32))
def test_a_function_does_the_same_wherever_it_is_cut(seed):
    source = draw_source(draw := random.Random(seed))
    try:
        expected = outcomes(source, lambda function: function)
    except SyntaxError:  # Such as `:=` in the iterable of a comprehension.
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Piece, "may_fuse", False)
        assert outcomes(source, lambda function: cut_at_random(function, draw)) == expected, source


def test_a_file_that_has_been_edited_since_is_not_read():
    scope, _ = load("def f(x):\n  return x + 1\n")
    code = scope["f"].__code__
    assert source_of(code) is not None
    linecache.cache[code.co_filename][2][1] = "  return x + 2\n"
    assert source_of(code) is None


def test_a_file_that_has_been_edited_and_run_again_is_read_again(tmp_path):
    for text in ("x + 1", "x + 10"):
        (tmp_path / "script.py").write_text(f"f = lambda x: {text}")
        function = runpy.run_path(str(tmp_path / "script.py"))["f"]
        assert ast.unparse(source_of(function.__code__).node.body) == text


@pytest.mark.parametrize(
    "body", ["yield x", "return locals()", "return eval('x')", "return vars()"]
)
def test_a_function_that_sees_its_own_frame_is_not_rewritten(body):
    assert source_of(load(f"def f(x):\n  {body}\n")[0]["f"].__code__) is None


def test_lambdas_on_one_line_are_told_apart():
    scope, _ = load("fs = [lambda x: x + 1, lambda x: lambda: x * 2, lambda x: -x]\n")
    functions = [*scope["fs"], scope["fs"][1](3)]
    texts = [ast.unparse(source_of(each.__code__).node.body) for each in functions]
    assert texts == ["x + 1", "lambda: x * 2", "-x", "x * 2"]
