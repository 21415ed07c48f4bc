"""Steady-state frames per second, measured in turns in one run.

The table "peers" puts ours beside other libraries, on one core. The table "threads" puts ours on
several threads beside ours on one, and "busy" does that while another program spins on a core.
"""

import argparse
import gc
import itertools
import logging
import math
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import results

ROUNDS, FEWEST_ROUNDS, WARM_UPS = 15, 5, 8
TURN_SECONDS, WARM_UP_SECONDS, ROW_SECONDS = 0.15, 2, 20


def confine(threads):
    """Hold this process and its children to some cores. JAX obeys nothing else."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def warm_up(run, calls, seconds):
    """At least `calls` and `seconds`. Slow work stops early.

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
    runs = {}
    for name, set_up in contenders.items():
        try:
            warm_up(run := set_up(), warm_ups, seconds)
            runs[name] = run
        except Exception as error:
            if name.startswith("ours"):
                raise
            reason = str(error).strip().partition("\n")[0]
            print(f"  {name} is left out: {type(error).__name__}: {reason}")
    return runs


def take_turns(runs, synchronize, rounds, seconds=math.inf):
    """Each one's rate in every round. After `seconds`, it stops once it has `FEWEST_ROUNDS`."""
    rates, began = {name: [] for name in runs}, time.perf_counter()
    for done in range(1, rounds + 1):
        for name, run in runs.items():
            work, start = 0, time.perf_counter()
            while time.perf_counter() - start < TURN_SECONDS:
                work += run()
                synchronize()
            rates[name].append(work / (time.perf_counter() - start))
        if done >= FEWEST_ROUNDS and time.perf_counter() - began > seconds:
            break
    return rates


def measure(contenders, synchronize, rounds=ROUNDS, warm_ups=WARM_UPS):
    """The median rate of each contender."""
    rates = take_turns(set_up_all(contenders, warm_ups), synchronize, rounds)
    return {name: round(statistics.median(values)) for name, values in rates.items()}


def on_threads(count, set_up):
    """A contender that has this many threads whenever its turn comes."""
    import torch

    def run():
        if torch.get_num_threads() != count:  # Setting it empties oneDNN's cache.
            torch.set_num_threads(count)
        return work()

    torch.set_num_threads(count)
    work = set_up()
    return run


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("table", nargs="?", choices=("peers", "threads", "busy"), default="peers")
    add("--device", default="cpu")
    add("--rows", default="", help="a pattern that the rows' titles must contain")
    add("--peers", default="", help="a pattern for the names of those that run beside ours")
    add("--rounds", type=int, help=f"by default {ROUNDS}, or down to {FEWEST_ROUNDS} on slow rows")
    add("--out", type=Path, help="merge the results into this .json, and draw a chart beside it")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("quartiles need at least 2 --rounds")
    return options


@contextmanager
def busy_core():
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        spinner.kill()
        spinner.wait()


def main(options):
    if options.table == "peers":
        confine(1)
    elif "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # As `torchrl-ext` does.
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    import products
    import torch
    from rows import ROWS

    from torchrl_ext import resolve_device

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    device, default_threads = resolve_device(options.device), torch.get_num_threads()
    peak = products.fastest() if (options.table, device.kind) == ("peers", "cpu") else None
    limits = (options.rounds, math.inf) if options.rounds else (ROUNDS, ROW_SECONDS)

    def contenders(row):
        if options.table == "peers":
            return {n: c for n, c in row.items() if n == "ours" or re.search(options.peers, n)}
        names = {1: "ours"}
        for count in sorted({2, default_threads} - {1}):
            names[count] = f"ours, {count} threads" + " (default)" * (count == default_threads)
        ours = {name: partial(on_threads, count, row["ours"]) for count, name in names.items()}
        sizes = {"product": 1, "product, threads": default_threads}
        return ours | {name: partial(on_threads, n, products.square) for name, n in sizes.items()}

    for title, make_row in ROWS.items():
        if not re.search(options.rows, title):
            continue
        print(title, flush=True)
        torch.compiler.reset()
        gc.collect()
        row, began = make_row(str(device)), time.perf_counter()
        runs = set_up_all(contenders(row.contenders), WARM_UPS, WARM_UP_SECONDS)
        rates = take_turns(runs | ({"peak": peak} if peak else {}), device.synchronize, *limits)
        del runs
        scale = [rates.pop(name) for name in ("product, threads", "product") if name in rates]
        summary = results.summarize(rates, rates.pop("peak", None), row.flops_per_frame)
        if scale:  # What the machine allows: virtual cores may be halves of one.
            summary[list(summary)[-1]]["product_gain"] = results.ratios(*scale)
        results.show(summary)
        print(f"  {len(rates['ours'])} rounds, {time.perf_counter() - began:.0f} s", flush=True)
        if options.out:
            results.merge(options.out, str(device), options.table, title, summary, list(ROWS))
    if options.out and options.table == "peers":
        results.draw(options.out)


if __name__ == "__main__":
    arguments = parse()
    with busy_core() if arguments.table == "busy" else nullcontext():
        main(arguments)
