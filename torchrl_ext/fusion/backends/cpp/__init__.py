"""The back end for the CPU: ops become small C++ kernels, and a driver runs whole rollouts.

An op is lowered by the rule of its name (`pointwise`, `reductions`, `indexing`, `matmul`, `random`)
to `primitives`. `kernels` joins those into loops and writes them as C++, and `compiler` builds it.
"""
