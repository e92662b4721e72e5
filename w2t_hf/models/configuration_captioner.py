"""The captioner's configuration."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_slide import BagEncoderConfig, SlideModelConfig

HASHED_WORDS = 1024


class CaptionerConfig(SlideModelConfig):
    model_type = "w2t_captioner"
    sub_configs_defaults = {
        "encoder_config": SubConfigSpec(config_class=BagEncoderConfig),
        "extractor_config": SubConfigSpec(config_class=AutoConfig, model_type="bert", optional=True),
        "language_config": SubConfigSpec(config_class=AutoConfig, model_type="gpt2", optional=True),
    }

    encoder_config: Any = None
    # The frozen encoder that stage one matches slides with. Without one, a caption is its hashed words.
    extractor_config: dict | PreTrainedConfig | None = None
    # The frozen causal model under the decoder. Without one, the decoder reads its own embeddings alone.
    language_config: dict | PreTrainedConfig | None = None
    embedding_size: int = 20
    # The first tokens, where the diagnosis stands. The text encoder's states are averaged over them, or for 0 over all.
    opening_tokens: int = 0

    # The tokenizer's size, and how many of its tokens the decoder can write.
    vocab_size: int = 4096
    written_tokens: int = 4096
    hidden_size: int = 128
    intermediate_size: int = 256
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    dropout: float = 0.1

    # Past the opening, the share of training captions that do without the language model, and its weight in writing.
    # Less weight gives commoner wording, which is nearer to a true report, and worse grammar.
    language_dropout: float = 0.0
    language_weight: float = 1.0
    # How strongly writing shuns words that the slide's caption is unlikely to hold. Without it, "of the right" is
    # followed by "breast" even on a tongue, whose own words share their probability among many.
    caution: float = 0.0
    opening_caution: float = 0.0
    # No run of this many words is written twice. A shorter repeat loses `repeat_penalty` nats for each word past one.
    no_repeat_words: int = 4
    repeat_penalty: float = 0.0
    # How strongly writing shuns a word that it has used already, and that captions seldom use again.
    reuse_penalty: float = 0.0
    # The nats that it costs to end before the median length in training. The likeliest captions are too short.
    early_end_penalty: float = 0.0
    typical_tokens: int = 0

    @property
    def meaning_size(self) -> int:
        """The width of the one vector that the text encoder gives a caption."""
        return HASHED_WORDS if self.extractor_config is None else self.extractor_config.hidden_size  # type: ignore[union-attr]
