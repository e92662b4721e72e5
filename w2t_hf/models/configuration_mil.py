"""The configuration of the multiple-instance baselines."""

from dataclasses import field
from typing import Any

from .configuration_slide import SlideModelConfig

POOLINGS = ("mean", "max", "attention", "transformer")


class MILConfig(SlideModelConfig):
    model_type = "w2t_mil"

    # "mean" averages the features as they are, which makes the model linear. The others embed each patch first.
    pooling: str = "attention"
    feature_dim: int = 1024
    hidden_size: int = 128
    dropout: float = 0.25
    # The width of the gated attention.
    attention_size: int = 64
    # The transformer's. It attends exactly over up to `landmarks` tokens, and by Nystrom's method over more.
    heads: int = 4
    landmarks: int = 256
    # For each survival task, the days at which its curve is given.
    survival_days: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.pooling not in POOLINGS:
            raise ValueError(f"There is no pooling {self.pooling}. The poolings are: {', '.join(POOLINGS)}.")
        if min(self.hidden_size, self.attention_size, self.heads, self.landmarks) < 1:
            raise ValueError("hidden_size, attention_size, heads and landmarks must each be at least 1.")
        if self.pooling == "transformer" and self.hidden_size % self.heads:
            raise ValueError(f"hidden_size ({self.hidden_size}) must be a multiple of heads ({self.heads}).")
