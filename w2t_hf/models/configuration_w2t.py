"""W2T's configuration. The defaults are the sizes in the WSI-VQA paper."""

from dataclasses import field
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_slide import BagEncoderConfig, SlideModelConfig


class W2TConfig(SlideModelConfig):
    model_type = "w2t"
    sub_configs_defaults = {
        "encoder_config": SubConfigSpec(config_class=BagEncoderConfig),
        "extractor_config": SubConfigSpec(config_class=AutoConfig, model_type="bert", optional=True),
    }

    encoder_config: Any = None
    # A frozen pretrained model that reads the question. Without one, the decoder's own embeddings do.
    extractor_config: dict | PreTrainedConfig | None = None

    vocab_size: int = 2048
    hidden_size: int = 512
    intermediate_size: int = 512
    num_hidden_layers: int = 3
    num_attention_heads: int = 4
    dropout: float = 0.1
    pad_token_id: int = 0
    bos_token_id: int = 1
    eos_token_id: int = 2

    # How many directions the spotter learns, in which a few patches may stand out from their slide. 0 leaves it out.
    num_spots: int = 0
    # Whether the readout, a regularised path from the slide straight to the scores, joins the decoder.
    use_readout: bool = False
    # For each task that the readout answers, one token per answer.
    answer_tokens: dict[str, list[int]] = field(default_factory=dict)
    # For each survival task, the days at which its curve is given.
    survival_days: dict[str, list[int]] = field(default_factory=dict)

    @property
    def meaning_size(self) -> int:
        """The width of the one vector that stands for a question or an option."""
        return 384 if self.extractor_config is None else self.extractor_config.hidden_size  # type: ignore[union-attr]
