"""Fills templates in, one statement at a time, and keeps those with which the env still runs."""

import ast
import itertools
import random
import re
import textwrap
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from support.env_programs import arrays, objects
from support.env_programs.grammar import EXPRESSIONS, LITERALS, RANGES, STATEMENTS
from support.env_programs.subjects import ACTIONS, DRAWS

INFO_KEYS = ("n", "x", "flag")
HOLE = re.compile(r"\$([a-z_]+)")
BLOCK = re.compile(r"^( *)\$(block|body)$", re.MULTILINE)
ASSIGNED = re.compile(r"^ *(n|x|flag|reward|self\.count|self\.level) [-+*]?= ", re.MULTILINE)
MOST_LINES = 50  # Of the statements of `step` and `reset` together.

# `bits` shows the low bits of floats, so that float32 in place of float64 is a large difference.
# `note` keeps a trace of values that a later statement may overwrite.
FRAME = """
import enum
import math
import random
from collections import deque

import gymnasium
import numpy as np
from gymnasium import spaces

{module}

def whole(values):
    return np.array(values).astype(np.int64).reshape(-1) % 1009

def bits(values):
    wide = np.array(values, dtype=np.float64)
    return np.concatenate([wide, wide * 2.0**36 % 1009])

class Env(gymnasium.Env):
    def __init__(self):
        self.observation_space = {space}
{init}

    def note(self, *values):
        for value in values:
            self.checksum = (self.checksum * 3 + float(value) * 2.0**36 % 1009) % 1009

    def observe(self):
        exact = np.concatenate([{shown}])
        return {observation}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
{reset}
        return self.observe(), {{}}

    def step(self, action):
        self.t += 1
{step}
        info = {{"n": n, "x": x, "flag": flag}}
        return self.observe(), reward, {terminated}, self.t >= {limit}, info
"""
STATE = """
self.t, self.count, self.level, self.small = 0, $signed, $fraction, $int_type(100)
self.checksum, self.ints = 0.0, np.array([1, 120, 7, 64], dtype=$int_type)
self.floats, self.smooth = np.array([0.5, -1.0, 0.1, 2.0], dtype=$float_type), np.zeros(3)
"""
SHOWN = """
[self.t, self.count % 1009, self.checksum], whole([self.small]), whole(self.ints),
bits([self.level]), bits(self.floats)
"""
# Spaces for so many exact numbers, each with the expression of its observation.
OBSERVATIONS = [
    (
        "spaces.Box(-np.inf, np.inf, ({size} + 3,), np.float32)",
        "np.concatenate([exact, self.smooth]).astype(np.float32)",
    ),
    (
        "spaces.Box(-np.inf, np.inf, ({size} + 3,), np.float64)",
        "np.concatenate([exact, self.smooth])",
    ),
    (
        "spaces.Dict(exact=spaces.Box(-np.inf, np.inf, ({size},), np.float64), "
        "smooth=spaces.Box(-np.inf, np.inf, (3,), np.float64), digit=spaces.Discrete(10))",
        '{"exact": exact, "smooth": self.smooth.copy(), "digit": self.count % 10}',
    ),
]


class Program(NamedTuple):
    """The source of a module with the class `Env`, and whether that may draw random numbers."""

    source: str
    draws: bool


class Filler:
    """Makes expressions and statements from the common templates and those of some subjects."""

    def __init__(self, rng, subjects, may_return):
        self.rng, self.may_return = rng, may_return
        self.numbers = itertools.count()
        self.counters = []  # Of the loops around the statement that is being written.
        self.own = {}
        for subject in subjects:
            for kind, templates in subject.rules.items():
                self.own.setdefault(kind, []).extend(templates)

    def template(self, kind, common, fits):
        own = [each for each in self.own.get(kind, []) if fits(each)]
        if own and self.rng.random() < 0.4:
            return self.rng.choice(own)
        return self.rng.choice([each for each in common if fits(each)])

    def expression(self, kind, depth):
        if kind in LITERALS:
            text = self.rng.choice(LITERALS[kind])
            return f"({text})" if re.match(r"-\d", text) else text
        if kind in RANGES:
            return f"({self.fill(self.rng.choice(RANGES[kind]), depth)})"
        if kind == "int" and self.counters and self.rng.random() < 0.2:
            return self.rng.choice(self.counters)
        ends = kind != "smooth" and (depth <= 0 or self.rng.random() < 0.2)
        template = self.template(kind, EXPRESSIONS[kind], lambda each: is_leaf(each) or not ends)
        return f"({self.fill(template, depth - 1)})"

    def fill(self, template, depth=0):
        return HOLE.sub(lambda hole: self.expression(hole[1], depth), template)

    def statement(self, nesting, template=None):
        if template is None:
            template = self.statement_template(nesting)
        suffix = next(self.numbers)
        template = re.sub(r"@([a-z])\b", rf"\g<1>{suffix}", template)
        lines = []
        for line in template.splitlines():
            if block := BLOCK.match(line):
                counter = f"i{suffix}" if block[2] == "body" else None
                lines.append(textwrap.indent(self.block(nesting - 1, counter), block[1]))
            else:
                lines.append(self.fill(line, self.rng.choice([1, 1, 2, 2, 3])))
        return "\n".join(lines)

    def statement_template(self, nesting):
        if self.may_return and self.rng.random() < 0.04:
            return self.rng.choice(STATEMENTS["exit"])
        if self.counters and self.rng.random() < 0.25:
            return f"if $bool:\n    {self.rng.choice(['break', 'continue'])}"
        common = STATEMENTS["statement"]
        if nesting > 0 and self.rng.random() < 0.25:
            return self.rng.choice([each for each in common if BLOCK.search(each)])
        return self.template("statement", common, lambda each: nesting or not BLOCK.search(each))

    def block(self, nesting, counter):
        outer = self.counters
        if counter:
            self.counters = [*outer, counter]
        statements = [self.statement(nesting) for _ in range(self.rng.randint(1, 2))]
        self.counters = outer
        return "\n".join(statements)


