"""The policies of formats 1 and 2, whose weights go by the position of each observation."""

from __future__ import annotations

import warnings
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.inputs import choose_inputs, is_bookkeeping, observed_by
from torchrl_ext.modules.weights import checkpoint_names
from torchrl_ext.runs.env_description import DescribedEnv, describe


def finish_policy(policy: dict[str, Any], model: ModelConfig, env: EnvBase | None) -> Any:
    """Work out the inputs as the run did, and name the weights by them.

    Args:
        policy: A checkpoint's, of any format.
        model: The keys that it was trained with.
        env: Stands for the one that it was trained in. Neither format 1 nor the copy of a teacher
            in format 2 describes that.
    """
    if "by_position" not in policy:
        return policy
    description, weights = policy["env"], policy["by_position"]
    if description is None:
        assert env is not None
        description = describe(env)
    description = {part: value for part, value in description.items() if part != "used"}
    observed, is_version_1 = observed_by(DescribedEnv(description)), policy["version"] == 1
    if is_version_1:  # It left out even a simulator's own entry that has such a name.
        for name in filter(is_bookkeeping, observed):
            observed[name] = observed[name]._replace(entry=None)
    with warnings.catch_warnings(action="ignore"):  # The run has told of its guesses.
        inputs = choose_inputs(observed, model, "head.low" not in weights, guess=not is_version_1)
    names = checkpoint_names(
        (k.replace("head.numbers.", "head.continuous.") for k in weights), inputs
    )
    named = dict(zip(names, weights.values(), strict=True))
    return {"env": description, "inputs": inputs.state_dict(), "weights": named}
