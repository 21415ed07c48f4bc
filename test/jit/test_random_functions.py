"""Random functions leave the whole world as they do plainly, after each call."""

import itertools
import re
import time
from collections import Counter

import pytest
from support.functions import Run, draw_program
from support.twins import Plain, assert_same

from torchrl_ext import fuse

REPLAYED = "the whole function runs as one graph"
OUR_FAULTS = ("tracing failed", "cannot see", "cannot be", "a replay of the step")


def check(seed):
    """Returns the reason in the last call's plan."""
    source, script = draw_program(seed)
    plain, ours = Run(source, Plain), Run(source, fuse)
    for i, line in enumerate(script):
        try:
            assert_same(ours.execute(line), plain.execute(line))
            assert not any(words in ours.function.plan.reason for words in OUR_FAULTS)
        except AssertionError as error:
            lines = "\n".join(each for each in script[: i + 1] if each != "pass")
            error.add_note(f"Seed {seed}: {ours.function.plan}\n{source}\n{lines}")
            raise
    return ours.function.plan.reason


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_a_random_function(first, uncompiled):
    assert list(map(check, range(first, first + 12))).count(REPLAYED) >= 4


@pytest.mark.parametrize("seed", [2150, 2347, 10268])
def test_a_rare_function(seed, uncompiled):
    """These change or return an object that they replace, and raise the version count of a row."""
    assert "cannot" not in check(seed)


def test_a_random_function_as_native_code():
    assert REPLAYED in list(map(check, range(48, 52)))


def test_search(request):
    """With `--search MINUTES`. Every fourth function is compiled."""
    minutes, first = map(request.config.getoption, ("--search", "--search-seed"))
    if minutes is None:
        pytest.skip("needs --search")
    end, outcomes, failures = time.monotonic() + 60 * minutes, [], []
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        with pytest.MonkeyPatch.context() as patch:
            if seed % 4:
                patch.setattr("torchrl_ext.jit.calls.compile_all", lambda builder: None)
            try:
                outcomes.append(check(seed))
            except AssertionError as error:
                failures.append(seed)
                print(f"\n{str(error)[:300]}", *error.__notes__, sep="\n", flush=True)
    print(f"\n{len(outcomes)} functions agreed. Their plans:")
    for reason, count in Counter(re.sub(r"\d+", "N", each) for each in outcomes).most_common():
        print(count, reason)
    assert not failures
