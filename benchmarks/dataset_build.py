"""Times `build_dataset` on a large random cohort, and reports its peak memory.

Usage: python benchmarks/dataset_build.py [SLIDES [PATCHES]]
"""

import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from dataset_builder.build import build_dataset
from dataset_builder.pairs import Pair, write_pairs
from w2t_hf.bags import Bag, save_bag


def questions(slide: str) -> Iterator[Pair]:
    for marker in range(4):
        yield Pair(slide, f"What is the marker {marker}?", random.choice(["positive", "negative"]))
    for _ in range(6):
        options = tuple(f"{size} mm" for size in random.sample(range(100), 4))
        yield Pair(slide, f"How far is the carcinoma from margin {random.randrange(10_000)}?", options[0], options)


def main(slides: int = 10_000, patches: int = 32) -> None:
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for slide in range(slides):
            save_bag(Bag(torch.randn(patches, 192)), root / f"bags/s{slide}.safetensors")
        write_pairs(root / "qa.jsonl", (pair for slide in range(slides) for pair in questions(f"s{slide}")))
        start, start_cpu = time.perf_counter(), time.process_time()
        report = build_dataset(qa=[root / "qa.jsonl"], bags=root / "bags", out=root / "out")
        seconds, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    print(
        f"{slides:,} slides ({slides * patches * 192 * 4 / 1e6:,.0f} MB), {report.pairs_read:,} questions: "
        f"{seconds:.1f} s, {cpu:.1f} s of CPU, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
