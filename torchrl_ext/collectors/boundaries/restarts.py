"""Lets a `SerialEnv` or a `ParallelEnv` start again while traces still refer to its old specs.

Such an env takes the parts of its specs from its metadata, and locks them. When it is closed it
drops the locked whole, and counts on the garbage collector to free the parts for the next start.
"""

from __future__ import annotations

from torchrl.data import Composite
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase


def allow_restart(env: EnvBase) -> None:
    """Give the metadata parts of its own, which nothing has locked."""
    found = vars(env).get("meta_data") if isinstance(env, BatchedEnvBase) else None
    if found is not None:
        for metadata in found if isinstance(found, list) else [found]:
            metadata.specs = _unlocked(metadata.specs)


def _unlocked(spec: Composite) -> Composite:
    """A copy with the same leaves, so that bounds which are changed in place still last."""
    copy = spec.clone().unlock_()
    for key, leaf in spec.items(True, True):
        copy[key] = leaf
    return copy
