"""Plain Gymnasium envs through `compile_env`, beside the same envs through `make_env`.

It needs pandas and SciPy.
"""

import argparse
import io
import itertools
import statistics
import tempfile
import time
from contextlib import redirect_stdout

import torch
from measuring import train_loop
from measuring.cores import confine
from measuring.processes import call_in_fresh_process
from measuring.results import ratios
from measuring.rounds import interleave, warm_up
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import ProbabilisticActor, TanhNormal
from workloads import plain_envs
from workloads.policies import HIDDEN, mlp

from torchrl_ext import SyncDataCollector, compile_env, make_env, train

GYMNASIUM = (
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "FrozenLake-v1",
    "CliffWalking-v1",
    "Taxi-v4",
)
ENVS = {name: f"gym:{name}" for name in GYMNASIUM} | {
    cls.__name__: f"py:{plain_envs.__file__}:{cls.__name__}" for cls in plain_envs.USUAL
}
IN_TORCH = {"CartPole-v1": "torch:CartPole", "Pendulum-v1": "torch:Pendulum"}
PRESET = "ppo/pendulum"
PPO_SIZES = {
    "the preset": {},
    "as in speed.py": {
        "env.num_envs": 64,
        "rollout_steps": 32,
        "algo.epochs": 4,
        "algo.minibatches": 4,
    },
}
SEEDS = (101, 102, 103)

NUM_ENVS, MANY_ENVS = 256, 1024
STEPS = 32  # Of each env in a batch.
SLOW_STEPS = 4  # For `make_env`, whose rate does not depend on them, to save time.
WARM_UPS = 3
ROUNDS = 5
AUDITED_SECONDS = 2


