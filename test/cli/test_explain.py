"""`torchrl-ext explain`: real scripts in a few processes, and the report on given stacks."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torchrl.collectors  # noqa: F401
from support.launch import ROOT, wait_for

from torchrl_ext import SyncDataCollector, make_env, plan_log
from torchrl_ext.cli import main
from torchrl_ext.explain import process, profiler, report
from torchrl_ext.explain.process import Run
from torchrl_ext.explain.samples import MARKS
from torchrl_ext.explain.source import Frame
from torchrl_ext.fusion import report_plan
from torchrl_ext.plan_log import Entry

EXPLAIN = ("-m", "torchrl_ext", "explain")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def write(text, name="script.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def rows_of(text):
    return {title: int(share) for share, title in re.findall(r"(\d+)% +[\d.]+ s  (.*)", text)}


def best_edit(text):
    return text.partition("The edit that would gain most\n")[2].splitlines()[0].strip()


SEES = """
import json, multiprocessing, os, pickle, sys
class Point: ...
def name_of(point): return type(point).__name__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        named = pool.apply(name_of, (pickle.loads(pickle.dumps(Point())),))
    variables = {k: v for k, v in os.environ.items() if k != "TORCHRL_EXT_PLAN_LOG"}
    ours = [name for name in sys.modules if name.startswith("torchrl_ext")]
    custom = getattr(sys.modules.get("sitecustomize"), "__file__", None)
    print(json.dumps([sys.argv, sys.path, __file__, input(), named, variables, ours, custom]))
    sys.exit(7)
"""


@pytest.mark.slow
def test_a_script_sees_what_it_sees_under_python():
    words = [write(SEES, "a folder/my; script.py"), "--", "--help", "--seconds", "x y", "explain"]
    words += ["--local-rank=3", "", "-h"]
    plain = python(*words, input="typed\n")
    explained = python(*EXPLAIN, "--seconds", "300", *words, input="typed\n")
    assert plain.returncode == explained.returncode == 7
    assert json.loads(explained.stdout.splitlines()[0]) == json.loads(plain.stdout)
    assert explained.stderr == plain.stderr and "ended with status 7" in explained.stdout


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("def fail():\n    1 / 0\nfail()", 1),
        ("def (", 1),
        ("raise SystemExit('no')", 1),
        ("import os; os._exit(3)", 3),
        ("import os; os.kill(os.getpid(), 9)", 137),
    ],
)
def test_a_failure_gives_its_own_traceback_and_status(code, status, capfd):
    assert main(["explain", write(code)]) == status
    output = capfd.readouterr()
    assert output.err == python("script.py").stderr
    assert f"ended with status {status}" in output.out


WAITS = """
import pathlib, time
def wait():
    time.sleep(0.5)
    pathlib.Path("ready").touch()
    time.sleep(300)
try:
    wait()
finally:
    time.sleep(1)  # A second Ctrl-C would fall in here.
    print("cleaned up")
"""


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_reaches_the_script_once(send):
    explain = subprocess.Popen(
        [sys.executable, *EXPLAIN, "--seconds", "300", write(WAITS)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    wait_for(Path("ready").exists, explain)
    send(explain.pid, signal.SIGINT)
    output, errors = explain.communicate(timeout=400)
    assert explain.returncode == 130 and errors.count("KeyboardInterrupt") == 1
    assert "cleaned up" in output and "wait (script.py:3)" in output


@pytest.mark.slow
def test_the_time_limit_is_no_failure(capfd):
    assert main(["explain", "--seconds", "3", write(WAITS)]) == 0
    output = capfd.readouterr()
    assert output.err == "" and "cleaned up" in output.out and "time limit" in output.out


def test_a_script_that_ignores_the_time_limit_is_ended(monkeypatch, capfd):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(300)"
    assert main(["explain", "--seconds", "1", write(code)]) == 0
    assert "time limit" in capfd.readouterr().out


def test_the_script_runs_even_if_the_profiler_is_refused(monkeypatch, capfd):
    Path(write("#!/bin/sh\necho Permission Denied; exit 1", "bin/py-spy")).chmod(0o755)
    monkeypatch.setattr(profiler.sysconfig, "get_path", lambda _: os.path.abspath("bin"))
    assert main(["explain", write("import time; time.sleep(1); print('ran')")]) == 0
    output = capfd.readouterr().out
    assert "ran" in output and "Permission Denied" in output and "SYS_PTRACE" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["scrip.py"], "Did you mean 'script.py'"),
        (["python", "script.py"], "Leave out 'python'"),
        (["."], "is a folder"),
        (["--seconds", "0", "script.py"], "above 0"),
        (["--seconds", "nan", "script.py"], "above 0"),
    ],
)
def test_bad_input(words, message, capsys):
    write("")
    assert main(["explain", *words]) == 2
    assert message in capsys.readouterr().err


FUSES = """
import gc, hashlib, os, time, weakref, torch
from torchrl_ext import SyncDataCollector, fuse, make_env

