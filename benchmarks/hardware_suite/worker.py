"""The script that hardware.py starts once for each device and section, to run its checks.

Each check that begins or ends adds a line of JSON to a file, so a crash loses none of the others.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from hardware_suite import checks, rates
from torchrl_ext import resolve_device

SECTIONS = {
    "devices": checks.devices,
    "basics": checks.basics,
    "inductor": checks.inductor,
    "algorithms": checks.algorithms,
    "inductor_algorithms": checks.inductor_algorithms,
    "training": checks.training,
    "tests": checks.tests,
    "compile_collect": rates.compile_collect,
    "compile_ppo": rates.compile_ppo,
    "compile_large": rates.compile_large,
    "rates": rates.rates,
    "update_rates": rates.update_rates,
    "large_rates": rates.large_rates,
}


def end_with(parent):
    """A parent that is killed cannot end this process, which would go on holding the device."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def outcome_of(check):
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = {"status": "passed", "result": check()}
        except checks.Skipped as reason:
            outcome = {"status": "skipped", "reason": str(reason)}
        except Exception:
            outcome = {"status": "failed", "reason": traceback.format_exc()}
    messages = [str(warning.message) for warning in caught]
    ours = [message for message in messages if message.startswith("torchrl_ext")]
    return {**outcome, "warnings": ours, "seconds": round(time.perf_counter() - start, 1)}


def main(section, device, quick, simulated, progress, parent):
    """Run the checks of a section that `progress` does not name yet."""
    threading.Thread(target=end_with, args=[parent], daemon=True).start()
    if simulated:
        from support import npu

        npu.install()
    logging.disable(logging.WARNING)
    begun = {json.loads(line)["check"] for line in Path(progress).read_text().splitlines()}
    with open(progress, "a") as file:
        for name, check in SECTIONS[section](resolve_device(device), quick).items():
            if name in begun:
                continue
            print(json.dumps({"check": name, "status": "running"}), file=file, flush=True)
            outcome = outcome_of(check)
            print(json.dumps({"check": name, **outcome}), file=file, flush=True)
            if outcome["status"] == "failed":
                sys.exit(1)  # The device may be unusable now, so a new process does the rest.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
