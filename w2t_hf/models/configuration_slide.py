"""What every slide model's configuration records."""

from dataclasses import field
from typing import Any

from transformers import PreTrainedConfig

from .sharing import PrivateByDefault

CHECKPOINT_FORMAT = 1


class BagEncoderConfig(PreTrainedConfig):
    """A projection of each patch, then `num_hidden_layers` of self-attention. With none, cost is linear in patches."""

    model_type = "w2t_bag_encoder"

    feature_dim: int = 1024
    hidden_size: int = 512
    intermediate_size: int = 512
    num_hidden_layers: int = 3
    num_attention_heads: int = 4
    input_dropout: float = 0.5
    dropout: float = 0.1
    standardise: bool = False
    # On a CPU that has bfloat16, the self-attention layers multiply in it for large bags.
    bfloat16: bool = True


class SlideModelConfig(PrivateByDefault, PreTrainedConfig):
    format_version: int = CHECKPOINT_FORMAT
    preset: str | None = None
    # The dataset's table of tasks, each a dict with the fields of `w2t_hf.tasks.Task`.
    tasks: list[dict[str, Any]] = field(default_factory=list)
    # A control: every bag is replaced by one blank patch.
    without_slides: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > CHECKPOINT_FORMAT:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, and this w2t reads up to "
                f"{CHECKPOINT_FORMAT}. Upgrade w2t."
            )
        super().__post_init__(**kwargs)
