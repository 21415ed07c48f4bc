"""The checks of hardware.py. It starts this file once for each device and section.

Each check that begins or ends adds a line of JSON to a file, so a crash loses none of the others.
"""

import json
import logging
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from unittest import mock

import rows
import speed
import tasks
import torch
import workloads

from torchrl_ext import SyncDataCollector, resolve_device, train
from torchrl_ext.devices import CPU, interop
from torchrl_ext.devices.resolve import available_devices
from torchrl_ext.training.selftest import BRIEF_CASES, CASES, checks_of, inductor_checks_of

ROOT = Path(__file__).parents[1]


class Skipped(Exception):
    """A check cannot run here; the message says why."""


def devices(*_):
    def describe():
        found = available_devices()
        return {str(d): {"name": d.model_name(), "bytes": d.total_memory()} for d in found}

    return {"devices": describe}


def algorithms(device, quick):
    return checks_of(device, CASES)


def inductor(device, quick):
    return inductor_checks_of(device, [CASES[0], *BRIEF_CASES])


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

    return {"resume, there and on the CPU": resume, "CartPole is learnt": learn}


def tests(device, quick):
    def run():
        if device == CPU:
            raise Skipped("they are for cards")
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


def benchmarks(device, quick):
    def compare(row, ours):
        contenders = {"ours": ours, "TorchRL": row["TorchRL"]}
        if device.has_inductor():
            contenders["ours, without Inductor"] = partial(without_inductor, contenders["ours"])
        contenders["JAX"] = partial(on_jax, row["JAX"])
        rounds = (1, 1) if quick else (5, 4)
        with device.activate(), redirect_stdout(output := StringIO()):
            rates = speed.measure(contenders, device.synchronize, *rounds)
        return {"frames_per_second": rates, "left_out": re.findall(r"\S.*", output.getvalue())}

    def without_inductor(set_up):
        with mock.patch.dict(os.environ, TORCHRL_EXT_INDUCTOR="off"):  # It is read at set-up.
            return set_up()

    def on_jax(set_up):
        """On the same device, or not at all."""
        interop.confine_jax(device)
        import jax

        with jax.default_device(interop.jax_device(device)):
            run = set_up()
        return run

    def collect(num_envs):
        def ours():
            env, policy = workloads.cartpole(num_envs, device.torch), workloads.discrete_policy()
            options = {"device": device, "fuse": True, "auto_register_policy_transforms": False}
            made.append(
                SyncDataCollector(env, policy, frames_per_batch=rows.STEPS * num_envs, **options)
            )
            return lambda collector=made[-1]: collector.rollout().numel()

        made = []
        result = compare(rows.cartpole(num_envs, str(device)).contenders, ours)
        return {**result, "reason": made[0].plan.reason}

    def ppo(num_envs):
        row = rows.ppo(tasks.PENDULUM, num_envs, str(device)).contenders
        return compare(row, row["ours"])

    sizes = [(4, 4)] if quick else [(4096, 1024)] + [(262_144, 32_768)] * (device != CPU)
    checks = {}
    for to_collect, to_train in sizes:
        checks[f"collect cartpole, {to_collect} envs"] = partial(collect, to_collect)
        checks[f"PPO pendulum, {to_train} envs"] = partial(ppo, to_train)
    return checks


SECTIONS = {
    each.__name__: each for each in (devices, algorithms, inductor, training, tests, benchmarks)
}


def main(section, device, quick, simulated, progress):
    """Run the checks of a section that `progress` does not name yet."""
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
            print(json.dumps({"check": name, "status": "began"}), file=file, flush=True)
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
