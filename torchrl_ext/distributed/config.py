"""The `distributed` keys."""

from dataclasses import dataclass

from torchrl_ext.schema import key


@dataclass(kw_only=True)
class DistributedConfig:
    timeout: float = key(300.0, "Seconds that a rank waits for the others", above=0, high=1e6)
    share_cards: bool = key(False, "Let several ranks use one card; they then talk through gloo")
    check_every: int = key(10, "Iterations between checks that all ranks' weights agree", low=1)
