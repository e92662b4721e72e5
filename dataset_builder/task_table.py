"""Works out which task each pair belongs to, and each task's classes and wordings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from dataset_builder.answers import answer_key
from dataset_builder.changes import Changes
from dataset_builder.pairs import Pair
from dataset_builder.survival import OVERALL, is_survival
from dataset_builder.wording import Knowledge, wordings
from w2t_hf.tables import column_key
from w2t_hf.tasks import Task, TaskKind

PLAIN_TASKS: dict[str, TaskKind] = {"choice": "choice", "text": "text", "caption": "caption"}
_MOST_CLASSES = 50
# More distinct numbers than this are a measurement.
_MOST_SCORES = 12


def group_by_task(pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.task or "text"].append(pair)
    return dict(groups)


def name_tasks(pairs: Sequence[Pair], knowledge: Knowledge) -> list[Pair]:
    """Name each pair's task: by its Task or Subject, else by the template it fits, else by its whole question."""
    subject_of, key = cache(knowledge.subject_of), cache(column_key)
    named = []
    for pair in pairs:
        if pair.choices or pair.task == "caption":
            named.append(replace(pair, task="choice") if pair.choices else replace(pair, question=""))
            continue
        subject = pair.subject or subject_of(pair.question)
        name = key(pair.task or subject or "") or (OVERALL if pair.time is not None else key(pair.question))
        named.append(replace(pair, task="text" if name in ("", *PLAIN_TASKS) else name, subject=subject))
    return _merge_aliases(named, {key(pair.task) for pair in pairs if pair.task}, knowledge)


def _merge_aliases(pairs: list[Pair], fixed: set[str], knowledge: Knowledge) -> list[Pair]:
    """'PR status' joins 'progesterone receptor', unless they answer differently for a patient, or Task names it."""
    groups, renamed = group_by_task(pairs), {}
    for name in sorted(groups):
        target = knowledge.task_named(name)
        joins = is_survival(name, groups[name], knowledge) if target == OVERALL else name not in fixed
        if target and target != name and joins:
            answers = {pair.id: answer_key(pair.answer) for pair in groups.get(target, [])}
            if all(answers.get(p.id, answer_key(p.answer)) == answer_key(p.answer) for p in groups[name]):
                groups.setdefault(target, []).extend(groups[name])
                renamed[name] = target
    return [replace(pair, task=renamed[pair.task]) if pair.task in renamed else pair for pair in pairs]


def find_survival(pairs: Sequence[Pair], knowledge: Knowledge) -> set[str]:
    groups = {name: group for name, group in group_by_task(pairs).items() if name not in PLAIN_TASKS}
    return {name for name, group in groups.items() if is_survival(name, group, knowledge)}


def others_as_text(pairs: Sequence[Pair], tasks: set[str]) -> list[Pair]:
    """An open question that belongs to none of `tasks` is free text."""
    return [pair if pair.task in tasks or pair.task in PLAIN_TASKS else replace(pair, task="text") for pair in pairs]


def find_labels(pairs: Sequence[Pair], taken: set[str], declared: set[str], knowledge: Knowledge) -> set[str]:
    """The tasks whose answers are few and repeated. One that a Task or Subject `declared` needs less evidence."""
    labels = set()
    for name, group in group_by_task(learnable(pairs)).items():
        answers = {answer_key(pair.answer) for pair in group}
        limit = _MOST_SCORES if all(re.fullmatch(r"[\d.,]+ ?[a-z%]*", key) for key in answers) else _MOST_CLASSES
        few = len(answers) <= min(limit, max(len(group) / 2, 5 * (name in declared or name in knowledge.tasks)))
        given = knowledge.given.get(name)
        wanted = given.kind == "label" if given and given.kind else few or bool(given and given.classes)
        if wanted and len(answers) > 1 and name not in (*taken, *PLAIN_TASKS):
            labels.add(name)
    return labels


