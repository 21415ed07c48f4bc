"""Python's numbers that change at every call: counters, `item()` and what is logged."""

import collections
import csv
import io
import logging
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.twins import Learner, assert_same, batches, compare
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from torchrl.record import CSVLogger
from tqdm import tqdm

from torchrl_ext import fuse

OPERATORS = [
    *(
        getattr(operator, name)
        for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ge", "eq"]
    ),
    *(max, lambda a, b: a ** min(b, 3), lambda a, b: abs(-a) + round(b / 7, 2)),
]
NUMBERS = st.one_of(st.integers(-9, 9), st.floats(-50, 50).map(lambda x: round(x, 3)))
USES = {
    "arithmetic": lambda x, n: [x * n, n - x, n / x, x.abs() ** n, 2**n * x, x > n, x.long() * n],
    "keywords": lambda x, n: [x.add(x, alpha=n), x.addcmul(x, x, value=n), x.lerp(-x, n)],
    "bounds": lambda x, n: [x.clamp(-n, n), x.clamp(-0.5, max=n), torch.where(x > 0, n, x)],
    "factories": lambda x, n: [torch.tensor(n), torch.full((2,), n), x.new_full((1,), n)],
    "fills": lambda x, n: [x.clone().fill_(n), x.masked_fill(x > 0, n), x.sum() * n, x.half() * n],
}


def outcome(function, *args):
    try:
        return function(*args)
    except ArithmeticError as error:
        return repr(type(error))


@pytest.mark.filterwarnings("ignore:torchrl_ext")
@pytest.mark.parametrize("function", OPERATORS)
def test_arithmetic_is_pythons(function, uncompiled):
    fused = fuse(lambda a, b: function(a, b))

    @settings(max_examples=40)
    @given(NUMBERS, NUMBERS)
    def check(a, b):
        assert_same(outcome(fused, a, b), outcome(function, a, b))

    check()


def test_an_int_may_outgrow_a_tensor(uncompiled, recwarn):
    state = {"n": 1}

    @fuse
    def grow():
        state["n"] = state["n"] * 1000 + 1

    for _ in range(10):
        grow()
    assert state["n"] == int("1" + "001" * 10)


@pytest.mark.parametrize("name", USES)
def test_torch_takes_a_changing_number_without_a_new_trace(name, looks):
    def script(wrap):
        use = wrap(USES[name])
        results = [use(x, 0.1 * i) for i, x in enumerate(batches(5), 1)]
        looks.clear()
        results += [use(x, 0.13 * i) for i, x in enumerate(batches(9), 1)]
        assert looks == []
        return results

    compare(script)


def test_counters_sums_and_lists_are_kept_up(looks):
    def script(wrap):
        learner, calls, seen = Learner(), 0, []
        stats = {"total": 0, "last": None, "all": [], "recent": collections.deque(maxlen=2)}

        @wrap
        def update(x):
            nonlocal calls
            loss = learner.update(x).item()
            calls += 1
            stats["total"] += loss
            stats["last"] = loss
            stats["recent"].append(loss)
            if calls % 3 == 0:
                stats["all"].append({"call": calls, "loss": loss, "x": x[0]})
            return loss / calls

        for i, x in enumerate(batches(40)):
            if i == 30:
                looks.clear()
            seen.append((update(x), calls, stats["total"], stats["last"], list(stats["recent"])))
            if i % 10 == 9:
                seen.append(stats["all"])
                stats["total"], stats["all"] = 0, []
        assert looks == []
        return seen

    compare(script)


def test_what_is_printed_and_logged_is_the_same(capsys, caplog, tmp_path, uncompiled):
    caplog.set_level(logging.INFO)

    def script(wrap):
        learner, log = Learner(), logging.getLogger("mine")
        table = CSVLogger("run", folder := tmp_path / wrap.__name__)

        @wrap
        def update(x, i):
            loss = learner.update(x)
            print(f"step {i:03d}: {loss.item():.3f} {loss:.1e}", i, sep="|")
            print("loss {:.3f} at {}".format(loss.item(), i), "step " + str(i), f"{i=}")  # noqa: UP032
            log.info("loss %.3f", loss.item())
            logging.info(f"step {i}")
            table.log_scalar("loss", loss.item(), step=i)

        caplog.clear()
        for i, x in enumerate(batches(12)):
            update(x, i)
        assert type(log) is logging.Logger and type(print) is type(len)
        (path,) = folder.rglob("loss.csv")
        rows = [list(map(float, row)) for row in csv.reader(path.read_text().splitlines())]
        return capsys.readouterr().out, [m for m in caplog.messages if "torchrl" not in m], rows

    compare(script)


def test_an_update_under_a_mask_has_one_trace_for_all_masks(looks):
    def script(wrap):
        @wrap
        def update(x):
            counts = x.long()
            counts[x > 0] -= 3
            x[x[:, 0] < 0] *= 2.5
            return counts

        data = batches(20, 40)
        results = list(map(update, data[:2]))
        looks.clear()
        results += map(update, data[2:])
        assert looks == []
        return results, data

    compare(script)


def test_tensorboard_and_a_progress_bar_get_each_value(tmp_path, uncompiled):
    def script(wrap):
        board = SummaryWriter(folder := str(tmp_path / wrap.__name__))
        bar = tqdm(file=io.StringIO())

        @wrap
        def log(x, i):
            board.add_scalar("sum", x.sum(), i)
            bar.set_postfix(mean=round(x.mean().item(), 2))
            bar.update()

        for i, x in enumerate(batches(6)):
            log(x, i)
        board.close()
        events = EventAccumulator(folder).Reload().Scalars("sum")
        return [(event.step, event.value) for event in events], bar.n, bar.postfix

    compare(script)


@pytest.mark.parametrize("size", [7, 100, 256, 1000])
def test_equal_advantages_are_normalised_to_zero(size):
    normalise = fuse(lambda values: (values - values.mean()) / (values.std() + 1e-8))
    for _ in range(4):
        normalise(torch.randn(size))
    for value in (5.3, 0.99, -61.7):
        assert not normalise(torch.full((size,), value)).any()
    assert normalise.plan.compiled
