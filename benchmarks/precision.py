"""Compares the bag encoder in bfloat16 with float32, on a trained model and its validation patients.

python benchmarks/precision.py MODEL --dataset wsi-vqa
"""

import argparse
from statistics import mean

import torch

from dataset_builder.folder import group_by_patient, open_dataset
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models.cpu_attention import LARGE_BAG, has_bfloat16


def outcome(checkpoint, bag, rows, *, bfloat16):
    """The patches' states, the loss's gradient and the answers."""
    model = checkpoint.model
    model.encoder.config.bfloat16 = bfloat16
    inputs = checkpoint.processor(
        bags=bag, text=[row["question"] for row in rows], answers=[row["answer"] for row in rows]
    )
    gradient = torch.autograd.grad(model(**inputs).loss, list(model.encoder.parameters()))
    with torch.no_grad():
        states = model.encoder(bag, [len(bag)])
    # A view is a new object, so the checkpoint encodes it afresh.
    answers = [answer["answer"] for answer in checkpoint.ask(bag[:], rows)]
    return states, torch.cat([part.flatten() for part in gradient]).double(), answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dataset", default="wsi-vqa")
    arguments = parser.parse_args()
    if not has_bfloat16(torch.device("cpu")):
        raise SystemExit("This CPU has no bfloat16.")
    checkpoint, dataset = Checkpoint.load(arguments.model, device="cpu"), open_dataset(arguments.dataset)
    states, gradients, kept = [], [], []
    for rows in group_by_patient(dataset.rows("validation")).values():
        # A small bag would stay in float32. Repeating its patches changes nothing that attention reads from it.
        bag = dataset.load_bag(rows[0]["bags"]).features
        bag = bag.repeat(-(-LARGE_BAG // len(bag)), 1)
        exact, reduced = (outcome(checkpoint, bag, rows, bfloat16=choice) for choice in (False, True))
        states.append(torch.cosine_similarity(exact[0].double(), reduced[0].double()).min().item())
        gradients.append(torch.cosine_similarity(exact[1], reduced[1], dim=0).item())
        kept += [one == other for one, other in zip(exact[2], reduced[2], strict=True)]
    print(f"{len(states)} patients. Worst cosine: states {min(states):.6f}, encoder's gradient {min(gradients):.6f}")
    print(f"{sum(kept)} of {len(kept)} answers unchanged ({mean(kept):.1%})")


if __name__ == "__main__":
    main()
