"""The captioner of "Caption generation from histopathology whole-slide images using pre-trained transformers"
(Cardenas Guevara et al., 2023): decoder layers on a frozen language model write from one vector of the slide.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, DynamicCache, GenerationMixin, LogitsProcessorList
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from .cache_captioner import CaptionCache
from .configuration_captioner import CaptionerConfig
from .decoding_captioner import CaptionDecoder, StyleRules
from .embedding_captioner import Embedder
from .modeling_slide import IGNORED, Answer, Questions, SlideModel
from .text_extractor import TextExtractor

NOTICE = "Generated draft, not a diagnosis. Any statement in it may be wrong. Research use only."
# Finite, because beam search adds scores and must never meet infinity minus infinity.
UNWRITTEN = -1e4


@dataclass
class EmbeddedSlides:
    embeddings: Tensor
    # What the default options wrote, so that asking again costs nothing.
    captions: list[str] = field(default_factory=list)


class CaptionerModel(SlideModel, GenerationMixin):
    config_class = CaptionerConfig

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__(config)
        self.extractor: Any = None
        self.language_model: Any = None
        if config.extractor_config is not None:
            self.extractor = TextExtractor(config.extractor_config).requires_grad_(False)
        if config.language_config is not None:
            self.language_model = AutoModel.from_config(config.language_config).requires_grad_(False)
        self.embedder = Embedder(config)
        self.decoder = CaptionDecoder(config, first_cache_layer=len(self.language_cache_layers()))
        self.post_init()

    def language_cache_layers(self) -> list[Any]:
        return [] if self.language_model is None else DynamicCache(config=self.config.language_config).layers

    def embed_slides(self, features: Tensor, bag_sizes: Tensor) -> Tensor:
        """One unit vector for each slide. Takes the processor's output."""
        return self.embedder.embed_slides(*self.visible_bags(features, bag_sizes))

    def embed_captions(self, **texts: Tensor) -> Tensor:
        """One unit vector for each caption, in the slides' space. Takes the output of `processor.encode_texts`."""
        return self.embedder.embed_captions(self.meanings(**texts))

    def meanings(self, text_ids: Tensor, text_mask: Tensor) -> Tensor:
        if self.extractor is None:
            counts = torch.zeros(len(text_ids), self.config.meaning_size, device=text_ids.device)
            return normalize(counts.scatter_add(1, text_ids % counts.shape[1], text_mask.float()))
        return torch.stack([self.pool_states(states) for states in self.extractor(text_ids, text_mask)])

    def pool_states(self, states: Tensor) -> Tensor:
        return normalize(states[: self.config.opening_tokens or None].float().mean(0), dim=0)

    def encode_slides(self, features: Tensor, bag_sizes: Tensor) -> EmbeddedSlides:
        return EmbeddedSlides(self.embed_slides(features, bag_sizes))

    def forward(
        self,
        input_ids: Tensor,
        *,
        features: Any = None,
        bag_sizes: Any = None,
        slide_embeddings: Tensor | None = None,
        labels: Tensor | None = None,
        cache: CaptionCache | None = None,
        num_items_in_batch: Tensor | int | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
    ) -> CausalLMOutputWithPast:
        """Takes the processor's output, and gives logits or, with `labels`, the loss.

        `labels[i, t]` is the token that should follow `input_ids[i, t]`.
        """
        if slide_embeddings is None:
            slide_embeddings = self.embed_slides(features, bag_sizes)
        shape, rows = input_ids.shape, torch.arange(len(input_ids), device=input_ids.device)
        if cache is not None:
            rows = cache.live_rows(input_ids)
            input_ids, slide_embeddings = input_ids[rows], slide_embeddings[rows]
        past, states = 0 if cache is None else cache.get_seq_length(), None
        is_real = torch.ones_like(input_ids, dtype=torch.bool) if labels is None else labels != IGNORED
        if self.language_model is not None:
            # Padding is on the right, where a causal model's real tokens cannot see it.
            read = self.language_model(input_ids=input_ids, cache=cache, use_cache=cache is not None)
            states = read.last_hidden_state[is_real]
        weight = self.config.language_weight if labels is None else 1.0
        packed = self.decoder(
            input_ids, is_real, slide_embeddings, states, language_weight=weight, past=past, cache=cache
        )
        if labels is not None:
            return CausalLMOutputWithPast(loss=self.decoder.loss(packed, labels, num_items_in_batch))
        is_opening = self.decoder.is_opening(past, shape[1])[:, None]
        caution = torch.where(is_opening, self.config.opening_caution, self.config.caution)
        steered = packed.unflatten(0, input_ids.shape) + caution * self.decoder.evidence(slide_embeddings)[:, None]
        written = packed.new_zeros(*shape, packed.shape[1]).index_copy_(0, rows, steered)
        logits = packed.new_full((*shape, self.config.vocab_size), UNWRITTEN)
        logits.index_copy_(2, self.decoder.token_ids, written)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    @torch.no_grad()
    def generate(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        """Takes the processor's output, or `slide_embeddings`, and any generation option."""
        if "slide_embeddings" not in kwargs:
            kwargs["slide_embeddings"] = self.embed_slides(kwargs.pop("features"), kwargs.pop("bag_sizes"))
        if input_ids is None:
            rows = len(kwargs["slide_embeddings"])
            input_ids = torch.full((rows, 1), self.generation_config.bos_token_id, device=self.device)
        settings = kwargs.get("generation_config") or self.generation_config
        if kwargs.get("use_cache", settings.use_cache) is not False:
            has_beams = (kwargs.get("num_beams", settings.num_beams) or 1) > 1
            layers = self.language_cache_layers() + [DynamicLayer() for _ in self.decoder.layers]
            end = kwargs.get("eos_token_id", settings.eos_token_id)
            kwargs["cache"] = CaptionCache(layers, end_token_id=None if has_beams or not isinstance(end, int) else end)
        style = StyleRules(self.config, self.decoder, self.generation_config.eos_token_id)
        rules = LogitsProcessorList([style, *(kwargs.pop("logits_processor", None) or ())])
        # Without a mask, `generate` warns that it cannot tell the start token from padding.
        mask = torch.ones_like(input_ids)
        return super().generate(input_ids, attention_mask=mask, logits_processor=rules, **kwargs)

    def prepare_inputs_for_generation(self, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    @torch.no_grad()
    def answer(
        self, processor: Any, slides: EmbeddedSlides, questions: Questions, *, free_text: bool = True, **options: Any
    ) -> list[Answer | None]:
        """An empty question asks for the caption. This model answers no other."""
        if options.get("num_return_sequences", 1) != 1:
            raise ValueError("A slide has one caption here. For num_return_sequences, call model.generate.")
        asked = [(slide, not question["question"]) for slide, group in enumerate(questions) for question in group]
        captions = [] if options else slides.captions
        if not captions and any(is_caption for _, is_caption in asked):
            captions += processor.decode_captions(self.generate(slide_embeddings=slides.embeddings, **options))
        embeddings = slides.embeddings.tolist()
        return [
            {"answer": captions[slide], "notice": NOTICE, "embedding": embeddings[slide]} if is_caption else None
            for slide, is_caption in asked
        ]
