"""`w2t evaluate`: one checkpoint on one split, with its controls."""

from pathlib import Path
from typing import Any

from dataset_builder.folder import SlideDataset, open_dataset
from dataset_builder.lexicon import Lexicon
from training.scoring.answering import OWN_SLIDES, answer_rows, swap_controls
from training.scoring.captions import add_caption_systems, diagnosis_reader
from training.scoring.controls import fitted_controls, training_rows
from training.scoring.results import write_predictions, write_results
from training.scoring.study import Study, column
from w2t_hf import processes
from w2t_hf.files import check_folder, claim_folder, write_text
from w2t_hf.patients import split_name

_ALLOW = "If that is meant, pass --allow-training-patients."


def evaluate_checkpoint(
    model_path: str | Path,
    dataset: str | Path | SlideDataset,
    *,
    split: str = "test",
    out: str | Path,
    allow_training_patients: bool = False,
    meteor: bool = True,
    lexicon: str | Path | None = None,
    diagnoses: str | Path | None = None,
    update_card: bool = False,
) -> dict[str, Any]:
    """Fill `out`, and return the content of its metrics.json. Processes other than the main one return {}.

    The checkpoint is only read, unless `update_card` asks for the figures on its card.
    """
    if update_card and not Path(model_path).expanduser().is_dir():
        raise FileNotFoundError(f"--update-card writes in a checkpoint's folder, and there is no folder {model_path}.")
    data = dataset if isinstance(dataset, SlideDataset) else open_dataset(dataset)
    split = split_name(split) or split
    rows, entities = data.rows(split), Lexicon.load(lexicon)
    reader = diagnosis_reader(data, diagnoses)
    check_folder(out, "report")
    # No process may write before all have looked.
    processes.wait_for_everyone()
    from w2t_hf.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(model_path)
    if update_card:
        from training.model_card import CARD, card_with_figures, check_card

        check_card(checkpoint)
    notes = _check_patients(
        checkpoint.training_patients, set(column(rows, "patient_id")), split, allow_training_patients
    )
    runs = answer_rows(checkpoint, data, rows, full=True)
    if not any(runs[OWN_SLIDES]):
        raise ValueError(f"{model_path} answers no question of {data.name}. Its tasks: {', '.join(checkpoint.tasks)}.")
    if not processes.is_main():
        return {}
    out = claim_folder(out, "report")
    training = [] if split == "train" else training_rows(data)
    controls = fitted_controls(rows, data.tasks, training)
    about = {
        "model": f"{Path(model_path).resolve().name} ({checkpoint.preset} preset)",
        "checkpoint": checkpoint.hash,
        "dataset": data.name,
        "fingerprint": data.fingerprint,
        "synthetic": data.synthetic,
        "design": f"{split} split",
        "folds": [],
        "notes": notes,
    }
    study = Study(rows, data.tasks, [runs[OWN_SLIDES]], controls | swap_controls(rows, [runs]), about)
    study = add_caption_systems(study, data, training, reader)
    write_predictions(out / "predictions.jsonl", rows, runs[OWN_SLIDES], synthetic=data.synthetic)
    metrics = write_results(study, out, lexicon=entities, meteor=meteor)
    if update_card:
        write_text(Path(model_path).expanduser() / CARD, card_with_figures(checkpoint, metrics))
    return metrics


def _check_patients(trained_on: set[str] | None, scored: set[str], split: str, allowed: bool) -> list[str]:
    """Refuse patients whom the checkpoint has seen, unless `allowed`. Gives the notes that the report must carry."""
    if trained_on is None:
        if split != "test" and not allowed:
            raise ValueError(
                f"The checkpoint has no record of its patients, and may have seen the {split} split. {_ALLOW}"
            )
        return ["The checkpoint has no record of its training patients, so an overlap with these could not be checked."]
    if not (seen := trained_on & scored):
        return []
    overlap = f"The checkpoint was trained or validated on {len(seen):,} of the {len(scored):,} scored patients"
    if not allowed:
        raise ValueError(f"{overlap}, such as {min(seen)}. Score patients whom it has not seen. {_ALLOW}")
    return [f"{overlap}, so these figures flatter it."]
