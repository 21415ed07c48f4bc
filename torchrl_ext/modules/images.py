"""Which observations are images, and how they reach a CNN."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn

from torchrl_ext.modules.normalizer import Normalizer

MOST_COLOURS = 4
LEAST_SIDE = 3  # Of a board. A table of numbers with two dimensions has to be larger than that:
LEAST_SQUARE, LEAST_OBLONG = 16, 36


class Image(nn.Module):
    """Scales an image, and puts its planes first. Stacked frames become further planes.

    Args:
        layout: A letter for each dimension: frames (t), channels (c), height and width.
        peak: What the values are divided by.
        normalizer: In place of that, for values without bounds.
    """

    def __init__(self, layout: str, peak: float, normalizer: Normalizer | None = None) -> None:
        super().__init__()
        self.layout, self.peak, self.normalizer = layout, peak, normalizer

    def forward(self, pixels: Tensor) -> Tensor:
        if self.normalizer is not None:
            pixels = self.normalizer(pixels)
        pixels = pixels.unsqueeze(-3) if self.layout == "hw" else pixels
        pixels = pixels.movedim(-1, -3) if self.layout.endswith("c") else pixels
        pixels = pixels.flatten(-4, -3) if self.layout.startswith("t") else pixels
        if self.layout != "hwc" and pixels.is_cpu:
            # Its convolutions are faster if a pixel's channels are adjacent.
            pixels = pixels.movedim(-3, -1).contiguous().movedim(-1, -3)
        return pixels.float() if self.peak == 1 else pixels.float() / self.peak

    def planes(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The shape of the result, for an image of this one."""
        size = dict(zip(self.layout, shape, strict=True))
        return size.get("t", 1) * size.get("c", 1), size["h"], size["w"]


def uint8_layout(shape: tuple[int, ...]) -> str:
    """The channels of an image with three dimensions lie at its shorter end."""
    if len(shape) == 2:
        return "hw"
    return "hwc" if shape[-1] < shape[0] else "chw"


def guess_layout(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    """The likeliest layout of an observation, or "flat" if it is no image."""
    if len(shape) == 2:
        least = LEAST_SQUARE if shape[0] == shape[1] else LEAST_OBLONG
        return "hw" if dtype is torch.uint8 or min(shape) >= least else "flat"
    if len(shape) not in (3, 4):
        return "flat"
    stacked = "t" if len(shape) == 4 else ""
    first, middle, last = shape[-3:]
    sides = {"hwc": (first, middle), "chw": (middle, last)}
    possible = [layout for layout, pair in sides.items() if min(pair) >= LEAST_SIDE]
    if not possible:
        return "flat" if dtype is not torch.uint8 else stacked + uint8_layout(shape[-3:])
    planes = {"hwc": last, "chw": first}
    for sign in (  # The first of these that holds for just one layout decides.
        lambda layout: True,
        lambda layout: planes[layout] <= MOST_COLOURS,
        lambda layout: len(set(sides[layout])) == 1,
        lambda layout: 2 * planes[layout] <= min(sides[layout]),
        lambda layout: planes[layout] >= 2 * max(sides[layout]),
    ):
        found = list(filter(sign, possible))
        if len(found) == 1 and not _is_strip(sides[found[0]]):
            return stacked + found[0]
    layout = stacked + uint8_layout(shape[-3:])
    warnings.warn(
        f"torchrl_ext: the shape {shape} of {name!r} does not show where its channels are, so it "
        f"is taken for {layout}. Set model.image_layout to {stacked}hwc, {stacked}chw or flat.",
        stacklevel=2,
    )
    return layout


def _is_strip(sides: tuple[int, int]) -> bool:
    return min(sides) <= MOST_COLOURS and max(sides) > 4 * min(sides)
