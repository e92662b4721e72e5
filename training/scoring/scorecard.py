"""Applies the figures to the model and its controls, and gives the content of metrics.json."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataset_builder.lexicon import Lexicon
from training.metrics import survival
from training.metrics.statistic import Array, Unavailable
from training.scoring import figures
from training.scoring.bootstrap import RESAMPLES, Bootstrap, Figure, absent, interval
from training.scoring.captions import caption_sections
from training.scoring.figures import Metric, Section, TextMetric
from training.scoring.study import Run, Study, System, answered, column, folds_of, select

FORMAT_VERSION = 1


@dataclass
class _Results:
    model: dict[str, Figure] = field(default_factory=dict)
    others: dict[str, dict[str, Any]] = field(default_factory=dict)
    gains: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Each figure's value in each of the model's runs.
    runs: dict[str, list[float]] = field(default_factory=dict)


def scorecard(study: Study, *, lexicon: Lexicon, meteor: TextMetric) -> dict[str, Any]:
    rows, tasks = study.rows, study.tasks
    scorer = _Scorer(study)
    strict = figures.strict_sections(rows, tasks, lexicon, meteor) + caption_sections(study)
    flattering = figures.released_sections(rows, tasks, lexicon, meteor)
    results = scorer.compare(strict, study.controls | study.compared)
    empty = [[{"prediction": ""}] * len(rows)]
    released = scorer.compare(flattering, {"majority": study.controls["majority"], "empty_answer": empty})
    by_type = {}
    for section in figures.question_type_sections(rows, tasks):
        typed = scorer.compare([section], study.controls)
        systems = {"model": typed.model} | typed.others
        by_type[section.title] = {name: one["choice_accuracy"] for name, one in systems.items() if "absent" not in one}
    counts = {"questions": len(rows), "patients": len(set(column(rows, "patient_id"))), "resamples": RESAMPLES}
    return results.model | {
        "controls": {name: results.others[name] for name in study.controls},
        "compared": {name: results.others[name] for name in study.compared},
        "gains": results.gains,
        "seeds": {
            str(seed): {key: values[at] for key, values in results.runs.items()} for at, seed in enumerate(study.seeds)
        },
        "released": released.model,
        "released_controls": released.others,
        "by_question_type": by_type,
        "log_rank": {name: _log_rank(study, name) for name, task in tasks.items() if task.kind == "survival"},
        "about": {"format_version": FORMAT_VERSION, **study.about, **counts}
        | {"sections": _describe(strict), "released_sections": _describe(flattering)},
    }


class _Scorer:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._bootstrap = Bootstrap(column(study.rows, "patient_id"))

    def compare(self, sections: Iterable[Section], others: dict[str, System]) -> _Results:
        results = _Results()
        for name, system in others.items():
            results.others[name] = {"absent": system} if isinstance(system, str) else {}
            results.gains[name] = dict(results.others[name])
        present = {name: system for name, system in others.items() if not isinstance(system, str)}
        for section in sections:
            for metric in section.metrics:
                self._add(results, section, metric, present)
        return results

    def _add(self, results: _Results, section: Section, metric: Metric, others: dict[str, Sequence[Run]]) -> None:
        def report(draws: Array | str, n: int) -> dict[str, Figure]:
            keys = [section.prefix + name for name in metric.labels]
            if isinstance(draws, str):
                return {key: absent(draws) for key in keys}
            return {
                key: absent(metric.undefined) if np.isnan(one[0]) else interval(one, n)
                for key, one in zip(keys, draws.mean(axis=0), strict=True)
            }

        model = self._study.model
        own_rows = answered(model, section.positions)
        own = self._draws(metric, model, own_rows)
        figures = report(own, len(own_rows))
        results.model |= figures
        if not isinstance(own, str):
            per_run = zip(figures, own[:, :, 0].T.tolist(), strict=True)
            results.runs |= {key: values for key, values in per_run if "absent" not in figures[key]}
        for name, runs in others.items():
            their_rows = answered(runs, section.positions)
            theirs = self._draws(metric, runs, their_rows)
            results.others[name] |= report(theirs, len(their_rows))
            # A gain compares like with like, so both sides are scored on the rows that both answer.
            shared = answered(model, their_rows)
            ours = own if shared == own_rows else self._draws(metric, model, shared)
            theirs = theirs if shared == their_rows else self._draws(metric, runs, shared)
            results.gains[name] |= report(_difference(ours, theirs), len(shared))

    def _draws(self, metric: Metric, runs: Sequence[Run], positions: list[int]) -> Array | str:
        """(runs, figures, 1 + resamples), or the reason why there are none."""
        if not positions:
            return "It answers none of these questions."
        rows = select(self._study.rows, positions)
        try:
            draws = [self._bootstrap.draws(metric.read(rows, select(run, positions)), positions) for run in runs]
        except Unavailable as reason:
            return str(reason)
        return np.array([[one[name] for name in metric.labels] for one in draws])


def _difference(ours: Array | str, theirs: Array | str) -> Array | str:
    if isinstance(ours, str):
        return ours
    # Rounding keeps the noise of summation from passing for a gain between equal systems.
    return theirs if isinstance(theirs, str) else (ours - theirs.mean(axis=0)).round(12)


def risk_groups(study: Study, task: str) -> tuple[Any, Array, Array]:
    """For a survival task in the model's first run: who is at high risk, the times and the events."""
    positions = answered(study.model, figures.task_section(study.rows, study.tasks[task], []).positions)
    rows = select(study.rows, positions)
    high = survival.high_risk(figures.risks(select(study.model[0], positions)), folds_of(rows))
    return high, np.array(column(rows, "time"), dtype=float), np.array(column(rows, "event"), dtype=float)


def _log_rank(study: Study, task: str) -> dict[str, Any]:
    high, times, events = risk_groups(study, task)
    try:
        return {"p": survival.log_rank_p(high, times, events), "n": len(times), "events": int(events.sum())}
    except Unavailable as reason:
        return {"absent": str(reason)}


def _describe(sections: list[Section]) -> list[dict[str, Any]]:
    return [
        {
            "title": section.title,
            "scope": section.scope,
            "n": len(section.positions),
            "figures": {section.prefix + name: label for one in section.metrics for name, label in one.labels.items()},
        }
        for section in sections
    ]
