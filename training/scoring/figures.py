"""Which figures a report holds: for each kind of task, the rows that it scores and the metrics that it applies."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dataset_builder.answers import answer_key, match_option
from dataset_builder.figure import question_type
from dataset_builder.lexicon import Lexicon
from dataset_builder.pairs import parse_days
from training.metrics import choice, facts, labels, released, survival, text
from training.metrics.statistic import Array, Statistic, Unavailable, mean_over_folds
from training.scoring.study import Answer, Row, column, folds_of
from w2t_hf.tasks import Task

TextMetric = Callable[[Sequence[str], Sequence[str]], Statistic]
FEWEST_OF_A_TYPE = 10
CLASS_LABELS = {"precision": "Precision", "recall": "Recall", "f1": "F1"}


@dataclass(frozen=True)
class Metric:
    # The name and the printed label of each figure that `read`'s statistic gives.
    labels: dict[str, str]
    read: Callable[[list[Row], list[Answer]], Statistic]
    undefined: str = "The scored rows do not define it."


@dataclass(frozen=True)
class Section:
    """Metrics over the rows at `positions`. A figure's key in metrics.json is `prefix` and its name."""

    title: str
    prefix: str
    positions: list[int]
    metrics: list[Metric]
    scope: str = ""


def strict_sections(rows: list[Row], tasks: dict[str, Task], lexicon: Lexicon, meteor: TextMetric) -> list[Section]:
    sections = [Section("Closed questions", "", of_kind(rows, tasks, "choice"), [CHOICE_ACCURACY])]
    for task in tasks.values():
        if task.kind == "label":
            sections.append(task_section(rows, task, _label_metrics(task)))
        elif task.kind == "survival":
            sections.append(task_section(rows, task, [C_INDEX]))
    wording = _text_metrics(_given, text.spaced_words, meteor, partial(facts.fact_ent, lexicon=lexicon))
    answers, captions = of_kind(rows, tasks, "choice", "label", "text"), of_kind(rows, tasks, "caption")
    scope = "The answer as given, which for a closed question is the chosen option. Survival rows are left out."
    sections.append(Section("Answer text", "", answers, wording, scope))
    sections.append(Section("Captions", "caption_" if answers else "", captions, wording))
    return [section for section in sections if section.positions]


def released_sections(rows: list[Row], tasks: dict[str, Task], lexicon: Lexicon, meteor: TextMetric) -> list[Section]:
    def accuracy(rows: list[Row], answers: list[Answer]) -> Statistic:
        return released.choice_accuracy(_generated(rows, answers), column(rows, "answer"), column(rows, "choices"))

    def class_f1(task: Task, rows: list[Row], answers: list[Answer]) -> Statistic:
        said, true = (labels.class_indices(side, task) for side in (_generated(rows, answers), column(rows, "answer")))
        return released.majority_class_f1(said, true)

    def c_index(rows: list[Row], answers: list[Answer]) -> Statistic:
        return released.uncensored_c_index(_generated(rows, answers), column(rows, "time"))

    def fact_ent(said: Sequence[str], true: Sequence[str]) -> Statistic:
        return released.mean_above_zero("fact_ent", facts.fact_scores(said, true, lexicon))

    closed = of_kind(rows, tasks, "choice")
    sections = [Section("Closed questions", "", closed, [Metric(CHOICE_ACCURACY.labels, accuracy)])]
    for task in tasks.values():
        if task.kind == "label":
            metric = Metric(CLASS_LABELS, partial(class_f1, task))
            sections.append(task_section(rows, task, [metric], scope="Of the commonest class."))
        elif task.kind == "survival":
            sections.append(task_section(rows, task, [Metric(C_INDEX.labels, c_index)], scope="Without censoring."))
    wording = _text_metrics(_generated, released.released_words, meteor, fact_ent)
    every = of_kind(rows, tasks, "choice", "label", "text", "survival")
    sections.append(Section("Answer text", "", every, wording, "Free text for every question, survival included."))
    return [section for section in sections if section.positions]


def question_type_sections(rows: list[Row], tasks: dict[str, Task]) -> Iterator[Section]:
    by_type: dict[str, list[int]] = {}
    types = {at: question_type(rows[at]["question"]) for at in of_kind(rows, tasks, "choice")}
    sizes = Counter(types.values())
    for at, name in types.items():
        by_type.setdefault(name if sizes[name] >= FEWEST_OF_A_TYPE else "other", []).append(at)
    for name in sorted(by_type, key=lambda name: (name == "other", -sizes[name])):
        yield Section(name, "", by_type[name], [CHOICE_ACCURACY])


def of_kind(rows: list[Row], tasks: dict[str, Task], *kinds: str) -> list[int]:
    return [at for at, row in enumerate(rows) if tasks[row["task"]].kind in kinds]


def task_section(rows: list[Row], task: Task, metrics: list[Metric], *, scope: str = "") -> Section:
    """The rows of a label or survival task that can be scored."""
    positions = [at for at, row in enumerate(rows) if row["task"] == task.name]
    if task.kind == "survival":
        kept = [at for at in positions if rows[at].get("time") is not None and rows[at].get("event") is not None]
        summary, omitted = f"{sum(rows[at]['event'] for at in kept):,} events.", "no time or event"
    else:
        classes = set(map(answer_key, task.classes))
        kept = [at for at in positions if answer_key(rows[at]["answer"]) in classes]
        rest = ", ".join(name for name in task.classes if name != task.positive)
        summary = f"{task.positive} against {rest}." if task.positive else f"Means over the classes: {rest}."
        omitted = "an excluded answer"
    if len(kept) < len(positions):
        summary += f" Left out: {len(positions) - len(kept):,} with {omitted}."
    # A word with a digit in it is a marker's or a gene's name.
    title = " ".join(word if word.isalpha() else word.upper() for word in task.name.split("_"))
    return Section(title[:1].upper() + title[1:], f"{task.name}_", kept, metrics, scope or summary)


