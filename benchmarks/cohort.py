"""Builds, trains on and scores a large random cohort. Reports the time and peak memory of each command.

python benchmarks/cohort.py [--slides 10000] [--patches 32] [--build-only]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from dataset_builder.pairs import Pair, write_pairs
from w2t_hf.bags import Bag, save_bag


def questions(slide: str) -> Iterator[Pair]:
    for marker in range(4):
        yield Pair(slide, f"What is the marker {marker}?", random.choice(["positive", "negative"]))
    for _ in range(6):
        options = tuple(f"{size} mm" for size in random.sample(range(100), 4))
        yield Pair(slide, f"How far is the carcinoma from margin {random.randrange(10_000)}?", options[0], options)


def measure(name: str, command: str, folder: Path) -> None:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "w2t_cli", *command.split()], cwd=folder, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"w2t {command} failed.")
    print(f"{name}: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 2**20:.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=10_000, help="each has four open questions and six closed ones")
    parser.add_argument("--patches", type=int, default=32)
    parser.add_argument("--build-only", action="store_true")
    args = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        root, slides = Path(scratch), [f"s{number}" for number in range(args.slides)]
        for slide in slides:
            save_bag(Bag(torch.randn(args.patches, 192)), root / f"bags/{slide}.safetensors")
        write_pairs(root / "qa.jsonl", (pair for slide in slides for pair in questions(slide)))
        measure("Build", "dataset build --qa qa.jsonl --bags bags --out data", root)
        if not args.build_only:
            measure("Train, one epoch", "train --dataset data --output_dir model --num_train_epochs 1", root)
            measure("Evaluate", "evaluate model --dataset data --no-meteor --out report", root)
