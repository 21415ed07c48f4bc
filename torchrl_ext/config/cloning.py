"""The `algo` keys of behaviour cloning."""

from dataclasses import dataclass

from torchrl_ext.config.schema import key


@dataclass(kw_only=True)
class CloningConfig:
    name: str = key("bc", "The algorithm")
