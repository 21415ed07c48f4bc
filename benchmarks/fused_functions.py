"""`fuse` on TorchRL's updates, as a multiple of the plain function's rate, beside torch.compile."""

import argparse
import importlib.util
import itertools
import tempfile
import time

from measuring.cores import confine
from measuring.processes import call_in_fresh_process
from measuring.rounds import median_rates

MANY = 32  # The updates in one call of `map`.


def contenders(name, width, device, with_compile):
    import torch
    from workloads import updates

    from torchrl_ext import fuse

    def build():
        update, draw, _ = updates.build(name, width, device)
        return update, [draw().to(device) for _ in range(MANY)]

    def one_a_call(wrap):
        update, batches = build()
        update, cycle = wrap(update), itertools.cycle(batches)

        def run():
            update(next(cycle).copy())  # Losses write into their argument.
            return 1

        for _ in range(2 * MANY):  # Past the first target update.
            run()
        return run

    def many_a_call():
        update, batches = build()
        update, rows = fuse(update), torch.stack(batches)
        return lambda: len(update.map(rows))

    entries = {
        "plain": lambda: one_a_call(lambda update: update),
        "ours": lambda: one_a_call(fuse),
        "ours with map": many_a_call,
    }
    if with_compile:
        entries["torch.compile"] = lambda: one_a_call(torch.compile)
    return entries


def acting(name):
    """One action for one observation, from a 64x64 network or from Stable-Baselines3's policy."""
    import torch
    from torch import nn

    from torchrl_ext import fuse

    def contender(wrap):
        if name == "network":
            layers = nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
            network = nn.Sequential(*layers)
            act = wrap(lambda x: network(x).argmax().item())
        else:
            from stable_baselines3 import PPO

            act = wrap(PPO("MlpPolicy", "Pendulum-v1", device="cpu").policy.forward)
        observation = torch.randn(1, 3)

        @torch.no_grad()
        def run():
            for _ in range(100):
                act(observation)
            return 100

        return run

    return {"plain": lambda: contender(lambda act: act), "ours": lambda: contender(fuse)}


def first_calls(name):
    """Seconds for three calls. The first fills the optimiser's state, and the second compiles."""
    from workloads import updates

    from torchrl_ext import fuse

    update, draw, _ = updates.build(name, 64)
    start = time.perf_counter()
    update = fuse(update)
    for _ in range(3):
        update(draw())
    assert update.plan.compiled
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    confine(1)
    import torch
    from workloads import updates

    from torchrl_ext import resolve_device

    device = resolve_device(options.device)
    for name in ("network", "Stable-Baselines3"):
        if name == "network" or importlib.util.find_spec("stable_baselines3"):
            rates = median_rates(acting(name), device.synchronize, warm_ups=30)
            print(f"one action, {name}: {rates['ours'] / rates['plain']:.1f}x", flush=True)
    for width, name in itertools.product((64, 256), updates.BATCH):
        torch.compiler.reset()  # Past its limit of recompilations, it would run the plain function.
        entries = contenders(name, width, device.torch, not options.no_compile)
        rates = median_rates(entries, device.synchronize)
        plain = rates.pop("plain")
        ratios = ", ".join(f"{who} {rate / plain:.1f}x" for who, rate in rates.items())
        print(f"{name}, {width} wide: {ratios}", flush=True)
    for name in updates.BATCH:
        with tempfile.TemporaryDirectory() as cache:
            cold = call_in_fresh_process(first_calls, name, cache=cache)
            warm = call_in_fresh_process(first_calls, name, cache=cache)
        print(f"{name}, first calls: {cold:.1f} s cold, {warm:.1f} s from the cache", flush=True)


if __name__ == "__main__":
    main()
