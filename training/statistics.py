"""What one pass over the bags leaves behind: a few vectors for each patient."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SlideStatistics:
    # Each starts with the mean and then the spread of the patient's patches, which are `width` wide.
    summaries: dict[str, Tensor]
    patch_counts: list[int]
    width: int

    def patch_mean_and_scale(self) -> tuple[Tensor, Tensor]:
        means, spreads = torch.stack([summary[: 2 * self.width] for summary in self.summaries.values()]).chunk(2, dim=1)
        scale = (spreads.square().mean(0) + means.var(0, correction=0)).sqrt()
        return means.mean(0), scale.clamp(min=0.01 * float(scale.mean()))
