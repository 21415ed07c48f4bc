import re

import pytest
from support.launch import finish, start

from torchrl_ext.training.preflight.sizing import Trial, recommend

pytestmark = pytest.mark.slow


def test_the_smallest_count_near_the_best_is_recommended():
    rates = {1: 0, 2: 94.0, 4: 96.0, 8: 100.0, 16: 80.0}
    assert recommend([Trial(count, rate) for count, rate in rates.items()]).num_envs == 4


def test_it_outlives_a_count_that_is_killed(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "import os, signal, workloads\n"
        "def make(count, device):\n"
        "    if count > 4: os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return workloads.pendulum(count, device)\n"
    )
    words = ["env.name=py:greedy.py:make", "rollout_steps=8", "fuse=false", "algo.epochs=1"]
    output = finish(start(tmp_path, "-m", "torchrl_ext", "size", *words, "--seconds=0.1"))
    assert "8 killed, probably for lack of memory" in output
    assert re.search(r"Use env.num_envs=[124]\b", output)  # Which is fastest depends on the load.
    assert (tmp_path / "size.png").exists() and not (tmp_path / "runs").exists()
