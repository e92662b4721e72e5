"""Can the default preset find 20 deciding patches among 10,000, when the slide's mean says nothing?

python benchmarks/needles.py [--width 64] [--distance 4 6 8] [flags of w2t train]
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from dataset_builder.build import build_dataset
from training.arguments import training_arguments
from training.evaluation import evaluate_checkpoint
from training.train import train
from w2t_hf.bags import Bag, save_bag

PATCHES, NEEDLES, KINDS = 10_000, 20, ["cystic", "solid"]


def write_cohort(folder, *, width, distance, slides, tissues):
    """Patches are unit Gaussians around one of `tissues` centres. Each kind of needle lies `distance` off them."""
    random, pairs = torch.Generator().manual_seed(1), []
    directions = torch.nn.functional.normalize(torch.randn(2, width, generator=random))
    centres = torch.randn(tissues, width, generator=random)
    for number in range(slides):
        shares = torch.rand(tissues, generator=random)
        features = torch.randn(PATCHES, width, generator=random)
        features += centres[torch.multinomial(shares, PATCHES, replacement=True, generator=random)]
        features[:NEEDLES] += distance * directions[number % 2]
        features += 0.3 * torch.randn(width, generator=random) - features.mean(0)
        save_bag(Bag(features), folder / "bags" / f"S{number}.safetensors")
        pair = {"Id": f"S{number}", "Answer": KINDS[number % 2], "Split": "test" if number >= 0.7 * slides else "train"}
        pairs.append(pair | {"Question": "What is the focus?", "Task": "focus"})
        pairs.append(pair | {"Question": "Which kind of focus is there?", "Choice": KINDS})
    (folder / "qa.json").write_text(json.dumps(pairs))
    build_dataset(qa=[folder / "qa.json"], bags=folder / "bags", out=folder / "needles", synthetic=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--distance", type=float, nargs="+", default=[4, 6, 8], help="In standard deviations.")
    parser.add_argument("--tissues", type=int, nargs="+", default=[1, 6], help="Kinds of ordinary patch.")
    parser.add_argument("--slides", type=int, default=200)
    arguments, flags = parser.parse_known_args()
    for tissues in arguments.tissues:
        for distance in arguments.distance:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_cohort(folder, width=arguments.width, distance=distance, slides=arguments.slides, tissues=tissues)
                model = train(training_arguments(dataset=folder / "needles", output_dir=folder / "model", extra=flags))
                metrics = evaluate_checkpoint(model, folder / "needles", out=folder / "report", meteor=False)
            opened, closed = (metrics[f"{task}_accuracy"]["value"] for task in ("focus", "choice"))
            print(f"{tissues} tissues, distance {distance:g}: {opened:.0%} open, {closed:.0%} closed", flush=True)


if __name__ == "__main__":
    main()
