"""Envs, policies and habits put together at random give stock's data on every path.

`pytest test/collectors/test_random_programs.py --search 30` goes on with new seeds for 30 minutes.
"""

import itertools
import time
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import pieces
from support.compare import check_against_stock
from torchrl.envs import Compose, TransformedEnv

from torchrl_ext.collectors.planner import Planner
from torchrl_ext.envs.unwrapping import innermost


def one(table):
    return st.sampled_from(sorted(table))


def several(table, most):
    return st.lists(one(table), max_size=most, unique=True)


PROGRAMS = st.fixed_dictionaries(
    {
        "num_envs": st.sampled_from([2, 5, 19]),
        "moves": several(pieces.FUSED_MOVES, 4),
        "python": st.one_of(st.just([]), st.just([]), several(pieces.PYTHON_MOVES, 1)),
        "restart": one(pieces.RESTARTS),
        "observe": one(pieces.OBSERVATIONS),
        "transforms": several(pieces.TRANSFORMS, 2),
        "policy": one(pieces.POLICIES),
        "habits": st.dictionaries(one(pieces.HABITS), st.sampled_from([1, 2, 3]), max_size=3),
        "steps": st.sampled_from([11, 3, 20]),
        "skipped_paths": st.sampled_from([0, 0, 0, 1, 2]),
    }
)


def check(program, fuse):
    def build():
        moves, observe = program["moves"] + program["python"], program["observe"]
        env = pieces.make_env(
            program["num_envs"], moves, program["restart"], pieces.OBSERVATIONS[observe]
        )
        if transforms := [pieces.TRANSFORMS[name]() for name in program["transforms"]]:
            env = TransformedEnv(env, Compose(*transforms))
        return env, pieces.POLICIES[program["policy"]]()

    def between(collector, index):
        for name, period in program["habits"].items():
            if (index + 1) % period == 0:
                pieces.HABITS[name](collector, innermost(collector.env), index)

    cuts, tolerance = Planner._cuts, 0 if fuse == "exact" else 1e-4
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(Planner, "_cuts", lambda *a: cuts(*a)[program["skipped_paths"] :])
        warnings.filterwarnings("ignore", "torchrl_ext: collecting on")
        warnings.filterwarnings("error", ".*(cannot see|disagrees)")  # The guards have to suffice.
        ours, stock = check_against_stock(
            build, None, 5, program["steps"], between, fuse, tolerance
        )
    mine, theirs = (innermost(collector.env) for collector in (ours, stock))
    for name in ("state", "memory", "total", "ring", "visits", "clock", "goal", "row", "count"):
        actual, expected = getattr(mine, name), getattr(theirs, name)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return ours.plan


@pytest.mark.slow
@settings(max_examples=10)
@given(PROGRAMS)
def test_every_path_gives_stocks_data(program):
    check(program, "exact")


@pytest.mark.slow
def test_compiled_programs_give_stocks_data():
    plans = []

    @settings(max_examples=6)
    @given(PROGRAMS)
    def search(program):
        plans.append(check(program, True))

    search()
    assert sum(plan.compiled for plan in plans) >= 3


def test_search(request):
    if not (minutes := request.config.getoption("--search")):
        pytest.skip("needs --search MINUTES")
    end, paths = time.monotonic() + 60 * minutes, Counter()

    @settings(max_examples=40, derandomize=False)
    @given(PROGRAMS, st.sampled_from(["exact", "auto", True]))
    def search(program, fuse):
        paths[fuse, check(program, fuse).path] += 1

    seeds = itertools.count(request.config.getoption("--search-seed"))
    while time.monotonic() < end:
        seed(next(seeds))(search)()
    print(f"{paths.total()} programs: {dict(paths)}")
