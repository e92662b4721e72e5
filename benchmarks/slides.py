"""Times reading and embedding on a 40x JPEG pyramid that it builds from the tissue of a real 20x slide.

python benchmarks/slides.py TISSUE.svs --out DIR [--tile 240] [--encoder clam-resnet50]...
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
import torch
from PIL import Image

from w2t_hf.files import atomic_file
from w2t_hf.slides import Slide, embed_slides
from w2t_hf.slides.encoder import load_encoder
from w2t_hf.slides.tiling import tile_slide

WIDTH, HEIGHT, EXTENT, MARGIN = 24_576, 16_384, 512, 2048


def build_slide(source: Path, path: Path, *, tile: int, side: int) -> None:
    """A square of `side` by `side` real patches on glass. 240 px tiles are RGB, as in older SVS files; others YCbCr."""
    with Slide(source) as slide:
        patches = tile_slide(slide, mpp=0.5, patch_size=256).read(slice(None))
    patches = [patch for patch in patches if (patch.min(axis=2) < 200).mean() > 0.7]
    picks = np.random.default_rng(0).integers(len(patches), size=(side, side))
    tissue = np.vstack([np.hstack([patches[pick] for pick in row]) for row in picks])
    colour = {"outcolorspace": "rgb"} if tile == 240 else {}
    with atomic_file(path) as partial, tifffile.TiffWriter(partial) as file:
        for shrink in (1, 4, 16):
            height, width, margin = HEIGHT // shrink, WIDTH // shrink, MARGIN // shrink
            how = cv2.INTER_CUBIC if shrink == 1 else cv2.INTER_AREA
            level = cv2.resize(tissue, None, fx=2 / shrink, fy=2 / shrink, interpolation=how)
            border = (margin, height - margin - len(level), margin, width - margin - len(level))
            file.write(
                cv2.copyMakeBorder(level, *border, cv2.BORDER_CONSTANT, value=(243, 243, 243)),
                tile=(tile, tile),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 70, **colour},
                description="Aperio layout, a mosaic for timing|AppMag = 40|MPP = 0.25",
                metadata=None,
            )


def time_reading(path: Path) -> None:
    cv2.setNumThreads(1)
    with Slide(path) as slide:
        coords = tile_slide(slide, mpp=0.5, patch_size=256).coords.tolist()
    with openslide.OpenSlide(path) as plain:
        start = time.perf_counter()
        for corner in coords:
            np.asarray(plain.read_region(corner, 0, (EXTENT, EXTENT)).convert("RGB").resize((256, 256), Image.BICUBIC))
        theirs = len(coords) / (time.perf_counter() - start)
    with Slide(path) as slide:
        start = time.perf_counter()
        for x, y in coords:
            slide.read_region(x, y, EXTENT, EXTENT, size=(256, 256))
        ours = len(coords) / (time.perf_counter() - start)
    print(f"Reading, one core: {ours:.0f} patches/s; OpenSlide and Pillow: {theirs:.0f}; {ours / theirs:.1f}x")


def time_embedding(path: Path, encoder: str, *, float32: bool) -> None:
    """From the slide's file to the bag's: tissue, picture, reading, encoding and writing. The weights load first."""
    load_encoder(encoder)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        patches = embed_slides([path], out, encoder=encoder, float32=float32, progress=False).embedded[path.stem]
        seconds = time.perf_counter() - start
    print(f"{encoder}, {torch.get_num_threads()} cores: {patches} patches, {patches / seconds:.1f} patches/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tissue", type=Path, help="a real slide, such as OpenSlide's CMU-1-Small-Region.svs")
    parser.add_argument("--out", type=Path, required=True, help="the folder that keeps the built slide")
    parser.add_argument("--tile", type=int, default=256)
    parser.add_argument("--side", type=int, default=28, choices=range(1, 29), help="patches along the tissue's side")
    parser.add_argument("--encoder", action="append", default=[], help="time this encoder, and not the reading")
    parser.add_argument("--float32", action="store_true", help="forgo reduced precision")
    args = parser.parse_args()
    built = args.out / f"mosaic-{args.tile}-{args.side}.svs"
    if not built.exists():
        build_slide(args.tissue, built, tile=args.tile, side=args.side)
    for name in args.encoder:
        time_embedding(built, name, float32=args.float32)
    if not args.encoder:
        time_reading(built)
