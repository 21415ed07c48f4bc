"""Times contenders in interleaved rounds, so that a drift in the machine's speed meets all alike.

A contender is a function that sets up some work and returns `run()`. That does the work once, and
returns how much it was, usually in frames. The names of our own contenders start with "ours".
"""

import itertools
import math
import statistics
import time

ROUNDS = 15
FEWEST_ROUNDS = 5
WINDOW_SECONDS = 0.15  # How long a contender runs in each round.
WARM_UPS = 8
WARM_UP_SECONDS = 2


def warm_up(run, calls, seconds):
    """Call `run` at least `calls` times and for `seconds`. Slow work stops early.

    Time is told by the fastest call, as the others may have compiled.
    """
    fastest = math.inf
    for done in itertools.count(1):
        start = time.perf_counter()
        run()
        fastest = min(fastest, time.perf_counter() - start)
        spent = done * fastest
        if (done >= calls and spent >= seconds) or (done > 2 and spent > WARM_UP_SECONDS):
            return


def set_up_all(contenders, warm_ups, seconds=0):
    """The warmed-up runs by name, and a message for each peer that could not be set up."""
    runs, left_out = {}, []
    for name, set_up in contenders.items():
        try:
            run = set_up()
            warm_up(run, warm_ups, seconds)
            runs[name] = run
        except Exception as error:
            if name.startswith("ours"):
                raise
            reason = str(error).strip().partition("\n")[0]
            left_out.append(f"{name} is left out: {type(error).__name__}: {reason}")
    return runs, left_out


def interleave(runs, synchronize, rounds, seconds=math.inf):
    """Each run's rate in every round. After `seconds`, it stops once it has `FEWEST_ROUNDS`."""
    rates = {name: [] for name in runs}
    began = time.perf_counter()
    for done in range(1, rounds + 1):
        for name, run in runs.items():
            work, start = 0, time.perf_counter()
            while time.perf_counter() - start < WINDOW_SECONDS:
                work += run()
                synchronize()
            rates[name].append(work / (time.perf_counter() - start))
        if done >= FEWEST_ROUNDS and time.perf_counter() - began > seconds:
            break
    return rates


def median_rates(contenders, synchronize, rounds=ROUNDS, warm_ups=WARM_UPS):
    """The median rate of each contender."""
    runs, left_out = set_up_all(contenders, warm_ups)
    for message in left_out:
        print(f"  {message}")
    rates = interleave(runs, synchronize, rounds)
    return {name: round(statistics.median(values)) for name, values in rates.items()}


def call_rate(run, clock=time.perf_counter):
    start = clock()
    work = run()
    return work / (clock() - start)


def interleave_calls(runs, warm_ups, rounds, clock=time.perf_counter):
    """Each run's rate in every round after the warm-up, from one call a round."""
    rates = {name: [] for name in runs}
    for _ in range(warm_ups + rounds):
        for name, run in runs.items():
            rates[name].append(call_rate(run, clock))
    return {name: values[warm_ups:] for name, values in rates.items()}
