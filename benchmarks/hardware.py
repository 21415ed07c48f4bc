"""Tests and times torchrl_ext on the accelerators of this machine, and writes one JSON report.

It runs from a checkout with any Python that has the package's dependencies, and uses no network.
The most telling checks come first, and the report is saved after each, so it can be stopped at any
time. Without an accelerator it tests the CPU. The exit status is 1 if a check failed or was left
unfinished, or if the machine seems to have an accelerator that torch cannot use.
"""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path

from hardware_suite.jobs import Job, advice_on, run_jobs
from hardware_suite.report import Report
from measuring.results import PACKAGES, installed

ROOT = Path(__file__).absolute().parents[1]
# In order of value. The sections of a stage run side by side, but rates have the machine alone.
STAGES = (
    ("basics", "inductor", "compile_ppo", "compile_collect"),
    ("rates",),
    ("training", "algorithms", "tests", "inductor_algorithms", "compile_large"),
    ("update_rates", "large_rates"),
)
SECTIONS = [section for sections in STAGES for section in sections]
NEED_INDUCTOR = {
    "inductor",
    "inductor_algorithms",
    "compile_ppo",
    "compile_collect",
    "compile_large",
}
TIMED = {"rates", "update_rates", "large_rates"}
LARGE = {"compile_large", "update_rates", "large_rates"}
# The share of the time left that a stage may take, so that one hang does not cost all later ones.
STAGE_SHARE = 0.75


def environment(simulated_npu=False):
    """The variables of the checks' processes. They share their caches, as do later runs."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("TORCHRL_EXT_CACHE") or Path(home, "torchrl_ext")).absolute()
    # The tests keep Inductor's and Triton's caches under these names.
    caches = {name: str(cache / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    variables = {"OMP_NUM_THREADS": "1", **caches, **os.environ, "TORCHRL_EXT_CACHE": str(cache)}
    variables.pop("TORCHRL_EXT_INDUCTOR", None)  # Each check says for itself whether it uses it.
    paths = [str(ROOT / "benchmarks")]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    paths.append(str(ROOT))  # So the package need not be installed.
    if simulated_npu:
        paths.append(str(ROOT / "test"))
    return {**variables, "PYTHONPATH": os.pathsep.join(paths)}


def is_stand_in(device, description, simulated_npu):
    if device.startswith("cuda") and "CUDA_STAND_IN" in os.environ:
        return True
    return "stand-in" in description["name"] or (device.startswith("npu") and simulated_npu)


def choose_devices(present, named):
    """Those to test in full, and those that get only the basics.

    In full means the last accelerator of each model, because index 0 hides mistakes.
    """
    if named:
        last_of_kind = {name.partition(":")[0]: name for name in present}
        return list(dict.fromkeys(last_of_kind.get(name, name) for name in named)), []
    accelerators = [name for name in present if name != "cpu"]
    last_of_model = {present[name]["name"]: name for name in accelerators}
    full = list(last_of_model.values())
    return full or ["cpu"], [name for name in accelerators if name not in full]


def plan_stages(present, full, others, options):
    """For each stage that has any, its pairs of a section and a device."""

    def applies(section, device):
        if section in NEED_INDUCTOR and not present[device]["inductor"]:
            return False
        return section not in LARGE or not (options.quick or device == "cpu")

    stages = []
    for sections in STAGES:
        pairs = [
            (section, device) for section in sections for device in full if applies(section, device)
        ]
        if "training" in sections:  # The other devices wait until the first rates are in.
            pairs += [("basics", device) for device in others]
        pairs = [(section, device) for section, device in pairs if section in options.only]
        if pairs:
            stages.append(pairs)
    return stages


def examine(options, report, folder):
    deadline = time.monotonic() + 60 * options.minutes
    flags = {"quick": options.quick, "simulated": options.simulated_npu}
    variables = environment(options.simulated_npu)

    def fail(device, check, reason):
        place = {"device": device, "section": "devices"}
        report.findings.append({**place, "check": check, "status": "failed", "reason": reason})

    search = Job("devices", "cpu", flags, folder, variables)
    run_jobs([search], 1, deadline, report.update)
    found = next(iter(search.checks.values()))
    error = None if found["status"] == "passed" else found["reason"]
    report.facts["traps"] = advice_on(error, variables)
    for advice in report.facts["traps"]:
        print(advice)
    if error is not None:
        print(error)
        fail("cpu", "torchrl_ext starts", error)
        return
    report.facts["devices"] = present = found["result"]["devices"]
    full, others = choose_devices(present, options.device)
    if not options.device:
        for kind, reason in found["result"]["unusable"].items():
            fail(kind, "torch can use it", reason)
    for device in [name for name in full if name not in present]:
        full.remove(device)
        fail(device, "torch can use it", f"It is not among {', '.join(present)}.")
    tested = [*full, *others]
    report.stand_ins = [d for d in tested if is_stand_in(d, present[d], options.simulated_npu)]
    print(f"Testing {', '.join(tested) or 'nothing'}. {report.notice() or ''}".strip(), flush=True)

    stages = [
        [Job(section, device, flags, folder, variables) for section, device in pairs]
        for pairs in plan_stages(present, full, others, options)
    ]
    report.jobs = [job for jobs in stages for job in jobs]
    for jobs in stages:
        now = time.monotonic()
        share = 1 if jobs is stages[-1] else STAGE_SHARE
        workers = 1 if jobs[0].section in TIMED else options.workers
        run_jobs(jobs, workers, now + share * (deadline - now), report.update)


def usable_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", nargs="+", help="test only these devices, each in full, as in cuda:0 cpu")
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="run only these sections")
    add("--out", type=Path, default=Path("hardware-report.json"))
    add("--minutes", type=float, default=9.5, help="the time limit for all of it")
    add("--workers", type=int, default=usable_cores(), help="how many sections run side by side")
    add("--quick", action="store_true", help="tiny sizes, whose rates mean nothing")
    add("--simulated-npu", action="store_true", help="add the tests' simulated accelerator")
    options = parser.parse_args(arguments)
    options.out = options.out.resolve()
    if options.workers < 1 or not options.minutes > 0:
        parser.error("--workers and --minutes must be above 0")
    if options.out.exists() and not options.out.is_file():
        parser.error(f"cannot write {options.out}: it is not a regular file")
    if not os.access(options.out.parent, os.W_OK):
        parser.error(f"cannot write {options.out}: its folder is missing or read-only")
    return options


def main(arguments=None):
    options = parse(arguments)
    packages = (*PACKAGES, "tensordict", "triton", "torch-npu", "triton-ascend")
    facts = {
        "system": f"{platform.system()} {platform.machine()}, {usable_cores()} cores",
        "versions": {"python": platform.python_version(), **{p: installed(p) for p in packages}},
        "quick": options.quick,
    }
    report = Report(options.out, facts)
    report.update()
    complete = False
    try:
        with tempfile.TemporaryDirectory() as folder:
            examine(options, report, folder)
        complete = not report.totals()["unfinished"]
    except KeyboardInterrupt:
        print("Interrupted.")
    report.update(complete)
    report.print_summary()
    return int(not complete or report.totals()["failed"] > 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
