"""`w2t predict`: one checkpoint on a folder of unlabelled slides or bags, as one tidy table."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from training.scoring.questions import own_questions, read_questions
from w2t_hf import processes
from w2t_hf.bags import slide_id
from w2t_hf.files import check_folder, claim_folder, write_json
from w2t_hf.patients import Manifest, identify, read_manifest
from w2t_hf.tables import write_table

if TYPE_CHECKING:
    from w2t_hf.checkpoint import Checkpoint

Record = dict[str, Any]
_FIRST_COLUMNS = ("patient_id", "slides", "task", "question", "choices", "answer", "score")
_LAST_COLUMNS = ("out_of_scope", "checkpoint", "error")
_KIND = "record of predictions"


@dataclass(frozen=True)
class PredictSummary:
    table: Path
    answered: int
    resumed: int
    # The reason for each slide that has no answers.
    failures: dict[str, str]

    def __str__(self) -> str:
        head = f"Wrote {self.table}: {self.answered:,} patients answered, {self.resumed:,} of them by an earlier run."
        return "\n".join([head, *(f"Failed: {slide}: {reason}" for slide, reason in self.failures.items())])


def predict(
    model_path: str | Path,
    inputs: Sequence[str | Path],
    *,
    out: str | Path,
    questions: str | Path | None = None,
    manifest: str | Path | None = None,
    bag_encoder: str | None = None,
    slide_mpp: float | None = None,
) -> PredictSummary:
    """Write a row for each patient and question, and one for each slide that failed."""
    from w2t_hf.slides import find_inputs

    out = Path(out)
    progress = _progress_folder(out)
    asked = read_questions(Path(questions)) if questions else None
    patients, failed = _group(find_inputs(list(map(Path, inputs))), read_manifest(manifest) if manifest else None)
    processes.wait_for_everyone()
    from w2t_hf.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(model_path)
    asker = _Asker(checkpoint, asked or own_questions(checkpoint.tasks), bag_encoder, slide_mpp, progress)
    checkpoint.check_questions(asker.questions)
    if processes.is_main():
        claim_folder(progress, _KIND)
    processes.wait_for_everyone()
    share = processes.my_share(sorted(patients))
    bar = tqdm(share, "Predicting", unit="patient", disable=None if processes.is_main() else True)
    results = processes.gather([asker.rows(patient, patients[patient]) for patient in bar])
    rows = sorted([row for own, _ in results for row in own] + failed, key=lambda row: row["patient_id"])
    if processes.is_main():
        middle = dict.fromkeys(name for row in rows for name in row if name not in _FIRST_COLUMNS + _LAST_COLUMNS)
        stamped = (row | {"checkpoint": checkpoint.hash} for row in rows)
        write_table(out, stamped, columns=[*_FIRST_COLUMNS, *middle, *_LAST_COLUMNS])
    answered = {row["patient_id"] for row in rows if "error" not in row}
    failures = {row["slides"]: row["error"] for row in rows if "error" in row}
    return PredictSummary(out, len(answered), sum(resumed for _, resumed in results), failures)


def _progress_folder(out: Path) -> Path:
    if out.suffix.lower() not in (".csv", ".tsv", ".xlsx"):
        raise ValueError(f"--out names the table to write. Give {out} the suffix .csv, .tsv or .xlsx.")
    progress = check_folder(out.with_name(f".{out.name}.progress"), _KIND)
    if out.exists() and not progress.exists():
        raise FileExistsError(f"{out} exists, and `w2t predict` did not write it. Name a new file.")
    return progress


def _group(paths: Sequence[Path], manifest: Manifest | None) -> tuple[dict[str, list[Path]], list[Record]]:
    patients: dict[str, list[Path]] = {}
    failed = []
    for path in paths:
        try:
            patients.setdefault(identify(slide_id(path), manifest).patient_id, []).append(path)
        except ValueError as error:
            failed.append({"patient_id": "", "slides": slide_id(path), "error": str(error)})
    return patients, failed


@dataclass(frozen=True)
class _Asker:
    checkpoint: "Checkpoint"
    questions: list[Record]
    bag_encoder: str | None
    slide_mpp: float | None
    progress: Path

    def rows(self, patient: str, paths: list[Path]) -> tuple[list[Record], bool]:
        """The patient's rows, and whether an earlier run with the same files and settings had made them."""
        names = list(map(slide_id, paths))
        try:
            if len(set(names)) < len(names):
                raise ValueError(f"Two files have one name: {', '.join(map(str, paths))}. Keep one, or rename one.")
            files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
            settings = [self.checkpoint.hash, self.questions, self.bag_encoder, self.slide_mpp, files]
            kept = self.progress / f"{hashlib.sha256(json.dumps(settings).encode()).hexdigest()}.json"
            if resumed := kept.exists():
                cells = json.loads(kept.read_bytes())
            else:
                bag = self.checkpoint.open_bag(paths, bag_encoder=self.bag_encoder, slide_mpp=self.slide_mpp)
                (replies,) = self.checkpoint.answer([bag], [self.questions], free_text=False)
                cells = [_cells(*pair) for pair in zip(self.questions, replies, strict=True)]
        except Exception as error:  # Slide readers raise types of their own, and one bad slide must not stop the rest.
            # Without one of the slides, the others would not be pooled as they were in training.
            reason = str(error) or type(error).__name__
            return [{"patient_id": patient, "slides": name, "error": reason} for name in names], False
        if not resumed:
            write_json(kept, cells)
        return [{"patient_id": patient, "slides": "; ".join(names)} | row for row in cells], resumed


def _cells(question: Record, reply: Record | None) -> Record:
    cells = {"task": question.get("task"), "question": question["question"]}
    cells["choices"] = "; ".join(question.get("choices", ()))
    if reply is None:
        return cells | {"out_of_scope": "This model does not answer this kind of question."}
    cells |= {key: reply[key] for key in ("task", "answer", "score") if reply.get(key) is not None}
    cells |= {f"p_{label}": value for label, value in reply.get("probabilities", {}).items()}
    if "risk" in reply:
        cells |= {"risk": reply["risk"], "median_days": reply.get("median_days")}
        cells |= {f"survival_{float(days):.0f}d": value for days, value in reply.get("survival", {}).items()}
    return cells | {"out_of_scope": "; ".join(reply.get("out_of_scope", ()))}
