"""The form that every metric takes, so that a thousand resamples cost one matrix product.

A metric reads its rows once and returns a statistic. That maps weights of shape (resamples, rows), each the number of
times that a row was drawn, to named figures of shape (resamples,). A figure that a resample leaves undefined is NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Statistic = Callable[[Array], dict[str, Array]]


class Unavailable(ValueError):
    """A figure or a control cannot be computed here. The message is the reason that the report shows."""


def ratio(numerator: Array, denominator: Array, *, undefined: float = np.nan) -> Array:
    result = np.full(np.broadcast(numerator, denominator).shape, undefined, dtype=float)
    return np.divide(numerator, denominator, out=result, where=denominator != 0)


def defined_mean(values: Sequence[Array]) -> Array:
    """The mean over the first axis of the values that are not NaN."""
    return ratio(np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0))


def mean_of(name: str, scores: ArrayLike) -> Statistic:
    per_row = np.asarray(scores, dtype=float)
    return lambda weights: {name: ratio(weights @ per_row, weights.sum(axis=1))}


def mean_over_folds(folds: ArrayLike, within: Callable[[NDArray[np.intp]], Statistic]) -> Statistic:
    """Average a statistic over folds, since the scores of separately trained models do not share a scale."""
    members = [np.flatnonzero(np.asarray(folds) == fold) for fold in np.unique(folds)]
    statistics = [within(rows) for rows in members]

    def statistic(weights: Array) -> dict[str, Array]:
        results = [one(weights[:, rows]) for one, rows in zip(statistics, members, strict=True)]
        return {name: defined_mean([result[name] for result in results]) for name in results[0]}

    return statistic


def unweighted(statistic: Statistic, rows: int) -> dict[str, float]:
    return {name: float(values[0]) for name, values in statistic(np.ones((1, rows))).items()}