@fuse
def inner(x):
    return x.square().mean()

class Logger:
    @fuse
    def stamp(self, x):
        time.sleep(0.1)
        return x + 1

def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    @fuse
    def update(x):
        optimizer.zero_grad()
        inner(model(x)).backward()
        optimizer.step()
    env = make_env("gym:CartPole-v1", 4, seed=0)
    collector = SyncDataCollector(env, frames_per_batch=64, total_frames=640, fuse="exact")
    logger = Logger()
    for batch in collector:
        update(batch["observation"])
        logger.stamp(
            batch["observation"]
        )
    weights = hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()
    print(weights, update.plan, collector.plan, logger.stamp.plan)
    return weakref.ref(collector), weakref.ref(update)

references = main()
gc.collect()
print([reference() for reference in references], flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_plans_and_results_are_as_without_it_and_outlive_their_objects():
    plain, explained = python(write(FUSES)), python(*EXPLAIN, "script.py")
    text = explained.stdout
    assert explained.returncode == 0 and "[None, None]" in plain.stdout, plain.stderr
    assert text.startswith(plain.stdout)
    warned = [re.findall(r".*Warning.*", each.stderr) for each in (plain, explained)]
    assert warned[0] == warned[1]
    assert "fused main.update (script.py:19): fused" in text
    assert re.search(r"collector \(run at script.py:27\): split.*\n +- .*calls a simulator", text)
    assert re.search(r"fused Logger.stamp \(script.py:10\): .*\n +- script.py:12 ", text)
    rows = rows_of(text)
    assert {"imports", "set-up (tracing and compiling)"} < rows.keys()
    assert "fused Logger.stamp (script.py:10)" in rows and sum(rows.values()) == 100


def test_each_mark_names_a_function_that_exists():
    def names_in(code):
        yield code.co_qualname
        for constant in code.co_consts:
            if hasattr(constant, "co_qualname"):
                yield from names_in(constant)

    for _, module, pattern in MARKS:
        package, *parts = module.split(".")
        path = Path(sys.modules[package].__file__).parent.joinpath(*parts)
        files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
        codes = (compile(file.read_bytes(), file, "exec") for file in files)
        assert any(re.fullmatch(pattern, n) for code in codes for n in names_in(code)), pattern


# The report, on stacks that are written down here.

PLAIN = """\
from torchrl.collectors import Collector
class World:
    def step(self): ...
    def reset(self): ...
def optimise(loss):
    loss.backward()
def update(batch):
    loss = model(batch)
    optimise(loss)
def main():
    for batch in collector:
        update(batch)
        world.step()
        model(batch).backward()
main()
@torch.no_grad()
def act(observation):
    return model(observation)
"""
SITE = "/venv/site-packages/"
FORWARD = Frame("Module._call_impl", f"{SITE}torch/nn/modules/module.py", 1)
BACKWARD = Frame("backward", f"{SITE}torch/autograd/__init__.py", 1)
TORCHRL = Frame("Collector.rollout", f"{SITE}torchrl/collectors/_single.py", 1)
OURS = Frame("SyncDataCollector.rollout", f"{SITE}torchrl_ext/collectors/collector.py", 1)
FUSED = Frame("FusedFunction.__call__", f"{SITE}torchrl_ext/jit/function.py", 1)
AUDIT = Frame("audit", f"{SITE}torchrl_ext/jit/audit.py", 1)
IMPORT = Frame("_find_and_load", "<frozen importlib._bootstrap>", 1)


def at(name, line):
    return Frame(name, os.path.abspath("script.py"), line)


def report_of(stacks, entries=()):
    write(PLAIN)
    counts = Counter({(at("<module>", 15), *stack): count for stack, count in stacks.items()})
    return report(Run(0, False, counts, list(entries)))


def entry(kind, site, path, reasons, obstacles=(), **more):
    where = at("update", 7).site if kind == "function" else ""
    return Entry(
        kind, "1", "update", where, site.site, path, reasons, False, list(obstacles), **more
    )


def learning(count):
    called = at("main", 12)
    return {
        (called, at("update", 8), FORWARD): count,
        (called, at("update", 9), at("optimise", 6), BACKWARD): count,
    }


def test_each_sample_counts_once():
    stacks = {
        (IMPORT,): 10,
        (at("main", 11), TORCHRL): 15,
        (at("main", 11), TORCHRL, at("World.step", 3)): 20,
        (at("main", 13), FUSED, AUDIT, at("World.step", 3)): 5,
    }
    assert rows_of(report_of(stacks | learning(25))) == {
        "update (script.py:7), 50% of it in line 8": 50,
        "simulator": 20,
        "TorchRL's collector (run at script.py:11)": 15,
        "imports": 10,
        "set-up (tracing and compiling)": 5,
    }


def test_shares_add_up_to_100():
    rows = rows_of(report_of({(IMPORT,): 1, (at("main", 12),): 1, (at("World.step", 3),): 1}))
    assert sorted(rows.values()) == [33, 33, 34]


def test_a_module_that_trains_as_it_is_imported_is_no_import():
    assert "imports" not in rows_of(report_of({(IMPORT, at("<module>", 15), at("main", 12)): 1}))


def test_the_best_edit_goes_by_the_time():
    collecting = {(at("main", 11), TORCHRL): 40}
    assert best_edit(report_of(collecting | learning(5))).startswith("At script.py:1, change the")
    assert best_edit(report_of(collecting | learning(50))).startswith(
        "Put `@fuse` on update at script.py:7 "
    )


def test_an_update_inside_the_loop_has_to_be_moved_out():
    stacks = {(at("main", 14), FORWARD): 9, (at("main", 14), BACKWARD): 9}
    assert best_edit(report_of(stacks)).startswith("Move the update around script.py:14")


def test_a_network_is_to_be_fused_by_itself_only_without_gradients():
    call = at("main", 13)
    text = report_of({(call, at("act", 18), FORWARD): 9, (call, at("update", 8), FORWARD): 90})
    assert best_edit(text).startswith("Put `@fuse` on act at script.py:17 ")


def test_a_simulator_that_is_already_a_fast_one_needs_no_edit():
    physics = Frame("Physics.bind_step.<locals>.step", f"{SITE}torchrl_ext/envs/physics.py", 1)
    text = report_of({(at("main", 13), physics): 9})
    assert rows_of(text) == {"simulator": 100} and best_edit(text).startswith("None")
    assert "World.step at script.py:3" in best_edit(report_of({(at("World.step", 3),): 9}))


def test_all_obstacles_are_listed_and_the_slowest_is_the_edit():
    obstacles = "script.py:8 reads a clock.", "script.py:9 calls NumPy."
    call = at("main", 12)
    stacks = {(call, FUSED, at("update", 8)): 1, (call, FUSED, at("update", 9)): 9}
    entries = [entry("function", call, "fused", ["it is still being traced"])]
    text = report_of(stacks, [*entries, entry("function", call, "split", [], obstacles)])
    assert all(f"- {obstacle}" in text for obstacle in obstacles) and "traced" not in text
    assert rows_of(text) == {"fused update (script.py:7)": 100}
    assert best_edit(text).endswith(obstacles[1])


def test_our_collector_on_the_stock_path_is_not_told_to_change_its_import():
    call, parts = at("main", 11), ["World calls a simulator", "script.py:8 calls time.time()"]
    text = report_of(
        {(call, OURS, TORCHRL): 9}, [entry("collector", call, "stock", parts, simulator=parts[0])]
    )
    assert all(f"- {part}\n" in text for part in parts) and "import " not in text
    assert parts[1] in best_edit(text)


@pytest.mark.parametrize(
    ("fuse", "edit"),
    [(False, "`fuse=True`. It is off, as fuse=False."), (True, "None was found")],
)
def test_a_collectors_plan_tells_what_can_be_changed(fuse, edit, monkeypatch):
    monkeypatch.setattr("torchrl_ext.fusion.reporting.PLAN_LOG", "plans")
    collector = SyncDataCollector(make_env("gym:CartPole-v1", 2), frames_per_batch=8, fuse=fuse)
    report_plan("collector", collector, SyncDataCollector, collector.plan)
    (logged,), call = plan_log.read(Path("plans")), at("main", 11)
    assert "; ".join(logged.reasons) == collector.plan.reason
    assert edit in best_edit(report_of({(call, OURS): 9}, [logged._replace(site=call.site)]))
