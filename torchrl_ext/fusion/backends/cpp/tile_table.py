"""Python's side of tile.cpp."""

from __future__ import annotations

import numpy as np

from torchrl_ext.fusion.backends.cpp import compiler
from torchrl_ext.fusion.backends.cpp.tiling import TiledKernel


def tile_source() -> str:
    return compiler.read("tile.cpp")


class TileTable:
    """A tiled kernel as numbers.

    First come the tiles, the cycles, where the two lists of calls begin, and the most pointers of
    any call. A call is a function, its scalars, a count and so many `Pointer`s. Zero ends a list.

    Args:
        kernel: The kernel.
        functions: The address of each compiled function, by its source.
    """

    def __init__(self, kernel: TiledKernel, functions: dict[str, int]) -> None:
        self._scalars = {each: np.array(each.scalars, np.float64) for each in kernel.functions}
        most = max(len(each.operands) for each in kernel.functions)
        words = [kernel.tiles, int(kernel.cycles), 0, 0, most]
        for start, calls in ((2, kernel.calls), (3, kernel.last_calls)):
            words[start] = len(words)
            for each, pointers in calls:
                words += [functions[each.source], self._scalars[each].ctypes.data, len(pointers)]
                words += [word for pointer in pointers for word in pointer]
            words.append(0)
        self._words = np.array(words, np.int64)
        self.address = self._words.ctypes.data
