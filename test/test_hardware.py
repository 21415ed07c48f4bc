"""benchmarks/hardware.py goes on past a check that crashes or hangs. CI also runs it whole."""

import time
from types import SimpleNamespace

import hardware
import pytest

CHECKS = """
import json, os, sys, time
progress = json.loads(sys.argv[1])["progress"]
begun = {json.loads(line)["check"] for line in open(progress)}
for name in ("first", "trouble", "last"):
    if name not in begun:
        print(json.dumps({"check": name, "status": "began"}), file=open(progress, "a"), flush=True)
        if name == "trouble":
            print("last words", flush=True)
            TROUBLE
        print(json.dumps({"check": name, "status": "passed"}), file=open(progress, "a"), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "ending", "last"),
    [("os._exit(7)", "exit status 7", "passed"), ("time.sleep(600)", "out of time", "failed")],
)
def test_trouble_in_one_check_loses_no_other(tmp_path, trouble, ending, last):
    (script := tmp_path / "checks.py").write_text(CHECKS.replace("TROUBLE", trouble))
    options = SimpleNamespace(quick=True, simulated_npu=False)
    results = hardware.run_section("tests", "cpu", options, time.monotonic() + 4, script)
    assert [result["status"] for result in results] == ["passed", "failed", last]
    assert results[1]["reason"] == f"last words\n\n{ending}"
