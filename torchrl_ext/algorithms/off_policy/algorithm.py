"""What algorithms that learn from a replay buffer with one of TorchRL's losses share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from torchrl_ext.algorithms.adam import FlatAdam, flatten_
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.off_policy.distributional import Support
from torchrl_ext.algorithms.off_policy.n_step import STEPS, NStep
from torchrl_ext.algorithms.off_policy.replay import Replay
from torchrl_ext.algorithms.updates import Updates
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import Agent, Explorer
from torchrl_ext.modules.networks import Network
from torchrl_ext.modules.normalizer import LARGEST, too_large

FLAGS = ("reward", "done", "terminated")
LARGEST_UNSCALED = 1e8  # Of an observation that no normaliser clips: its gradients are squared.


class OffPolicy:
    """One rank of such an algorithm. The buffer holds raw observations and the policy's samples.

    A subclass has `make_agent`, `make_loss` and `learn`.

    Attributes:
        metrics: The names of what `learn` returns.
        parts: For each optimiser, the names of the loss's parameters that it trains.
    """

    metrics: ClassVar[tuple[str, ...]]
    parts: ClassVar[dict[str, tuple[str, ...]]]

    def __init__(
        self,
        env: EnvBase,
        config: Any,
        model: ModelConfig,
        ranks: Ranks,
        *,
        total_updates: int,
        fuse: bool | str = "auto",
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.config, self.ranks = config, ranks
        self.agent = agent = self.make_agent(env, config, model).to(ranks.device.torch)
        agent.autocast = autocast
        self._check_network(agent.actor)
        self.support = (
            Support(config).to(ranks.device.torch) if getattr(config, "atoms", 0) else None
        )
        self.loss = loss = self.make_loss(model)
        loss.make_value_estimator(gamma=config.gamma)
        self.optimizers = {
            name: FlatAdam(self._tensors(part), config.lr, config.max_grad_norm)
            for name, part in self.parts.items()
        }
        for tensor in (*(o.weights for o in self.optimizers.values()), *agent.buffers()):
            ranks.broadcast_(tensor)
        SoftUpdate(loss, eps=0.99)  # It only sets the targets up. `move_targets` moves them.
        self._targets = self._flat_targets()
        self.policy = Explorer(agent)
        self._total_frames, self._owed = 0, 0.0
        self._explore()
        frame, self._n_step = self._frame(), None
        if config.n_step > 1:
            self._n_step = NStep(frame, env.batch_size[0], config, ranks.device.torch)
            frame |= {STEPS: torch.zeros(1)}
        self.replay = Replay(frame, config, ranks, self.group)
        self.minibatches = self.replay.minibatches
        state = {
            **{"agent": agent, "loss": loss, "optimizers": self.optimizers},
            **{"targets": self._targets, "data": self.minibatches, "support": self.support},
        }
        self._updates = Updates(self.learn, state, ranks, fuse, total_updates)

    @staticmethod
    def make_agent(env: EnvBase, config: Any, model: ModelConfig) -> Agent:
        raise NotImplementedError

    def make_loss(self, model: ModelConfig) -> Any:
        """A loss on the agent's device, over the keys of `draw`."""
        raise NotImplementedError

    def learn(self) -> Tensor:
        """One update, from `group` minibatches."""
        raise NotImplementedError

    @property
    def group(self) -> int:
        return 1

    def epsilon(self, frames: int) -> float:
        """The probability of a random action, once `random_frames` are over."""
        return 0.0

    def keyed(
        self, network: Network, out_keys: list[str], then: Any = None, more: Sequence[str] = ()
    ) -> TensorDictModule:
        """A network as the loss calls it.

        `then` turns its outputs, and the entries at `more`, into those of `out_keys`.
        """
        keys = ["action" if n == network.action_name else self._key(n) for n in network.names]
        module = _Positional(network, self.agent.autocast, then)
        return TensorDictModule(module, [*keys, *more], out_keys)

    def critics(self, model: ModelConfig) -> list[TensorDictModule]:
        agent, size = self.agent, len(self.agent.head.get_buffer("low"))
        outputs, keys = self.config.atoms or 1, ["state_action_value"]
        networks = [Network("critic", agent.observations, outputs, 1.0, model, size) for _ in "ab"]
        self._check_network(networks[0])
        then = () if self.support is None else (self.support.outputs,)
        keys += ["log_chances"] * len(then)
        return [self.keyed(each.to(self.ranks.device.torch), keys, *then) for each in networks]

    def draw(self) -> TensorDictBase:
        """The next minibatch, with observations scaled by the statistics of now."""
        data, observations = self.minibatches.next(), self.agent.observations

        def seen(prefix: str) -> dict[Any, Tensor]:
            raw = {name: data[prefix + name] for name in observations.names}
            inputs = {self._key(name): value for name, value in observations(raw).items()}
            return inputs | (
                {"allowed": observations.allowed(raw)} if observations.mask_names else {}
            )

        now, after = seen("now."), {**seen("next."), **{name: data[name] for name in FLAGS}}
        now |= {STEPS: data[STEPS]} if STEPS in data else {}
        return TensorDict(
            {**now, "action": data["sample"], "next": after}, [self.config.batch_size]
        )

    def descend(self, part: str, loss: Tensor, measured: Sequence[Tensor]) -> Tensor:
        """Step an optimiser on the mean gradient of the ranks. Returns their mean metrics."""
        optimizer = self.optimizers[part]
        gradients = optimizer.gradients(loss)
        with torch.no_grad():
            flat = self._updates.average(torch.cat([*gradients, torch.stack(list(measured))]))
            gradient, metrics = flat.split([len(optimizer.weights), len(measured)])
            optimizer.step(gradient)
        return metrics

    def move_targets(self, weight: float | Tensor) -> None:
        for part, target in self._targets.items():
            target.lerp_(self.optimizers[part].weights[: len(target)], weight)

    @torch.no_grad()
    def update(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        config, observations = self.config, self.agent.observations
        self._check_sizes(frames := self._frames_of(batch))
        observations.update(observations.read(batch), self.ranks)
        self.replay.add(frames if self._n_step is None else self._n_step(frames))
        self._total_frames += batch.numel() * self.ranks.world_size
        self._explore()
        for optimizer in self.optimizers.values() if config.lr_schedule == "linear" else ():
            optimizer.lr.fill_(config.lr * (1 - progress))
        if self._total_frames >= config.random_frames and self.replay.count:
            self._owed += batch.numel() * config.updates_per_frame / self.group
        count, self._owed = divmod(self._owed, 1)
        rows = []
        for loaded in self.replay.loads(int(count)) if count else ():
            self._updates.warm_up(self._written().values(), self.minibatches.rewind)
            self.minibatches.rewind()
            rows.append(self._updates.run(loaded))
        if rows:
            self._updates.synchronize(self._written().values())
        means = torch.cat(rows).mean(0).tolist() if rows else [None] * len(self.metrics)
        extra = {
            "lr": float(next(iter(self.optimizers.values())).lr),
            "updates": int(count) * self.group,
        }
        return {**dict(zip(self.metrics, means, strict=True)), **extra}

    @property
    def plan(self) -> Plan:
        return self._updates.plan

    def state_dict(self) -> dict[str, Any]:
        counters = {"frames": self._total_frames, "owed": self._owed}
        return {"agent": self.agent.state_dict(), "tensors": self._written(), **counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        for name, tensor in self._written().items():
            tensor.copy_(state["tensors"][name])
        self._total_frames, self._owed = state["frames"], state["owed"]
        self._explore()

    def rank_state(self) -> dict[str, Tensor]:
        return {} if self._n_step is None else self._n_step.state()

    def load_weights(self, state: dict[str, Any]) -> None:
        for name, tensor in self._written().items():
            if name.endswith((".weights", ".target")):
                if (saved := state["tensors"][name]).shape != tensor.shape:
                    raise UsageError(
                        f"The critics of init_from do not fit: {name} has {len(saved):,} numbers "
                        f"there and {len(tensor):,} here. Give them the same inputs and widths."
                    )
                tensor.copy_(saved)

    def count_weights(self) -> int:
        return sum(len(optimizer.weights) for optimizer in self.optimizers.values())

    def _key(self, name: str) -> str:
        """Where an observation lies in a minibatch. Its own name may mean something to the loss."""
        return f"input_{self.agent.observations.names.index(name)}"

    def _check_network(self, network: Network) -> None:
        if batch_norm.running_norms(network):
            warnings.warn(
                f"torchrl_ext: {self.config.name} never updates the statistics of BatchNorm "
                "layers. Use LayerNorm, or ppo.",
                stacklevel=2,
            )

    def _check_sizes(self, frames: Data) -> None:
        """A frame that overflows the loss would stay in the buffer, and end every resumed run."""
        scaled = self.agent.observations.normalizers()
        limits = {
            key: LARGEST if key == "reward" or key.partition(".")[2] in scaled else LARGEST_UNSCALED
            for key, value in frames.items()
            if key != "sample" and value.is_floating_point() and value.numel()
        }
        peaks = torch.stack([frames[key].abs().max() for key in limits]).tolist()
        for (key, limit), peak in zip(limits.items(), peaks, strict=True):
            if peak > limit:
                name = key.partition(".")[2]
                raise too_large(f"an observation {name!r}" if name else "a reward", limit)

    def _explore(self) -> None:
        random = self._total_frames < self.config.random_frames
        self.policy.epsilon.fill_(1.0 if random else self.epsilon(self._total_frames))

    def _tensors(self, names: Sequence[str]) -> list[Any]:
        """The trained parameters under these attributes of the loss, in a fixed order."""
        found = []
        for name in names:
            source = getattr(self.loss, name.removeprefix("target_"))
            if isinstance(source, Tensor):
                found.append(source)
                continue
            keys = sorted((k for k, v in source.items(True, True) if v.requires_grad), key=str)
            found += [getattr(self.loss, name).get(key) for key in keys]
        return found

    def _flat_targets(self) -> dict[str, Tensor]:
        """An optimiser's first parameters may have a target, which lies flat as they do."""
        children = dict(self.loss.named_children())
        return {
            part: flatten_(self._tensors([f"target_{names[0]}"]))
            for part, names in self.parts.items()
            if f"target_{names[0]}" in children
        }

    def _written(self) -> dict[str, Tensor]:
        tensors = {f"{part}.target": target for part, target in self._targets.items()}
        for part, optimizer in self.optimizers.items():
            named = {"weights": optimizer.weights, **optimizer.state()}
            tensors |= {f"{part}.{name}": tensor for name, tensor in named.items()}
        return tensors

    def _frame(self) -> Data:
        """Zeros like one frame of the buffer."""
        head, raw = self.agent.head, self.agent.observations.raw
        frame = {
            prefix + name: value.float() if value.is_floating_point() else value
            for prefix in ("now.", "next.")
            for name, value in raw.items()
        }
        flags = {name: torch.zeros(1, dtype=torch.bool) for name in FLAGS}
        sample = head.mode(torch.zeros(1, head.inputs))[0]
        return {**frame, **flags, "reward": torch.zeros(1), "sample": sample}

    def _frames_of(self, batch: TensorDictBase) -> Data:
        observations, after = self.agent.observations, batch.get("next")
        data = {name: after.get(name).reshape(*batch.shape, 1) for name in FLAGS}
        data["sample"], now = batch.get(self.agent.keys["sample"]), observations.read(batch)
        for name, final in observations.read(after).items():
            # An env that has no final observation gives NaN. The last one before it stands in.
            data[f"now.{name}"], data[f"next.{name}"] = (
                now[name],
                now[name].where(final.isnan(), final),
            )
        like = self.minibatches.data
        return {name: value.flatten(0, 1).to(like[name].dtype) for name, value in data.items()}


class _Positional(nn.Module):
    def __init__(self, network: Network, autocast: Callable[[], Any], then: Any) -> None:
        super().__init__()
        self.network, self._autocast, self._then = network, autocast, then

    def forward(self, *inputs: Tensor) -> Any:
        with self._autocast():
            outputs, _ = self.network(dict(zip(self.network.names, inputs, strict=False)), None)
        more = inputs[len(self.network.names) :]
        return outputs if self._then is None else self._then(outputs, *more)
