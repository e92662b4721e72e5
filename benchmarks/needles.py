"""Can a preset find 20 deciding patches among 10,000 when the slide's mean says nothing, and does its map show them?

python benchmarks/needles.py [--width 64] [--distance 4 6 8] [--patches N] [--needles N] [flags of w2t train]
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import torch

from dataset_builder.build import build_dataset
from dataset_builder.folder import open_dataset
from training.arguments import training_arguments
from training.evaluation import evaluate_checkpoint
from training.train import train
from w2t_hf import Checkpoint, Explanation
from w2t_hf.bags import Bag, save_bag

KINDS = ["cystic", "solid"]


def write_cohort(folder, *, distance, tissues, width, slides, patches, needles, telling_mean):
    """Patches are unit Gaussians around one of `tissues` centres. Each kind of needle lies `distance` off them."""
    random, pairs = torch.Generator().manual_seed(1), []
    directions = torch.nn.functional.normalize(torch.randn(2, width, generator=random))
    centres = torch.randn(tissues, width, generator=random)
    for number in range(slides):
        shares = torch.rand(tissues, generator=random)
        features = torch.randn(patches, width, generator=random)
        features += centres[torch.multinomial(shares, patches, replacement=True, generator=random)]
        ordinary = features.mean(0)
        features[:needles] += distance * directions[number % 2]
        features += 0.3 * torch.randn(width, generator=random) - (ordinary if telling_mean else features.mean(0))
        save_bag(Bag(features), folder / "bags" / f"S{number}.safetensors")
        pair = {"Id": f"S{number}", "Answer": KINDS[number % 2], "Split": "test" if number >= 0.7 * slides else "train"}
        pairs.append(pair | {"Question": "What is the focus?", "Task": "focus"})
        pairs.append(pair | {"Question": "Which kind of focus is there?", "Choice": KINDS})
    (folder / "qa.json").write_text(json.dumps(pairs))
    build_dataset(qa=[folder / "qa.json"], bags=folder / "bags", out=folder / "needles", synthetic=True)


def share_found(model, dataset, needles):
    """Of as many top patches of the evidence as there are needles, the share that are needles."""
    checkpoint, data, shares = Checkpoint.load(model), open_dataset(dataset), []
    for row in data.rows("test"):
        if row["task"] == "focus":
            scores = Explanation(checkpoint, data.load_bag(row["bags"]), row["question"]).heatmap(row["answer"]).scores
            shares.append(((-scores).argsort()[:needles] < needles).mean())
    return sum(shares) / len(shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--distance", type=float, nargs="+", default=[4, 6, 8], help="In standard deviations.")
    parser.add_argument("--tissues", type=int, nargs="+", default=[1, 6], help="Kinds of ordinary patch.")
    parser.add_argument("--slides", type=int, default=200)
    parser.add_argument("--patches", type=int, default=10_000)
    parser.add_argument("--needles", type=int, default=20)
    parser.add_argument("--telling-mean", action="store_true", help="Let the needles move the slide's mean.")
    arguments, flags = parser.parse_known_args()
    cohort = vars(arguments)
    flags += ["--preset", cohort.pop("preset")]
    for tissues, distance in product(cohort.pop("tissues"), cohort.pop("distance")):
        with tempfile.TemporaryDirectory() as name:
            folder, dataset = Path(name), Path(name, "needles")
            write_cohort(folder, distance=distance, tissues=tissues, **cohort)
            model = train(training_arguments(dataset=dataset, output_dir=folder / "model", extra=flags))
            metrics = evaluate_checkpoint(model, dataset, out=folder / "report", meteor=False)
            found = share_found(model, dataset, arguments.needles)
        accuracies = {"open": metrics["focus_accuracy"]["value"], "closed": metrics["choice_accuracy"]["value"]}
        right = ", ".join(f"{value:.0%} {kind}" for kind, value in accuracies.items() if value is not None)
        print(f"{tissues} tissues, distance {distance:g}: {right}; {found:.0%} of top patches are needles", flush=True)


if __name__ == "__main__":
    main()
