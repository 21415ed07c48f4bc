"""The sections that check whether a device computes and trains correctly.

A section takes a device and whether to be quick, and returns its checks by name.
"""

import tempfile
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import torch

from hardware_suite.usage import prove
from torchrl_ext import train
from torchrl_ext.devices import CPU
from torchrl_ext.devices.resolve import available_devices
from torchrl_ext.devices.selftest import unusable_accelerators
from torchrl_ext.training.preflight import selftest
from torchrl_ext.training.preflight.selftest import (
    BRIEF_CASES,
    CASES,
    checks_of,
    inductor_checks_of,
)

ROOT = Path(__file__).parents[2]


class Skipped(Exception):
    """A check cannot run here; the message says why."""


def proved(checks, device, inductor):
    """The checks, with those of fused work made to `prove` their back end."""
    fused = (selftest.check_step, selftest.check_update)
    return {
        name: partial(prove, check, device, inductor) if check.func in fused else check
        for name, check in checks.items()
    }


def devices(device, quick):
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
    return torch.cat(
        [each.flatten() for each in checkpoint["policies"]["main"]["weights"].values()]
    )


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
        missing = [name for name in ("pytest", "hypothesis") if not find_spec(name)]
        if missing:
            raise Skipped(f"they need {' and '.join(missing)}")
        import pytest

        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not simulated"]
        if quick:
            options += ["-k", "self_test_passes"]
        with redirect_stdout(StringIO()) as output:
            status = pytest.main([*options, f"--card={device}", str(ROOT / "test/accelerators")])
        assert status == 0, output.getvalue()[-20_000:]
        return output.getvalue().splitlines()[-1]

    return {"pytest test/accelerators": run}
