"""Writes a trained policy as files that run without this package."""

from __future__ import annotations

import copy
import io
import logging
import warnings
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from torchrl_ext.devices import CPU
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.errors import require
from torchrl_ext.modules.agent import DeployedPolicy
from torchrl_ext.training.envs import build_env
from torchrl_ext.training.files import write_atomically
from torchrl_ext.training.trained import TrainedRun


def export_policy(run: TrainedRun, onnx: bool) -> list[Path]:
    """Write `policy.pt2`, and `policy.onnx` if asked, into the run directory. Returns the paths."""
    if onnx:
        require("onnxscript", "onnx", "--onnx")
    program, content = _export(run), io.BytesIO()
    torch.export.save(program, content)
    write_atomically(written := run.path / "policy.pt2", content.getvalue())
    if not onnx:
        return [written]
    write_atomically(run.path / "policy.onnx", _to_onnx(program, bool(run.config.model.recurrent)))
    return [written, run.path / "policy.onnx"]


def _export(run: TrainedRun) -> ExportedProgram:
    """The deterministic policy on the CPU, with a batch dimension of any size."""
    with closing(build_env(run.config, 1, CPU, 0)) as env:
        agent, base = run.agent(env, CPU), getattr(env, "base_env", env)
    first = base.first_action if isinstance(base, Adapter) else 0
    policy = DeployedPolicy(agent, torch.tensor(first) if torch.tensor(first).any() else None)
    policy = copy.deepcopy(policy).eval().requires_grad_(False)

    batch, raw = torch.export.Dim("batch"), agent.observations.raw
    examples = {name: torch.stack([raw[name]] * 2) for name in agent.actor.names}
    examples = {n: x.float() if x.is_floating_point() else x for n, x in examples.items()}
    inputs: list[Any] = [examples if len(examples) > 1 else next(iter(examples.values()))]
    shapes: list[Any] = [{n: {0: batch} for n in examples} if len(examples) > 1 else {0: batch}]
    if (hidden_state := agent.initial_hidden_states(2).get("actor")) is not None:
        inputs, shapes = [*inputs, hidden_state], [*shapes, {0: batch}]
    return torch.export.export(policy, tuple(inputs), dynamic_shapes=tuple(shapes))


def _to_onnx(program: ExportedProgram, recurrent: bool) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        outputs = ["action", "next_memory"] if recurrent else ["action"]
        converted = torch.onnx.export(program, output_names=outputs, verbose=False)
    assert converted is not None
    return converted.model_proto.SerializeToString()
