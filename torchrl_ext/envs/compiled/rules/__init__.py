"""What the compiler knows of Python, NumPy and pandas. Importing a module lists its rules."""

from torchrl_ext.envs.compiled.rules import (
    arrays,
    attributes,
    builtins,
    dataframes,
    draws,
    indexing,
    mappings,
    operators,
    reductions,
    sequences,
    sets,
)

__all__ = [
    "arrays",
    "attributes",
    "builtins",
    "dataframes",
    "draws",
    "indexing",
    "mappings",
    "operators",
    "reductions",
    "sequences",
    "sets",
]
