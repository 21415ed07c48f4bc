"""Tests and times torchrl_ext on every card of this machine, and writes one JSON report.

It runs from a checkout with any Python that has the package's dependencies, and uses no network.
Without a card it tests the CPU. The exit status is 1 if any check failed.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from results import PACKAGES, installed

HERE = Path(__file__).absolute().parent
CORRECTNESS = ("algorithms", "inductor", "training", "tests")
SECTIONS = (*CORRECTNESS, "benchmarks")
CORRECTNESS_SHARE = 0.55  # Of the time limit. The benchmarks get the rest, and have it alone.


def run_section(section, device, options, deadline, script=HERE / "hardware_checks.py"):
    """The outcome of each check. After one that fails or crashes, a new process goes on."""
    checks = {}
    with tempfile.TemporaryDirectory() as folder:
        (progress := Path(folder, "progress")).touch()
        flags = {"quick": options.quick, "simulated": options.simulated_npu}
        task = {"section": section, "device": device, "progress": str(progress), **flags}
        while True:
            status, output = run_process([script, json.dumps(task)], folder, deadline)
            lines = [json.loads(line) for line in progress.read_text().splitlines()]
            new = {line["check"]: line for line in lines if line["check"] not in checks}
            ending = "out of time" if status is None else f"exit status {status}"
            failure = {"status": "failed", "reason": f"{output[-4000:]}\n{ending}"}
            for name, line in new.items():
                checks[name] = {**line, **failure} if line["status"] == "began" else line
            if status == 0:
                break
            if status is None or not new:
                checks["rest"] = {"check": "the remaining checks", **failure}
                break
    results = [{"device": device, "section": section, **check} for check in checks.values()]
    for result in results if section in SECTIONS else ():
        print(summarise(result), flush=True)
    return results


def run_process(arguments, folder, deadline):
    """The exit status, or None if it ran out of time, and the output."""
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    variables = {"OMP_NUM_THREADS": "1", "TORCHRL_EXT_CACHE": folder, **os.environ}
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env={**variables, "PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # So that all that it starts can be ended with it.
    )
    try:
        output = process.communicate(timeout=max(0, deadline - time.monotonic()))[0]
        return process.returncode, output
    except subprocess.TimeoutExpired as late:
        return None, (late.output or b"").decode(errors="replace")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def summarise(result):
    detail = result.get("reason") or result.get("result") or ""
    detail = detail.strip().splitlines()[-1] if detail and isinstance(detail, str) else detail
    return f"{result['device']}: {result['check']}: {result['status']}  {detail}".rstrip()


def examine(options, results, report):
    start, limit = time.monotonic(), 60 * options.minutes
    found = run_section("devices", "cpu", options, start + limit)
    if found[0]["status"] != "passed":
        print(f"torchrl_ext cannot start: {found[0]['reason']}")
        results += found
        return
    report["devices"] = present = found[0]["result"]
    devices = options.device or [name for name in present if name != "cpu"] or ["cpu"]
    print(f"Testing {', '.join(devices)}", flush=True)
    cores = os.cpu_count() or 1
    phases = ((CORRECTNESS, CORRECTNESS_SHARE, cores), (["benchmarks"], 1, max(1, cores // 4)))
    for sections, share, workers in phases:
        jobs = [(s, device) for s in sections if s in options.only for device in devices]
        deadline = start + share * limit
        with ThreadPoolExecutor(workers) as pool:
            for future in [pool.submit(run_section, *job, options, deadline) for job in jobs]:
                results += future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", help="only these, as in cuda:0 cpu")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--out", type=Path, default=Path("hardware-report.json"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit for all of it")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose rates mean nothing")
    parser.add_argument("--simulated-npu", action="store_true", help="the tests' own card")
    options = parser.parse_args()
    packages = (*PACKAGES, "tensordict", "triton", "torch-npu")
    report = {
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "versions": {"python": platform.python_version(), **{p: installed(p) for p in packages}},
        "quick": options.quick,
        "simulated": options.simulated_npu,
    }
    try:
        file = options.out.open("w")
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}")
    results, start = [], time.monotonic()
    with file:
        try:
            examine(options, results, report)
        finally:
            statuses = [result["status"] for result in results]
            report |= {name: statuses.count(name) for name in ("passed", "failed", "skipped")}
            report |= {"seconds": round(time.monotonic() - start), "checks": results}
            print(json.dumps(report, indent=2), file=file)
    totals = ", ".join(f"{report[name]} {name}" for name in ("passed", "failed", "skipped"))
    print(f"{totals}, in {report['seconds']} s. The report is {options.out}")
    return int(report["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
