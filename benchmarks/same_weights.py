"""Trains each algorithm briefly at two commits, and compares the final weights bit for bit.

PPO also trains on two ranks, under torchrun. A refactor leaves all weights equal. The exit status
is 1 if any differ, and 2 if a side cannot be run.
"""

import argparse
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

COMMON = (
    "total_frames=1024 env.num_envs=8 rollout_steps=16 model.hidden=[16,16] "
    "eval.episodes=1 eval.max_steps=5 seed=0 device=cpu fuse=true"
)
OFF_POLICY = "algo.random_frames=256 algo.batch_size=32 algo.updates_per_frame=0.125"
RUNS = {
    "ppo": "ppo env.name=torch:Pendulum",
    "recurrent": "ppo env.name=gym:CartPole-v1 model.recurrent=gru model.recurrent_size=16",
    "sac": f"sac env.name=torch:Pendulum {OFF_POLICY}",
    "td3": f"td3 env.name=torch:Pendulum {OFF_POLICY}",
    "dqn": f"dqn env.name=torch:CartPole {OFF_POLICY}",
    "distill": "distill algo.teacher=ppo",  # The folder of the first run.
    "two_ranks": "ppo env.name=torch:Pendulum",
}
ON_TWO_RANKS = ["two_ranks"]

# An installed copy of the package could supply a module that a commit lacks, so all are checked.
SIDE = """
import json, pathlib, sys
source, commands = sys.argv[1], json.loads(sys.argv[2])
from torchrl_ext.cli import main
for command in commands:
    if main(command):
        sys.exit(f"This failed: torchrl-ext {' '.join(command)}")
package = pathlib.Path(source, "torchrl_ext")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "torchrl_ext":
        for place in getattr(module, "__path__", None) or [module.__file__]:
            if not pathlib.Path(place).is_relative_to(package):
                sys.exit(f"{name} was imported from {place}, not from {package}")
"""


def export(commit, folder):
    """A folder with the package as it is at a commit, or the working tree for None."""
    if commit is None:
        return ROOT
    command = ["git", "archive", "--format=zip", "--end-of-options", commit, "torchrl_ext"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return folder


def arguments_of(name, overrides=()):
    return ["train", *RUNS[name].split(), *COMMON.split(), *overrides, f"run_dir={name}"]


def torchrun():
    """The command that starts another on two ranks, which meet on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--no-python"]
    return [*launcher, "--local-addr=127.0.0.1", "--master-addr=127.0.0.1", f"--master-port={port}"]


def train(source, folder, names, overrides, launcher=()):
    """Do these runs one after another in a new process, or one for each rank, on one thread."""
    paths = [str(source)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    commands = json.dumps([arguments_of(name, overrides) for name in names])
    subprocess.run(
        [*launcher, sys.executable, "-c", SIDE, str(source), commands],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        check=True,
    )


def digests(source, folder, overrides):
    """Each run's `weights_sha256`."""
    folder.mkdir()
    train(source, folder, [name for name in RUNS if name not in ON_TWO_RANKS], overrides)
    train(source, folder, ON_TWO_RANKS, overrides, torchrun())
    summaries = {name: json.loads((folder / name / "summary.json").read_text()) for name in RUNS}
    return {name: summary["weights_sha256"] for name, summary in summaries.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", help="a commit, branch or tag")
    parser.add_argument("after", nargs="?", help="another one; by default, the working tree")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting for all runs, as in fuse=false",
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary).resolve()
        try:
            first = export(options.before, work / "before")
            second = export(options.after, work / "after")
            before = digests(first, work / "runs-before", options.set)
            after = digests(second, work / "runs-after", options.set)
        except subprocess.CalledProcessError as error:
            print(error.stderr.decode(errors="replace"), end="", file=sys.stderr)
            return 2

    for name in RUNS:
        verdict = "same" if before[name] == after[name] else "DIFFERENT"
        print(f"{name:10} {before[name][:12]}  {after[name][:12]}  {verdict}")
    return 0 if before == after else 1


if __name__ == "__main__":
    sys.exit(main())
