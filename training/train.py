"""Trains a preset on a dataset and leaves a checkpoint."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.utils.logging import disable_progress_bar

from dataset_builder.folder import open_dataset
from training.arguments import W2TArguments
from training.hub import check_push, push_trained
from training.model_card import write_model_card
from training.presets import find_preset
from training.recipes.base import STEPS_FOLDER, Recipe
from training.trainer import Row
from w2t_hf import processes
from w2t_hf.checkpoint import KEYSTONES, TRAINING_RECORD, is_finished
from w2t_hf.files import atomic_folder, check_folder, claim_folder, move_files, remove_folder, write_json

VALIDATION_SHARE = 0.12
_FINISHED = Path(STEPS_FOLDER, "finished")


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
    processes.wait_for_everyone()
    if args.push_to_hub and processes.is_main():
        check_push(args)
    (is_done,) = processes.gather([_open_run(folder, record, args)] if processes.is_main() else [])
    if not is_done:
        args.use_cores()
        disable_progress_bar()
        set_seed(args.seed)
        model, processor = recipe.fit()
        if processes.is_main():
            _save(recipe, model, processor, folder, record)
    if args.push_to_hub and processes.is_main():
        push_trained(args)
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
        "the model to adapt": recipe.base_hash,
        "training rows": len(train),
        "validation patients": sorted(validating),
    }
    return {
        "patients": sorted(training | validating),
        "inherited_patients": None if recipe.inherited_patients is None else sorted(recipe.inherited_patients),
        "settings": data | recipe.args.decisive_settings(),
    }


def _open_run(folder: Path, record: dict[str, Any], args: W2TArguments) -> bool:
    """Ready the folder, and say whether it holds the result already. An old model stays until the new one is whole."""
    _install(folder)
    steps = check_folder(folder / STEPS_FOLDER, "training run")
    if is_finished(folder):
        if not (changed := _changes(folder, record)):
            print(f"{folder} already holds the model of these settings.", file=sys.stderr)
            return True
        _check_overwriting(args, changed)
    # Another number of processes draws other batches, so it cannot go on with these steps.
    running = record | {"settings": record["settings"] | {"the number of processes": args.world_size}}
    if changed := _changes(steps, running):
        if any(steps.rglob("checkpoint-*")):
            _check_overwriting(args, changed)
        claim_folder(folder, "checkpoint")
        remove_folder(steps)
        with atomic_folder(steps, "training run") as fresh:
            write_json(fresh / TRAINING_RECORD, running)
    return False


def _changes(folder: Path, record: dict[str, Any]) -> list[str]:
    stored = json.loads((folder / TRAINING_RECORD).read_bytes()) if (folder / TRAINING_RECORD).is_file() else {}
    changed = [name for name, value in record["settings"].items() if stored.get("settings", {}).get(name) != value]
    return changed + ["patients"] * (stored.get("patients") != record["patients"])


def _check_overwriting(args: W2TArguments, changed: list[str]) -> None:
    if not args.overwrite_output_dir:
        raise FileExistsError(
            f"{args.output_dir} holds a run that differs from this one in: {', '.join(changed[:6])}. "
            "Name another --output_dir, or pass --overwrite_output_dir to replace it."
        )


def _save(recipe: Recipe, model: Any, processor: Any, folder: Path, record: dict[str, Any]) -> None:
    with atomic_folder(folder / _FINISHED, "checkpoint") as staged:
        recipe.save(model, processor, staged)
        write_model_card(staged, recipe, model)
        write_json(staged / TRAINING_RECORD, record | {"history": recipe.history})
    try:
        _install(folder)
    except KeyboardInterrupt:
        # Only renaming is left, and the old model may be gone already.
        _install(folder)
        raise


def _install(folder: Path) -> None:
    """Move a whole new model into place, if one is waiting."""
    if (folder / _FINISHED).is_dir():
        move_files(folder / _FINISHED, folder, keystones=KEYSTONES)
        remove_folder(folder / STEPS_FOLDER)
