"""How benchmarks/hardware.py runs its checks and reports on them. CI also runs it whole."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import hardware
import pytest
from hardware_suite import jobs
from support.launch import start, wait_for

from torchrl_ext.devices import selftest, traps

# In place of worker.py. Each section has three checks, and the second does `TROUBLE`.
CHECKS = """
import json, os, sys, time
task = json.loads(sys.argv[1])
def tell(name, status, **more):
    with open(task["progress"], "a") as file:
        print(json.dumps({"check": name, "status": status, **more}), file=file)
if task["section"] == "devices":
    tell("devices", "passed", result=FOUND)
    sys.exit()
begun = {json.loads(line)["check"] for line in open(task["progress"])}
for name in ("first", "second", "last"):
    if name not in begun:
        if name == "second":
            print("last words", flush=True)
        tell(name, "running", pid=os.getpid())
        if name == "second":
            TROUBLE
        caches = [os.environ[name] for name in ("TORCHRL_EXT_CACHE", "TORCHINDUCTOR_CACHE_DIR")]
        tell(name, "passed", result=caches)
"""
CPU = {"cpu": {"name": "x86_64", "inductor": False}}


def gpus(*names):
    return {f"cuda:{i}": {"name": name, "inductor": True} for i, name in enumerate(names)} | CPU


def write_checks(folder, trouble="pass", devices=CPU, unusable=()):
    found = {"devices": devices, "unusable": dict(unusable)}
    script = folder / "checks.py"
    script.write_text(CHECKS.replace("TROUBLE", trouble).replace("FOUND", repr(found)))
    return script


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments, **machine):
        monkeypatch.setattr(jobs, "WORKER", write_checks(tmp_path, **machine))
        status = hardware.main(["--out", str(tmp_path / "report.json"), *arguments])
        return status, json.loads((tmp_path / "report.json").read_text())

    monkeypatch.setattr(jobs, "POLL_SECONDS", 0.01)
    monkeypatch.delenv("CUDA_STAND_IN", raising=False)
    return run


def statuses(report):
    return [check["status"] for check in report["checks"]]


def test_a_crash_in_one_check_loses_no_other(run):
    status, report = run("--only", "basics", trouble="os._exit(7)")
    assert status == 1 and statuses(report) == ["passed", "failed", "passed"]
    assert report["checks"][1]["reason"] == "last words\n\nexit status 7"


def test_what_the_time_limit_cuts_off_is_unfinished(tmp_path, monkeypatch):
    def advance_the_clock():
        if "second" in queue[0].checks:
            clock.monotonic = lambda: 2

    clock = SimpleNamespace(monotonic=lambda: 0, sleep=jobs.time.sleep)
    monkeypatch.setattr(jobs, "time", clock)
    monkeypatch.setattr(jobs, "WORKER", write_checks(tmp_path, "time.sleep(600)"))
    queue = [jobs.Job(name, "cpu", {}, tmp_path, hardware.environment()) for name in "ab"]
    jobs.run_jobs(queue, 1, 1, advance_the_clock)
    assert {name: check["status"] for job in queue for name, check in job.checks.items()} == {
        "first": "passed",
        "second": "unfinished",
        "the remaining checks of a": "unfinished",
        "the checks of b": "unfinished",
    }


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_report_of_a_run_that_is_stopped_has_all_that_was_done(tmp_path, number):
    def report():
        return json.loads(path.read_text()) if path.exists() else {"checks": []}

    path, checks = tmp_path / "hardware-report.json", write_checks(tmp_path, "time.sleep(600)")
    code = f"""
import hardware, signal
from hardware_suite import jobs
signal.signal(signal.SIGINT, signal.default_int_handler)
jobs.WORKER = {str(checks)!r}
raise SystemExit(hardware.main(["--only", "basics", "rates"]))
"""
    process = start(tmp_path, "-c", code)
    wait_for(lambda: statuses(report()) == ["passed", "running"], process)
    child = report()["checks"][1]["pid"]
    process.send_signal(number)
    process.communicate()
    if number == signal.SIGKILL:
        os.kill(child, signal.SIGKILL)
    assert process.returncode != 0 and not report()["complete"] and report()["passed"] == 1
    assert statuses(report())[1] == ("running" if number == signal.SIGKILL else "unfinished")


def test_rates_come_early_each_model_is_tested_in_full_and_all_share_the_caches(run):
    status, report = run(devices=gpus("big", "big", "small"))
    assert status == 0 and report["complete"] and report["notice"] is None
    order = list(dict.fromkeys((c["section"], c["device"]) for c in report["checks"]))
    assert [section for section, device in order if device == "cuda:0"] == ["basics"]
    for name in ("cuda:1", "cuda:2"):
        assert [section for section, device in order if device == name] == hardware.SECTIONS
    assert order.index(("rates", "cuda:2")) < order.index(("algorithms", "cuda:1"))
    assert len({tuple(check["result"]) for check in report["checks"]}) == 1


@pytest.mark.parametrize(("name", "variable"), [("CUDA stand-in", False), ("H100", True)])
def test_a_stand_in_is_never_presented_as_hardware(run, monkeypatch, capsys, name, variable):
    if variable:
        monkeypatch.setenv("CUDA_STAND_IN", "1")
    _, report = run("--only", "rates", devices=gpus(name))
    assert "NOT REAL HARDWARE" in report["notice"] and "rates mean nothing" in report["notice"]
    assert [check["stand_in"] for check in report["checks"]] == [True] * 3
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == report["notice"] and lines[1].startswith("cuda:0 (stand-in): ")


def test_an_accelerator_that_torch_cannot_use_fails_the_run_unless_the_cpu_is_asked_for(run):
    unusable = {"npu": "npu-smi is installed, but torch can use no npu device."}
    status, report = run("--only", "basics", unusable=unusable)
    assert status == 1 and report["checks"][0]["reason"] == unusable["npu"]
    assert run("--only", "basics", "--device", "cpu", unusable=unusable)[0] == 0
    assert run("--only", "basics", "--device", "npu", unusable=unusable)[0] == 1


@pytest.mark.parametrize(
    ("kind", "sign"),
    [
        ("npu", "npu-smi"),
        ("npu", "/dev/davinci*"),
        ("npu", "torch-npu"),
        ("cuda", "/dev/nvidia[0-9]*"),
        ("cuda", "rocm-smi"),
        ("xpu", "xpu-smi"),
        ("mps", "Darwin"),
    ],
)
def test_signs_of_an_accelerator_are_found(monkeypatch, kind, sign):
    monkeypatch.setattr(selftest.BACKENDS[kind], "device_count", lambda: 0)
    monkeypatch.setattr(traps.shutil, "which", lambda name: name == sign)
    monkeypatch.setattr(traps, "installed", lambda name: name == sign)
    monkeypatch.setattr(traps, "glob", lambda pattern: [sign] if pattern == sign else [])
    monkeypatch.setattr(traps.platform, "system", lambda: sign)
    monkeypatch.setattr(traps.platform, "version", lambda: "RELEASE_ARM64_T6000")
    assert list(selftest.unusable_accelerators()) == [kind]
    monkeypatch.setattr(selftest.BACKENDS[kind], "device_count", lambda: 1)
    assert not selftest.unusable_accelerators()


def test_the_report_never_replaces_what_is_not_a_file(tmp_path):
    os.mkfifo(pipe := Path(tmp_path, "pipe"))
    with pytest.raises(SystemExit):
        hardware.main(["--out", str(pipe)])
    assert pipe.is_fifo()
