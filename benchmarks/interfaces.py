"""Times the same questions through each interface, on the demo's model with a small and a large bag.

python benchmarks/interfaces.py w2t-demo
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from transformers import pipeline

from w2t_hf import load_bag, save_bag

QUESTION, LARGE = "What is the growth pattern?", 100_000


def seconds(work: Callable[[], object]) -> str:
    start = time.perf_counter()
    work()
    return f"{time.perf_counter() - start:7.3f} s"


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "w2t_cli", *map(str, arguments)]
    return seconds(lambda: subprocess.run(line, check=True, capture_output=True))


def time_bag(model: Path, path: Path, scratch: Path) -> None:
    ask = pipeline("slide-question-answering", model=str(model))
    ask(torch.randn(9, ask.processor.feature_dim), "Warm up.")
    times = {
        "generate": seconds(lambda: ask.model.generate(**ask.processor(bags=[path], text=[QUESTION]))),
        "pipeline": seconds(lambda: ask(path, QUESTION)),
        "pipeline, follow-up": seconds(lambda: ask(path, "Is there haemorrhage?")),
        "w2t ask": command("ask", model, path, QUESTION),
        "w2t ask --heatmap": command("ask", model, path, QUESTION, "--heatmap", scratch / f"{path.stem}.png"),
        "w2t predict": command("predict", model, path, "--out", scratch / f"{path.stem}.csv"),
    }
    for name, taken in times.items():
        print(f"{path.stem:6} {name:20} {taken}", flush=True)


if __name__ == "__main__":
    demo = Path(sys.argv[1])
    small = load_bag(min((demo / "bags").glob("*.safetensors")))
    features = small.features[torch.randint(len(small.features), (LARGE,))]
    coords = torch.cartesian_prod(torch.arange(400), torch.arange(LARGE // 400)) * int(small.patch_extent)
    size = tuple((coords.amax(0) + int(small.patch_extent)).tolist())
    large = replace(small, features=features + 0.1 * torch.randn_like(features), coords=coords, slide_size=size)
    with tempfile.TemporaryDirectory() as folder:
        for name, bag in (("small", small), ("large", large)):
            save_bag(bag, Path(folder, f"{name}.safetensors"))
            time_bag(demo / "model", Path(folder, f"{name}.safetensors"), Path(folder))
        print(f"w2t --help {command('--help')}")
