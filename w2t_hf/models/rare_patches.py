"""Finds the few patches that differ from the rest of their slide, which a mean would drown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

TISSUE_AXES = 12
PATCHES_PER_AXIS = 100
SHARPNESS = 1.5
# As a share of the mean variance.
SPREAD_FLOOR = 1e-4


def mean_and_spread(bag: Tensor) -> tuple[Tensor, Tensor]:
    """In pieces, so that a large bag is never copied whole. The spread is never zero."""
    pieces = bag.split(2048)
    mean = torch.stack([piece.sum(0) for piece in pieces]).sum(0) / len(bag)
    variance = torch.stack([(piece - mean).square().sum(0) for piece in pieces]).sum(0) / len(bag)
    return mean, (variance + SPREAD_FLOOR * variance.mean() + 1e-12).sqrt()


@dataclass
class Whitening:
    """Standardises one slide's patches and shrinks its main axes, along which its ordinary tissues differ."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    kept: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, bag: Tensor, mean: Tensor, spread: Tensor) -> "Whitening":
        width = len(mean)
        if not (count := min(TISSUE_AXES, len(bag) // PATCHES_PER_AXIS, width // 4)):
            return cls(mean.detach(), 1 / spread, mean.new_zeros(width, 0), mean.new_zeros(0))

        def project(axes: Tensor) -> Tensor:
            return bag @ (axes / spread[:, None]) - (mean / spread) @ axes

        # Subspace iteration from a fixed start, so that the cost is linear and the result repeats.
        axes = torch.randn(width, count, generator=torch.Generator().manual_seed(0)).to(bag.device)
        for _ in range(2):
            along = project(axes)
            axes = torch.linalg.qr((bag.T @ along - mean[:, None] * along.sum(0)) / spread[:, None]).Q
        along = project(axes)
        variances, rotation = torch.linalg.eigh(along.T @ along / len(bag))
        floor = ((width - variances.sum()) / (width - count)).clamp(min=1e-3)
        return cls(
            mean.detach(), 1 / spread / floor.sqrt(), axes @ rotation, (floor / variances.clamp(min=floor)).sqrt()
        )

    def responses(self, bag: Tensor, directions: Tensor) -> Tensor:
        """Each whitened patch along each column of `directions`. The directions are transformed, not the bag."""
        shrunk = directions - self.axes * (1 - self.kept) @ (self.axes.T @ directions)
        weights = self.scale[:, None] * shrunk
        return bag @ weights - self.mean @ weights

    @torch.no_grad()
    def oddness(self, bag: Tensor) -> Tensor:
        """Each whitened patch's squared length."""
        standard = ((piece - self.mean) * self.scale for piece in bag.split(2048))
        explained = self.axes * (1 - self.kept.square()).sqrt()
        return torch.cat([piece.square().sum(1) - (piece @ explained).square().sum(1) for piece in standard])


class Spotter(nn.Module):
    """Learnt directions in which a few patches stand out. Gives how far they do in each slide: zero for plain noise."""

    def __init__(self, feature_dim: int, count: int) -> None:
        super().__init__()
        self.directions = nn.Linear(feature_dim, count, bias=False)

    def forward(self, bags: Sequence[Tensor]) -> Tensor:
        peaks = []
        with torch.autocast(bags[0].device.type, enabled=False):
            directions = SHARPNESS * normalize(self.directions.weight.float()).T
            for bag in bags:
                responses = Whitening.of(bag, *mean_and_spread(bag.detach())).responses(bag, directions)
                peaks.append(responses.logsumexp(0) - math.log(len(bag)))
        return (torch.stack(peaks) - SHARPNESS**2 / 2).to(self.directions.weight.dtype)
