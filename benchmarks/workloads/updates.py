"""The updates on which `fuse` is measured, written as TorchRL users write them.

`build(name, width)` returns `update(batch) -> losses`, a function that draws a batch, and the loss
module. Nothing here comes from `torchrl_ext`, and the optimiser has its default settings.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, OneHot
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import (
    ClipPPOLoss,
    DQNLoss,
    HardUpdate,
    LossModule,
    SACLoss,
    SoftUpdate,
    TD3Loss,
)

OBSERVATIONS, ACTIONS = 17, 6
BATCH = {"ppo": 64, "dqn": 128, "sac": 256, "td3": 256}
SPEC = Bounded(-1.0, 1.0, (ACTIONS,))

Update = Callable[[TensorDictBase], TensorDictBase]


def mlp(inputs: int, outputs: int, width: int, activation: type[nn.Module] = nn.ReLU) -> MLP:
    return MLP(inputs, outputs, num_cells=[width, width], activation_class=activation)


def gaussian_actor(network: nn.Module) -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=SPEC,
        distribution_class=TanhNormal,
        default_interaction_type="random",
        return_log_prob=True,
    )


def q_network(width: int) -> ValueOperator:
    return ValueOperator(mlp(OBSERVATIONS + ACTIONS, 1, width), ["action", "observation"])


def make_loss(name: str, width: int) -> LossModule:
    if name == "ppo":
        mean = mlp(OBSERVATIONS, ACTIONS, width, nn.Tanh)
        actor = gaussian_actor(nn.Sequential(mean, AddStateIndependentNormalScale(ACTIONS)))
        critic = ValueOperator(mlp(OBSERVATIONS, 1, width, nn.Tanh))
        return ClipPPOLoss(actor, critic, normalize_advantage=True)
    if name == "sac":
        network = nn.Sequential(mlp(OBSERVATIONS, 2 * ACTIONS, width), NormalParamExtractor())
        return SACLoss(gaussian_actor(network), q_network(width))
    if name == "td3":
        network = nn.Sequential(mlp(OBSERVATIONS, ACTIONS, width), nn.Tanh())
        actor = TensorDictModule(network, ["observation"], ["action"])
        return TD3Loss(actor, q_network(width), action_spec=SPEC)
    actor = QValueActor(mlp(OBSERVATIONS, ACTIONS, width), spec=OneHot(ACTIONS))
    return DQNLoss(actor, delay_value=True)


def draw_batch(size: int, discrete: bool) -> TensorDict:
    done = torch.rand(size, 1) < 0.05
    following = {"observation": torch.randn(size, OBSERVATIONS), "reward": torch.randn(size, 1)}
    return TensorDict(
        observation=torch.randn(size, OBSERVATIONS),
        action=OneHot(ACTIONS).rand((size,)) if discrete else 0.9 * SPEC.rand((size,)),
        action_log_prob=0.1 * torch.randn(size) - 4,
        advantage=torch.randn(size, 1),
        value_target=torch.randn(size, 1),
        next={**following, "done": done, "terminated": done.clone()},
        batch_size=[size],
    )


def build(
    name: str, width: int, device: torch.device | str = "cpu"
) -> tuple[Update, Callable[[], TensorDict], LossModule]:
    loss = make_loss(name, width).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
    targets = None
    if name == "dqn":
        targets = HardUpdate(loss, value_network_update_interval=20)
    elif name != "ppo":
        targets = SoftUpdate(loss, eps=0.995)

    def update(batch: TensorDictBase) -> TensorDictBase:
        terms = loss(batch)
        terms = terms.select(*(key for key, _ in terms.items() if key.startswith("loss")))
        optimizer.zero_grad()
        sum(terms.values()).backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()
        if targets is not None:
            targets.step()
        return terms.detach()

    return update, lambda: draw_batch(BATCH[name], name == "dqn"), loss
