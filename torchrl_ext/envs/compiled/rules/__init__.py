"""The rules: what the compiler knows of Python, NumPy and pandas. Importing a module lists its own."""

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
]
