"""Times a heatmap of a large random bag, beyond its answer: the scores, the files, and a question in the viewer.

Usage: python benchmarks/heatmap_speed.py MODEL [PATCHES...]
"""

import math
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from dataset_builder.synthetic import write_pyramid
from w2t_cli.viewer.desk import Asked, Desk
from w2t_cli.viewer.library import Library
from w2t_hf import Bag, Checkpoint, Explanation, save_bag
from w2t_hf.slides import Slide

# The picture reads only the slide's thumbnail, so small patches on a small slide cost what a scan's pyramid does.
EXTENT = 10


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{step:22} {time.perf_counter() - start:5.2f} s", flush=True)


def measure(checkpoint: Checkpoint, patches: int) -> None:
    side = math.ceil(patches**0.5)
    question = next(task.questions[0] for task in checkpoint.tasks.values() if task.questions)
    coords = torch.cartesian_prod(*[torch.arange(side) * EXTENT] * 2)[:patches]
    features = torch.rand(patches, checkpoint.processor.feature_dim, generator=torch.Generator().manual_seed(0))
    bag = Bag(features, coords, "random", patch_extent=EXTENT, provenance=checkpoint.provenance)
    print(f"{checkpoint.preset}, {patches:,} patches, {features.shape[1]} wide, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        tissue = np.full((side * EXTENT, side * EXTENT, 3), (230, 170, 200), np.uint8)
        write_pyramid(Path(scratch, "slide.tif"), tissue, mpp=0.5)
        with timed("answer"):
            why = Explanation(checkpoint, bag, question)
        with timed("evidence"):
            heatmap = why.heatmap()
        with Slide(Path(scratch, "slide.tif")) as slide:
            with timed("picture"):
                heatmap.save(Path(scratch, "map.png"), slide=slide)
            with timed("GeoJSON"):
                heatmap.save_geojson(Path(scratch, "map.geojson"), slide=slide)
        if why.words:
            with timed("attention"):
                Explanation(checkpoint, bag, question, answer=why.answer).attention()
            if "task" not in (written := Explanation(checkpoint, bag, "How wide is the margin?")).answer:
                with timed("evidence, free text"):
                    written.heatmap()
        save_bag(bag, Path(scratch, "slide.safetensors"))
        desk = Desk(Library(Path(scratch)), checkpoint)
        list(desk.show_slide("slide"))
        steps = desk.show_answer(Asked("slide", question))
        for step in ("viewer: answer", "viewer: map"):
            with timed(step):
                next(steps)
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB")


if __name__ == "__main__":
    loaded = Checkpoint.load(sys.argv[1])
    for size in sys.argv[2:] or (100_000, 10_000):
        measure(loaded, int(size))
