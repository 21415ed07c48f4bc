"""Counts the device launches of a step and of an update, with no GPU.

The count is from the Triton code that Inductor would give an H100. A launch is a generated kernel,
a library call, a random op or a copy.
"""

import argparse
import json
import logging
from functools import partial
from pathlib import Path

import torch
from measuring.launches import WORKLOADS, compile_for_gpu, count, last_schedule


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--envs", type=int, default=1024, help="the number of envs, which sac_update ignores"
    )
    parser.add_argument("--json", action="store_true", help="print only the totals, as one object")
    parser.add_argument("--compile", action="store_true", help="also compile each kernel for sm_90")
    parser.add_argument("--code", type=Path, metavar="DIR", help="save the generated modules there")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    totals = {}
    for name in options.names or WORKLOADS:
        modules = []
        schedule = last_schedule(partial(WORKLOADS[name], options.envs))
        found = count(schedule, modules.append)
        totals[name] = found.total()
        if options.compile:
            assert sum(map(compile_for_gpu, modules)) > 0
        if options.code:
            options.code.mkdir(parents=True, exist_ok=True)
            (options.code / f"{name}.py").write_text("\n".join(modules))
        if not options.json:
            print(f"{name}: {found.total()}", dict(found), flush=True)
    if options.json:
        print(json.dumps(totals))


if __name__ == "__main__":
    main()
