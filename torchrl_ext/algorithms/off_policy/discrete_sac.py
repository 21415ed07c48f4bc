"""The head and the loss of SAC for discrete actions (Christodoulou, 2019)."""

from __future__ import annotations

import math
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch.distributions import Categorical
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import DiscreteSACLoss

from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import action_specs, choices, is_numeric, joint_specs
from torchrl_ext.modules.heads.discrete import JointHead

# The default target, as a share of the most entropy. The paper's 0.98 keeps a policy near random.
ENTROPY_SHARE = 0.5


def suits(env: EnvBase) -> bool:
    """Ranges of whole numbers alone count as continuous actions, which are rounded."""
    specs = action_specs(env).values()
    return all(choices(spec, math.inf) for spec in specs) and not all(map(is_numeric, specs))


def make_head(env: EnvBase, config: SACConfig, model: ModelConfig) -> JointHead:
    head = JointHead(joint_specs(env, "sac"))
    if config.atoms is not None or model.action_range is not None:
        raise UsageError(
            "algo.atoms and model.action_range are for continuous actions, and this env has none. "
            "Leave them out, or set them to null."
        )
    most = math.log(head.inputs)
    if config.target_entropy is not None and not 0 < config.target_entropy < most:
        raise UsageError(
            f"The entropy of {head.inputs} options lies between 0 and {most:.3g}, so "
            f"algo.target_entropy={config.target_entropy:g} cannot be reached. Give a value "
            "between those, or leave it out."
        )
    return head


class MaskedLoss(DiscreteSACLoss):
    """Each frame's target entropy is the same share of the most that its action mask allows.

    A fixed target may lie beyond that, and would then raise the entropy's weight without end.
    """

    # TorchRL's losses want each subclass to declare these.
    actor_network: Any
    qvalue_network: Any
    actor_network_params: Any
    qvalue_network_params: Any
    target_actor_network_params: Any
    target_qvalue_network_params: Any

    def __init__(
        self, logits: TensorDictModule, critics: Any, head: JointHead, config: SACConfig
    ) -> None:
        most, target = math.log(head.inputs), config.target_entropy
        share = ENTROPY_SHARE if target is None else target / most
        actor = ProbabilisticActor(
            logits,
            ["logits"],
            distribution_class=Categorical,
            distribution_kwargs={"validate_args": False},
        )
        super().__init__(
            actor,
            critics,
            action_space="categorical",
            num_actions=head.inputs,
            loss_function="l2",
            alpha_init=config.alpha_init,
            target_entropy=share * most,
            deactivate_vmap=True,
        )
        self._share, self._count_options = share, head.count_options

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        terms = super().forward(data)
        if "allowed" in data:
            targets = self._share * self._count_options(data["allowed"]).log()
            weights = data.get(WEIGHT, None)
            target = (
                targets.mean() if weights is None else (targets * weights).sum() / weights.sum()
            )
            terms["loss_alpha"] = terms["loss_alpha"] + self.log_alpha * (
                self.target_entropy - target
            )
        return terms
