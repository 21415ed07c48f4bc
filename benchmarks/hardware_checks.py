"""The checks of hardware.py. It starts this file once for each device and section.

Each check that begins or ends adds a line of JSON to a file, so a crash loses none of the others.
"""

import json
import logging
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from statistics import median

import rows
import speed
import tasks
import torch
import updates
import workloads
from hardware_usage import Usage

from torchrl_ext import SyncDataCollector, fuse, resolve_device, train
from torchrl_ext.devices import CPU, interop
from torchrl_ext.devices.resolve import available_devices
from torchrl_ext.devices.selftest import unusable_accelerators
from torchrl_ext.training.preflight import selftest
from torchrl_ext.training.preflight.selftest import (
    BRIEF_CASES,
    CASES,
    checks_of,
    inductor_checks_of,
)

ROOT = Path(__file__).parents[1]
# The numbers of envs to collect from and to train on.
QUICK, USUAL, LARGE = (4, 4), (4096, 1024), (262_144, 32_768)
WIDTH = 256  # Of the networks in the updates that are timed.


class Skipped(Exception):
    """A check cannot run here; the message says why."""


def fastest_backend(device, inductor=True):
    if device == CPU:
        return "cpp"
    return "inductor" if inductor and device.has_inductor() else "eager"


def prove(check, device, inductor):
    """Run a check, and add to its result which back ends it ran on."""
    with Usage().watching() as usage:
        result = check() or {}
    expected = fastest_backend(device, inductor)
    # What is too short to repay compiling, such as an evaluation, runs on torch's own kernels.
    if problem := usage.problem(expected, device.can_capture, besides=["eager"]):
        raise RuntimeError(problem)
    return {**result, "ran": usage.describe()}


def proved(checks, device, inductor):
    fused = (selftest.check_step, selftest.check_update)
    return {
        name: partial(prove, check, device, inductor) if check.func in fused else check
        for name, check in checks.items()
    }


def devices(*_):
    def describe():
        found = {
            str(each): {
                "name": each.model_name(),
                "bytes": each.total_memory(),
                "inductor": each.has_inductor(),
            }
            for each in available_devices()
        }
        return {"devices": found, "unusable": unusable_accelerators()}

    return {"devices": describe}


def basics(device, quick):
    return proved(checks_of(device, CASES[:1]), device, inductor=False)


def inductor(device, quick):
    return proved(inductor_checks_of(device, CASES[:1]), device, inductor=True)


def algorithms(device, quick):
    checks = proved(checks_of(device, CASES), device, inductor=False)
    return without(checks, basics(device, quick))


def inductor_algorithms(device, quick):
    checks = proved(inductor_checks_of(device, BRIEF_CASES), device, inductor=True)
    return without(checks, inductor(device, quick))


def without(checks, earlier):
    return {name: check for name, check in checks.items() if name not in earlier}


def run_training(device, folder, **settings):
    fixed = {"env.name": "torch:CartPole", "device": str(device), "fuse": True, "run_dir": folder}
    with redirect_stdout(StringIO()):
        return train("ppo/cartpole", {**fixed, **settings})


def final_weights(folder):
    checkpoint = torch.load(max(Path(folder, "checkpoints").iterdir()), "cpu")
    return torch.cat([each.flatten() for each in checkpoint["algorithm"]["agent"].values()])


def training(device, quick):
    def learn():
        if quick:
            raise Skipped("--quick")
        with tempfile.TemporaryDirectory() as folder:
            summary = run_training(device, folder)
        assert summary["collector_path"] == "fused", summary["collector_reason"]
        assert summary["eval_return"] >= 400, f"the return is only {summary['eval_return']}"
        return {name: summary[name] for name in ("eval_return", "collector_reason")}

    def resume():
        small = {"rollout_steps": 8, "eval": {"episodes": 1, "max_steps": 2}}
        small["algo"] = {"lr_schedule": "constant", "epochs": 1, "minibatches": 2}
        with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as parts:
            run_training(device, whole, total_frames=128, **small)
            for frames in (64, 128):
                run_training(device, parts, total_frames=frames, **small)
            difference = float((final_weights(parts) - final_weights(whole)).abs().max())
            assert difference < 1e-4, f"its weights are {difference} from an unbroken run's"
            moved = run_training(CPU, parts, total_frames=192, fuse=False, **small)
        assert moved["frames"] == 192
        return {"largest_difference": difference}

    checks = {"CartPole is learnt": learn, "resume, there and on the CPU": resume}
    return {name: partial(prove, check, device, inductor=True) for name, check in checks.items()}


def tests(device, quick):
    def run():
        if device == CPU:
            raise Skipped("they are for accelerators")
        if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
            raise Skipped(f"they need {' and '.join(missing)}")
        import pytest

        chosen = ["-k", "self_test_passes"] if quick else []
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not simulated", *chosen]
        with redirect_stdout(output := StringIO()):
            status = pytest.main([*options, f"--card={device}", str(ROOT / "test/accelerators")])
        assert status == 0, output.getvalue()[-20_000:]
        return output.getvalue().splitlines()[-1]

    return {"pytest test/accelerators": run}


def collect_row(device, num_envs):
    def ours():
        collector = SyncDataCollector(
            workloads.cartpole(num_envs, device.torch),
            workloads.discrete_policy(),
            frames_per_batch=rows.STEPS * num_envs,
            device=device,
            fuse=True,
            auto_register_policy_transforms=False,
        )
        return lambda: collector.rollout().numel()

    return {**rows.cartpole(num_envs, str(device)).contenders, "ours": ours}


def ppo_row(device, num_envs):
    return rows.ppo(tasks.PENDULUM, num_envs, str(device)).contenders


