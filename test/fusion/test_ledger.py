"""The rule of the ledger, for any sequence of runs."""

import math

from hypothesis import given
from hypothesis import strategies as st

from torchrl_ext.fusion import Ledger, Options, SetUp, Work, costs
from torchrl_ext.fusion.ledger import ALLOWANCE, COMPILING_ALLOWANCE

FUNCTION, AUTO = Options(set_up=SetUp.IF_AFFORDABLE), Options.decode("auto")
microseconds = st.floats(5, 5000)


@given(microseconds, st.floats(0.01, 20))
def test_with_its_rests_a_long_run_is_hardly_slower_than_plain(plain, ratio):
    ledger, spent, steps, rested = Ledger(FUNCTION), 0.0, 0, 0
    for _ in range(3000):
        ledger.ran(1, ratio * plain, plain)
        spent, steps = spent + ratio * plain, steps + 1
        if ledger.is_losing(8000):
            rested += ledger.rest(plain)
    assert spent + rested * plain <= 1.1 * (steps + rested) * plain
    assert bool(rested) == (ratio > 1.05) or math.isclose(ratio, 1.05)


@given(st.lists(st.tuples(st.floats(0, 2e6), st.integers(0, 500), microseconds)))
def test_set_up_stays_within_the_allowance_and_the_savings(events):
    ledger, net = Ledger(FUNCTION), 0.0
    for cost, steps, plain in events:
        if cost <= ledger.budget(plain):
            ledger.spend(cost)
            net += cost
        ledger.ran(steps, steps * plain / 2, steps * plain)
        net -= steps * plain / 2
        assert net <= ALLOWANCE + 1


@given(st.lists(st.integers(1, 300)))
def test_compiling_stays_within_both_allowances(sizes):
    ledger, spent = Ledger(FUNCTION), 0.0
    for i, size in enumerate(sizes):
        work = Work(calls=size, ops=size, kinds={(i, kind) for kind in range(size)})
        if ledger.compiles(work):
            ledger.compiled(work.kinds, is_first=False)
            spent += costs.compiling(work.kinds)
    assert spent <= ALLOWANCE + COMPILING_ALLOWANCE <= 3_000_000


def test_only_the_first_small_set_ups_beside_a_program_may_overdraw():
    def overdraws(cost=1000, is_fork=False):
        ledger.consider(cost, is_fork)
        return ledger.budget(100) > ALLOWANCE

    ledger = Ledger(FUNCTION)
    assert not overdraws()
    ledger.built(0)
    assert overdraws() and not overdraws(is_fork=True) and not overdraws(cost=1e6)
    for _ in range(10):
        ledger.begin_set_up(None)
    assert not overdraws()


def test_one_slow_run_now_and_then_is_no_reason_to_leave():
    ledger = Ledger(FUNCTION)
    for i in range(5000):
        ledger.ran(1, 50_000 if i % 1000 == 0 else 20, 100)
        assert not ledger.is_losing(8000)


def test_auto_goes_by_work_and_not_by_steps():
    light, heavy = (Work(calls=900, ops=n, kinds={*range(30)}) for n in (40, 4000))
    assert [Ledger(AUTO, 1000).compiles(each) for each in (light, heavy)] == [False, True]
    assert [Ledger(AUTO, steps).repays_tracing(light) for steps in (300, 30_000)] == [False, True]
