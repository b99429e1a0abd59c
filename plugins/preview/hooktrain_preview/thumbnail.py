"""Renders an image with Unicode block characters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.color import Color
from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.text import Text

_SHADE_CHARACTERS = " ░▒▓█"


def is_image(value: object) -> bool:
    """Return whether `value` is a numeric array of at least 8 × 8 with 1, 3 or 4 channels, or no channel axis.

    An array with an aspect ratio above 3 is treated as a time series, not as an image.
    """
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.ndim < 2:
        return False
    short_side, long_side = sorted(value.shape[:2])
    return value.shape[2:] in ((), (1,), (3,), (4,)) and short_side >= 8 and long_side <= 3 * short_side


class Thumbnail:
    """A Rich renderable that shows a downsampled, min-max normalized image, with two pixels per character.

    Args:
        image: An array for which `is_image` is true. An alpha channel is ignored.
        max_size: The maximum height and width, in pixels.
    """

    def __init__(self, image: NDArray[Any], max_size: int) -> None:
        pixels = np.nan_to_num(np.atleast_3d(image)[..., :3].astype(float), posinf=0, neginf=0)
        scale = min(1, max_size / max(pixels.shape[:2]))
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
        for axis, bin_count in enumerate([height + height % 2, width]):
            bin_edges = np.linspace(0, pixels.shape[axis], min(bin_count, pixels.shape[axis]) + 1).round().astype(int)
            bins = np.split(pixels, bin_edges[1:-1], axis)
            pixels = np.stack([bin_pixels.mean(axis) for bin_pixels in bins], axis)
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        pixels = np.pad(pixels, [(0, len(pixels) % 2), (0, 0), (0, 0)], "edge")
        self._pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        has_color = console.color_system in ("256", "truecolor") and not console.no_color
        for top_row, bottom_row in zip(self._pixels[::2], self._pixels[1::2], strict=True):
            line = Text(no_wrap=True, overflow="crop")
            for top, bottom in zip(top_row, bottom_row, strict=True):
                if has_color:
                    line.append("▀", Style(color=Color.from_rgb(*255 * top), bgcolor=Color.from_rgb(*255 * bottom)))
                else:
                    brightness = (top + bottom).mean() / 2
                    line.append(_SHADE_CHARACTERS[round(brightness * (len(_SHADE_CHARACTERS) - 1))])
            yield line
