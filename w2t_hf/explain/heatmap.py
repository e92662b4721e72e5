"""A score for each patch of a bag, its colours, and its place on the slide."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from w2t_hf.bags import Bag

if TYPE_CHECKING:
    from w2t_hf.slides.reader import Slide, Thumbnail

# From the low end of the scale to the high. Both ends stand out from haematoxylin and eosin.
COLOURS = ((24, 72, 200), (110, 175, 240), (246, 246, 240), (255, 160, 60), (214, 18, 18))
PALETTE = (
    np.stack(
        [
            np.interp(np.linspace(0, 1, 255), np.linspace(0, 1, len(COLOURS)), channel)
            for channel in np.transpose(COLOURS)
        ],
        axis=1,
    )
    .round()
    .astype(np.uint8)
)
# A few extreme patches of a large slide must not leave all the others pale.
SCALE_QUANTILE = 0.999
MARKED_SHARE = 0.25
NO_EVIDENCE = "No patch counts for more than another in this answer."


class NoCoordinatesError(ValueError):
    """The bag does not say where its patches lie."""


class Patch(NamedTuple):
    """`row` is its row of the bag's features; `x` and `y` are its top-left corner in level-0 pixels, if known."""

    row: int
    score: float
    x: int | None
    y: int | None


@dataclass(frozen=True, eq=False)
class Heatmap:
    """`scores` has one value for each patch of `bag`. A `signed` map has zero in the middle of its scale."""

    bag: Bag
    scores: np.ndarray
    title: str
    unit: str
    signed: bool = True

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The scores drawn in full blue and in full red."""
        sizes = np.abs(self.scores)
        high = float(np.quantile(sizes[sizes > 0], SCALE_QUANTILE, method="higher")) if sizes.any() else 0.0
        # Attention starts from zero, so that a nearly even map looks even.
        return -high if self.signed else 0.0, high

    @property
    def is_flat(self) -> bool:
        return bool(self.scores.min() == self.scores.max())

    @property
    def missing_positions(self) -> str | None:
        """Why this map cannot be placed on a slide, or `None` if it can."""
        if self.bag.coords is None:
            lack = "holds no patch coordinates"
        elif self.bag.patch_extent is None:
            lack = "does not give the size of its patches"
        else:
            return None
        if self.bag.slide_id is None:
            return f"There is no picture, because this bag {lack}, as when slides are pooled. Ask of one slide."
        return f"There is no picture, because the bag {self.bag.slide_id} {lack}. Give the slide itself to get one."

    def top(self, count: int = 5) -> list[Patch]:
        """The highest-scoring patches, best first. A flat map has none."""
        rows = [] if self.is_flat else np.argsort(-self.scores, kind="stable")[:count].tolist()
        corners = [(None, None)] * len(rows) if self.bag.coords is None else self.bag.coords[rows].tolist()
        return [Patch(row, float(self.scores[row]), *corner) for row, corner in zip(rows, corners, strict=True)]

    def hotspots(self, count: int) -> list[Patch]:
        """Those of the top patches that deserve a mark on the slide."""
        return [patch for patch in self.top(count) if patch.score > MARKED_SHARE * self.limits[1]]

    def boxes(self) -> np.ndarray:
        """Each patch's level-0 (left, top, right, bottom)."""
        if reason := self.missing_positions:
            raise NoCoordinatesError(reason)
        corners = np.asarray(self.bag.coords, dtype=np.float64)
        return np.hstack([corners, corners + np.asarray(self.bag.patch_extent)])

    def colours(self, scores: np.ndarray) -> np.ndarray:
        low, high = self.limits
        places = (scores - low) / (high - low) if high > low else np.full_like(scores, 0.5)
        return PALETTE[(places.clip(0, 1) * (len(PALETTE) - 1)).round().astype(np.intp)]

    def overlay(self, thumbnail: "Thumbnail") -> np.ndarray:
        """RGBA pixels that lie exactly on the thumbnail's, clear where there is no patch. Overlaps are averaged."""
        rows, columns = thumbnail.pixels.shape[:2]
        # Each edge is rounded on its own, from level 0, so no error builds up across the slide.
        edges = np.floor((self.boxes() - np.tile(thumbnail.origin, 2)) / thumbnail.downsample + 0.5).astype(np.intp)
        edges[:, 2:] = np.maximum(edges[:, 2:], edges[:, :2] + 1)
        left, top, right, bottom = edges.clip(0, (columns, rows, columns, rows)).T
        # Changes at the four corners of each box, summed along both axes, paint all the boxes at once.
        corners = np.concatenate([y * (columns + 1) + x for y in (top, bottom) for x in (left, right)])
        signs = np.repeat([1.0, -1.0, -1.0, 1.0], len(edges))

        def paint(weights: np.ndarray) -> np.ndarray:
            changes = np.bincount(corners, weights, (rows + 1) * (columns + 1)).reshape(rows + 1, columns + 1)
            return changes.cumsum(0, out=changes).cumsum(1, out=changes)[:rows, :columns]

        counts, sums = paint(signs), paint(signs * np.tile(self.scores, 4))
        return np.dstack([self.colours(sums / np.maximum(counts, 1)), (counts > 0) * np.uint8(255)])

    def save(self, path: str | Path, *, slide: "Slide | None" = None, top: int = 5) -> None:
        """Write the map on the slide's thumbnail, beside the plain slide, with the `top` patches numbered."""
        from w2t_hf.explain.picture import save_picture

        save_picture(self, Path(path), slide, top)

    def save_patches(self, folder: str | Path, *, slide: "Slide", top: int = 5) -> None:
        """Write the `top` patches as PNG files at the slide's full resolution."""
        from w2t_hf.explain.export import save_patches

        save_patches(self, Path(folder), slide, top)

    def save_geojson(self, path: str | Path, *, slide: "Slide | None" = None, top: int = 5) -> None:
        """Write every patch as a QuPath tile with its score, and the `top` ones as annotations too."""
        from w2t_hf.explain.export import save_geojson

        save_geojson(self, Path(path), slide, top)
