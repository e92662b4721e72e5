"""Stage one of the captioner: slides and captions as unit vectors in one space, trained as CLIP is."""

import math

import torch
from torch import Tensor, distributed, nn
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy, normalize
from transformers.modeling_outputs import CausalLMOutput

from .configuration_captioner import CaptionerConfig
from .layers import Attention, BagEncoder
from .readout import VIEWS, summarise

FIRST_SHARPNESS, MOST_SHARPNESS = 8, 100


def contrastive_loss(slides: Tensor, captions: Tensor, caption_ids: Tensor, *, gather: bool) -> Tensor:
    """The sum over this process's pairs. Pairs with one caption id are not each other's negatives.

    With `gather`, every process must call it with as many pairs, and all their pairs are negatives.
    """
    every_slide, every_caption, every_id, first = slides, captions, caption_ids, 0
    if gather and distributed.is_available() and distributed.is_initialized():
        every_slide, every_caption = torch.cat(all_gather(torch.stack([slides, captions])), dim=1)
        every_id, first = torch.cat(all_gather(caption_ids)), distributed.get_rank() * len(slides)
    own = first + torch.arange(len(slides), device=slides.device)
    is_twin = (caption_ids[:, None] == every_id).scatter(1, own[:, None], False)
    scores = torch.cat([slides @ every_caption.T, captions @ every_slide.T]).float()
    return cross_entropy(scores.masked_fill(is_twin.repeat(2, 1), -math.inf), own.repeat(2), reduction="sum") / 2


class Embedder(nn.Module):
    """Each side is a linear map, which training fits in closed form, plus a network that corrects it."""

    accepts_loss_kwargs = True
    summary_mean: Tensor
    summary_weight: Tensor
    meaning_mean: Tensor
    meaning_weight: Tensor

    def __init__(self, config: CaptionerConfig) -> None:
        super().__init__()
        encoder, size = config.encoder_config, config.embedding_size
        self.encoder = BagEncoder(encoder)
        self.query = nn.Embedding(1, encoder.hidden_size)
        self.pooling = Attention(encoder.hidden_size, encoder.num_attention_heads, encoder.dropout)
        self.slide_head = nn.Linear(encoder.hidden_size, size)
        self.caption_layer = nn.Sequential(nn.Linear(config.meaning_size, encoder.hidden_size), nn.GELU())
        self.caption_head = nn.Linear(encoder.hidden_size, size)
        self.log_sharpness = nn.Parameter(torch.zeros(()))
        for name, width in (("summary", len(VIEWS) * encoder.feature_dim + 1), ("meaning", config.meaning_size)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_weight", torch.zeros(width, size))

    def embed_slides(self, features: Tensor, bag_sizes: list[int], linear: Tensor | None = None) -> Tensor:
        """`linear` replaces the linear map's output. Training gives there what it would be for an unseen slide."""
        if linear is None:
            summaries = torch.stack([summarise(bag) for bag in features.split(bag_sizes)])
            linear = (summaries - self.summary_mean) @ self.summary_weight.float()
        patches = self.pooling.keys_values(self.encoder(features, bag_sizes), bag_sizes)
        queries = self.pooling.norm(self.query.weight).expand(len(bag_sizes), -1)
        return normalize(linear + self.slide_head(self.pooling(queries, [1] * len(bag_sizes), patches)), eps=1e-3)

    def embed_captions(self, meanings: Tensor) -> Tensor:
        centred = meanings.to(self.meaning_mean.dtype) - self.meaning_mean
        return normalize(centred @ self.meaning_weight + self.caption_head(self.caption_layer(centred)), eps=1e-3)

    def forward(
        self,
        features: Tensor,
        bag_sizes: list[int],
        meanings: Tensor,
        labels: Tensor,
        linear: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> CausalLMOutput:
        """`labels` holds each caption's id."""
        sharpness = (FIRST_SHARPNESS * self.log_sharpness.exp()).clamp(max=MOST_SHARPNESS)
        slides = self.embed_slides(features, bag_sizes, linear) * sharpness
        # Validation batches differ in size and number between processes, so they cannot be gathered.
        loss = contrastive_loss(slides, self.embed_captions(meanings), labels, gather=self.training)
        return CausalLMOutput(loss=loss / (num_items_in_batch or len(labels)))
