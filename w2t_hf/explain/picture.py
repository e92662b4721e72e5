"""A heatmap as a picture: the slide, the map on the slide, and a scale."""

import math
import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Rectangle
from PIL import Image

from w2t_hf.explain.heatmap import NO_EVIDENCE, PALETTE, Heatmap
from w2t_hf.explain.placing import check_fit
from w2t_hf.files import atomic_file
from w2t_hf.slides.reader import Slide, Thumbnail

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
OPACITY = 0.6
THUMBNAIL_SIDE = 2048
# The longer side of one panel, in pixels.
PANEL = 1024
DPI = 128


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"{path.name} is not a picture's name. End it in one of: {', '.join(PICTURE_SUFFIXES)}.")


def backdrop(heatmap: Heatmap, slide: Slide | None) -> Thumbnail:
    """The slide's thumbnail or, without a slide, a white page as large as the patches reach."""
    boxes = heatmap.boxes()
    if slide is not None:
        check_fit(heatmap.bag, slide)
        return slide.thumbnail(THUMBNAIL_SIDE)
    x, y = boxes[:, :2].min(0).astype(int).tolist()
    size = boxes[:, 2:].max(0) - (x, y)
    downsample = math.ceil(size.max() / THUMBNAIL_SIDE)
    columns, rows = np.ceil(size / downsample).astype(int)
    return Thumbnail(np.full((rows, columns, 3), 255, np.uint8), (x, y), downsample)


def save_picture(heatmap: Heatmap, path: Path, slide: Slide | None, top: int) -> None:
    check_picture_name(path)
    thumbnail = backdrop(heatmap, slide)
    plain, overlay = Image.fromarray(thumbnail.pixels), heatmap.overlay(thumbnail)
    # Grey tissue, so that the only colours are the map's.
    grey = plain.convert("L").convert("RGB")
    coloured = Image.blend(grey, Image.fromarray(overlay[..., :3]), OPACITY if slide else 1)
    mapped = Image.composite(coloured, grey, Image.fromarray(overlay[..., 3]))
    panels = [plain, mapped] if slide else [mapped]

    width, height = (max(1, round(side * PANEL / max(plain.size))) for side in plain.size)
    is_wide = width > 1.6 * height
    grid = (len(panels), 1) if is_wide else (1, len(panels))
    size = max(width * grid[1] + 180, 900) / DPI, max(height * grid[0] + 130, 400) / DPI
    figure = Figure(size, DPI, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1, compress=True))
    axes = figure.subplots(*grid, squeeze=False).ravel()
    (x, y), step = thumbnail.origin, thumbnail.downsample
    extent = (x, x + plain.width * step, y + plain.height * step, y)
    for axis, panel in zip(axes, panels, strict=True):
        axis.imshow(panel.resize((width, height), Image.Resampling.BOX), extent=extent, interpolation="nearest")
        axis.set(xticks=[], yticks=[], xlim=extent[:2], ylim=extent[2:])
    boxes = heatmap.boxes()
    for rank, patch in enumerate(heatmap.hotspots(top), 1):
        _mark(axes[0], rank, boxes[patch.row], slide_side=max(plain.size) * step)

    if not heatmap.is_flat:
        scale = ScalarMappable(Normalize(*heatmap.limits), ListedColormap(PALETTE / 255))
        figure.colorbar(scale, ax=list(axes), label=heatmap.unit, fraction=0.02, pad=0.015, shrink=0.6, aspect=30)
    figure.suptitle(textwrap.shorten(heatmap.title, 90), fontsize=15, parse_math=False)
    notes = [heatmap.bag.slide_id, NO_EVIDENCE if heatmap.is_flat else None, "Research use only"]
    figure.supxlabel("  ·  ".join(filter(None, notes)), fontsize=9, color="0.35", parse_math=False)
    with atomic_file(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(partial, format=path.suffix[1:].lower())


def _mark(axis: Axes, rank: int, box: np.ndarray, *, slide_side: float) -> None:
    """The number goes inside a large patch, and beside a small one."""
    left, upper, right, lower = box
    axis.add_patch(Rectangle((left, upper), right - left, lower - upper, fill=False, linewidth=1.2))
    offset, across, down = ((3, -3), "left", "top") if right - left > slide_side / 16 else ((-3, 3), "right", "bottom")
    style: dict[str, Any] = {"color": "white", "fontsize": 9, "bbox": {"boxstyle": "square,pad=0.2", "color": "black"}}
    axis.annotate(str(rank), (left, upper), offset, textcoords="offset points", ha=across, va=down, **style)
