"""The base of every slide model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization

from .sharing import PrivateByDefault

# For each slide, its questions: `question`, and optionally `choices` and `task`.
Questions = Sequence[Sequence[Mapping[str, Any]]]
Answer = dict[str, Any]
IGNORED = -100


def median_text(median: int | None, last_day: int) -> str:
    return f"median survival about {median} days" if median else f"median survival not reached by {last_day} days"


def survival_answer(days: Sequence[int], alive: Tensor, risk: Tensor) -> Answer:
    curve = dict(zip(days, alive.tolist(), strict=True))
    median = next((day for day, share in curve.items() if share <= 0.5), None)
    return {"risk": risk.item(), "survival": curve, "median_days": median}


class SlideModel(PrivateByDefault, PreTrainedModel):
    """A slide is encoded once, by `encode_slides`, and `answer` reads that result for any number of questions."""

    _supports_sdpa = True
    # `forward` sums its loss and divides by the Trainer's `num_items_in_batch`.
    accepts_loss_kwargs = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Linear):
            initialization.xavier_uniform_(module.weight)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=module.embedding_dim**-0.5)

    def visible_bags(self, features: Tensor, bag_sizes: Tensor) -> tuple[Tensor, list[int]]:
        if self.config.without_slides:
            return features.new_zeros(len(bag_sizes), features.shape[1]), [1] * len(bag_sizes)
        return features, bag_sizes.tolist()

    def encode_slides(self, features: Tensor, bag_sizes: Tensor) -> Any:
        """`features` holds the patches of all the slides, one after another; `bag_sizes` counts each slide's."""
        raise NotImplementedError

    def answer(self, processor: Any, slides: Any, questions: Questions, **options: Any) -> Sequence[Answer | None]:
        """One answer per question, slide after slide; `None` for a kind of question that this model cannot answer."""
        raise NotImplementedError
