"""Writes a trained policy as files that run without this package."""

from __future__ import annotations

import io
import logging
import re
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map

from torchrl_ext.deployment.actor import DeployedPolicy
from torchrl_ext.deployment.saved_team import is_team
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU
from torchrl_ext.errors import UsageError, require
from torchrl_ext.runs.files import write_atomically


def export_policy(run: TrainedRun, onnx: bool) -> list[Path]:
    """Write a `.pt2` file, and if asked an `.onnx`, into the run directory. Returns the paths.

    Several agents get them for each group.
    """
    if onnx:
        require("onnxscript", "onnx", "--onnx")
    files = {}
    for group in run.state["policies"]:
        if not re.fullmatch(r"\w+", group):
            raise UsageError(f"The group {group!r} cannot be part of a file's name.")
        stem = f"{run.stem}-{group}" if is_team(run.state) else run.stem
        program, content = _export(run, group), io.BytesIO()
        torch.export.save(program, content)
        files[run.path / f"{stem}.pt2"] = content.getvalue()
        if onnx:
            files[run.path / f"{stem}.onnx"] = _to_onnx(program)
    for path, written in files.items():
        write_atomically(path, written)
    return list(files)


def _export(run: TrainedRun, group: str) -> ExportedProgram:
    """The deterministic policy on the CPU, for a batch of any size and inputs of any dtype."""
    agent, env = run.deployed(CPU, group)
    policy = DeployedPolicy(agent, env).eval().requires_grad_(False)
    inputs: list[Any] = [policy.example()]
    if (hidden_state := agent.initial_hidden_states(2).get("actor")) is not None:
        inputs.append(hidden_state)
    named = {"action_masks": torch.ones(2, policy.mask_size) > 0} if policy.mask_size else {}
    batch, examples = torch.export.Dim("batch"), (*inputs, *named.values())
    shapes = tree_map(lambda value: None if value is None else {0: batch}, examples)
    try:
        program = torch.export.export(policy, tuple(inputs), named, dynamic_shapes=shapes)
    except Exception as error:
        if agent.actor.encoders is not None:
            raise
        raise UsageError(
            "torch.export cannot take your own actor for a batch of any size. It has "
            "to use x.shape[0] for len(x), and no `if` on the values of a tensor. load_policy "
            f"takes it as it is. The cause: {str(error).splitlines()[0]}"
        ) from error
    # Before each cast, export asserts that the input has the example's dtype.
    graph, assertion = program.graph, torch.ops.aten._assert_tensor_metadata.default
    for node in graph.find_nodes(op="call_function", target=assertion):
        graph.erase_node(node)
    program.graph_module.recompile()
    return program


def _to_onnx(program: ExportedProgram) -> bytes:
    recurrent = "memory" in program.graph_signature.user_inputs
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        count = len(program.graph_signature.user_outputs) - recurrent
        actions = ["action"] if count == 1 else [f"action_{index}" for index in range(count)]
        outputs = [*actions, "next_memory"] if recurrent else actions
        converted = torch.onnx.export(program, output_names=outputs, verbose=False)
    assert converted is not None
    return converted.model_proto.SerializeToString()
