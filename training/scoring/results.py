"""Scores a study and fills its folder: metrics.json, report.html and predictions.jsonl."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dataset_builder.lexicon import Lexicon
from training.metrics.meteor import Meteor
from training.metrics.statistic import Statistic, Unavailable
from training.scoring.report import render_report
from training.scoring.scorecard import scorecard
from training.scoring.study import Row, Run, Study
from w2t_hf.files import atomic_file, write_json, write_text

_ROW_KEYS = ("patient_id", "site", "question", "choices", "answer", "task", "fold", "time", "event")


def write_results(study: Study, out: Path, *, lexicon: Lexicon, meteor: bool) -> dict[str, Any]:
    with Meteor(cache=out / ".meteor.json") as java:
        metrics = scorecard(study, lexicon=lexicon, meteor=java if meteor else _no_meteor)
    page = render_report(study, metrics)
    write_json(out / "metrics.json", metrics)
    write_text(out / "report.html", page)
    return metrics


def write_predictions(path: Path, rows: Sequence[Row], run: Run, *, synthetic: bool) -> None:
    mark = {"synthetic": True} if synthetic else {}
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8") as file:
        for row, answer in zip(rows, run, strict=True):
            if answer is not None:
                record = {key: row[key] for key in _ROW_KEYS if row.get(key) is not None} | answer
                print(json.dumps(record | mark, allow_nan=False), file=file)


def _no_meteor(predictions: Sequence[str], references: Sequence[str]) -> Statistic:
    raise Unavailable("METEOR was turned off for this run.")
