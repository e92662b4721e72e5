"""Gives each survival row a time and an event, both from one source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dataset_builder.changes import Changes
from dataset_builder.pairs import Pair, parse_days, parse_event
from dataset_builder.wording import Knowledge, wordings

# The task that clinical tables describe. Other end points keep the times of their own pairs.
OVERALL = "survival"
Outcome = tuple[float, bool]


def is_survival(name: str, pairs: Sequence[Pair], knowledge: Knowledge) -> bool:
    if name in knowledge.given and knowledge.given[name].kind:
        return knowledge.given[name].kind == "survival"
    if knowledge.about(name).kind == "survival" or "surviv" in name:
        # 'Prognosis: good' and 'overall survival: 1' are labels.
        if any(pair.time is not None for pair in pairs):
            return True
        return knowledge.about(name).kind == "survival" and any((parse_days(p.answer) or 0) > 1 for p in pairs)
    # A table may repeat a patient's Time and Event on rows that ask about something else.
    timed = [(pair.time, parse_days(pair.answer or str(pair.time))) for pair in pairs if pair.time is not None]
    return bool(timed) and all(days is not None and abs(days - time) < 1 for time, days in timed)


def add_outcomes(
    pairs: Sequence[Pair], tasks: set[str], clinical: Mapping[str, Outcome], knowledge: Knowledge, changes: Changes
) -> list[Pair]:
    """Fill in the rows of the survival `tasks`, and add one for each patient whom only `clinical` follows up."""
    event_tasks = {name: knowledge.about(name).event_task for name in {*tasks, OVERALL}}
    statuses = {(pair.id, pair.task): pair for pair in pairs if pair.task in event_tasks.values()}
    asked = {pair.id for pair in pairs if pair.task == OVERALL}
    question = wordings("survival time")[0]
    added = [
        Pair(patient, question, f"{clinical[patient][0]:.0f}", task=OVERALL, origin="clinical", split=split)
        for patient, split in {pair.id: pair.split for pair in pairs}.items()
        if patient in clinical and patient not in asked
    ]
    for pair in added:
        changes.add(pair, "added", "survival from the clinical tables")
    kept = []
    for pair in (*pairs, *added):
        if pair.task not in tasks:
            kept.append(pair if pair.time is None and pair.event is None else replace(pair, time=None, event=None))
            continue
        status = statuses.get((pair.id, event_tasks[pair.task]))
        if filled := _fill(pair, status, clinical.get(pair.id) if pair.task == OVERALL else None, changes):
            kept.append(filled)
    return kept


def _fill(pair: Pair, status: Pair | None, record: Outcome | None, changes: Changes) -> Pair | None:
    time = parse_days(pair.answer) if pair.time is None else pair.time
    event = parse_event(status.answer) if pair.event is None and status else pair.event
    if record:
        if time is not None and abs(time - record[0]) >= 1:
            changes.add(pair, "disagrees", "the clinical time is used, not the pair's", f"{record[0]:g} days")
        if event not in (None, record[1]):
            detail = "event" if record[1] else "no event"
            changes.add(status or pair, "disagrees", "the clinical event is used, not the pair's", detail)
        time, event = record
    if time is None:
        changes.add(pair, "left out", "the survival time is not a number of days")
    elif event is None:
        changes.add(pair, "left out", "the survival time has no event: give Event, a vital status or --clinical")
    elif time < 0 and event:
        changes.add(pair, "left out", "the event has a negative time", f"{time:g} days")
    else:
        if time < 0:
            changes.add(pair, "repaired", "a negative follow-up time was set to 0", f"{time:g} days")
        return replace(pair, answer=pair.answer or f"{time:.0f}", time=max(time, 0.0), event=event)
    return None
