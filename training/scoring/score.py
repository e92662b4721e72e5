"""`w2t score`: any system's predictions, by the rules and controls that ours meet."""

from pathlib import Path
from typing import Any

from dataset_builder.folder import open_dataset
from dataset_builder.lexicon import Lexicon
from training.scoring.answering import SWAPS
from training.scoring.captions import add_caption_systems, diagnosis_reader
from training.scoring.controls import fitted_controls, training_rows
from training.scoring.results import write_results
from training.scoring.study import Study, column
from training.scoring.submission import read_submission
from w2t_hf.files import check_folder, claim_folder

# Another kind than `w2t evaluate` writes, so that rescoring cannot replace a report that has more controls.
_KIND = "report of scored predictions"


def score_predictions(
    predictions: str | Path,
    *,
    out: str | Path,
    dataset: str | Path | None = None,
    meteor: bool = True,
    lexicon: str | Path | None = None,
    diagnoses: str | Path | None = None,
) -> dict[str, Any]:
    """Fill `out`, and return the content of its metrics.json."""
    check_folder(out, _KIND)
    data, entities = open_dataset(dataset) if dataset else None, Lexicon.load(lexicon)
    rows, answers, tasks, notes = read_submission(Path(predictions), data)
    folds = sorted(set(column(rows, "fold")) - {None})
    training = training_rows(data) if data else []
    if len(folds) > 1:
        # Each fold's system learned from the other folds, whatever split their patients are in.
        scored = set(column(rows, "patient_id"))
        training = [row for row in training if row["patient_id"] not in scored] + rows
    controls = fitted_controls(rows, tasks, training)
    controls |= dict.fromkeys(SWAPS, "Swapping slides needs the model itself. `w2t evaluate` does it for a checkpoint.")
    about = {
        "model": Path(predictions).name,
        "dataset": data and data.name,
        "fingerprint": data and data.fingerprint,
        "synthetic": data.synthetic if data else any(column(rows, "synthetic")),
        "design": f"given predictions in {len(folds)} folds" if len(folds) > 1 else "given predictions",
        "folds": folds,
        "notes": notes,
    }
    study = Study(rows, tasks, [answers], controls, about)
    study = add_caption_systems(study, data, training, diagnosis_reader(data, diagnoses))
    return write_results(study, claim_folder(out, _KIND), lexicon=entities, meteor=meteor)
