"""The report of hardware.py, which is whole and valid JSON at every moment."""

import json
import os
import time

STATUSES = ("passed", "failed", "skipped", "unfinished")
NOT_HARDWARE = (
    "NOT REAL HARDWARE: {} ran on a stand-in that computes on the CPU. That shows nothing of a "
    "real accelerator's arithmetic, races or speed, and its rates mean nothing."
)


class Report:
    """Saves and prints the results of jobs as they come.

    Args:
        path: The file.
        facts: What it says besides the checks. They may be added to.

    Attributes:
        jobs: All that are planned.
        findings: The outcomes of checks that belong to no job.
        stand_ins: The devices that are not hardware.
    """

    def __init__(self, path, facts):
        self.path, self.facts = path, facts
        self.jobs, self.findings, self.stand_ins = [], [], []
        self._start = time.monotonic()
        self._saved = None
        self._printed = set()

    def checks(self):
        found = list(self.findings)
        for job in self.jobs:
            place = {"device": job.device, "section": job.section}
            if job.device in self.stand_ins:
                place["stand_in"] = True
            found += [{**place, **check} for check in job.checks.values()]
        return found

    def totals(self):
        statuses = [check["status"] for check in self.checks()]
        return {status: statuses.count(status) for status in STATUSES}

    def notice(self):
        return NOT_HARDWARE.format(", ".join(self.stand_ins)) if self.stand_ins else None

    def update(self, complete=False):
        """Save the report if it has changed, and print each check that has ended since."""
        content = {
            "notice": self.notice(),
            "complete": complete,
            **self.facts,
            **self.totals(),
            "to_come": [f"{job.device}: {job.section}" for job in self.jobs if not job.done],
            "checks": self.checks(),
        }
        text = json.dumps(content)
        if text == self._saved:
            return
        self._saved = text
        self._save({**content, "seconds": round(time.monotonic() - self._start)})
        for check in content["checks"]:
            key = (check["device"], check["section"], check["check"])
            if check["status"] != "running" and key not in self._printed:
                self._printed.add(key)
                print(summarise(check), flush=True)

    def _save(self, content):
        draft = self.path.with_name(f".{self.path.name}.part")
        with draft.open("w") as file:
            print(json.dumps(content, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(self.path)

    def print_summary(self):
        totals = ", ".join(f"{count} {status}" for status, count in self.totals().items())
        print(f"{totals}, in {time.monotonic() - self._start:.0f} s. The report is {self.path}")
        if self.stand_ins:
            print(self.notice())


def summarise(check):
    detail = check.get("reason") or check.get("result") or ""
    if isinstance(detail, str):
        detail = detail.strip().rpartition("\n")[2]
    device = f"{check['device']} (stand-in)" if check.get("stand_in") else check["device"]
    return f"{device}: {check['check']}: {check['status']}  {detail}".rstrip()
