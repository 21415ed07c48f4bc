"""Which observations are images, and how they reach a CNN."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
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


def image_for(name: str, spec: Any, peak: float, config: ModelConfig) -> Image | None:
    """The preprocessing of an observation that is an image. `peak` is its largest value."""
    shape, stated = tuple(spec.shape[1:]), config.image_layout
    layout: Any = stated.get(name) if isinstance(stated, dict) else stated
    if layout not in (None, "flat") and len(layout or "") != len(shape):
        if isinstance(stated, dict):
            raise UsageError(
                f"model.image_layout gives {layout} for {name!r}, which has the shape {shape}. "
                "A layout has one letter for each dimension."
            )
        layout = None
    # The user's own networks get what they always have, unless a layout is stated.
    if layout is None and (config.version == 1 or (config.factory and not config.shared_cnn)):
        if spec.dtype is not torch.uint8 or len(shape) not in (2, 3):
            return None
        return Image("hw" if len(shape) == 2 else "hwc" if shape[-1] < shape[0] else "chw", 255)
    if (layout := layout or _guess(name, shape, spec.dtype)) == "flat":
        return None
    if spec.dtype is torch.uint8 or (0 < peak < 2**16):
        return Image(layout, min(peak, 255) or 255 if spec.dtype is torch.uint8 else peak)
    return Image(
        layout, 1, Normalizer(shape, bounded=True) if config.normalize_observations else None
    )


def _guess(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    if len(shape) == 2:
        least = LEAST_SQUARE if shape[0] == shape[1] else LEAST_OBLONG
        return "hw" if dtype is torch.uint8 or min(shape) >= least else "flat"
    if len(shape) not in (3, 4):
        return "flat"
    stacked, (first, middle, last) = "t" * (len(shape) - 3), shape[-3:]
    sides = {"hwc": (first, middle), "chw": (middle, last)}
    possible = [layout for layout, pair in sides.items() if min(pair) >= LEAST_SIDE]
    if not possible:
        return "flat" if dtype is not torch.uint8 else stacked + ("hwc" if last < first else "chw")
    planes = {"hwc": last, "chw": first}
    for sign in (  # The first of these that holds for just one layout decides.
        lambda layout: True,
        lambda layout: planes[layout] <= MOST_COLOURS,
        lambda layout: len(set(sides[layout])) == 1,
        lambda layout: 2 * planes[layout] <= min(sides[layout]),
        lambda layout: planes[layout] >= 2 * max(sides[layout]),
    ):
        if len(found := list(filter(sign, possible))) == 1 and not _is_strip(sides[found[0]]):
            return stacked + found[0]
    layout = stacked + ("hwc" if last < first else "chw")
    warnings.warn(
        f"torchrl_ext: the shape {shape} of {name!r} does not show where its channels are, so it "
        f"is taken for {layout}. Set model.image_layout to {stacked}hwc, {stacked}chw or flat.",
        stacklevel=2,
    )
    return layout


def _is_strip(sides: tuple[int, int]) -> bool:
    return min(sides) <= MOST_COLOURS and max(sides) > 4 * min(sides)
