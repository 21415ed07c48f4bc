"""Every scenario of TorchRL's `VmasEnv`, collected by `SyncDataCollector` and by `Collector`.

Both run a shared 64x64 policy from the same seeds. The rates are those after set-up, in CPU time.
Stiff contacts magnify rounding, so it gives the steps for which all data agree within 0.001.
With --uncompiled the graph runs on torch's kernels, which shows that nothing else differs.
"""

import argparse
import statistics
import time
import warnings

import torch
import vmas
from measuring.cores import confine
from measuring.rounds import interleave_calls
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import VmasEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from torchrl_ext import SyncDataCollector
from torchrl_ext.fusion import Options

SCENARIOS = sorted(vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios)


def actor(env, group):
    spec = env.full_action_spec_unbatched[group, "action"]
    inputs = env.observation_spec[group, "observation"].shape[-1]
    network = nn.Sequential(MLP(inputs, 2 * spec.shape[-1], 2, 64), NormalParamExtractor())
    keys = {"loc": (group, "loc"), "scale": (group, "scale")}
    return ProbabilisticActor(
        TensorDictModule(network, [(group, "observation")], list(keys.values())),
        keys,
        [(group, "action")],
        distribution_class=TanhNormal,
        # VMAS refuses an action that rounding has put outside its range.
        distribution_kwargs={"low": 0.99 * spec.space.low, "high": 0.99 * spec.space.high},
    )


def start(cls, scenario, options, **more):
    """A collector, its first two batches, and the seconds that those took."""
    torch.manual_seed(0)
    env = VmasEnv(scenario, num_envs=options.num_envs, max_steps=options.steps, seed=0)
    policy = None
    if not env.het_specs:
        policy = TensorDictSequential(*(actor(env, group) for group in env.group_map))
    began = time.process_time()
    collector = cls(env, policy, frames_per_batch=options.num_envs * options.steps, **more)
    batches = iter(collector)
    first = torch.cat([next(batches), next(batches)], dim=1)
    return collector, batches, first, time.process_time() - began


def steps_that_agree(ours, stock):
    agree = torch.ones(stock.shape[1], dtype=torch.bool)
    for key, theirs in stock.items(True, True):
        close = torch.isclose(ours[key].double(), theirs.double(), 1e-3, 1e-3, equal_nan=True)
        agree &= close.transpose(0, 1).flatten(1).all(1)
    return int(agree.cumprod(0).sum())


def compare(scenario, options):
    fuse = Options(compiles=False) if options.uncompiled else True
    _, stock, expected, stock_seconds = start(Collector, scenario, options)
    collector, ours, actual, seconds = start(SyncDataCollector, scenario, options, fuse=fuse)
    agreed = f"{steps_that_agree(actual, expected)} of {expected.shape[1]} steps agree"
    speed = ""
    if not options.uncompiled:
        for _ in range(3):  # The early audits.
            next(ours)
        runs = {"stock": lambda: next(stock).numel(), "ours": lambda: next(ours).numel()}
        rates = interleave_calls(runs, 0, options.rounds, time.process_time)
        ratio = statistics.median(a / b for a, b in zip(rates["ours"], rates["stock"], strict=True))
        speed = (
            f"{ratio:6.2f}x, first two batches {seconds:4.1f} s against {stock_seconds:4.1f} s, "
        )
    plan = collector.plan
    reason = "" if plan.path == "fused" else f": {plan.reason}"
    print(f"{scenario:<24}{speed}{agreed}, {plan.path}{reason}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=SCENARIOS)
    parser.add_argument("--num-envs", type=int, default=32)
    parser.add_argument("--steps", type=int, default=100, help="of a batch, and of an episode")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--uncompiled", action="store_true", help="only compare the data")
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    confine(1)
    for scenario in options.scenarios:
        compare(scenario, options)


if __name__ == "__main__":
    main()
