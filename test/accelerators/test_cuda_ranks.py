"""Processes on the stand-in's second GPU, alone and over NCCL."""

import json

import pytest
import torch
from support.launch import finish, torchrun
from support.runs import learnt

pytestmark = [pytest.mark.accelerator, pytest.mark.stand_in]

SCRIPT = """
import json, os, warnings
from support.cuda import runtime
from torchrl_ext import train
from torchrl_ext.fusion.backends.inductor.backend import _compiled

warnings.filterwarnings("error", "torchrl_ext")
settings = {
    "env.name": "torch:Pendulum", "env.num_envs": 4, "model.hidden": [8], "rollout_steps": 8,
    "eval": {"episodes": 1, "max_steps": 2}, "distributed.check_every": 1,
    "device": "cuda", "fuse": True, "total_frames": 128,
}
ppo = {**settings, "algo": {"epochs": 2, "minibatches": 2, "lr_schedule": "constant"}}
replay = {"random_frames": 16, "batch_size": 8, "buffer_frames": 64, "updates_per_frame": 0.25}
counts = runtime.Counts()
train("ppo", {**ppo, "run_dir": "whole"})
for frames in (64, 128):
    train("ppo", {**ppo, "run_dir": "parts", "total_frames": frames})
dqn = {**settings, "env.name": "CartPole-v1", "algo": replay, "model.hidden": [4]}
train("dqn", {**dqn, "run_dir": "off"})
os.environ.update(TORCHRL_EXT_INDUCTOR="auto", CUDA_STAND_IN_VALUES="torch")
train("dqn", {**dqn, "run_dir": "compiled"})
report = {**counts, "compiled": len(_compiled), "has_context": list(runtime.books.has_context)}
json.dump(report, open(os.environ["RANK"], "w"))
"""


def test_two_ranks_train_resume_and_compile_and_neither_touches_the_others_gpu(tmp_path):
    (tmp_path / "ranks.py").write_text(SCRIPT)
    finish(torchrun(tmp_path, "ranks.py"))
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert (first["has_context"], second["has_context"]) == ([1, 0], [0, 1])
    for report in (first, second):
        assert report["collectives"] >= 24 and report["replays"] >= 24
        assert report["compiled"] >= 2  # Before and after the all-reduce.
    whole, parts, off, compiled = (
        learnt(tmp_path / name) for name in ("whole", "parts", "off", "compiled")
    )
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    torch.testing.assert_close(compiled, off, rtol=1e-3, atol=1e-4)
