"""The grid of patches over a slide's tissue, and its picture."""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from w2t_hf.files import atomic_file
from w2t_hf.slides.reader import Slide, Thumbnail
from w2t_hf.slides.tissue import tissue_mask

MASK_MPP, MASK_SIDE, PICTURE_SIDE = 8, 4096, 1024
MIN_TISSUE = 0.25
MAX_ENLARGEMENT = 1.5
# A 0.252 mpp scan is halved, not resampled by 1.98, which would blur it and gain nothing.
SCALE_TOLERANCE = 0.015
# Patches are read down strips this many wide, so that a tile which two rows share is still in the cache.
STRIP = 32


@dataclass(frozen=True, eq=False)
class Tiling:
    """Squares of `extent` level-0 pixels with their top-left corners at `coords`, each read at `patch_size`."""

    slide: Slide
    coords: np.ndarray
    extent: int
    patch_size: int
    thumbnail: Thumbnail
    mask: np.ndarray

    def read(self, indices: slice) -> np.ndarray:
        size = (self.patch_size, self.patch_size)
        corners = self.coords[indices].tolist()
        return np.stack([self.slide.read_region(x, y, self.extent, self.extent, size=size) for x, y in corners])

    def save_picture(self, path: Path) -> None:
        """The slide with its tissue outlined in green and its patches in black."""
        zoom = PICTURE_SIDE / max(self.mask.shape)
        size = [max(1, round(side * zoom)) for side in self.mask.shape[::-1]]
        picture = cv2.resize(self.thumbnail.pixels, size, interpolation=cv2.INTER_AREA)
        squares, scale = picture.copy(), zoom / self.thumbnail.downsample
        for x, y in (self.coords - self.thumbnail.origin) * scale:
            far = (round(x + self.extent * scale), round(y + self.extent * scale))
            cv2.rectangle(squares, (round(x), round(y)), far, (0, 0, 0))
        picture = cv2.addWeighted(picture, 0.6, squares, 0.4, 0)
        mask = cv2.resize(self.mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
        cv2.drawContours(picture, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, (0, 200, 0), 2)
        with atomic_file(path) as partial:
            Image.fromarray(picture).save(partial, "JPEG", quality=85)


def tile_slide(slide: Slide, *, mpp: float, patch_size: int) -> Tiling:
    """Patches that do not overlap, from the corner of the scanned area, where a quarter or more is tissue."""
    if slide.mpp > MAX_ENLARGEMENT * mpp:
        raise ValueError(
            f"{slide.path.name} has {slide.mpp:g} microns per pixel, too coarse for patches at {mpp:g}. "
            "Use the full scan or, if that scale is wrong, give the true one with --slide-mpp."
        )
    ratio = mpp / slide.mpp
    halving = 2.0 ** round(math.log2(ratio))
    extent = round(patch_size * (halving if math.isclose(ratio, halving, rel_tol=SCALE_TOLERANCE) else ratio))
    _, _, width, height = slide.bounds
    downsample = 2 ** max(0, round(math.log2(min(MASK_MPP / slide.mpp, extent / 4))))
    thumbnail = slide.thumbnail(min(MASK_SIDE, math.ceil(max(width, height) / downsample)))
    mask = tissue_mask(thumbnail.pixels, slide.mpp * thumbnail.downsample)
    share = _tissue_share(mask, extent / thumbnail.downsample)
    # A biopsy may fill a quarter of no patch as large as HIPT's, and then its best patches count.
    rows, columns = np.nonzero((share > 0) & (share >= min(MIN_TISSUE, share.max() / 2)))
    order = np.argsort(columns // STRIP, kind="stable")
    coords = np.stack([columns, rows], axis=1)[order] * extent + thumbnail.origin
    return Tiling(slide, coords, extent, patch_size, thumbnail, mask)


def _tissue_share(mask: np.ndarray, step: float) -> np.ndarray:
    edges = [np.arange(math.ceil(side / step) + 1) * step for side in mask.shape]
    rows, columns = (np.minimum(edge.round().astype(int), side) for edge, side in zip(edges, mask.shape, strict=True))
    sums = cv2.integral(mask.view(np.uint8))[np.ix_(rows, columns)]
    return np.diff(np.diff(sums, axis=0), axis=1) / step**2
