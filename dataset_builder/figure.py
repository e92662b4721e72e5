"""The card's overview, after Figure 2 of the WSI-VQA paper: entities, question types and coverage."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from matplotlib import colors, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dataset_builder.lexicon import Lexicon
from dataset_builder.pairs import Pair
from dataset_builder.task_table import PLAIN_TASKS, group_by_task

_COLOURS = {"closed": "#2b6cb0", "open": "#c05621", "caption": "#2f855a"}
_YES_NO = {"is", "are", "was", "were", "do", "does", "did", "has", "have", "had", "will", "would", "should"}
_REQUESTS = {"please", "can", "could", "tell", "report", "determine", "estimate", "predict", "identify", "describe"}
_QUESTION_WORDS = {"what", "which", "where", "how", "why", "when", "who"}
_MOST_BARS = 12
_SMALLEST_SLICE = 0.011


def question_type(question: str) -> str:
    """By the first word, or the first after an opening clause such as 'From the slide,'."""
    for word in re.findall(r"(?:^|,)\W*([a-z]+)", question.lower()):
        if word in _QUESTION_WORDS:
            return word
        if word in _YES_NO | _REQUESTS:
            return "yes or no" if word in _YES_NO else "request"
    return "other"


def count_entities(pairs: Sequence[Pair]) -> dict[str, Counter[str]]:
    """The entities of the closed, open and caption rows."""

    @cache
    def first(text: str) -> str | None:
        return next((mention.entity for mention in _lexicon().mentions(text[:200])), None)

    counts: dict[str, Counter[str]] = {form: Counter() for form in _COLOURS}
    for pair in pairs:
        entity = first(pair.question) or first(pair.answer) if pair.task in PLAIN_TASKS else pair.task
        form = "closed" if pair.choices else "caption" if pair.task == "caption" else "open"
        counts[form][(entity or "other").replace("_", " ")] += 1
    return {form: entities for form, entities in counts.items() if entities}


_lexicon = cache(Lexicon.load)


def draw_overview(path: Path, pairs: Sequence[Pair], *, synthetic: bool) -> None:
    types: Counter[str] = Counter()
    for question, count in Counter(pair.question for pair in pairs).items():
        types[question_type(question) if question else "caption"] += count
    covered = {name.replace("_", " "): len({pair.id for pair in own}) for name, own in group_by_task(pairs).items()}
    with rc_context({"text.parse_math": False, "font.size": 8.5}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(13, 7.8))
        _draw_rings(figure.add_axes((0.01, 0.01, 0.54, 0.92)), count_entities(pairs))
        _draw_bars(figure.add_axes((0.72, 0.55, 0.26, 0.36)), "(b) Question types", types, len(pairs))
        patients = len({pair.id for pair in pairs})
        _draw_bars(figure.add_axes((0.72, 0.05, 0.26, 0.36)), "(c) Patients covered by each task", covered, patients)
        if synthetic:
            figure.text(0.01, 0.96, "Synthetic data", weight="bold")
        figure.savefig(path, dpi=100, pil_kwargs={"compress_level": 3})


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:23]}…"


def _draw_rings(axes: Axes, entities: Mapping[str, Counter[str]]) -> None:
    sizes = {form: counts.total() for form, counts in entities.items()}
    total = sum(sizes.values())
    slices = []
    for form, counts in entities.items():
        large = [(name, n) for name, n in counts.most_common() if n >= _SMALLEST_SLICE * total and name != "other"]
        large.append(("other", sizes[form] - sum(n for _, n in large)))
        for rank, (name, count) in enumerate(large):
            slices += [(_short(name), count, colors.to_rgba(_COLOURS[form], 0.75 - 0.3 * (rank % 2)))] if count else []
    names, counts_shown, shades = zip(*slices, strict=True)
    labels = [f"{name} {count / total:.0%}" for name, count in zip(names, counts_shown, strict=True)]
    ring = {"width": 0.35, "ec": "white"}
    axes.pie(counts_shown, labels=labels, colors=shades, labeldistance=1.04, rotatelabels=True, wedgeprops=ring)
    axes.pie(
        list(sizes.values()),
        labels=[f"{form}\n{size:,}" for form, size in sizes.items()],
        colors=[_COLOURS[form] for form in sizes],
        radius=0.63,
        labeldistance=0.5 * (len(sizes) > 1),
        wedgeprops={"ec": "white"} if len(sizes) > 1 else None,
        textprops={"color": "white", "ha": "center", "weight": "bold"},
    )
    axes.set(title="(a) Entities", xlim=(-2.35, 2.35), ylim=(-2.35, 2.35))


def _draw_bars(axes: Axes, title: str, counts: Mapping[str, int], total: int) -> None:
    shown = Counter(counts).most_common(_MOST_BARS)
    bars = axes.barh(range(len(shown)), [count / total for _, count in shown], color="#4a5568")
    axes.bar_label(bars, fmt="{:.1%}", padding=3)
    axes.set_yticks(range(len(shown)), [_short(name) for name, _ in shown])
    title += f" ({_MOST_BARS} of {len(counts)})" if len(counts) > _MOST_BARS else ""
    axes.set(title=title, xlim=(0, 1.2), ylim=(max(len(shown), 4) - 0.5, -0.5), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
