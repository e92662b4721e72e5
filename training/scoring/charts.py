"""The report's pictures, as SVG in data URLs."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from training.metrics.statistic import Array

_COLOURS = ["#1b5fa8", "#c8551b", "#3c8c5a", "#8a5aa8", "#a88a1b", "#1b9aa8", "#b8457a", "#6b6b6b", "#7a4a2a", "#222"]
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "w2t",
    # Class names are users' text, in which a dollar sign is no formula.
    "text.parse_math": False,
}
_DAYS_A_YEAR = 365.25


@contextmanager
def _axes(**settings: Any) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(3.9, 3.4)).add_axes((0.14, 0.13, 0.83, 0.84), **settings)


def _data_url(axes: Any) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def roc_chart(curves: Mapping[str, tuple[np.ndarray, Array]]) -> str:
    """A curve for each name, from whether each row is positive and its score."""
    from sklearn.metrics import roc_curve

    with _axes(xlabel="False positive rate", ylabel="True positive rate", xlim=(-0.01, 1), ylim=(0, 1.01)) as axes:
        axes.plot([0, 1], [0, 1], ":", color="#999", linewidth=1)
        drawn = [axes.plot(*roc_curve(*curve)[:2], linewidth=1.4)[0] for curve in curves.values()]
        axes.legend(drawn, list(curves), loc="lower right")
        return _data_url(axes)


def calibration_chart(confidence: Array, is_right: np.ndarray, bins: np.ndarray) -> str:
    with _axes(
        xlabel="Probability of the likeliest class", ylabel="Share right", xlim=(0, 1.03), ylim=(0, 1.03)
    ) as axes:
        axes.plot([0, 1], [0, 1], ":", color="#999", linewidth=1)
        members = [bins == one for one in np.unique(bins)]
        points = np.array([(confidence[rows].mean(), is_right[rows].mean(), rows.mean()) for rows in members])
        axes.plot(points[:, 0], points[:, 1], linewidth=1)
        axes.scatter(points[:, 0], points[:, 1], s=8 + 200 * points[:, 2], clip_on=False)
        return _data_url(axes)


def survival_chart(high: np.ndarray, times: Array, events: Array) -> str:
    from lifelines import KaplanMeierFitter

    with _axes(xlabel="Years", ylabel="Share without the event", ylim=(0, 1.02)) as axes:
        for name, group in (("Lower risk", ~high), ("Higher risk", high)):
            fitted = KaplanMeierFitter().fit(times[group] / _DAYS_A_YEAR, events[group])
            label = f"{name}: {group.sum():,} patients, {events[group].sum():,.0f} events"
            (line,) = axes.step(fitted.timeline, fitted.survival_function_.to_numpy(), where="post", label=label)
            low, upper = fitted.confidence_interval_.to_numpy().T
            axes.fill_between(fitted.timeline, low, upper, step="post", color=line.get_color(), alpha=0.12, linewidth=0)
        axes.legend(loc="lower left")
        return _data_url(axes)
