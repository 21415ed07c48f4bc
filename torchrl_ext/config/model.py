"""The `model` keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError

Layout = Literal["hw", "hwc", "chw", "thwc", "tchw", "flat"]


@dataclass(kw_only=True)
class ModelConfig:
    hidden: list[int] = key([64, 64], "The hidden layer sizes", low=1, high=16_384)
    critic_hidden: list[int] | None = key(
        None, "The critic's hidden layer sizes; null is model.hidden", low=1, high=16_384
    )
    activation: Literal["tanh", "relu", "elu", "silu"] = key("tanh", "tanh, relu, elu or silu")
    init: Literal["orthogonal", "uniform"] = key(
        "orthogonal", "First weights of the hidden and last layers; uniform is torch's default"
    )
    recurrent: Literal["gru", "lstm"] | None = key(None, "A gru or lstm before the hidden layers")
    recurrent_size: int = key(64, "The size of the recurrent hidden state", low=1, high=16_384)
    shared_cnn: bool = key(False, "In PPO, the actor and the critic share each image's CNN")
    actor_keys: list[str] | None = key(None, "What the actor sees; null is all but 'critic'")
    critic_keys: list[str] | None = key(None, "What the critic sees; null is all")
    normalize_observations: bool = key(
        True, "Scale observations by the running mean and standard deviation"
    )
    image_layout: Layout | dict[str, Layout] | None = key(
        None, "hw, hwc, chw, thwc, tchw or flat, or those by name; null goes by the shape"
    )
    action_mask: str | None = key(
        "action_mask", "The observation that masks discrete actions, if any"
    )
    scale_actions: bool = key(True, "In PPO, actions from -1 to 1 are stretched to the bounds")
    action_scale: float = key(1.0, "In PPO, multiplies continuous actions", above=0)
    action_range: float | list[float] | None = key(
        None, "Clips continuous actions to +/- this, or to [low, high]; sac, crossq and td3 span it"
    )
    state_dependent_std: bool = key(False, "In PPO, the actor gives the standard deviation too")
    squash_mean: bool = key(False, "In PPO and bc, a tanh keeps mean actions within their bounds")
    std_type: Literal["log", "scalar"] = key(
        "log", "PPO learns the log of the standard deviation, or as a scalar the value itself"
    )
    log_std_init: float = key(
        0.0, "The first log standard deviation of continuous actions", low=-20, high=5
    )
    factory: str | None = key(None, "FILE:FUNCTION that builds your own networks")

    def hidden_of(self, role: str) -> list[int]:
        return self.hidden if role == "actor" or self.critic_hidden is None else self.critic_hidden

    def input_keys(self) -> tuple[object, ...]:
        """The values that choose the observations and their encodings, whatever their order."""
        names = [
            None if keys is None else set(keys) for keys in (self.actor_keys, self.critic_keys)
        ]
        return *names, self.normalize_observations, self.image_layout, self.action_mask

    def check(self) -> None:
        stated = self.action_range
        ends = stated if isinstance(stated, list) else [0, 1 if stated is None else stated]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise UsageError(
                f"model.action_range is a number above 0 or [low, high], not {stated}."
            )
        if self.factory is not None and self.critic_hidden is not None:
            raise UsageError("model.factory builds whole networks; leave model.critic_hidden out.")
        if self.factory is not None and self.recurrent is not None:
            raise UsageError("model.factory builds whole networks; leave model.recurrent out.")
        if [] in (self.actor_keys, self.critic_keys):
            raise UsageError("model.actor_keys and model.critic_keys cannot be empty; null is all.")
