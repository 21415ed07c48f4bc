"""A finished or stopped run, read back from its directory for evaluation and export."""

from __future__ import annotations

import copy
import io
import logging
import warnings
from collections.abc import Iterable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.devices.resolve import HOST
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.registry import split_name
from torchrl_ext.errors import UsageError, require
from torchrl_ext.modules.agent import Agent, DeployedPolicy
from torchrl_ext.training import checkpoints
from torchrl_ext.training.collection import build_env
from torchrl_ext.training.evaluation import evaluate
from torchrl_ext.training.files import write_atomically
from torchrl_ext.training.learner import EVALUATION, derive_seed, seed_everything
from torchrl_ext.training.sources import load_config


class TrainedRun:
    """The config of a run directory and its newest checkpoint. It can be read while it trains."""

    def __init__(self, path: Path, overrides: Iterable[tuple[str, Any]] = ()) -> None:
        self.path = path.expanduser()
        if not (self.path / "config.yaml").is_file():
            raise UsageError(f"{path} is not a run directory: it has no config.yaml.")
        self.config = load_config(self.path / "config.yaml", overrides)
        if (content := checkpoints.Checkpoints(self.path).newest()) is None:
            raise UsageError(f"{path} has no checkpoint yet. Let the run go on, or train again.")
        self._weights = checkpoints.decode(content)["algorithm"]["agent"]

    def agent(self, env: EnvBase, device: Device) -> Agent:
        agent = (
            ALGORITHMS[self.config.algo.name]
            .load()
            .make_agent(env, self.config.algo, self.config.model)
        )
        try:
            agent.load_state_dict(self._weights)
        except RuntimeError as error:
            raise UsageError(f"The checkpoint does not fit this env and model. {error}") from None
        return agent.to(device.torch)

    def evaluate(self) -> dict[str, Any]:
        config, device = self.config, resolve_device(self.config.device)
        seed_everything(seed := derive_seed(config.seed, EVALUATION))
        with device.activate():
            env = build_env(config, config.eval.episodes, device, seed)
            return evaluate(self.agent(env, device), env, config, device, seed)

    def film(self, target: Path) -> None:
        """Save one episode as a video."""
        if split_name(self.config.env.name)[0] != "gym":
            raise UsageError("Only gym: envs can be filmed.")
        require("imageio", "video", "--video")
        if target.suffix.lower() != ".gif":
            require("imageio_ffmpeg", "video", f"A {target.suffix or 'video'} file")
        if not target.parent.is_dir():
            raise UsageError(f"There is no folder {target.parent} for the video.")
        import gymnasium
        import imageio.v2 as imageio

        seed = derive_seed(self.config.seed, EVALUATION)
        env = build_env(self.config, 1, HOST, seed, render_mode="rgb_array")
        simulator = env.envs[0]
        fps = simulator.metadata.get("render_fps", 30)
        pace = {"duration": 1000 / fps} if target.suffix.lower() == ".gif" else {"fps": fps}
        try:
            with imageio.get_writer(target, **pace) as writer:
                evaluate(
                    self.agent(env, HOST),
                    env,
                    self.config,
                    HOST,
                    seed,
                    lambda: writer.append_data(simulator.render()),
                )
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"This env cannot be drawn: {error}") from None

    def export(self, onnx: bool) -> list[Path]:
        """Write the deterministic policy for the host, with a batch dimension of any size."""
        if onnx:
            require("onnxscript", "onnx", "--onnx")
        with closing(build_env(self.config, 1, HOST, 0)) as env:
            agent, base = self.agent(env, HOST), getattr(env, "base_env", env)
        first = base.first_action if isinstance(base, Adapter) else 0
        policy = DeployedPolicy(agent, torch.tensor(first) if torch.tensor(first).any() else None)
        policy = copy.deepcopy(policy).eval().requires_grad_(False)

        batch, raw = torch.export.Dim("batch"), agent.observations.raw
        examples = {name: torch.stack([raw[name]] * 2) for name in agent.actor.names}
        examples = {n: x.float() if x.is_floating_point() else x for n, x in examples.items()}
        inputs: list[Any] = [examples if len(examples) > 1 else next(iter(examples.values()))]
        shapes: list[Any] = [{n: {0: batch} for n in examples} if len(examples) > 1 else {0: batch}]
        if (memory := agent.blank_memories(2).get("actor")) is not None:
            inputs, shapes = [*inputs, memory], [*shapes, {0: batch}]
        program = torch.export.export(policy, tuple(inputs), dynamic_shapes=tuple(shapes))
        content = io.BytesIO()
        torch.export.save(program, content)
        write_atomically(written := self.path / "policy.pt2", content.getvalue())
        if not onnx:
            return [written]
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            outputs = ["action"] if memory is None else ["action", "next_memory"]
            converted = torch.onnx.export(program, output_names=outputs, verbose=False)
        assert converted is not None
        write_atomically(self.path / "policy.onnx", converted.model_proto.SerializeToString())
        return [written, self.path / "policy.onnx"]
