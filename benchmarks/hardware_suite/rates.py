"""The sections that time a device beside TorchRL and JAX, and those that compile for them."""

import os
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from statistics import median
from typing import NamedTuple

import workloads
from measuring import rounds, speed_rows
from workloads import training_tasks, updates

from hardware_suite.usage import Usage, fastest_backend, prove
from torchrl_ext import SyncDataCollector, fuse
from torchrl_ext.devices import interop
from torchrl_ext.training.preflight import selftest


class Sizes(NamedTuple):
    """The numbers of envs to collect from and to train on."""

    collect: int
    train: int


QUICK = Sizes(4, 4)
USUAL = Sizes(4096, 1024)
LARGE = Sizes(262_144, 32_768)
WIDTH = 256  # Of the networks in the updates that are timed.


def collect_row(device, num_envs):
    def ours():
        collector = SyncDataCollector(
            workloads.cartpole(num_envs, device.torch),
            workloads.discrete_policy(),
            frames_per_batch=speed_rows.STEPS * num_envs,
            device=device,
            fuse=True,
            auto_register_policy_transforms=False,
        )
        return lambda: collector.rollout().numel()

    return {**speed_rows.cartpole(num_envs, str(device)).contenders, "ours": ours}


def ppo_row(device, num_envs):
    return speed_rows.ppo(training_tasks.PENDULUM, num_envs, str(device)).contenders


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
    round_count, warm_ups = (1, 1) if quick else (5, 4)
    ran, problems = {}, []
    with device.activate(), Usage().watching() as usage, redirect_stdout(StringIO()):
        runs, left_out = rounds.set_up_all(contenders, warm_ups)
        rates = rounds.interleave(runs, device.synchronize, round_count)
        for name, backend in backends.items():
            usage.clear()
            runs[name]()
            ran[name] = usage.describe()
            if problem := usage.problem(backend, device.can_capture):
                problems.append(f"{name}: {problem}")
    result = {
        "frames_per_second": {name: round(median(values)) for name, values in rates.items()},
        "ran": ran,
        "left_out": left_out,
    }
    if problems:
        raise RuntimeError(f"{'; '.join(problems)}. It measured {result}")
    return result


def rates_at(sizes, device, quick):
    def measure(make_row, num_envs):
        return compare(device, quick, make_row(device, num_envs))

    return {
        f"PPO pendulum, {sizes.train} envs": partial(measure, ppo_row, sizes.train),
        f"collect cartpole, {sizes.collect} envs": partial(measure, collect_row, sizes.collect),
    }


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
            rounds.warm_up(make_row(device, num_envs)["ours"](), calls=3, seconds=0)

    return {f"{name}, {num_envs} envs, compiles": partial(prove, run, device, inductor=True)}


def compile_collect(device, quick):
    sizes = QUICK if quick else USUAL
    return compile_row("collect cartpole", collect_row, sizes.collect, device)


def compile_ppo(device, quick):
    sizes = QUICK if quick else USUAL
    return compile_row("PPO pendulum", ppo_row, sizes.train, device)


def compile_large(device, quick):
    checks = compile_row("PPO pendulum", ppo_row, LARGE.train, device)
    return checks | compile_row("collect cartpole", collect_row, LARGE.collect, device)
