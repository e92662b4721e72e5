"""Controls that never see a slide. Each is fitted on training patients, and none sees an option's position."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dataset_builder.answers import answer_key
from dataset_builder.folder import SlideDataset
from training.metrics.statistic import Unavailable
from training.metrics.text import spaced_words
from training.scoring.study import Answer, Row, System, column, select
from w2t_hf.tasks import Task

# The title and meaning of every control, these and those that need the model.
DESCRIPTIONS = {
    "majority": ("Majority", "The answer that was most often right in training."),
    "linear_no_slide": (
        "Linear, no slide",
        "Logistic regression on the words of the question and options. On open questions it is the majority answer.",
    ),
    "hospital_only": ("Hospital only", "Knows the question and the patient's hospital, and sees no slide."),
    "swapped_slides": ("Swapped slides", "The same model, given another scored patient's slides."),
    "swapped_within_hospital": (
        "Swapped in hospital",
        "The same model, given the slides of another scored patient from the same hospital. "
        "Patients with no such partner are left out of its figures and of the gain.",
    ),
    "nearest_slide": ("Nearest slide", "The caption of the training slide whose mean features are most alike."),
    "supervised_classifier": ("Supervised classifier", "Logistic regression from mean features to the label."),
    "true_captions": ("True captions", "The diagnosis that the same rules read from the true caption."),
    "without_slides": ("Trained without slides", "The same preset, trained again with the slides withheld."),
    "empty_answer": ("Empty answer", "No answer at all."),
}
NO_HOSPITALS = "The scored patients do not come from two or more known hospitals. A manifest's site column gives them."
INVERSE_REGULARISATION = 0.3
# A hospital's class shares and event rate start from this many average patients and events.
PRIOR_PATIENTS, PRIOR_EVENTS = 5, 2

# (training rows, scored rows, their task) -> answers
Fit = Callable[[list[Row], list[Row], Task], list[Answer]]


def knows_hospitals(rows: Sequence[Row]) -> bool:
    return len(set(column(rows, "site")) - {None, ""}) > 1


def training_rows(dataset: SlideDataset) -> list[Row]:
    return [row for split in dataset.splits if split != "test" for row in dataset.rows(split)]


def fitted_controls(
    rows: list[Row], tasks: dict[str, Task], training: Sequence[Row], fits: Mapping[str, Fit] | None = None
) -> dict[str, System]:
    """Answer `rows` fold by fold, each time fitted on the patients of `training` who are not in that fold."""
    folds = []
    for fold in dict.fromkeys(column(rows, "fold")):
        positions = [at for at, row in enumerate(rows) if row.get("fold") == fold]
        scored = {rows[at]["patient_id"] for at in positions}
        folds.append((positions, [row for row in training if row["patient_id"] not in scored]))
    controls: dict[str, System] = {}
    for name, fit in (fits or FITTED).items():
        try:
            if name == "hospital_only" and not knows_hospitals(rows):
                raise Unavailable(NO_HOSPITALS)
            answers = dict(pair for fold in folds for pair in _answer_fold(fit, rows, tasks, *fold))
            controls[name] = [[answers.get(at) for at in range(len(rows))]]
        except Unavailable as reason:
            controls[name] = str(reason)
    return controls


def _answer_fold(
    fit: Fit, rows: list[Row], tasks: dict[str, Task], positions: list[int], training: list[Row]
) -> Iterator[tuple[int, Answer]]:
    if not training:
        raise Unavailable("It is fitted on a dataset's training patients, and there are none besides those scored.")
    for task in tasks.values():
        asked = [at for at in positions if rows[at]["task"] == task.name]
        known = [row for row in training if row["task"] == task.name]
        if asked and known:
            yield from zip(asked, fit(known, select(rows, asked), task), strict=True)


def majority(training: list[Row], rows: list[Row], task: Task) -> list[Answer]:
    if task.kind == "choice":
        wins = Counter(answer_key(row["answer"]) for row in training)
        return [_best_option(row, [wins[answer_key(option)] for option in row["choices"]]) for row in rows]
    return _by_group(training, rows, task, lambda row: None)


def linear(training: list[Row], rows: list[Row], task: Task, *, hospital: bool) -> list[Answer]:
    if task.kind != "choice":
        return _by_group(training, rows, task, lambda row: row.get("site") if hospital else None)
    from sklearn.linear_model import LogisticRegression

    is_right = [answer_key(option) == answer_key(row["answer"]) for row in training for option in row["choices"]]
    if len(set(is_right)) < 2:
        return majority(training, rows, task)
    # A pair that only scored rows have is never fitted, and keeps a weight of zero.
    features = _word_pairs(training + rows, hospital=hospital)
    model = LogisticRegression(
        C=INVERSE_REGULARISATION, solver="liblinear", dual=True, tol=0.1, max_iter=1000, random_state=0
    )
    model.fit(features[: len(is_right)], is_right)
    scores = iter(model.decision_function(features[len(is_right) :]).tolist())
    return [_best_option(row, [next(scores) for _ in row["choices"]]) for row in rows]


def _word_pairs(rows: list[Row], *, hospital: bool) -> sparse.csr_array:
    """A row for each option, and a column for each pair of one of its words and a cue from the question."""
    from sklearn.feature_extraction.text import CountVectorizer

    def bag_of_words(texts: Iterable[str]) -> Any:
        return CountVectorizer(analyzer=str.split, binary=True).fit_transform(texts)

    # Every question has the cue "@", which gives each option word a weight of its own.
    cues = bag_of_words(f"@ @{row.get('site') if hospital else ''} {spaced_words(row['question'])}" for row in rows)
    words = bag_of_words(spaced_words(option) or "@" for row in rows for option in row["choices"]).tocoo()
    question = np.repeat(np.arange(len(rows)), [len(row["choices"]) for row in rows])
    pairs = cues[question[words.row]].tocoo()
    columns = pd.factorize(words.col[pairs.row].astype(np.int64) * cues.shape[1] + pairs.col)[0].astype(np.int32)
    return sparse.csr_array((np.ones(len(columns)), (words.row[pairs.row], columns)))


FITTED: dict[str, Fit] = {
    "majority": majority,
    "linear_no_slide": partial(linear, hospital=False),
    "hospital_only": partial(linear, hospital=True),
}


def _best_option(row: Row, scores: Sequence[float]) -> Answer:
    """A hash of the text breaks ties, so that a control guesses without the help of the options' order."""
    guesses = [zlib.crc32(f"{row['patient_id']} {option}".encode()) for option in row["choices"]]
    return {"prediction": max(zip((round(score, 9) for score in scores), guesses, row["choices"], strict=True))[2]}


