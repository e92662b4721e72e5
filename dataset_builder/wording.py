"""Question templates and what is known about fields. Both are data: `tasks.toml`, extended by a user's own file."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from w2t_hf.tables import column_key, read_text

_SLOT = "{subject}"


@dataclass(frozen=True)
class Field:
    """One `[tasks.NAME]` table."""

    kind: str | None = None
    aliases: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    positive: str | None = None
    excluded: list[str] = field(default_factory=list)
    event_task: str | None = None


@dataclass(frozen=True)
class Knowledge:
    templates: list[str] = field(default_factory=list)
    positive_answers: list[str] = field(default_factory=list)
    excluded_answers: list[str] = field(default_factory=list)
    tasks: dict[str, Field] = field(default_factory=dict)
    # What the user's file said. It must fit the data, whereas built-in knowledge applies only where it does.
    given: dict[str, Field] = field(default_factory=dict)

    def subject_of(self, question: str) -> str | None:
        """The words in a template's slot. The template that explains most of the question wins."""
        key = column_key(question)
        subjects = [match[1] for pattern in self._patterns if (match := pattern.fullmatch(key))]
        return min(subjects, key=len).replace("_", " ") if subjects else None

    def task_named(self, subject: str) -> str | None:
        return self._names.get(column_key(subject))

    def about(self, name: str) -> Field:
        return self.tasks.get(self.task_named(name) or name, Field())

    @cached_property
    def _names(self) -> dict[str, str]:
        aliases = {column_key(alias): name for name, known in self.tasks.items() for alias in known.aliases}
        return aliases | {name: name for name in self.tasks}

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        keys = (column_key(template.replace(_SLOT, " 0slot0 ")) for template in self.templates)
        return [re.compile(key.replace("0slot0", "(?:the_)?(.+)")) for key in keys]


def load_knowledge(path: str | Path | None = None) -> Knowledge:
    """The built-in knowledge. A user's lists add to it, and what they say of a task takes the place of ours."""
    ours = _built_in()
    if path is None:
        return ours
    theirs, tasks = _read(Path(path)), dict(ours.tasks)
    for name, known in theirs.tasks.items():
        base = ours.about(name)
        changes = {key: value for key, value in vars(known).items() if value}
        if known.classes:
            changes.setdefault("excluded", [])
        # A task named by one of our aliases shares that field's classes, but its name stays its own.
        inherited = base if name in ours.tasks else Field()
        changes |= {"aliases": inherited.aliases + known.aliases, "questions": inherited.questions + known.questions}
        tasks[name] = replace(base, **changes)
    return Knowledge(
        templates=list(dict.fromkeys(ours.templates + theirs.templates)),
        positive_answers=theirs.positive_answers + ours.positive_answers,
        excluded_answers=theirs.excluded_answers + ours.excluded_answers,
        tasks=tasks,
        given=theirs.tasks,
    )


def wordings(subject: str, knowledge: Knowledge | None = None) -> list[str]:
    """Every template, filled with `subject`."""
    subject = " ".join(subject.replace("_", " ").split())
    return [template.replace(_SLOT, subject) for template in (knowledge or _built_in()).templates]


@cache
def _built_in() -> Knowledge:
    return _read(Path(__file__).with_name("tasks.toml"))


def _read(path: Path) -> Knowledge:
    try:
        data = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not TOML: {error}.") from None
    _check(data, {"templates": list, "positive_answers": list, "excluded_answers": list, "tasks": dict}, str(path))
    shape = dict.fromkeys(("kind", "positive", "event_task"), str) | dict.fromkeys(
        ("aliases", "questions", "classes", "excluded"), list
    )
    tasks = {}
    for name, table in data.pop("tasks", {}).items():
        _check(table, shape, f"{path}, [tasks.{name}]")
        if table.get("kind", "label") not in ("label", "survival", "text"):
            raise ValueError(f'{path}, [tasks.{name}]: kind must be "label", "survival" or "text".')
        tasks[column_key(name)] = Field(**table)
    for template in data.get("templates", []):
        if template.count(_SLOT) != 1:
            raise ValueError(f"{path}: the template {template!r} must hold {_SLOT} once.")
    return Knowledge(**data, tasks=tasks)


def _check(table: Any, shape: dict[str, Any], where: str) -> None:
    expected = {list: "a list of quoted texts", str: "a quoted text", dict: "a table, such as [tasks.grade]"}
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be {expected[dict]}.")
    for key, value in table.items():
        if key not in shape:
            raise ValueError(f"{where}: {key!r} is not a setting. Use {', '.join(shape)}.")
        items = value if isinstance(value, list) else []
        if not isinstance(value, shape[key]) or not all(isinstance(item, str) for item in items):
            raise ValueError(f"{where}: {key} must be {expected[shape[key]]}.")