def is_leaf(template):
    return all(kind in LITERALS for kind in HOLE.findall(template))


class Draft:
    """A program to whose `reset` and `step` statements can be added."""

    def __init__(self, rng, draws):
        action = rng.choice(ACTIONS)
        self.subjects = rng.sample(arrays.SUBJECTS + objects.SUBJECTS, rng.randint(1, 3))
        if draws:
            self.subjects.append(DRAWS)
        self.fillers = {
            "reset": Filler(rng, self.subjects, may_return=False),
            "step": Filler(rng, [*self.subjects, action], may_return=True),
        }
        fill = self.fillers["step"].fill

        def part(name, subjects):
            texts = [textwrap.dedent(getattr(each, name)).strip() for each in subjects]
            return [fill(text) for text in texts if text]

        self.space, observation = rng.choice(OBSERVATIONS)
        self.fields = {
            "module": "\n".join(part("module", self.subjects)),
            "init": indented(part("init", [action, *self.subjects])),
            "shown": ", ".join([SHOWN, *part("shown", self.subjects)]),
            "observation": observation,
            "terminated": fill("(n + self.count) % 17 == $digit"),
            "limit": rng.randint(8, 25),
        }
        first_n, first_x = action.rules["int"][0], action.rules["float"][0]
        self.statements = {
            "reset": [
                fill(STATE.strip()),
                *part("reset", self.subjects),
                "n, x, flag, reward = self.count, self.level, False, 0",
            ],
            "step": [
                f"n, x, flag, reward = {first_n}, {first_x}, self.count % 3 == 0, 0.0",
                "self.count = (self.count * 5 + n) % 1009",
            ],
        }
        self.size = 1
        seen = instance(self.source()).reset(seed=0)[0]
        self.size = len(seen["exact"]) if isinstance(seen, dict) else len(seen) - 3

    def source(self):
        methods = {name: indented(each) for name, each in self.statements.items()}
        return FRAME.format(space=self.space.format(size=self.size), **self.fields, **methods)

    def lines(self):
        return sum(text.count("\n") + 1 for each in self.statements.values() for text in each)

    def try_statement(self, method, template=None):
        """Add a statement, unless the env then raises or is too long."""
        nesting = 2 if method == "step" else 1
        text = self.fillers[method].statement(nesting, template)
        if assigned := sorted(set(ASSIGNED.findall(text))):
            text += f"\nself.note({', '.join(assigned)})"
        self.statements[method].append(text)
        if self.lines() > MOST_LINES or raises(self.source(), steps=80):
            self.statements[method].pop()


def indented(statements):
    return textwrap.indent("\n".join(statements), " " * 8)


def generate(seed):
    """The program of a seed. About one in five draws, and one in ten raises now and then."""
    rng = random.Random(seed)
    draws = rng.random() < 0.2
    draft = Draft(rng, draws)
    for _ in range(rng.randint(0, 2)):
        draft.try_statement("reset")
    for subject in draft.subjects:
        draft.try_statement("step", rng.choice(subject.rules["statement"]))
    for template in rng.choices(STATEMENTS["probe"], k=4):
        draft.try_statement("step", template)
    wanted = rng.randint(25, MOST_LINES - 5)
    while draft.lines() < wanted:
        draft.try_statement("step")
    step = draft.statements["step"]
    if rng.random() < 0.1:
        step.append(draft.fillers["step"].statement(0, rng.choice(STATEMENTS["failure"])))
    step[2:] = rng.sample(step[2:], len(step) - 2)
    return Program(ast.unparse(ast.parse(draft.source())) + "\n", draws)


def instance(source):
    names = {"__name__": "program"}
    exec(compile(source, "<program>", "exec"), names)
    return names["Env"]()


@contextmanager
def seeded_globals(seed):
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def raises(source, steps, seed=0):
    """The first error of the env under random actions, or None. It has to observe finite values."""
    with seeded_globals(seed), warnings.catch_warnings(action="ignore"):
        env = instance(source)
        env.action_space.seed(seed)
        try:
            env.reset(seed=seed)
            for _ in range(steps):
                seen, _, terminated, truncated, _ = env.step(env.action_space.sample())
                if not np.isfinite(spaces.flatten(env.observation_space, seen)).all():
                    return FloatingPointError("An observation is not finite.")
                if terminated or truncated:
                    env.reset()
        except Exception as error:
            return error
    return None