def learnable(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs that classes and wordings may come from. A dataset that is all test trains nothing, so all may."""
    return [pair for pair in pairs if pair.split != "test"] or list(pairs)


def unify_spellings(pairs: Sequence[Pair], labels: set[str], changes: Changes) -> list[Pair]:
    """Give each class the spelling that is commonest outside the test split."""
    counts = Counter((pair.split == "test", pair.task, pair.answer) for pair in pairs if pair.task in labels)
    spellings: dict[tuple[str | None, str], str] = {}
    for _, task, answer in sorted(counts, key=lambda entry: (entry[0], -counts[entry], entry[2])):
        spellings.setdefault((task, answer_key(answer)), answer)
    unified = []
    for pair in pairs:
        if pair.task in labels and (answer := spellings[pair.task, answer_key(pair.answer)]) != pair.answer:
            changes.add(pair, "repaired", "the answer was given its class's spelling", answer)
            pair = replace(pair, answer=answer)
        unified.append(pair)
    return unified


def describe_tasks(pairs: Sequence[Pair], survival: set[str], knowledge: Knowledge) -> dict[str, Task]:
    groups, seen = group_by_task(pairs), group_by_task(learnable(pairs))
    for name, given in knowledge.given.items():
        if name not in groups and given.kind != "text":
            raise ValueError(f"--tasks describes {name}, but the tasks are: {', '.join(sorted(groups))}.")
    questions = _questions({name: seen.get(name, []) for name in groups if name not in PLAIN_TASKS}, knowledge)
    tasks = {}
    for name in sorted(groups):
        if name in PLAIN_TASKS:
            tasks[name] = Task(name, PLAIN_TASKS[name])
        elif name in survival:
            tasks[name] = Task(name, "survival", questions=questions[name])
        else:
            counts = Counter(pair.answer for pair in seen.get(name, []))
            classes = _classes(name, counts, knowledge)
            excluded = sorted({pair.answer for pair in groups[name]} - set(classes))
            positive = _positive(name, classes, counts, knowledge)
            tasks[name] = Task(name, "label", classes, positive, excluded, questions[name])
    return tasks


def _natural(text: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", text.casefold())]


def _classes(name: str, counts: Counter[str], knowledge: Knowledge) -> list[str]:
    known, given = knowledge.about(name), knowledge.given.get(name)
    present = {answer_key(answer): answer for answer in sorted(counts, key=_natural)}
    listed = [present[key] for key in map(answer_key, known.classes) if key in present]
    if given and given.classes:
        if absent := [answer for answer in given.classes if answer_key(answer) not in present]:
            raise ValueError(f"--tasks gives {name} the class {absent[0]!r}. Its answers are: {', '.join(counts)}.")
        return listed
    # Built-in classes describe one organ, so they hold only where they cover most of the answers.
    if len(listed) < 2 or sum(counts[answer] for answer in listed) < 0.8 * counts.total():
        listed = list(present.values())
    excluded = {answer_key(answer) for answer in (*known.excluded, *knowledge.excluded_answers)}
    scored = [answer for answer in listed if answer_key(answer) not in excluded]
    return scored if len(scored) > 1 else listed


def _positive(name: str, classes: list[str], counts: Counter[str], knowledge: Knowledge) -> str | None:
    keys, given = {answer_key(answer): answer for answer in classes}, knowledge.given.get(name)
    known = knowledge.about(name)
    # A built-in positive class goes with the built-in classes.
    applies = given or not known.classes or set(keys) <= set(map(answer_key, known.classes))
    if applies and (positive := keys.get(answer_key(known.positive or ""))):
        return positive
    if given and given.positive:
        raise ValueError(f"--tasks makes {given.positive!r} positive in {name}. Its classes are: {', '.join(classes)}.")
    if len(classes) != 2:
        return None
    for word in map(answer_key, knowledge.positive_answers):
        marked = [answer for key, answer in keys.items() if word in re.split(r"[\s_-]", key)]
        if word in keys or len(marked) == 1:
            return keys.get(word) or marked[0]
    return classes[1] if all(map(str.isdigit, keys)) else min(reversed(classes), key=counts.__getitem__)


def _questions(groups: dict[str, list[Pair]], knowledge: Knowledge) -> dict[str, list[str]]:
    """Each task's own subject in every template, the wordings seen, and then its aliases. No wording has two tasks."""
    own, borrowed = {}, {}
    for name, group in groups.items():
        seen = _by_frequency(pair.question for pair in group)
        subjects = _by_frequency(pair.subject for pair in group if pair.subject)
        known = knowledge.about(name)
        # A task that is named after its whole question has no subject to put in a template.
        spare = [] if subjects or name in map(column_key, seen) else [name]
        own[name] = [*(text for subject in subjects for text in wordings(subject, knowledge)), *seen]
        borrowed[name] = [text for subject in (*known.aliases, *spare) for text in wordings(subject, knowledge)]
        borrowed[name] += known.questions
    owners = {column_key(text): name for table in (borrowed, own) for name in table for text in table[name]}
    return {
        name: list(dict.fromkeys(own[name] + [text for text in borrowed[name] if owners[column_key(text)] == name]))
        for name in groups
    }


def _by_frequency(texts: Iterable[str]) -> list[str]:
    counts = Counter(texts)
    return sorted(counts, key=lambda text: (-counts[text], text))