class OneHot(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("options", torch.arange(size))

    def forward(self, index):
        return (index.unsqueeze(-1) == self.options).float()


def policy_for(env):
    """A 64x64 tanh policy. It sees a discrete observation as one-hot, and of a dict the "state"."""
    key = "observation" if "observation" in env.observation_spec.keys(True) else "state"
    seen, action = env.observation_spec[key], env.action_spec
    if isinstance(seen, Categorical):
        size, encode = seen.n, OneHot(seen.n)
    else:
        size, encode = seen.shape[-1], nn.Identity()
    if isinstance(action, Categorical):
        head = mlp(size, action.n, HIDDEN)
        outputs, distribution = ["logits"], torch.distributions.Categorical
    else:
        head = nn.Sequential(mlp(size, 2 * action.shape[-1], HIDDEN), NormalParamExtractor())
        outputs, distribution = ["loc", "scale"], TanhNormal
    network = TensorDictModule(nn.Sequential(encode, head), [key], outputs)
    return ProbabilisticActor(
        network, outputs, distribution_class=distribution, return_log_prob=True
    )


def collecting(env, policy, steps=STEPS):
    """Without a policy, the actions are random."""
    frames = steps * env.batch_size.numel()
    options = {"fuse": True, "auto_register_policy_transforms": False}
    batches = iter(SyncDataCollector(env, policy, frames_per_batch=frames, **options))
    return lambda: next(batches).numel()


def compare(ours, other):
    """The median rates of two runs in interleaved rounds, and the median of their ratios."""
    runs = {"ours": ours, "other": other}
    for run in runs.values():
        warm_up(run, WARM_UPS, 0)
    rates = interleave(runs, lambda: None, ROUNDS)
    ratio = ratios(rates["ours"], rates["other"])[1]
    return statistics.median(rates["ours"]), statistics.median(rates["other"]), ratio


def show(title, ours, other, ratio):
    print(f"  {title:<42}{ours:12,.0f}{other:12,.0f}{ratio:9.2f}x", flush=True)


def collection(names):
    print(f"Frames/s of collection at {NUM_ENVS} envs: compile_env, make_env, and their ratio")
    gains = {"64x64 policy": [], "random actions": []}
    for name in names:
        ours, plain = compile_env(ENVS[name], NUM_ENVS, seed=0), make_env(ENVS[name], NUM_ENVS)
        for title, policy in zip(gains, (policy_for(plain), None), strict=True):
            figures = compare(collecting(ours, policy), collecting(plain, policy, SLOW_STEPS))
            gains[title].append(figures[-1])
            show(f"{name}, {title}", *figures)
    for title, each in gains.items():
        print(f"  With {title}: minimum {min(each):.1f}x, median {statistics.median(each):.1f}x")


def beside_torch(names):
    print(f"Frames/s of collection at {MANY_ENVS:,} envs: compile_env, torch:, and their ratio")
    for name in names:
        ours, theirs = compile_env(ENVS[name], MANY_ENVS), make_env(IN_TORCH[name], MANY_ENVS)
        for title, policy in {"64x64 policy": policy_for(ours), "random actions": None}.items():
            show(f"{name}, {title}", *compare(collecting(ours, policy), collecting(theirs, policy)))


def ppo_settings(name, compiled):
    return {"env.name": ENVS[name], "env.compile": compiled, "device": "cpu"}


def ppo(names):
    print(f"Steady frames/s of {PRESET}: with env.compile=true, without, and their ratio")
    for name, (title, sizes) in itertools.product(names, PPO_SIZES.items()):
        settings = (ppo_settings(name, flag) | sizes for flag in (True, False))
        show(f"{name}, {title}", *compare(*(train_loop.iterations(PRESET, x) for x in settings)))


def final_return(settings, seed):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        return train(PRESET, {**settings, "seed": seed, "run_dir": folder})["eval_return"]


def returns(names):
    print(f"Final return of {PRESET} in the real env, for the seeds {SEEDS}")
    for name in names:
        for title, compiled in {"with env.compile=true": True, "without": False}.items():
            each = [final_return(ppo_settings(name, compiled), seed) for seed in SEEDS]
            listed = "".join(f"{value:9.1f}" for value in each)
            print(
                f"  {f'{name}, {title}':<42}{listed}, mean {statistics.mean(each):.1f}", flush=True
            )


def audits(names):
    print(f"The share of {AUDITED_SECONDS} s of collection at {NUM_ENVS} envs that audits take")
    for name in names:
        env = compile_env(ENVS[name], NUM_ENVS, seed=0)
        run, runners = collecting(env, policy_for(env)), env._runners.values()
        warm_up(run, WARM_UPS, 0)
        before, start = sum(x.audit_seconds for x in runners), time.perf_counter()
        while (seconds := time.perf_counter() - start) < AUDITED_SECONDS:
            run()
        share = (sum(x.audit_seconds for x in runners) - before) / seconds
        print(f"  {name:<42}{share:12.1%}", flush=True)


def first_batch(name):
    """Seconds from the call of `compile_env` to the first batch."""
    start = time.perf_counter()
    env = compile_env(ENVS[name], NUM_ENVS, seed=0)
    collecting(env, policy_for(env))()
    return time.perf_counter() - start


def startup(names):
    print("Seconds from compile_env to the first batch, in a fresh process with an empty cache")
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            seconds = call_in_fresh_process(first_batch, name, cache=cache)
        print(f"  {name:<42}{seconds:12.1f}", flush=True)


# Each part, and the envs that it measures.
PARTS = {
    "collection": (collection, list(ENVS)),
    "torch": (beside_torch, list(IN_TORCH)),
    "ppo": (ppo, ["Pendulum-v1", "Drone"]),
    "returns": (returns, ["Pendulum-v1"]),
    "audits": (audits, list(ENVS)),
    "startup": (startup, list(ENVS)),
}


def chosen(only):
    """The envs to measure in each part. Where no part or no env is named, all are meant."""
    parts = [part for part in PARTS if part in only] or PARTS
    envs = ENVS.keys() & only or ENVS
    work = {part: [name for name in PARTS[part][1] if name in envs] for part in parts}
    return {part: names for part, names in work.items() if names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=[*PARTS, *ENVS],
        metavar="NAME",
        help=f"parts ({', '.join(PARTS)}) and envs ({', '.join(ENVS)}); by default all",
    )
    work = chosen(parser.parse_args().only)
    if not work:
        parser.error("none of these parts measures any of these envs")
    confine(1)
    torch.set_num_threads(1)
    for part, names in work.items():
        PARTS[part][0](names)


if __name__ == "__main__":
    main()
