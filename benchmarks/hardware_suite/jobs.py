"""Runs the sections of hardware.py, each in processes of its own, and collects their results."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

WORKER = Path(__file__).absolute().with_name("worker.py")
ADVICE = WORKER.with_name("advice.py")
POLL_SECONDS = 0.2


class Job:
    """One section on one device. After a check that fails or crashes, a new process goes on.

    Args:
        section: Its name in worker.py.
        device: The name of the device.
        flags: The other arguments of that script.
        folder: For its files.
        environment: The variables of its processes.

    Attributes:
        checks: By name, the outcome of each check that has begun.
        done: Whether it has ended.
    """

    def __init__(self, section, device, flags, folder, environment):
        self.section, self.device = section, device
        self.checks, self.done = {}, False
        self._progress = Path(folder, f"{section} {device}.jsonl")
        self._output = self._progress.with_suffix(".log")
        self._task = {"section": section, "device": device, "progress": str(self._progress)}
        self._task |= {"parent": os.getpid(), **flags}
        self._environment = environment
        self._process = None
        self._checks_before = 0

    @property
    def started(self):
        return self._process is not None

    def start(self):
        self._checks_before = len(self.checks)
        self._progress.touch()
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, WORKER, json.dumps(self._task)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that all that it starts can be ended with it.
            )

    def poll(self):
        status = self._process.poll()
        self._read()
        if status is None:
            return
        self._kill()
        if status == 0:
            self.done = True
        elif len(self.checks) > self._checks_before:
            self._close_running("failed", f"exit status {status}")
            self.start()
        else:
            self._end("failed", f"exit status {status}")

    def stop(self, why):
        """End it now, with what it has not done marked as unfinished."""
        if self.started:
            self._kill()
            self._read()
        self._end("unfinished", why)

    def _kill(self):
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for zombies.
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # One that hangs in a driver cannot be killed.
            self._process.wait(5)

    def _read(self):
        *whole_lines, _ = self._progress.read_text().split("\n")
        for line in map(json.loads, whole_lines):
            if self.checks.get(line["check"], {}).get("status") in (None, "running"):
                self.checks[line["check"]] = line

    def _close_running(self, status, why):
        for check in self.checks.values():
            if check["status"] == "running":
                check |= {"status": status, "reason": self._after_output(why)}

    def _end(self, status, why):
        self._close_running(status, why)
        which = "the remaining checks" if self.checks else "the checks"
        name = f"{which} of {self.section}"
        self.checks[name] = {"check": name, "status": status, "reason": self._after_output(why)}
        self.done = True

    def _after_output(self, why):
        output = self._output.read_text(errors="replace") if self.started else ""
        return f"{output[-4000:]}\n{why}".lstrip()


def advice_on(error, environment):
    """What to do about the known traps on this machine, given the text of an error or None."""
    command = [sys.executable, ADVICE]
    output = subprocess.check_output(command, input=json.dumps(error), env=environment, text=True)
    return json.loads(output)


def run_jobs(jobs, workers, deadline, on_progress):
    """Run jobs in their order, `workers` at a time, until all have ended or the time is up."""
    why = "interrupted"
    try:
        while not all(job.done for job in jobs) and time.monotonic() < deadline:
            for job in [job for job in jobs if not job.done][:workers]:
                if job.started:
                    job.poll()
                else:
                    job.start()
            on_progress()
            time.sleep(POLL_SECONDS)
        why = "out of time"
    finally:
        for job in jobs:
            if not job.done:
                job.stop(why)
        on_progress()
