"""A stand-in for NVIDIA's libraries, on which a real CUDA build of torch runs without a GPU.

Real are torch's host code for every CUDA kernel, its allocator, streams, generators, `CUDAGraph`,
autograd's device threads and `ProcessGroupNCCL`, and Inductor and Triton down to the machine code.
A launch does nothing. The CPU then fills in the results: with the same op, or for a Triton kernel
with Triton's interpreter.

So it shows nothing of speed, of races between streams, or of a GPU's arithmetic. Its rules of
capture and cuDNN's layout of weights are written from documentation and from torch's source.

    install.py       makes the virtual environment, and builds native/
    startup.py       runs when its Python starts
    runtime.py       counts and limits, for tests
    kernels.py       the values of torch's kernels
    cuda_only.py     those of the ops that the CPU lacks
    graphs.py        captures and replays the work that gives values
    interpreter.py   the values of Inductor's kernels
"""

import os

ACTIVE = "CUDA_STAND_IN" in os.environ
