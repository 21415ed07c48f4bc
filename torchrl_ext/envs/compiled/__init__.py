"""Compiles a plain Gymnasium env into a batched one whose state lies in tensors.

See docs/compile.md. Its stages, in the order in which an env meets them:

    state/world.py   builds on one real env, and finds what the others have drawn differently
    python/          reads the source of `step` and `reset`, for all envs at once
    rules/           the closed list of what it knows of Python, NumPy and pandas
    samplers/        the draws of NumPy and `random`, which are read like an env's own code
    state/           lays out all that outlasts a step as two rows of numbers
    graph/           the result, and its back ends: C++ for the CPU, torch for accelerators
    checks/          trials, steering, and the comparison with the real env

`analysis.py` reads until the layout is stable, and `compilation.py` takes that through the checks.
`runner.py` runs a program, with its repairs and audits, and `env.py` is the TorchRL env.
"""
