"""report.html: one file, with no script and no outside resource."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from dataset_builder.answers import answer_key
from training.metrics import labels
from training.metrics.choice import pick_option
from training.metrics.statistic import Array, Unavailable
from training.scoring import charts, figures, table
from training.scoring.controls import DESCRIPTIONS
from training.scoring.scorecard import risk_groups
from training.scoring.study import Run, Study, answered, column, select
from w2t_hf.tasks import Task

ERRORS_SHOWN = 20
_CONTROLS_DRAWN = ("hospital_only", "swapped_slides")


def render_report(study: Study, metrics: dict[str, Any]) -> str:
    about, gains = metrics["about"], metrics["gains"]
    controls, flattered = table.present(metrics["controls"]), table.present(metrics["released_controls"])
    every = list(table.lines(about["sections"], metrics, controls, gains))
    headline = [line for line in every if line.is_headline and "absent" not in line.cells[0].figure]
    released = list(table.lines(about["released_sections"], metrics["released"], flattered, {}))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": table.percent, "span": table.span, "system": table.title}
    return environment.get_template("report.html.jinja").render(
        metrics=metrics,
        about=about,
        descriptions=DESCRIPTIONS,
        controls=controls,
        headline=headline,
        beats_all=[line.name for line in headline if _beats_every_control(line)],
        every=every,
        absences=table.absences(every, metrics["controls"]),
        compared=table.preset_lines(metrics),
        flattered=flattered,
        released=released,
        released_absences=table.absences(released, {}),
        label_tasks=[panel for task in study.tasks.values() if (panel := _label_panel(study, task))],
        survival_charts={
            name: charts.survival_chart(*risk_groups(study, name))
            for name, test in metrics["log_rank"].items()
            if "absent" not in test
        },
        errors=sorted(_errors(study), key=lambda error: -(error["confidence"] or 0))[:ERRORS_SHOWN],
    )


def _beats_every_control(line: table.Line) -> bool:
    return {cell.verdict for cell in line.cells[1:] if "absent" not in cell.figure} == {"better"}


def _label_panel(study: Study, task: Task) -> dict[str, Any] | None:
    if task.kind != "label":
        return None
    section = figures.task_section(study.rows, task, [])
    if not (positions := answered(study.model, section.positions)):
        return None
    true = np.array(labels.class_indices(column(select(study.rows, positions), "answer"), task))
    said = figures.predicted_classes(select(study.model[0], positions), task)
    # An answer of no scored class is -1, and so lands in the last column.
    confusion = np.zeros((len(task.classes), len(task.classes) + 1), dtype=int)
    np.add.at(confusion, (true, np.array(said)), 1)
    panel = {"section": section, "classes": task.classes, "roc": None, "calibration": None}
    panel["confusion"] = (confusion if confusion[:, -1].any() else confusion[:, :-1]).tolist()

    def probabilities(run: Run) -> Array:
        return figures.probability_table(select(run, positions), task)

    try:
        model = probabilities(study.model[0])
    except Unavailable:
        return panel
    confidence = model.max(axis=1)
    panel["calibration"] = charts.calibration_chart(
        confidence, model.argmax(axis=1) == true, labels.confidence_bins(confidence)
    )
    if (positive := labels.positive_index(task)) is None:
        curves = {name: (true == at, model[:, at]) for at, name in enumerate(task.classes)}
    else:
        curves = {"Model": (true == positive, model[:, positive])}
        for name in _CONTROLS_DRAWN:
            runs = study.controls[name]
            if not isinstance(runs, str) and answered(runs, positions) == positions:
                curves[table.title(name)] = (true == positive, probabilities(runs[0])[:, positive])
    if curves := {name: curve for name, curve in curves.items() if 0 < curve[0].sum() < len(true)}:
        panel["roc"] = charts.roc_chart(curves)
    return panel


def _errors(study: Study) -> Iterator[dict[str, Any]]:
    """Wrong answers to closed and label questions, each with the probability that the model gave it."""
    for row, answer in zip(study.rows, study.model[0], strict=True):
        task = study.tasks[row["task"]]
        options = row["choices"] or task.answers
        if answer is None or not options or row["answer"] in task.excluded:
            continue
        picked = pick_option(answer["prediction"], options, letters=bool(row["choices"]))
        if picked is None or answer_key(picked) != answer_key(row["answer"]):
            confidence = (answer.get("probabilities") or {}).get(picked)
            yield {"row": row, "prediction": answer["prediction"], "confidence": confidence}
