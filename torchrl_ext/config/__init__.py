"""Config keys, presets, YAML files and overrides.

Nothing here imports torch, so that `--help` and most mistakes are answered at once.
"""