def _decided(answer: Answer) -> str:
    """The prediction, unless its two likeliest options tie: then only their order chose between them."""
    likeliest = sorted((answer.get("probabilities") or {}).values())[-2:]
    return "" if len(likeliest) == 2 and likeliest[0] == likeliest[1] else answer["prediction"]


def predicted_classes(answers: list[Answer], task: Task) -> list[int]:
    """Rows with an excluded truth are not scored, so an excluded answer gives way to the likeliest scored class."""

    def scored(answer: Answer) -> str:
        if answer["prediction"] in task.excluded and answer.get("probabilities"):
            shares = labels.class_probabilities([answer["probabilities"]], task.classes)[0]
            return task.classes[shares.argmax()] if (shares == shares.max()).sum() == 1 else ""
        return answer["prediction"]

    return labels.class_indices(list(map(scored, answers)), task)


def probability_table(answers: list[Answer], task: Task) -> Array:
    given = column(answers, "probabilities")
    named = {answer_key(label) for row in given for label in row or ()}
    if named.isdisjoint(map(answer_key, task.classes)):
        raise Unavailable("The answers give no probabilities for this task's classes.")
    return labels.class_probabilities(given, task.classes)


def risks(answers: list[Answer]) -> Array:
    """From a system that gives no risk, a shorter predicted time is a higher risk. NaN where there is neither."""
    if any(answer.get("risk") is not None for answer in answers):
        return np.array(column(answers, "risk"), dtype=float)
    return -np.array([parse_days(answer["prediction"].strip()) for answer in answers], dtype=float)


def _choice_accuracy(rows: list[Row], answers: list[Answer]) -> Statistic:
    return choice.choice_accuracy(list(map(_decided, answers)), column(rows, "answer"), column(rows, "choices"))


def _c_index(rows: list[Row], answers: list[Answer]) -> Statistic:
    risk, time, event = risks(answers), np.array(column(rows, "time")), np.array(column(rows, "event"))
    return mean_over_folds(folds_of(rows), lambda fold: survival.c_index(risk[fold], time[fold], event[fold]))


CHOICE_ACCURACY = Metric({"choice_accuracy": "Accuracy"}, _choice_accuracy)
C_INDEX = Metric({"c_index": "C-index"}, _c_index, "No patient is known to outlive one who had the event.")


def _label_metrics(task: Task) -> list[Metric]:
    positive = labels.positive_index(task)

    def truth(rows: list[Row]) -> np.ndarray:
        return np.array(labels.class_indices(column(rows, "answer"), task))

    def counts(rows: list[Row], answers: list[Answer]) -> Statistic:
        return labels.classification(
            predicted_classes(answers, task), truth(rows), classes=len(task.classes), positive=positive
        )

    def auroc(rows: list[Row], answers: list[Answer]) -> Statistic:
        table, true = probability_table(answers, task), truth(rows)
        return mean_over_folds(folds_of(rows), lambda fold: labels.auroc(table[fold], true[fold], positive=positive))

    def calibration(rows: list[Row], answers: list[Answer]) -> Statistic:
        return labels.calibration_error(probability_table(answers, task), truth(rows))

    names = {"accuracy": "Accuracy", **CLASS_LABELS, "macro_f1": "Macro-F1"}
    return [
        Metric(names, counts, "The positive class is neither present nor predicted."),
        Metric({"auroc": "AUROC"}, auroc, "It needs patients of two classes in one fold."),
        Metric({"ece": "Calibration error"}, calibration),
    ]


def _text_metrics(
    texts: Callable[[list[Row], list[Answer]], list[str]],
    words: Callable[[str], str],
    meteor: TextMetric,
    fact_ent: TextMetric,
) -> list[Metric]:
    def read(metric: TextMetric, prepare: Callable[[str], str], rows: list[Row], answers: list[Answer]) -> Statistic:
        return metric(list(map(prepare, texts(rows, answers))), [prepare(row["answer"]) for row in rows])

    return [
        Metric(
            {f"bleu_{n}": f"BLEU-{n}" for n in text.ORDERS},
            partial(read, text.bleu, words),
            "No true answer has that many words.",
        ),
        Metric({"meteor": "METEOR"}, partial(read, meteor, words)),
        Metric({"rouge_l": "ROUGE-L"}, partial(read, text.rouge_l, words)),
        Metric({"fact_ent": "Fact_ent"}, partial(read, fact_ent, str), "No answer scores above zero."),
    ]


def _given(rows: list[Row], answers: list[Answer]) -> list[str]:
    """A letter is spelled out. Other text is scored as it stands."""
    if any("prediction" not in answer for answer in answers):
        raise Unavailable("It gives a diagnosis, and no text.")
    pairs = zip(column(answers, "prediction"), column(rows, "choices"), strict=True)
    return [(choices and match_option(said, choices)) or said for said, choices in pairs]


def _generated(rows: list[Row], answers: list[Answer]) -> list[str]:
    """An option chosen by its probability is not free text. Any other prediction is."""
    for row, answer in zip(rows, answers, strict=True):
        if row["choices"] and answer.get("probabilities") and "generated" not in answer:
            raise Unavailable("These rules read text generated with the options unseen, and this run has none.")
    return [answer["generated" if "generated" in answer else "prediction"] for answer in answers]
