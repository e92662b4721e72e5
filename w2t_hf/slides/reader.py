"""A slide's pixels. Every position is in level-0 pixels, and whatever was not scanned is white."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import openslide
from PIL import Image

from w2t_hf.slides.jpeg_tiles import JpegPyramid
from w2t_hf.slides.scale import parse_mpp, stated_mpp

# No more than this side is decoded at once, so a slide with no pyramid needs no more memory than one with.
BLOCK = 2048


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """RGB `pixels`. The corner of `pixels[row, column]` is exactly `origin + (column, row) * downsample` in level 0."""

    pixels: np.ndarray
    origin: tuple[int, int]
    downsample: int


class Slide:
    """Any file that OpenSlide opens, or a plain image. `mpp` overrules the file's scale. Threads may share one."""

    def __init__(self, path: str | Path, *, mpp: float | None = None) -> None:
        self.path = Path(path)
        self._given_mpp = None if mpp is None else parse_mpp(mpp)
        self._source = _open(self.path)
        self.size: tuple[int, int] = self._source.dimensions
        self._downsamples, self._level_sizes = self._source.level_downsamples, self._source.level_dimensions
        stated = self._source.properties
        whole = Box(0, 0, *self.size)._asdict()
        self.bounds = Box(*(int(stated.get(f"openslide.bounds-{key}", value)) for key, value in whole.items()))
        self._jpeg = JpegPyramid(self.path) if stated.get("openslide.vendor") in ("aperio", "generic-tiff") else None

    @cached_property
    def mpp(self) -> float:
        """Microns per level-0 pixel. Raises ValueError if the file's scale is missing or cannot be believed."""
        return self._given_mpp or stated_mpp(self._source.properties, self.path.name)

    def read_region(
        self, x: int, y: int, width: int, height: int, *, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """A level-0 box as an RGB array, resized to `size` (width, height) from the smallest level that is sharp."""
        columns, rows = size or (width, height)
        level = self._source.get_best_level_for_downsample(width / columns * 1.01)
        step = max(1, int(BLOCK * self._downsamples[level] * columns / width + 0.5))
        if max(columns, rows) <= step:
            return self._read_block(Box(x, y, width, height), level, (columns, rows))
        pixels = np.empty((rows, columns, 3), np.uint8)
        for (top, bottom), (left, right) in product(*(pairwise([*range(0, n, step), n]) for n in (rows, columns))):
            x0, x1 = (x + round(edge * width / columns) for edge in (left, right))
            y0, y1 = (y + round(edge * height / rows) for edge in (top, bottom))
            box = Box(x0, y0, x1 - x0, y1 - y0)
            pixels[top:bottom, left:right] = self._read_block(box, level, (right - left, bottom - top))
        return pixels

    def thumbnail(self, max_side: int = 2048) -> Thumbnail:
        """The scanned area, shrunk by the least power of two that fits it in `max_side`."""
        x, y, width, height = self.bounds
        downsample = 2 ** max(0, math.ceil(math.log2(max(width, height) / max_side)))
        columns, rows = math.ceil(width / downsample), math.ceil(height / downsample)
        pixels = self.read_region(x, y, columns * downsample, rows * downsample, size=(columns, rows))
        return Thumbnail(pixels, (x, y), downsample)

    def _read_block(self, box: Box, level: int, size: tuple[int, int]) -> np.ndarray:
        scale = self._downsamples[level]
        x, y, width, height = (round(value / scale) for value in box)
        width, height, pixels = max(width, 1), max(height, 1), None
        if tiles := self._jpeg and self._jpeg.levels.get(self._level_sizes[level]):
            with suppress(ValueError):  # OpenSlide has the last word on a tile that does not decode cleanly.
                pixels = tiles.read(x, y, width, height, size)
        if pixels is None:
            try:
                region = self._source.read_region((box.x, box.y), level, (width, height))
            except openslide.OpenSlideError as error:
                raise OSError(f"{self.path.name} is damaged near {box[:2]}: {error}. Copy it again.") from error
            white = Image.new("RGB", region.size, "white")
            white.paste(region, mask=region)
            pixels = np.array(white)
        if pixels.shape[1::-1] == size:
            return pixels
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if width > size[0] else cv2.INTER_CUBIC)

    def close(self) -> None:
        self._source.close()
        if self._jpeg:
            self._jpeg.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(path: Path) -> openslide.AbstractSlide:
    if not path.is_file():
        raise FileNotFoundError(f"There is no slide file at {path}.")
    try:
        if openslide.OpenSlide.detect_format(path):
            return openslide.OpenSlide(path)
        with Image.open(path) as image:
            if image.mode in ("I", "F") or image.mode.startswith("I;"):
                raise OSError("it has one channel of more than 8 bits, and is not a brightfield image")
            return openslide.ImageSlide(image.convert("RGBA"))
    except Image.DecompressionBombError:
        raise ValueError(
            f"{path.name} has no tiles and is too large to load whole. "
            "Convert it: vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg --Q 90"
        ) from None
    except (openslide.OpenSlideError, OSError) as error:
        raise OSError(
            f"{path.name} cannot be read as a slide or image ({error}). "
            "If it is cut short, copy it again; if OpenSlide lacks its format, convert it to a tiled TIFF."
        ) from error
