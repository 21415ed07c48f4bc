"""List what is installed and test each device. Under torchrun, test the collectives."""

from __future__ import annotations

import argparse
import os
import platform
import threading
from collections.abc import Callable

PACKAGES = ["torchrl-ext", "torch", "torchrl", "tensordict", "gymnasium", "numpy"]
PACKAGES += ["triton", "torch-npu", "triton-ascend"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="test only this one")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for the collectives")


def run(options: argparse.Namespace) -> int:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return _examine_ranks(options.device or "auto", options.timeout)
    from torchrl_ext.devices import traps

    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {found}" for name in PACKAGES if (found := traps.installed(name))))
    failure = None
    try:
        import torch  # noqa: F401
    except Exception as error:
        failure = error
        print(f"`import torch` fails: {error}")
    for advice in traps.explain(failure):
        print(advice)
    return 1 if failure else _examine_devices(options.device)


def _examine_devices(chosen: str | None) -> int:
    from torchrl_ext import upstream
    from torchrl_ext.devices.resolve import BACKENDS, available_devices, resolve_device
    from torchrl_ext.devices.selftest import unusable_accelerators
    from torchrl_ext.fusion import describe_compiler
    from torchrl_ext.training.preflight.selftest import (
        BRIEF_CASES,
        CASES,
        checks_of,
        inductor_checks_of,
    )

    if problem := upstream.extension_problem():
        print(problem)
    print(f"compiler: {describe_compiler()}")
    unusable = unusable_accelerators()
    for kind, backend in BACKENDS.items():
        absent = unusable.get(kind, f"none. {backend.why_absent()}")
        print(f"{kind}: {backend.device_count() or absent}")
    devices = [resolve_device(chosen)] if chosen else available_devices()
    results = [
        _report(f"{device}: {name}", check)
        for device in devices
        for name, check in (
            checks_of(device, BRIEF_CASES) | inductor_checks_of(device, CASES[:1])
        ).items()
    ]
    return int(not all(results))


def _examine_ranks(device: str, timeout: float) -> int:
    from torchrl_ext.devices.resolve import resolve_for_rank
    from torchrl_ext.distributed.launch import join_ranks
    from torchrl_ext.training.preflight.selftest import check_collectives

    handle = resolve_for_rank(device, share_cards=False)
    label = (
        f"rank {os.environ.get('RANK')} on {handle}: collectives over {handle.collective_backend}"
    )

    def check() -> None:
        with join_ranks(handle, timeout=timeout) as ranks:
            check_collectives(ranks)

    def give_up() -> None:  # A GPU's collective can hang where no time limit of torch's reaches.
        print(f"{label}: FAILED: no answer. {handle.collective_advice}", flush=True)
        os._exit(1)

    alarm = threading.Timer(2 * timeout + 10, give_up)
    alarm.start()
    try:
        passed = _report(label, check)
    finally:
        alarm.cancel()
    if not passed:
        print(handle.collective_advice)
    return int(not passed)


def _report(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:
        print(f"{name}: FAILED: {error}", flush=True)
        return False
    print(f"{name}: ok", flush=True)
    return True
