"""Adapts a trained W2T to SlideBench's closed questions, and scores patients whom neither stage saw.

python benchmarks/adaptation.py MODEL --qa SlideBench-VQA-TCGA.csv --bags HIPT_DIR --out DIR
"""

import argparse
from pathlib import Path

from dataset_builder.build import build_dataset
from dataset_builder.pairs import read_pairs, write_pairs
from training.arguments import training_arguments
from training.evaluation import evaluate_checkpoint
from training.flows import HIPT_BAGS
from training.train import train
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.files import claim_folder
from w2t_hf.patients import barcode_patient


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("--qa", "--bags", "--out"):
        parser.add_argument(name, type=Path, required=True)
    arguments = parser.parse_args()
    out, seen = claim_folder(arguments.out, "benchmark run"), Checkpoint.load(arguments.model).training_patients
    write_pairs(out / "qa.json", [pair for pair in read_pairs(arguments.qa) if barcode_patient(pair.id) not in seen])
    print(build_dataset(qa=[out / "qa.json"], bags=arguments.bags, out=out / "slidebench", **HIPT_BAGS))
    models = {"base": arguments.model}
    for name, flags in {"adapter": ["--adapt_from", arguments.model], "from-scratch": []}.items():
        models[name] = train(training_arguments(dataset=out / "slidebench", output_dir=out / name, extra=flags))
    for name, model in models.items():
        metrics = evaluate_checkpoint(model, out / "slidebench", out=out / f"{name}-report", meteor=False)
        systems = {
            name: metrics,
            **{control: metrics["controls"][control] for control in ("linear_no_slide", "swapped_slides")},
        }
        for system, figures in systems.items():
            print("{:16} {value:.1%} ({low:.1%} to {high:.1%}) of {n}".format(system, **figures["choice_accuracy"]))


if __name__ == "__main__":
    main()