def _by_group(training: list[Row], rows: list[Row], task: Task, group: Callable[[Row], str | None]) -> list[Answer]:
    """One answer for each group of rows, from its own training rows shrunk toward all of them."""

    def key(row: Row) -> tuple[str | None, str]:
        return group(row), answer_key(row["question"]) if task.kind == "text" else ""

    members: dict[tuple[str | None, str], list[Row]] = {}
    for row in training:
        members.setdefault(key(row), []).append(row)
    summarise = _SUMMARIES.get(task.kind, _commonest_text)(training, task)
    answers = {name: summarise(members.get(name, [])) for name in set(map(key, rows))}
    return [answers[key(row)] for row in rows]


def _commonest_text(training: list[Row], task: Task) -> Callable[[list[Row]], Answer]:
    overall = Counter(column(training, "answer"))

    def summarise(members: list[Row]) -> Answer:
        counts = Counter(column(members, "answer")) or overall
        return {"prediction": max(counts, key=lambda answer: (counts[answer], overall[answer]))}

    return summarise


def _class_shares(training: list[Row], task: Task) -> Callable[[list[Row]], Answer]:
    def counts(rows: list[Row]) -> np.ndarray:
        found = Counter(answer_key(row["answer"]) for row in rows)
        return np.array([found[answer_key(name)] for name in task.classes])

    prior = counts(training) + 0.5

    def summarise(members: list[Row]) -> Answer:
        shares = counts(members) + PRIOR_PATIENTS * prior / prior.sum()
        probabilities = dict(zip(task.classes, (shares / shares.sum()).tolist(), strict=True))
        return {"prediction": task.classes[shares.argmax()], "probabilities": probabilities}

    return summarise


def _event_rate(training: list[Row], task: Task) -> Callable[[list[Row]], Answer]:
    def totals(rows: list[Row]) -> tuple[int, float]:
        timed = [row for row in rows if row.get("time") is not None and row.get("event") is not None]
        return sum(column(timed, "event")), sum(column(timed, "time"))

    all_events, all_days = totals(training)

    def summarise(members: list[Row]) -> Answer:
        events, days = totals(members)
        expected = all_events * days / all_days if all_days else 0
        return {"prediction": "", "risk": (events + PRIOR_EVENTS) / (expected + PRIOR_EVENTS)}

    return summarise


_SUMMARIES = {"label": _class_shares, "survival": _event_rate}
