"""Random functions leave the whole world as they do plainly, after each call."""

import itertools
import re
import time
from collections import Counter

import pytest
from support.functions import check_program, draw_program, source_of

from torchrl_ext.fusion import Options

REPLAYED = "the whole function runs as one graph"


def check(seed):
    return check_program(*draw_program(seed))


def check_split(seed):
    return check_program(*draw_program(seed, awkward=1.5), readable=True)


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_a_random_function(first, uncompiled):
    assert list(map(check, range(first, first + 12))).count(REPLAYED) >= 4


@pytest.mark.parametrize("first", range(0, 24, 12))
def test_a_random_function_that_is_split(first, uncompiled):
    reasons = map(check_split, range(first, first + 12))
    assert sum(each.startswith("Python runs") for each in reasons) >= 3


# The lines of a function, and what happens between its calls.
RARE = {
    "changes an object and replaces it": (
        ["w.stats['mean'] += x.sum().item()", "if n % 3: w.stats = {'mean': 0.0, 'row': x[0] * 2}"],
        "pass",
    ),
    "returns the object that it replaces": (
        ["out.append(w.stats)", "if n % 2: w.stats = {'mean': x.sum().item(), 'row': x[0] * 2}"],
        "pass",
    ),
    "raises the version count of a row": (["x.unsqueeze_(0).squeeze_(0).t_().t_()"], "pass"),
    "keeps a view of what it writes or replaces": (
        ["if n % 3: w.table += 1\nelse: w.table = w.table * 0.5", "w.g = w.table[0]"],
        "w.g = torch.ones(3)",
    ),
    "keeps a view of what it replaces": (
        ["w.g = w.table[0]", "w.table = w.table * 0.5"],
        "w.g = torch.ones(3)",
    ),
    "assigns a number that keeps its value": (["w.stats['mean'] = (x - x).sum().item()"], "pass"),
    "keeps a view of what gets a history": (
        ["w.g = w.table[0]"],
        "w.g = w.g if n == 15 else torch.ones(3); n == 15 and w.table.add_(w.model[2].bias)",
    ),
    "trains a weight that is tied and untied": (
        ["(w.loss(x) + w.target(x).sum()).backward()"],
        "w.model.zero_grad(); w.target.zero_grad()\n"
        "w.target[0].bias = w.model[0].bias if n % 8 < 4 else nn.Parameter(torch.ones(4))",
    ),
    "writes weights that come to be shared": (
        ["w.loss(x).backward(); w.optimizer.step(); w.optimizer.zero_grad()"],
        "n == 6 and w.model.share_memory()",
    ),
}


@pytest.mark.parametrize("call", ["f(x[0], n, info, data)", "f.map(x, n, info, data)"])
@pytest.mark.parametrize("name", RARE)
def test_a_rare_function(name, call, uncompiled):
    lines, between = RARE[name]
    calls = (f"n = {n}; x = torch.randn(3, 4, 3); result = {call}" for n in range(16))
    script = [line for each in calls for line in (each, between)]
    assert "cannot" not in check_program(source_of(lines), script)


def test_a_random_function_as_native_code():
    assert REPLAYED in list(map(check, range(48, 52)))


def test_search(request):
    """With `--search MINUTES`. Every fourth function is compiled, and most can be split."""
    minutes, first = map(request.config.getoption, ("--search", "--search-seed"))
    if minutes is None:
        pytest.skip("needs --search")
    end, outcomes, failures = time.monotonic() + 60 * minutes, [], []
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
        with pytest.MonkeyPatch.context() as patch:
            if seed % 4:
                patch.setattr("torchrl_ext.jit.calls.OPTIONS", Options(compiles=False))
            try:
                outcomes.append(check_split(seed) if seed % 3 else check(seed))
            except AssertionError as error:
                failures.append(seed)
                print(f"\nSeed {seed}: {error!s:.300}", *error.__notes__, sep="\n", flush=True)
    print(f"\n{len(outcomes)} functions agreed. Their plans:")
    for reason, count in Counter(re.sub(r"\d+", "N", each) for each in outcomes).most_common():
        print(count, reason)
    assert not failures