def update_row(name, device, width):
    """TorchRL's own loss with Adam, one update in a call."""

    def contender(wrap):
        update, draw, _ = updates.build(name, width, device.torch)
        update, batches = wrap(update), [draw().to(device.torch) for _ in range(4)]

        def run():
            for batch in batches:
                update(batch.copy())  # Losses write into their argument.
            return len(batches) * updates.BATCH[name]

        return run

    return {"ours": partial(contender, fuse), "TorchRL": partial(contender, lambda plain: plain)}


def with_inductor(mode, set_up):
    """Sets up a contender that has this mode at each call, as a trainer reads it in its first."""

    def run():
        os.environ[selftest.INDUCTOR] = mode
        return work()

    os.environ[selftest.INDUCTOR] = mode
    work = set_up()
    return run


def on_jax(device, set_up):
    """On the same device, or not at all."""
    interop.confine_jax(device)
    import jax

    with jax.default_device(interop.jax_device(device)):
        return set_up()


def compare(device, quick, row):
    """The rate of each contender, and for ours the back end that the rate was measured on."""
    contenders = {"ours": partial(with_inductor, "on", row["ours"])}
    backends = {"ours": fastest_backend(device)}
    if device.has_inductor():
        contenders["ours, without Inductor"] = partial(with_inductor, "off", row["ours"])
        backends["ours, without Inductor"] = "eager"
    contenders["TorchRL"] = row["TorchRL"]
    if "JAX" in row:
        contenders["JAX"] = partial(on_jax, device, row["JAX"])
    rounds, warm_ups = (1, 1) if quick else (5, 4)
    ran, problems = {}, []
    with device.activate(), Usage().watching() as usage, redirect_stdout(StringIO()) as output:
        runs = speed.set_up_all(contenders, warm_ups)
        rates = speed.take_turns(runs, device.synchronize, rounds)
        for name, backend in backends.items():
            usage.clear()
            runs[name]()
            ran[name] = usage.describe()
            if problem := usage.problem(backend, device.can_capture):
                problems.append(f"{name}: {problem}")
    result = {
        "frames_per_second": {name: round(median(values)) for name, values in rates.items()},
        "ran": ran,
        "left_out": re.findall(r"\S.*", output.getvalue()),
    }
    if problems:
        raise RuntimeError(f"{'; '.join(problems)}. It measured {result}")
    return result


def rates_at(sizes, device, quick):
    to_collect, to_train = sizes
    makers = {
        f"PPO pendulum, {to_train} envs": partial(ppo_row, device, to_train),
        f"collect cartpole, {to_collect} envs": partial(collect_row, device, to_collect),
    }
    return {name: lambda make=make: compare(device, quick, make()) for name, make in makers.items()}


def rates(device, quick):
    return rates_at(QUICK if quick else USUAL, device, quick)


def update_rates(device, quick):
    def measure(name):
        return compare(device, quick, update_row(name, device, WIDTH))

    return {f"fuse on {name}, {WIDTH} wide": partial(measure, name) for name in ("ppo", "sac")}


def large_rates(device, quick):
    return rates_at(LARGE, device, quick)


def compile_row(name, make_row, num_envs, device):
    """Fills the caches for a row of rates, while other checks have the other cores."""

    def run():
        with device.activate():
            speed.warm_up(make_row(device, num_envs)["ours"](), calls=3, seconds=0)

    return {f"{name}, {num_envs} envs, compiles": partial(prove, run, device, inductor=True)}


def compile_collect(device, quick):
    return compile_row("collect cartpole", collect_row, (QUICK if quick else USUAL)[0], device)


def compile_ppo(device, quick):
    return compile_row("PPO pendulum", ppo_row, (QUICK if quick else USUAL)[1], device)


def compile_large(device, quick):
    checks = compile_row("PPO pendulum", ppo_row, LARGE[1], device)
    return checks | compile_row("collect cartpole", collect_row, LARGE[0], device)


SECTIONS = {
    each.__name__: each
    for each in (
        *(devices, basics, inductor, algorithms, inductor_algorithms, training, tests),
        *(compile_collect, compile_ppo, compile_large, rates, update_rates, large_rates),
    )
}


def end_with(parent):
    """A parent that is killed cannot end this process, which would go on holding the device."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(section, device, quick, simulated, progress, parent):
    """Run the checks of a section that `progress` does not name yet."""
    threading.Thread(target=end_with, args=[parent], daemon=True).start()
    if simulated:
        sys.path.append(str(ROOT / "test"))
        from support import npu

        npu.install()
    logging.disable(logging.WARNING)
    begun = {json.loads(line)["check"] for line in Path(progress).read_text().splitlines()}
    with open(progress, "a") as file:
        for name, check in SECTIONS[section](resolve_device(device), quick).items():
            if name in begun:
                continue
            print(json.dumps({"check": name, "status": "running"}), file=file, flush=True)
            start = time.perf_counter()
            with warnings.catch_warnings(record=True) as caught:
                try:
                    outcome = {"status": "passed", "result": check()}
                except Skipped as reason:
                    outcome = {"status": "skipped", "reason": str(reason)}
                except Exception:
                    outcome = {"status": "failed", "reason": traceback.format_exc()}
            ours = [str(w.message) for w in caught if str(w.message).startswith("torchrl_ext")]
            outcome |= {"warnings": ours, "seconds": round(time.perf_counter() - start, 1)}
            print(json.dumps({"check": name, **outcome}), file=file, flush=True)
            if outcome["status"] == "failed":
                sys.exit(1)  # The device may be unusable now, so a new process does the rest.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
