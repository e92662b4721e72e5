"""Checks that heatmaps are true: they find planted findings, and removing their top patches changes the answer.

Usage: python benchmarks/heatmap_truth.py planted DEMO_MODEL [--slides 20]
       python benchmarks/heatmap_truth.py removal DATASET MODEL... [--patients 40]

For `removal`, give the models of a cross-validation. Each is asked about training-split patients that it never saw.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from dataset_builder.folder import group_by_patient, open_dataset
from dataset_builder.synthetic import FINDINGS, draw_slide
from training.scoring.controls import training_rows
from w2t_hf import Checkpoint, Explanation
from w2t_hf.explain import Heatmap
from w2t_hf.explain.targets import answer_score

REMOVED_SHARE, FEWEST_PATCHES, RANDOM_DRAWS = 0.2, 10, 3
UNITS = {
    "label": "probability",
    "choice": "probability",
    "survival": "log hazard ratio",
}
FREE_TEXT = ("text", "caption")


def maps_of(why: Explanation) -> dict[str, Callable[[], Heatmap]]:
    return {"evidence": why.heatmap} | ({"attention": why.attention} if why.words else {})


def planted(model: str, slides: int) -> None:
    checkpoint, aurocs = Checkpoint.load(model), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(slides):
            path = Path(scratch, f"{seed}.tif")
            findings = {"growth_pattern": FINDINGS["growth_pattern"][seed % 2], "haemorrhage": "present"}
            boxes = draw_slide(path, findings, seed=seed)
            bag = checkpoint.open_bag(path)
            for task, own in boxes.items():
                is_own = [tuple(corner) in {box[:2] for box in own} for corner in np.asarray(bag.coords).tolist()]
                for method, make in maps_of(Explanation(checkpoint, bag, checkpoint.tasks[task].questions[0])).items():
                    aurocs[task, method].append(roc_auc_score(is_own, make().scores))
    for (task, method), values in aurocs.items():
        print(f"{task:15} {method:10} AUROC mean {np.mean(values):.2f}, lowest {min(values):.2f}, {len(values)} slides")


def effects(why: Explanation, kind: str, removals: list[np.ndarray]) -> np.ndarray:
    """For each set of rows removed: how far the answer's support falls, how far it moves, and whether it changes."""
    checkpoint, text = why.checkpoint, why.answer["answer"]
    bags = [
        replace(why.bag, features=torch.from_numpy(np.delete(why.bag.features.numpy(), rows, 0))) for rows in removals
    ]
    answers = [answer for (answer,) in checkpoint.answer(bags, [[why.question]] * len(bags), free_text=False)]

    @torch.no_grad()
    def support(bag: Any, answer: dict[str, Any]) -> float:
        if kind == "survival":
            return answer["risk"]
        if kind not in FREE_TEXT:
            return answer["probabilities"][text]
        return float(answer_score(checkpoint.model, checkpoint.processor, checkpoint.encode([bag]), why.question, text))

    falls = support(why.bag, why.answer) - np.array(list(map(support, bags, answers)))
    return np.stack([falls, np.abs(falls), [answer["answer"] != text for answer in answers]], axis=1)


def removal(dataset_name: str, models: list[str], patients: int) -> None:
    dataset, draws = open_dataset(dataset_name), random.Random(0)
    results: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for model in models:
        checkpoint = Checkpoint.load(model)
        if (seen := checkpoint.training_patients) is None:
            raise SystemExit(f"{model} has no record of its training patients, so none is known to be held out.")
        held_out = list(group_by_patient([r for r in training_rows(dataset) if r["patient_id"] not in seen]).values())
        for rows in draws.sample(held_out, min(patients, len(held_out))):
            bag = dataset.load_bag(rows[0]["bags"])
            if (size := len(bag.features)) < FEWEST_PATCHES:
                continue
            count = round(size * REMOVED_SHARE)
            # One question of each kind, so that each patient counts once.
            for kind, row in {dataset.tasks[row["task"]].kind: row for row in draws.sample(rows, len(rows))}.items():
                answer = checkpoint.answer([bag], [[row]], free_text=False)[0][0]
                if answer is None or not is_measurable(kind, answer):
                    continue
                why = Explanation(checkpoint, bag, row["question"], choices=row["choices"], answer=answer)
                tops = {name: np.argsort(-make().scores)[:count] for name, make in maps_of(why).items()}
                chance = [np.array(draws.sample(range(size), count)) for _ in range(RANDOM_DRAWS)]
                measured = effects(why, kind, [*tops.values(), *chance])
                for name, effect in zip(
                    [*tops, "random"], [*measured[: len(tops)], measured[len(tops) :].mean(0)], strict=True
                ):
                    results[kind, name].append(effect)

    print("kind      removed    patients     fall  (beyond random, 95%)  |change|  answer changed  unit")
    for (kind, name), found in sorted(results.items()):
        values = np.array(found)
        gains = values[:, 0] - np.array(results[kind, "random"])[:, 0]
        low, high = np.quantile(np.random.default_rng(0).choice(gains, (2000, len(gains))).mean(1), [0.025, 0.975])
        fall, change, flips = values.mean(0)
        interval = "" if name == "random" else f"({low:+.3f} to {high:+.3f})"
        figures = f"{len(values):8} {fall:+8.3f}  {interval:20} {change:9.3f} {flips:15.0%}"
        print(f"{kind:9} {name:10} {figures}  {UNITS.get(kind, 'log-likelihood')}")


def is_measurable(kind: str, answer: dict[str, Any]) -> bool:
    if kind == "survival":
        return "survival" in answer
    return kind in FREE_TEXT or answer["answer"] in answer.get("probabilities", {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["planted", "removal"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--slides", type=int, default=20)
    parser.add_argument("--patients", type=int, default=40, help="for each model")
    given = parser.parse_args()
    if given.check == "planted":
        planted(given.paths[0], given.slides)
    else:
        removal(given.paths[0], given.paths[1:], given.patients)
