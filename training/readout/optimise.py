"""The two numerical tools that the readout's fits share."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def minimise(loss: Callable[..., Tensor | Iterator[Tensor]], *shapes: tuple[int, ...], steps: int = 40) -> list[Tensor]:
    """L-BFGS from zero, over one tensor of each shape. A loss that yields its terms needs memory for only one."""
    weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    optimiser = torch.optim.LBFGS(weights, max_iter=steps, history_size=6, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimiser.zero_grad()
        terms, total = loss(*weights), torch.zeros(())
        for term in [terms] if isinstance(terms, Tensor) else terms:
            term.backward()
            total = total + term.detach()
        return total

    optimiser.step(closure)
    return [weight.detach() for weight in weights]


def principal_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` axes as columns, largest first, and the variance along each."""
    variances, axes = torch.linalg.eigh((centred.T @ centred / len(centred)).double())
    count = min(count, int((variances > 1e-6 * variances[-1].clamp(min=1e-6)).sum()))
    return axes.flip(1)[:, :count].float(), variances.flip(0)[:count].float()


def inverse_spread(values: Tensor) -> Tensor:
    """What standardises each column. A column that never varies gets zero."""
    spread = values.std(0, correction=0)
    return torch.where(spread > 1e-6 * values.abs().amax(0).clamp(min=1e-12), 1 / spread, 0)
