"""Matrix multiplications, timed beside the contenders to show what the machine can do."""

import numpy as np
import torch

from measuring.rounds import call_rate


def square(matmul=torch.matmul, convert=torch.as_tensor, size=1024):
    """A function that multiplies two float32 matrices, and returns its FLOPs."""
    left, right, out = (convert(torch.rand(size, size)) for _ in range(3))

    def run():
        matmul(left, right, out=out)
        return 2 * size**3

    return run


def fastest():
    """The `square`, of torch's and NumPy's at some sizes, that does most in a second."""
    libraries = ((torch.matmul, torch.as_tensor), (np.matmul, torch.Tensor.numpy))
    runs = [square(*library, size) for library in libraries for size in (384, 768, 1536)]
    return max(runs, key=lambda run: max(call_rate(run) for _ in range(4)))
