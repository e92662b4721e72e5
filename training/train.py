"""Trains a preset on a dataset and leaves a checkpoint."""

import hashlib
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.utils.logging import disable_progress_bar

from dataset_builder.folder import open_dataset
from training.arguments import W2TArguments
from training.model_card import write_model_card
from training.presets import find_preset
from training.recipes.base import STEPS_FOLDER, Recipe
from training.scoring import processes
from training.trainer import Row
from w2t_hf.checkpoint import KEYSTONES, TRAINING_RECORD, is_finished
from w2t_hf.files import check_folder, claim_folder, write_json

VALIDATION_SHARE = 0.12


def train(args: W2TArguments, *, train_rows: list[Row] | None = None, validation_rows: list[Row] | None = None) -> Path:
    """Train into `args.output_dir`, resuming a run of the same settings. The rows default to the dataset's splits."""
    dataset = open_dataset(args.dataset)
    if train_rows is None:
        train_rows = dataset.rows("train")
        validation_rows = validation_rows or (dataset.rows("validation") if "validation" in dataset.splits else None)
    if validation_rows is None:
        train_rows, validation_rows = hold_out(train_rows, seed=args.seed)
    module, name = ("adapter:AdapterRecipe" if args.adapt_from else find_preset(args.preset).recipe).split(":")
    recipe = getattr(import_module(f"training.recipes.{module}"), name)(args, dataset, train_rows, validation_rows)
    record = _describe_run(recipe, train_rows, validation_rows)

    folder = check_folder(args.output_dir, "checkpoint")
    if args.adapt_from and Path(args.adapt_from).resolve() == folder.resolve():
        raise ValueError("--output_dir is the model to adapt, which the adapter needs. Name another folder.")
    is_same_run = _is_same_run(folder, record, overwrite=args.overwrite_output_dir)
    is_done = is_same_run and is_finished(folder)
    processes.wait_for_everyone()
    if processes.is_main() and is_done:
        print(f"{folder} already holds the model of these settings.", file=sys.stderr)
    if processes.is_main() and not is_same_run:
        claim_folder(folder, "checkpoint")
        for keystone in KEYSTONES:
            (folder / keystone).unlink(missing_ok=True)
        shutil.rmtree(folder / STEPS_FOLDER, ignore_errors=True)
        write_json(folder / TRAINING_RECORD, record)
    processes.wait_for_everyone()

    if not is_done:
        args.use_cores()
        disable_progress_bar()
        set_seed(args.seed)
        model, processor = recipe.fit()
        if processes.is_main():
            _save(recipe, model, processor, folder, record)
    processes.wait_for_everyone()
    return folder


def hold_out(rows: list[Row], *, seed: int) -> tuple[list[Row], list[Row]]:
    """Set a seeded share of the patients aside for validation."""
    patients = sorted(
        {row["patient_id"] for row in rows}, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest()
    )
    held = set(patients[: round(len(patients) * VALIDATION_SHARE)])
    return [row for row in rows if row["patient_id"] not in held], [row for row in rows if row["patient_id"] in held]


def _describe_run(recipe: Recipe, train: list[Row], validation: list[Row]) -> dict[str, Any]:
    training, validating = ({row["patient_id"] for row in rows} for rows in (train, validation))
    if both := training & validating:
        raise ValueError(f"{min(both)} is among both the training and the validation patients.")
    data = {
        "dataset": recipe.dataset.fingerprint,
        "training rows": len(train),
        "validation patients": sorted(validating),
    }
    return {
        "patients": sorted(training | validating),
        "inherited_patients": None if recipe.inherited_patients is None else sorted(recipe.inherited_patients),
        "settings": data | recipe.args.decisive_settings(),
    }


def _is_same_run(folder: Path, record: dict[str, Any], *, overwrite: bool) -> bool:
    if not (folder / TRAINING_RECORD).is_file() and not is_finished(folder):
        return False
    stored = json.loads((folder / TRAINING_RECORD).read_bytes()) if (folder / TRAINING_RECORD).is_file() else {}
    changed = [name for name, value in record["settings"].items() if stored.get("settings", {}).get(name) != value]
    if stored.get("patients") != record["patients"]:
        changed.append("patients")
    has_work = is_finished(folder) or any((folder / STEPS_FOLDER).rglob("checkpoint-*"))
    if changed and has_work and not overwrite:
        raise FileExistsError(
            f"{folder} holds a run that differs from this one in: {', '.join(changed[:6])}. "
            "Name another --output_dir, or pass --overwrite_output_dir to replace it."
        )
    return not changed


def _save(recipe: Recipe, model: Any, processor: Any, folder: Path, record: dict[str, Any]) -> None:
    staged = folder / STEPS_FOLDER / "finished"
    shutil.rmtree(staged, ignore_errors=True)
    recipe.save(model, processor, staged)
    write_model_card(staged, recipe, model)
    write_json(folder / TRAINING_RECORD, record | {"history": recipe.history})
    for path in sorted(staged.iterdir(), key=lambda path: path.name in KEYSTONES):
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
    shutil.rmtree(folder / STEPS_FOLDER)
