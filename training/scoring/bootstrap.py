"""The patient-level bootstrap. Every figure and every system sees the same resamples, so differences are paired."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from training.metrics.statistic import Array, Statistic

RESAMPLES = 1000
# Resamples are weighed a few at a time, so that memory does not grow with rows times resamples.
WEIGHTS_AT_ONCE = 2**21

Figure = dict[str, Any]


class Bootstrap:
    def __init__(self, patient_of_row: Sequence[str], *, resamples: int = RESAMPLES) -> None:
        patients, self._patient = np.unique(patient_of_row, return_inverse=True)
        size, random = len(patients), np.random.default_rng(0)
        self._counts = np.ones((1 + resamples, size), dtype=np.uint8)
        for counts in self._counts[1:]:
            counts[:] = np.bincount(random.integers(size, size=size), minlength=size)

    def draws(self, statistic: Statistic, rows: Sequence[int]) -> dict[str, Array]:
        """Each figure of a statistic over these rows: first on the patients as they are, then on each resample."""
        patients, step = self._patient[rows], max(1, WEIGHTS_AT_ONCE // len(rows))
        parts = [
            statistic(self._counts[start : start + step].take(patients, axis=1).astype(float))
            for start in range(0, len(self._counts), step)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def interval(draws: Array, n: int) -> Figure:
    """The value with its 95% percentile interval, over the resamples in which it is defined."""
    defined = draws[1:][~np.isnan(draws[1:])]
    low, high = np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else (None, None)
    return {"value": float(draws[0]), "low": low, "high": high, "n": n}


def absent(reason: str) -> Figure:
    return {"value": None, "low": None, "high": None, "n": 0, "absent": reason}
