"""Steady-state frames per second, measured in interleaved rounds in one process.

The table "peers" puts ours beside other libraries, on one core. The table "threads" puts ours on
several threads beside ours on one, and "busy" does that while another program spins on a core.
"""

import argparse
import gc
import logging
import os
import re
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from measuring import chart, results
from measuring.cores import busy_core, confine, on_threads
from measuring.rounds import (
    FEWEST_ROUNDS,
    ROUNDS,
    WARM_UP_SECONDS,
    WARM_UPS,
    interleave,
    set_up_all,
)

ROW_SECONDS = 20  # After so long, a row makes do with fewer rounds.


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("table", nargs="?", choices=("peers", "threads", "busy"), default="peers")
    add("--device", default="cpu")
    add("--rows", default="", help="a pattern that the rows' titles must contain")
    add("--peers", default="", help="a pattern that the peers' names must contain")
    add("--rounds", type=int, help=f"by default {ROUNDS}, or down to {FEWEST_ROUNDS} on slow rows")
    add("--out", type=Path, help="merge the results into this .json, and draw a chart beside it")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("quartiles need at least 2 --rounds")
    return options


def beside_peers(row, pattern):
    return {
        name: set_up
        for name, set_up in row.contenders.items()
        if name == "ours" or re.search(pattern, name)
    }


def beside_one_thread(row, default_threads):
    """Ours on each number of threads, and a matrix multiplication on one and on the default."""
    from measuring import matmul

    ours = row.contenders["ours"]
    contenders = {"ours": partial(on_threads, 1, ours)}
    for count in sorted({2, default_threads} - {1}):
        name = f"ours, {count} threads"
        if count == default_threads:
            name += " (default)"
        contenders[name] = partial(on_threads, count, ours)
    contenders["matmul"] = partial(on_threads, 1, matmul.square)
    contenders["matmul, threads"] = partial(on_threads, default_threads, matmul.square)
    return contenders


def time_row(contenders, peak, device, rounds):
    """Each contender's rate in every round, and under "peak" the FLOP/s of `peak`, if given."""
    runs, left_out = set_up_all(contenders, WARM_UPS, WARM_UP_SECONDS)
    for message in left_out:
        print(f"  {message}")
    if peak:
        runs["peak"] = peak
    if rounds:
        return interleave(runs, device.synchronize, rounds)
    return interleave(runs, device.synchronize, ROUNDS, ROW_SECONDS)


def summarize(rates, flops_per_frame):
    peaks = rates.pop("peak", None)
    serial = rates.pop("matmul", None)
    parallel = rates.pop("matmul, threads", None)
    summary = results.summarize(rates, peaks, flops_per_frame)
    if serial and parallel:  # What the machine allows: virtual cores may be halves of one.
        most_threads = list(summary)[-1]
        summary[most_threads]["product_gain"] = results.ratios(parallel, serial)
    return summary


def main(options):
    if options.table == "peers":
        confine(1)
    elif "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # As `torchrl-ext` does.
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    import torch
    from measuring import matmul
    from measuring.speed_rows import ROWS

    from torchrl_ext import resolve_device

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    device = resolve_device(options.device)
    default_threads = torch.get_num_threads()
    peak = None
    if options.table == "peers" and device.kind == "cpu":
        peak = matmul.fastest()

    for title, make_row in ROWS.items():
        if not re.search(options.rows, title):
            continue
        print(title, flush=True)
        torch.compiler.reset()
        gc.collect()
        row = make_row(str(device))
        began = time.perf_counter()
        if options.table == "peers":
            contenders = beside_peers(row, options.peers)
        else:
            contenders = beside_one_thread(row, default_threads)
        rates = time_row(contenders, peak, device, options.rounds)
        summary = summarize(rates, row.flops_per_frame)
        results.show(summary)
        print(f"  {len(rates['ours'])} rounds, {time.perf_counter() - began:.0f} s", flush=True)
        if options.out:
            results.merge(options.out, str(device), options.table, title, summary, list(ROWS))
    if options.out and options.table == "peers":
        chart.draw(options.out)


if __name__ == "__main__":
    arguments = parse()
    with busy_core() if arguments.table == "busy" else nullcontext():
        main(arguments)
