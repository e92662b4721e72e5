"""The metrics as `evaluate` modules. They download nothing. Importing `evaluate` is slow, so reports do without."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import evaluate
import numpy as np
from datasets import Features, List, Value

from dataset_builder.lexicon import Lexicon
from training.metrics import choice, facts, labels, meteor, released, survival, text
from training.metrics.statistic import Statistic, unweighted
from w2t_hf.tasks import Task

_TEXTS = {"predictions": Value("string"), "references": Value("string")}


class _Module(evaluate.Metric):
    inputs: ClassVar[dict[str, Any]] = _TEXTS

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=Features(self.inputs))

    def _compute(self, predictions: Sequence[Any], **inputs: Any) -> dict[str, float]:
        return unweighted(self._statistic(predictions, **inputs), len(predictions))

    def _statistic(self, *inputs: Any, **options: Any) -> Statistic:
        raise NotImplementedError


def _words(*columns: Sequence[str]) -> list[list[str]]:
    return [list(map(text.spaced_words, column)) for column in columns]


class Bleu(_Module):
    """Corpus BLEU-1 to 4 on lower-case words, as pycocoevalcap defines it."""

    def _statistic(self, predictions: Sequence[str], references: Sequence[str]) -> Statistic:
        return text.bleu(*_words(predictions, references))


class RougeL(_Module):
    """Mean ROUGE-L on lower-case words, as pycocoevalcap defines it."""

    def _statistic(self, predictions: Sequence[str], references: Sequence[str]) -> Statistic:
        return text.rouge_l(*_words(predictions, references))


class Meteor(_Module):
    """METEOR 1.5 on lower-case words. It needs Java and pycocoevalcap."""

    def _statistic(self, predictions: Sequence[str], references: Sequence[str]) -> Statistic:
        with meteor.Meteor() as metric:
            return metric(*_words(predictions, references))


class FactEnt(_Module):
    """Mean F1 of entities and numbers, aware of negation and synonyms. `lexicon` names a file to replace ours."""

    def _statistic(
        self, predictions: Sequence[str], references: Sequence[str], lexicon: str | Path | None = None
    ) -> Statistic:
        return facts.fact_ent(predictions, references, Lexicon.load(lexicon))


class ChoiceAccuracy(_Module):
    """The share of closed questions answered right. Ties and empty answers are wrong."""

    inputs = _TEXTS | {"choices": List(Value("string"))}
    _statistic = staticmethod(choice.choice_accuracy)


class ReleasedChoiceAccuracy(ChoiceAccuracy):
    """Choice accuracy by the WSI-VQA release's rule, under which an empty answer is always right."""

    _statistic = staticmethod(released.choice_accuracy)


class Classification(_Module):
    """Accuracy, precision, recall, F1 and macro-F1 for a `task`. Rows with an excluded reference are left out."""

    def _statistic(self, predictions: Sequence[str], references: Sequence[str], task: Task) -> Statistic:
        said, true = (np.array(labels.class_indices(column, task)) for column in (predictions, references))
        said[true < 0] = -1
        return labels.classification(said, true, classes=len(task.classes), positive=labels.positive_index(task))


class ClassProbabilities(_Module):
    """AUROC and expected calibration error for a `task`. A prediction lists probabilities in its classes' order."""

    inputs = _TEXTS | {"predictions": List(Value("float64"))}

    def _statistic(self, predictions: Sequence[Sequence[float]], references: Sequence[str], task: Task) -> Statistic:
        true = np.array(labels.class_indices(references, task))
        scored = true >= 0
        named = [dict(zip(task.classes, row, strict=True)) for row in predictions]
        table = labels.class_probabilities(named, task.classes)[scored]
        ranking = labels.auroc(table, true[scored], positive=labels.positive_index(task))
        calibration = labels.calibration_error(table, true[scored])
        return lambda weights: ranking(weights[:, scored]) | calibration(weights[:, scored])


class ConcordanceIndex(_Module):
    """Harrell's c-index with censoring. Predictions are risks, and references are times."""

    inputs = {"predictions": Value("float64"), "references": Value("float64"), "events": Value("bool")}

    def _statistic(self, predictions: Sequence[float], references: Sequence[float], events: list[bool]) -> Statistic:
        return survival.c_index(predictions, references, events)
