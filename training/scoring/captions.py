"""What a report adds for captions: the diagnosis that they state, retrieval, and the systems to compare with."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dataset_builder.answers import answer_key
from dataset_builder.folder import SlideDataset
from training.metrics import labels
from training.metrics.diagnosis import DiagnosisReader
from training.metrics.statistic import Array, Statistic, Unavailable
from training.scoring.controls import fitted_controls
from training.scoring.figures import Metric, Section, of_kind
from training.scoring.study import Answer, Row, Study, column
from w2t_hf.tables import column_key
from w2t_hf.tasks import Task

if TYPE_CHECKING:
    from w2t_hf.checkpoint import Checkpoint

RECALL_AT = (1, 5, 10)
INVERSE_REGULARISATION = 0.03


def diagnosis_reader(dataset: SlideDataset | None, path: str | Path | None) -> DiagnosisReader | None:
    """`None` where no caption has a label."""
    if names := {row["label"] for row in (dataset.rows() if dataset else ()) if row.get("label")}:
        return DiagnosisReader.for_labels(names, path)
    if path is not None:
        raise ValueError("--diagnoses needs a --dataset that was built from captions with a label column.")
    return None


def add_caption_systems(
    study: Study, dataset: SlideDataset | None, training: list[Row], reader: DiagnosisReader | None
) -> Study:
    """Adds the nearest slide's caption and, where captions have labels, a classifier and the true captions."""
    rows, positions = study.rows, set(of_kind(study.rows, study.tasks, "caption"))
    if dataset is None or not positions:
        return study
    known = [row for row in training if dataset.tasks[row["task"]].kind == "caption"]
    bags = {row["patient_id"]: row["bags"] for row in [*known, *(rows[at] for at in positions)]}
    means = {patient: dataset.load_bag(files).features.mean(0).numpy() for patient, files in bags.items()}
    fits = {"nearest_slide": partial(_nearest, means)}
    if reader is not None:
        fits["supervised_classifier"] = partial(_classify, means)
    compared = fitted_controls(rows, study.tasks, known, fits)
    controls = study.controls | {"nearest_slide": compared.pop("nearest_slide")}
    if reader is not None:
        truth = [{"diagnosis": reader.read(row["answer"])} if at in positions else None for at, row in enumerate(rows)]
        compared["true_captions"] = [truth]
    present = {name: system for name, system in compared.items() if not isinstance(system, str)}
    return replace(study, controls=controls, compared=study.compared | present, diagnoses=reader)


def _standardised(means: dict[str, Array], training: list[Row], rows: list[Row]) -> tuple[Array, Array]:
    from sklearn.preprocessing import StandardScaler

    known, asked = (np.stack([means[row["patient_id"]] for row in part]) for part in (training, rows))
    scaler = StandardScaler().fit(known)
    return scaler.transform(known), scaler.transform(asked)


def _nearest(means: dict[str, Array], training: list[Row], rows: list[Row], task: Task) -> list[Answer]:
    from sklearn.metrics import pairwise_distances_argmin

    known, asked = _standardised(means, training, rows)
    return [{"prediction": training[at]["answer"]} for at in pairwise_distances_argmin(asked, known, metric="cosine")]


def _classify(means: dict[str, Array], training: list[Row], rows: list[Row], task: Task) -> list[Answer]:
    from sklearn.linear_model import LogisticRegression

    labelled = [row for row in training if row.get("label")]
    if len(set(names := [column_key(row["label"]) for row in labelled])) < 2:
        raise Unavailable("The training captions have fewer than two labels.")
    known, asked = _standardised(means, labelled, rows)
    model = LogisticRegression(C=INVERSE_REGULARISATION, max_iter=1000).fit(known, names)
    return [{"diagnosis": name} for name in model.predict(asked).tolist()]


def rank_captions(checkpoint: "Checkpoint", rows: list[Row], runs: dict[str, list[Answer | None]]) -> None:
    """Replaces each answer's `embedding` by `rank`: its true caption's place among the distinct ones of `rows`."""
    found = [
        (answer, row["answer"])
        for run in runs.values()
        for answer, row in zip(run, rows, strict=True)
        if answer and "embedding" in answer
    ]
    if not found:
        return
    from training.frozen_states import caption_meanings

    captions = {answer_key(caption): caption for _, caption in found}
    meanings = caption_meanings(checkpoint.model, checkpoint.processor, list(captions.values()), quiet=True)
    vectors = checkpoint.model.embedder.embed_captions(meanings.to(checkpoint.model.device)).numpy(force=True)
    places = {key: at for at, key in enumerate(captions)}
    for answer, caption in found:
        scores = vectors @ answer.pop("embedding")
        # A tie counts against the model.
        answer["rank"] = int((scores >= scores[places[answer_key(caption)]]).sum())


def caption_sections(study: Study) -> list[Section]:
    positions, sections = of_kind(study.rows, study.tasks, "caption"), []
    if study.diagnoses is not None and (labelled := [at for at in positions if study.rows[at].get("label")]):
        metric = Metric({"accuracy": "Accuracy", "macro_f1": "Macro-F1"}, partial(_diagnosis, study.diagnoses))
        scope = "Read from the caption by rules, and compared with its label. A caption that names none is wrong."
        sections.append(Section("Diagnosis", "diagnosis_", labelled, [metric], scope))
    if any(answer and "rank" in answer for answer in study.model[0]):
        metric = Metric({f"recall_at_{k}": f"Recall at {k}" for k in RECALL_AT}, _recall)
        scope = "Whether the slide's own caption is among the nearest, of the distinct captions of its fold or split."
        sections.append(Section("Slide to caption", "", positions, [metric], scope))
    return sections


def _diagnosis(reader: DiagnosisReader, rows: list[Row], answers: list[Answer]) -> Statistic:
    true = [column_key(label) for label in column(rows, "label")]
    said = [reader.read(answer["prediction"]) if "prediction" in answer else answer["diagnosis"] for answer in answers]
    index: dict[str | None, int] = {name: at for at, name in enumerate(sorted(set(true)))}
    return labels.classification(
        [index.get(name, -1) for name in said], [index[name] for name in true], classes=len(index), positive=None
    )


def _recall(rows: list[Row], answers: list[Answer]) -> Statistic:
    if None in (ranks := column(answers, "rank")):
        raise Unavailable("It gives no slide embeddings.")
    return lambda weights: {
        f"recall_at_{k}": weights @ np.less_equal(ranks, k) / weights.sum(axis=1) for k in RECALL_AT
    }
