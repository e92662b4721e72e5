"""Fits what tells the readout which task a question asks, and when a question or a slide is new to it."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding_bag, pad

from dataset_builder.lexicon import Lexicon
from dataset_builder.wording import load_knowledge, wordings
from training.readout.optimise import inverse_spread, minimise, principal_axes
from w2t_hf.models.readout import KNOWN_QUESTIONS, NOVELTY_AXES
from w2t_hf.models.terms import words
from w2t_hf.tasks import Task

# Gives texts' meanings and hashed words.
ReadTexts = Callable[[Sequence[str]], tuple[Tensor, Tensor]]
MEANING_FREEDOM, WORD_FREEDOM = 4.0, 0.5
MOST_OTHER_QUESTIONS = 4000
# The cosine from which an answer is taken to name a class.
SAME_ANSWER = 0.7


def fit_router(readout: Any, read: ReadTexts, tasks: Sequence[Task], others: Mapping[str, str]) -> None:
    """Classify the wordings of the readout's tasks against each other and against questions on other things.

    `others` maps the other training questions to their answers.
    """
    if not tasks:
        return
    groups = [[*task.questions, *_asked_by_class(task)] for task in tasks]
    groups.append(_other_questions(read, tasks, groups, others))
    meanings, terms = read([question for group in groups for question in group])
    sizes = torch.tensor([len(group) for group in groups])
    routes, inputs = torch.repeat_interleave(sizes), pad(meanings, (0, 1), value=1.0)
    seen, places = pad(terms, (0, 1)).unique(return_inverse=True)

    def loss(by_meaning: Tensor, by_word: Tensor) -> Tensor:
        scores = inputs @ by_meaning * MEANING_FREEDOM
        scores = scores + embedding_bag(places, by_word, mode="sum", padding_idx=0) * WORD_FREEDOM
        misfit = cross_entropy(scores, routes, weight=200 / sizes.clamp(min=1), reduction="sum")
        return misfit + (by_meaning.square().sum() + by_word.square().sum()) / 2

    by_meaning, by_word = minimise(loss, (inputs.shape[1], len(groups)), (len(seen), len(groups)))
    readout.route_meaning.copy_(by_meaning * MEANING_FREEDOM)
    readout.route_terms.zero_()[seen] = by_word * WORD_FREEDOM


def _named_classes(task: Task) -> list[str]:
    """Classes such as tumour types tell which task is meant. "Positive", "yes" and "3+" could answer anything."""
    vague = set(load_knowledge().positive_answers)
    is_named = all(len(name) > 3 and vague.isdisjoint(words(name)) for name in task.classes)
    return task.classes if is_named else []


def _asked_by_class(task: Task) -> list[str]:
    """Such as "Is it ductal or lobular?": the classes in full, and without the words that they share."""
    if not (classes := _named_classes(task)):
        return []
    shared = set.intersection(*(set(words(name)) for name in classes))
    short = [" ".join(word for word in words(name) if word not in shared) or name for name in classes]
    lists = [" or ".join(names[::step]) for names in (classes, short) for step in (1, -1)]
    return [form.format(listed) for listed in lists for form in ("{}?", "Is it {}?", "Does the slide show {}?")]


def _other_questions(
    read: ReadTexts, tasks: Sequence[Task], groups: list[list[str]], others: Mapping[str, str]
) -> list[str]:
    """Training questions, and our templates on other subjects, less any that might ask a task in other words."""
    draws = random.Random(0)
    questions = draws.sample(sorted(others), min(len(others), MOST_OTHER_QUESTIONS))
    if questions and (classes := [name for task in tasks for name in _named_classes(task)]):
        likeness = (read([others[question] for question in questions])[0] @ read(classes)[0].T).amax(1)
        questions = [question for question, like in zip(questions, likeness, strict=True) if like < SAME_ANSWER]
    lexicon = Lexicon.load()
    subjects = [*lexicon.entities, *(name.replace("_", " ") for name in load_knowledge().tasks)]
    questions += [question for subject in subjects for question in draws.sample(wordings(subject), 2)]
    vocabularies = [ENGLISH_STOP_WORDS | {word for question in group for word in words(question)} for group in groups]
    questions = [text for text in questions if not any(known.issuperset(words(text)) for known in vocabularies)]

    def entities(text: str) -> set[str]:
        return {entity for entity, _ in lexicon.findings(text)}

    # An entity that most of a task's wordings name, such as a marker, is what the task is about.
    owned = set()
    for group in groups:
        counts = Counter(entity for question in group for entity in entities(question))
        owned |= {entity for entity, count in counts.items() if count > len(group) / 2}
    return [text for text in questions if owned.isdisjoint(entities(text))]


def fit_familiarity(readout: Any, meanings: Tensor) -> None:
    """Keep questions that cover the training ones, each as far as can be from those before it."""
    kept, nearest = [0], meanings @ meanings[0]
    while len(kept) < KNOWN_QUESTIONS and nearest.min() < 0.97:
        kept.append(int(nearest.argmin()))
        nearest = torch.maximum(nearest, meanings @ meanings[kept[-1]])
    readout.known_questions.zero_()[: len(kept)] = meanings[kept]
    # Each kept question's likeness to its nearest other shows how new a question of the same kind can be.
    likeness = (meanings[kept] @ meanings[kept].T).fill_diagonal_(0).amax(1)
    readout.least_familiarity.fill_(min(float(likeness.quantile(0.01)), float(nearest.min())))


def fit_novelty(readout: Any, summaries: Tensor) -> None:
    """Two thirds of the slides define the distance, and the rest, which it has not seen, set its limit."""
    means = summaries[:, : len(readout.novelty_mean)]
    is_held = torch.arange(len(means)) % 3 == 2
    centre, scale = means[~is_held].mean(0), inverse_spread(means[~is_held])
    axes, variances = principal_axes((means[~is_held] - centre) * scale, min(NOVELTY_AXES, len(means) // 6))
    floor = variances[-1] if len(variances) else 1
    readout.novelty_mean.copy_(centre)
    readout.novelty_scale.copy_(scale)
    readout.novelty_axes.zero_()[:, : len(variances)] = axes * (1 - floor / variances).sqrt()
    held = readout.novelty(summaries[is_held] if is_held.any() else summaries)
    # A small sample shows little of the tail, so its limit is wider.
    readout.most_novelty.fill_(float(held.quantile(0.99)) * (1 + 10 / len(held)))
