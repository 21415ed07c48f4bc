"""The samplers of NumPy and of `random`, written so that they can be both run and compiled.

The compiler interprets this source, in which any parameter may be symbolic. So no shape depends
on a value, loops have constant lengths or end soon, and each operation is a cost at run time.
"""

from torchrl_ext.envs.compiled.samplers.numpy_generator import Generator
from torchrl_ext.envs.compiled.samplers.numpy_legacy import RandomState
from torchrl_ext.envs.compiled.samplers.python_random import Random
from torchrl_ext.envs.compiled.samplers.stream import Stream

__all__ = ["Generator", "Random", "RandomState", "Stream"]
