"""The native look for changes in Python's containers, beside the one in Python."""

import sys
from collections import OrderedDict, defaultdict, deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_ext import fuse
from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.scan import bind_scan, scan_source
from torchrl_ext.fusion.state.glance import scan_in_python
from torchrl_ext.fusion.state.records import Probe, Size
from torchrl_ext.fusion.state.undo_log import UndoLog

# Some are equal but differ, and the two halves are not the same object.
VALUES = [None, 0, "a", (1,), (True,), 0.5, float("0.5"), 0.0, -0.0, [], []]


class Secretive(dict):
    def values(self):
        raise AssertionError("the user's code ran")

    __iter__ = __len__ = values


class Row(list):
    __iter__ = __len__ = Secretive.values


KINDS = {
    **{kind: lambda items, kind=kind: kind(items) for kind in (list, Row, deque)},
    **{kind: lambda items, kind=kind: kind(enumerate(items)) for kind in (dict, Secretive)},
    OrderedDict: lambda items: OrderedDict(enumerate(items)),
    defaultdict: lambda items: defaultdict(list, enumerate(items)),
}


def held(container):
    """Its keys in order, each with the text of a number or the identity of anything else."""
    base = next(k for k in (OrderedDict, dict, list, deque) if isinstance(container, k))
    pairs = base.items(container) if issubclass(base, dict) else enumerate(base.__iter__(container))
    return [(key, repr(value) if type(value) is float else id(value)) for key, value in pairs]


def change(container, how, at, value):
    keys = [key for key, _ in held(container)]
    if how == "add" or not keys:
        container.update({at + 10: value}) if isinstance(container, dict) else container.append(
            value
        )
        return
    key = keys[at % len(keys)]
    if how == "set":
        container[key] = value
    elif how == "remove":
        del container[key]
    elif isinstance(container, OrderedDict):
        container.move_to_end(key)
    elif isinstance(container, dict):
        container[key + 20] = container.pop(key)
    else:
        container.reverse()


@pytest.fixture(scope="module", params=["python", "native"])
def scan(request):
    if request.param == "python":
        return scan_in_python
    return bind_scan(compiler.load([scan_source()])[scan_source()])


def log_of(containers, scan, **options):
    log = UndoLog()
    log.scan = scan
    for container in containers:
        log.add(container, **options)
    log.mark()
    return log


values, places = st.sampled_from(VALUES), st.integers(0, 5)


@given(
    st.lists(st.tuples(st.sampled_from(list(KINDS)), st.lists(values, max_size=3)), min_size=1),
    st.lists(st.tuples(places, st.sampled_from(["add", "set", "remove", "move"]), places, values)),
)
def test_a_log_is_untouched_exactly_while_all_holds_the_same_objects(scan, made, changes):
    containers = [KINDS[kind](items) for kind, items in made]
    log, before = log_of(containers, scan), list(map(held, containers))
    assert all(log.untouched() for _ in range(5))  # Enough for it to go by the versions of dicts.
    for which, *how in changes:
        change(containers[which % len(containers)], *how)
        assert log.untouched() == (list(map(held, containers)) == before)


def test_classes_sizes_and_attributes_count_and_skipped_keys_do_not(scan):
    class Settings:
        gain = 1

    table, measured = {"read": 1, "unread": 2}, [0]
    log = log_of([Settings, table], scan, skip={"unread"})
    log.watch(Size(measured))
    log.watch(Probe(Settings, "__mro__"))
    for edit, noticed in (
        (lambda: table.update(unread=3), False),
        (lambda: table.update(read=3), True),
        (lambda: setattr(Settings, "gain", 2), True),
        (measured.reverse, False),
        (measured.clear, True),
        (lambda: table.update(read=int("3" * 9)), True),
        (lambda: table.update(read=int("3" * 9)), False),
    ):
        log.mark()
        edit()
        assert log.untouched() != noticed


def test_a_scan_keeps_no_object_alive(scan):
    log = log_of([row := [item := object(), 1]], scan)
    references = sys.getrefcount(item)
    assert log.untouched()
    row[1] = 2
    assert not log.untouched()
    assert sys.getrefcount(item) == references


def test_a_compiled_function_scans_natively_and_sees_a_change(request):
    if request.config.getoption("--arm"):
        pytest.skip("emulated kernels have no driver")
    options = {"negate": False}
    function = fuse(lambda x: -x if options["negate"] else x + 1)
    assert [function(torch.ones(())).item() for _ in range(4)] == [2] * 4
    assert function._calls._latest.graph.snapshot.objects.scan is not scan_in_python
    options["negate"] = True
    assert function(torch.ones(())) == -1
