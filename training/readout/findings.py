"""Fits the findings: one Bayesian ridge regression from the slide's summary for each label's answer and each risk."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from training.readout.optimise import inverse_spread, minimise, principal_axes
from training.trainer import Row
from w2t_hf.models.readout import GENERAL_FINDINGS, VIEWS

AXES_PER_VIEW = 96
# Between 0 (whitened) and 1 (as they are): how much of their spread the principal axes keep.
SPREAD_KEPT = 0.7
# The share of a target's variance that each view is first thought to explain. The data then revise it, task by task.
VIEW_PRIORS = {"mean": 0.2, "spread": 0.02, "peak": 0.05, "rare": 0.005, "size": 0.005}
PRIOR_STRENGTH = 3
CURVE_STEPS_IN_DAYS = (1, 7, 30, 73, 365)
MOST_CURVE_POINTS = 24


@dataclass
class Design:
    """The summaries on each view's principal axes: `values = (summaries - mean) @ projection`."""

    mean: Tensor
    projection: Tensor
    values: Tensor
    view_of_column: Tensor

    @classmethod
    def of(cls, summaries: Tensor) -> "Design":
        mean, blocks = summaries.mean(0), []
        for view in summaries.split((summaries.shape[1] - 1) // len(VIEWS), dim=1):
            scale = inverse_spread(view)
            axes, variances = principal_axes((view - view.mean(0)) * scale, AXES_PER_VIEW)
            kept = variances**SPREAD_KEPT
            blocks.append(scale[:, None] * axes * (kept / kept.sum() / variances).sqrt())
        projection = torch.block_diag(*blocks)
        views = torch.repeat_interleave(torch.tensor([block.shape[1] for block in blocks]))
        return cls(mean, projection, (summaries - mean) @ projection, views)

    def general_weights(self) -> Tensor:
        """Weights on `values` for the findings that no task names."""
        weights = torch.zeros(self.values.shape[1], GENERAL_FINDINGS)
        weights[self.view_of_column == len(VIEWS), 0] = 0.4
        columns = (self.view_of_column == 0).nonzero()[: GENERAL_FINDINGS - 1, 0]
        weights[columns, torch.arange(len(columns)) + 1] = 0.7
        return weights

    def regress(self, patients: Tensor, known: Tensor, target: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Weights on `values` that add to `known` to predict the standardised target, and leave-one-out predictions.

        Each view's prior variance and the noise are set by maximising the evidence, so nothing is tuned by hand to an
        encoder or a cohort's size.
        """
        importance = (importance / importance.mean()).double()
        root, values = importance.sqrt(), self.values[patients].double()
        centre = importance @ values / len(values)
        inputs, wanted = (values - centre) * root[:, None], (target - (target * importance).mean()) * root
        if not inputs.shape[1] or not wanted.square().mean() > 1e-12:
            return torch.zeros(inputs.shape[1]), known
        wanted = wanted / wanted.square().mean().sqrt() - known * root
        gram, pull, views = inputs.T @ inputs, inputs.T @ wanted, self.view_of_column
        prior = variance = torch.tensor(list(VIEW_PRIORS.values()), dtype=torch.float64)
        noise = torch.tensor(1.0)
        for _ in range(8):
            covariance = torch.cholesky_inverse(torch.linalg.cholesky(gram / noise + (1 / variance[views]).diag()))
            weights, hat = covariance @ pull / noise, covariance / noise
            determined = 1 - covariance.diag() / variance[views]
            squares, counts = (views.bincount(part, minlength=len(prior)) for part in (weights.square(), determined))
            variance = (squares + PRIOR_STRENGTH * prior) / (counts + PRIOR_STRENGTH)
            residuals = wanted - inputs @ weights
            noise = (residuals.square().sum() + 0.1) / (len(wanted) - determined.sum()).clamp(min=1)
        leverage = ((inputs @ hat) * inputs).sum(1)
        left_out = (wanted - residuals / (1 - leverage).clamp(min=1e-3)) / root
        return weights.float(), (known + left_out + centre @ weights).float()


@dataclass
class TaskFit:
    """`findings * scale + bias` are a label's logits or a log hazard ratio."""

    weights: Tensor
    left_out: Tensor
    scale: Tensor
    bias: Tensor


def fit_label(design: Design, patients: Tensor, known: Tensor, answers: Tensor) -> TaskFit:
    """Calibrated on leave-one-out predictions, which every patient has and none has seen its own label for."""
    count = known.shape[1]
    targets = one_hot(answers, count).float()
    fits = [design.regress(patients, known[:, at], targets[:, at], torch.ones(len(answers))) for at in range(count)]
    weights, left_out = (torch.stack(part, 1) for part in zip(*fits, strict=True))
    frequency = (targets.sum(0) + 0.1) / (len(answers) + 0.1 * count)
    # As in discriminant analysis, the same finding moves the odds of a rare answer further.
    reach = (frequency * (1 - frequency)).clamp(min=0.02).rsqrt()

    def loss(sharpness: Tensor, shift: Tensor) -> Tensor:
        logits = left_out * reach * (sharpness - 0.5).exp() + frequency.log() + shift
        return cross_entropy(logits, answers, reduction="sum") + sharpness.square() + shift.square().sum() / 2

    sharpness, shift = minimise(loss, (), (count,))
    return TaskFit(weights, left_out, reach * (sharpness - 0.5).exp(), frequency.log() + shift)


def cumulative_hazard(times: Tensor, events: Tensor, log_ratios: Tensor, at: Tensor) -> Tensor:
    """Breslow's estimate. A censored patient counts as at risk until last seen, and no further."""
    times, order = times.sort()
    at_risk = log_ratios[order].exp().flip(0).cumsum(0).flip(0)[torch.searchsorted(times, times)]
    steps = torch.cat([torch.zeros(1), (events[order] / at_risk).cumsum(0)])
    return steps[torch.searchsorted(times, at, right=True)]


def cox_loss(times: Tensor, events: Tensor, risks: Tensor, patients: Tensor) -> Tensor:
    """The negative log partial likelihood of `patients`, whose `risks` are a column, with Breslow's rule for ties."""
    earliness, order = (-times[patients]).sort()
    risks, last_tied = risks[order, 0], torch.searchsorted(earliness, earliness, right=True) - 1
    return (events[patients][order] * (risks.logcumsumexp(0)[last_tied] - risks)).sum()


def fit_survival(design: Design, patients: Tensor, known: Tensor, times: Tensor, events: Tensor) -> TaskFit:
    """A proportional-hazards model: a Newton step from no effect, then its scale by Cox's partial likelihood."""
    expected = cumulative_hazard(times, events, torch.zeros(len(times)), times)
    importance = expected + 0.07 * events.mean().clamp(min=1e-3)
    weights, left_out = design.regress(patients, known[:, 0], (events - expected) / importance, importance)
    everyone = torch.arange(len(times))

    def loss(sharpness: Tensor) -> Tensor:
        return cox_loss(times, events, left_out[:, None] * sharpness.exp(), everyone) + sharpness.square()

    (sharpness,) = minimise(loss, ())
    return TaskFit(weights[:, None], left_out[:, None], sharpness.exp()[None], torch.zeros(1))


def survival_days(rows: list[Row]) -> list[int]:
    """Evenly spaced days, as far as a twentieth of the patients were followed."""
    horizon = max(float(np.quantile([row["time"] for row in rows], 0.95)), 1)
    fitting = [step for step in CURVE_STEPS_IN_DAYS if horizon / step <= MOST_CURVE_POINTS]
    step = min(fitting, default=CURVE_STEPS_IN_DAYS[-1])
    return list(range(step, int(horizon) + 1, step))[: 4 * MOST_CURVE_POINTS]
