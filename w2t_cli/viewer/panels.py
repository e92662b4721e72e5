"""The viewer's panels as HTML. Templates escape all text, and images travel inside them, so no file is served."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader
from PIL import Image

from w2t_hf.explain import Heatmap
from w2t_hf.explain.heatmap import COLOURS, NO_EVIDENCE
from w2t_hf.explain.words import Word
from w2t_hf.slides.reader import Box, Slide, Thumbnail

ASSETS = Path(__file__).parent
TOP_PATCHES, PATCH_SIDE = 6, 160
ZOOM_SIDE = 768
_MACROS: Any = Environment(loader=FileSystemLoader(ASSETS), autoescape=True).get_template("panels.jinja").module


def data_url(pixels: np.ndarray) -> str:
    is_overlay = pixels.shape[2] == 4
    options: Any = {"format": "png", "compress_level": 1} if is_overlay else {"format": "jpeg", "quality": 90}
    Image.fromarray(pixels).save(file := BytesIO(), subsampling=0, **options)
    return f"data:image/{options['format']};base64,{b64encode(file.getvalue()).decode()}"


def frame_of(thumbnail: Thumbnail) -> Box:
    rows, columns = thumbnail.pixels.shape[:2]
    return Box(*thumbnail.origin, columns * thumbnail.downsample, rows * thumbnail.downsample)


def message(text: str, *, is_error: bool = False) -> str:
    return str(_MACROS.message(text, is_error))


def answer(question: str, reply: dict[str, Any], words: Sequence[Word], *, word: int | None, option: str | None) -> str:
    """`word` or `option` is the one whose map is shown."""
    ranked = sorted(reply.get("probabilities", {}).items(), key=lambda entry: -entry[1])
    return str(_MACROS.answer(question, reply, ranked, words, word, option or reply["answer"]))


def slide_map(thumbnail: Thumbnail, picture: str | None, heatmap: Heatmap | None = None) -> str:
    """`picture` is the thumbnail as a data URL; without one the patches lie on white."""
    frame = frame_of(thumbnail)
    if heatmap is None:
        return str(_MACROS.slide_map(frame, picture))
    marks = heatmap.hotspots(TOP_PATCHES)
    note = NO_EVIDENCE if heatmap.is_flat else None
    overlay = None if note else data_url(heatmap.overlay(thumbnail))
    return str(_MACROS.slide_map(frame, picture, heatmap, overlay, marks, COLOURS, note))


def ranking(heatmap: Heatmap) -> str:
    notes = [NO_EVIDENCE] * heatmap.is_flat + [heatmap.missing_positions]
    return str(_MACROS.ranking(heatmap, heatmap.top(2 * TOP_PATCHES), notes))


def top_patches(heatmap: Heatmap, slide: Slide) -> str:
    side, size = round(heatmap.bag.patch_extent or 0), (PATCH_SIDE, PATCH_SIDE)
    patches = [patch for patch in heatmap.top(TOP_PATCHES) if patch.score > 0]
    pictures = [data_url(slide.read_region(patch.x or 0, patch.y or 0, side, side, size=size)) for patch in patches]
    return str(_MACROS.top_patches(list(zip(patches, pictures, strict=True)), side))


def zoom(slide: Slide, x: int, y: int) -> str:
    """The level-0 pixels around (x, y), which the page shows unscaled."""
    left, top, width, height = slide.bounds
    x, y = min(max(x, left), left + width - 1), min(max(y, top), top + height - 1)
    box = Box(x - ZOOM_SIDE // 2, y - ZOOM_SIDE // 2, ZOOM_SIDE, ZOOM_SIDE)
    try:
        microns = 10 ** np.floor(np.log10(120 * slide.mpp))
        microns *= max(step for step in (1, 2, 5) if step * microns <= 120 * slide.mpp)
        ruler = microns, microns / slide.mpp
    except ValueError:
        ruler = None
    return str(_MACROS.zoom(box, data_url(slide.read_region(*box)), x, y, ruler))
