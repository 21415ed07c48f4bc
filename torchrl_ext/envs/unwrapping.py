"""What lies inside a `TransformedEnv`, and which methods of an env are replaced."""

from __future__ import annotations

from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv


def nested_envs(env: EnvBase) -> list[EnvBase]:
    """Each `TransformedEnv` from the outside in, and last the env under them all."""
    return [env, *nested_envs(env.base_env)] if isinstance(env, TransformedEnv) else [env]


def innermost(env: EnvBase) -> EnvBase:
    return nested_envs(env)[-1]


def transforms_of(env: EnvBase) -> list[Transform]:
    """Every single transform, in the order in which a step's results pass through them."""
    outer = reversed(nested_envs(env)[:-1])
    return [leaf for each in outer for leaf in leaf_transforms(each.transform)]


def leaf_transforms(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Compose):
        return [transform]
    return [leaf for part in transform.transforms for leaf in leaf_transforms(part)]


def overrides(env: EnvBase, base: type, *methods: str) -> bool:
    """Whether the env or its class has replaced any of these methods of a base class."""
    own, kind = vars(env), type(env)
    return any(m in own or getattr(kind, m, None) is not getattr(base, m) for m in methods)
