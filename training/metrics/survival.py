"""Harrell's c-index with censoring, equal to lifelines' but with weights, and lifelines' log-rank test."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from training.metrics.statistic import Array, Statistic, Unavailable, ratio

# Events compared with every patient at once, which bounds the memory.
EVENTS_PER_BLOCK = 256


def c_index(risks: ArrayLike, times: ArrayLike, events: ArrayLike) -> Statistic:
    """A higher risk should meet an earlier event. A missing (NaN) risk ties with every other."""
    risk, time, event = np.asarray(risks, dtype=float), np.asarray(times, dtype=float), np.asarray(events, dtype=bool)

    def statistic(weights: Array) -> dict[str, Array]:
        concordant, comparable = np.zeros((2, len(weights)))
        with_event = np.flatnonzero(event)
        for start in range(0, len(with_event), EVENTS_PER_BLOCK):
            block = with_event[start : start + EVENTS_PER_BLOCK]
            outlives = (time[:, None] > time[block]) | ((time[:, None] == time[block]) & ~event[:, None])
            credit = (1 + np.nan_to_num(np.sign(risk[block] - risk[:, None]))) / 2
            comparable += ((weights @ outlives) * weights[:, block]).sum(axis=1)
            concordant += ((weights @ (outlives * credit)) * weights[:, block]).sum(axis=1)
        return {"c_index": ratio(concordant, comparable)}

    return statistic


def high_risk(risks: ArrayLike, folds: ArrayLike) -> NDArray[np.bool_]:
    """Whether each risk is above the median of its fold."""
    risk, high = np.asarray(risks, dtype=float), np.zeros(np.shape(risks), dtype=bool)
    for fold in np.unique(folds):
        members = (np.asarray(folds) == fold) & ~np.isnan(risk)
        if members.any():
            high[members] = risk[members] > np.median(risk[members])
    return high


def log_rank_p(high: NDArray[np.bool_], times: ArrayLike, events: ArrayLike) -> float:
    from lifelines.statistics import logrank_test

    time, event = np.asarray(times, dtype=float), np.asarray(events, dtype=bool)
    if not event.any():
        raise Unavailable("No scored patient had an event.")
    if not high.any():
        raise Unavailable("No patient's risk is above the median.")
    return float(logrank_test(time[high], time[~high], event[high], event[~high]).p_value)
