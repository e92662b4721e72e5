"""Logistic regression and Cox's model with a ridge penalty, which inner cross-validation chooses."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from training.readout.findings import cox_loss
from training.readout.optimise import minimise, principal_axes

INNER_FOLDS = 5
# The objective is the summed loss plus half of this times the squared weights: it is 1 / C in scikit-learn.
PENALTIES = tuple(10 ** (power / 2) for power in range(10, -3, -1))
# Gives the summed loss of the scores of the patients at these indices.
Loss = Callable[[Tensor, Tensor], Tensor]


def label_loss(answers: Tensor, logits: Tensor, patients: Tensor) -> Tensor:
    return cross_entropy(logits, answers[patients], reduction="sum")


class Ridge:
    """Fits `inputs @ weights + bias`, for standardised inputs."""

    def __init__(self, inputs: Tensor, loss: Loss, outputs: int) -> None:
        # A rotation leaves the penalty as it is, and lets each axis be scaled so that L-BFGS needs few steps.
        self.centre = inputs.mean(0)
        self.axes, self.variances = principal_axes(inputs - self.centre, inputs.shape[1])
        self.values, self.loss, self.outputs = (inputs - self.centre) @ self.axes, loss, outputs

    def solve(self, patients: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        curvature = 0.1 * len(patients)
        scale, values = (curvature * self.variances + penalty).rsqrt()[:, None], self.values[patients]

        def objective(weights: Tensor, bias: Tensor) -> Tensor:
            weights, bias = weights * scale, bias / curvature**0.5
            # The slight penalty on the bias keeps it finite for an answer that these patients lack.
            shrinkage = penalty * weights.square().sum() + 1e-3 * bias.square().sum()
            return self.loss(values @ weights + bias, patients) + shrinkage / 2

        weights, bias = minimise(objective, (len(scale), self.outputs), (self.outputs,))
        return weights * scale, bias / curvature**0.5

    def choose_penalty(self, strata: Tensor) -> tuple[float, dict[float, float]]:
        """The penalty with the least held-out loss, and each tried one's. It relaxes until the loss has risen twice."""
        shuffled, everyone = torch.randperm(len(strata)), torch.arange(len(strata))
        folds = shuffled[strata[shuffled].argsort(stable=True)].argsort() % INNER_FOLDS
        losses: dict[float, float] = {}
        for tried, penalty in enumerate(PENALTIES):
            losses[penalty] = 0.0
            for fold in folds.unique() if len(strata) > 1 else ():
                kept = everyone[folds != fold]
                weights, bias = self.solve(kept, penalty)
                scores = self.values @ weights + bias
                # A difference, since Cox's loss is no sum over patients (Verweij and van Houwelingen, 1993).
                losses[penalty] += float(self.loss(scores, everyone) - self.loss(scores[kept], kept))
            best = min(losses, key=losses.__getitem__)
            if tried - PENALTIES.index(best) == 2:
                break
        return best, losses

    def fit(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Weights on the inputs, one column an output, and the bias."""
        weights, bias = self.solve(torch.arange(len(self.values)), penalty)
        return self.axes @ weights, bias - self.centre @ self.axes @ weights


def logistic_regression(inputs: Tensor, answers: Tensor, count: int) -> Ridge:
    return Ridge(inputs, partial(label_loss, answers), count)


def cox_regression(inputs: Tensor, times: Tensor, events: Tensor) -> Ridge:
    return Ridge(inputs, partial(cox_loss, times, events), 1)
