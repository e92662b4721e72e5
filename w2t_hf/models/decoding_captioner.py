"""Stage two of the captioner: decoder layers that read a language model's states and attend to the slide's vector."""

import math
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import LogitsProcessor

from .configuration_captioner import CaptionerConfig
from .layers import DecoderLayer, TokenLayout, causal_mask, sinusoids
from .modeling_slide import IGNORED

# The slide's vector is spread over this many keys, since attention to a single key could not depend on the word.
SLIDE_KEYS = 4
# An exact vector would name its training slide, whose caption could then be learnt by heart.
SLIDE_NOISE = 0.25


class CaptionDecoder(nn.Module):
    """It writes only `token_ids`, the few thousand tokens of the training captions, which keeps its head small."""

    token_ids: Tensor
    evidence_weight: Tensor
    evidence_bias: Tensor
    opens_word: Tensor
    closes_word: Tensor
    reuse_cost: Tensor
    state_mean: Tensor
    state_scale: Tensor

    def __init__(self, config: CaptionerConfig, *, first_cache_layer: int) -> None:
        super().__init__()
        self.config = config
        width, count = config.hidden_size, config.written_tokens
        self.register_buffer("token_ids", torch.arange(count))
        self.register_buffer("evidence_weight", torch.zeros(config.embedding_size, count))
        self.register_buffer("evidence_bias", torch.zeros(count))
        for name in ("opens_word", "closes_word"):
            self.register_buffer(name, torch.zeros(config.vocab_size, dtype=torch.bool))
        self.register_buffer("reuse_cost", torch.zeros(config.vocab_size))
        # The last row stands for every other token.
        self.embed_tokens = nn.Embedding(count + 1, width)
        if config.language_config is not None:
            state_size = config.language_config.hidden_size  # type: ignore[union-attr]
            self.register_buffer("state_mean", torch.zeros(state_size))
            self.register_buffer("state_scale", torch.ones(state_size))
            self.state_projection = nn.Linear(state_size, width)
        self.slide_projection = nn.Sequential(
            nn.Linear(config.embedding_size, width), nn.GELU(), nn.Linear(width, (1 + SLIDE_KEYS) * width)
        )
        self.dropout = nn.Dropout(config.dropout)
        self.layers: Any = nn.ModuleList(
            DecoderLayer(width, config.intermediate_size, config.num_attention_heads, config.dropout, index)
            for index in range(first_cache_layer, first_cache_layer + config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, count)

    def places(self, ids: Tensor, other: int) -> Tensor:
        """Each token's place in `token_ids`, or `other`."""
        found = torch.searchsorted(self.token_ids, ids.contiguous()).clamp(max=len(self.token_ids) - 1)
        return found.masked_fill(self.token_ids[found] != ids, other)

    def evidence(self, slides: Tensor) -> Tensor:
        """The log-probability that a slide's caption holds each token at all. Training fits this before the layers."""
        return logsigmoid(slides.to(self.evidence_weight.dtype) @ self.evidence_weight + self.evidence_bias)

    def is_opening(self, past: int, length: int) -> Tensor:
        return torch.arange(past, past + length, device=self.token_ids.device) < self.config.opening_tokens

    def forward(
        self,
        input_ids: Tensor,
        is_real: Tensor,
        slides: Tensor,
        language: Tensor | None,
        *,
        language_weight: float = 1.0,
        past: int = 0,
        cache: Any = None,
    ) -> Tensor:
        """Logits over `token_ids` for the real tokens, packed row after row, as the `language` states are."""
        (rows, length), width = input_ids.shape, self.embed_tokens.embedding_dim
        layout = TokenLayout.of(is_real, torch.arange(rows, device=input_ids.device), rows)
        slides = slides.to(self.head.weight.dtype)
        evidence = self.evidence(slides).repeat_interleave(is_real.sum(1), dim=0)
        slides = slides * slides.shape[1] ** 0.5
        if self.training:
            slides = slides + SLIDE_NOISE * torch.randn_like(slides)
        topic, keys = self.slide_projection(slides).unflatten(1, (-1, width)).split([1, SLIDE_KEYS], dim=1)
        states = self.embed_tokens(self.places(input_ids, len(self.token_ids))) * width**0.5
        states = layout.pack(states + sinusoids(past, length, states) + topic)
        if language is not None:
            weights = torch.full((rows, 1), language_weight, device=states.device)
            if self.training:
                weights = weights * (torch.rand_like(weights) >= self.config.language_dropout)
            weights = torch.where(self.is_opening(past, length), 1, weights)[is_real, None].to(language.dtype)
            states = states + self.state_projection((language - self.state_mean) / self.state_scale * weights)
        states, may_attend = self.dropout(states), causal_mask(past, length, input_ids.device)
        for layer in self.layers:
            memory = layer.co_attention.keys_values(keys.flatten(0, 1), [SLIDE_KEYS] * rows)
            states, _ = layer(states, layout, memory, may_attend, cache=cache)
        return self.head(self.norm(states)).float() + evidence

    def loss(self, logits: Tensor, labels: Tensor, num_items: Tensor | int | None) -> Tensor:
        """A token that it cannot write adds nothing."""
        targets = self.places(labels[labels != IGNORED], IGNORED)
        return cross_entropy(logits, targets, reduction="sum") / (num_items or len(targets))


class StyleRules(LogitsProcessor):
    """Keeps a caption from repeating itself or ending early. It counts words: tokens would cut long terms."""

    def __init__(self, config: CaptionerConfig, decoder: CaptionDecoder, end_token_id: int) -> None:
        self.config, self.decoder, self.end_token_id = config, decoder, end_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_start = self.decoder.opens_word[input_ids[:, 1:]] | self.decoder.closes_word[input_ids[:, :-1]]
        is_start[:, :1] = True
        # A token's cost is added once for each word that it has begun.
        costs = self.config.reuse_penalty * self.decoder.reuse_cost[input_ids[:, 1:]] * is_start
        scores = scores.scatter_add(1, input_ids[:, 1:], -costs.to(scores.dtype))
        for row, (ids, marks) in enumerate(zip(input_ids[:, 1:].tolist(), is_start.tolist(), strict=True)):
            if ids and ids[-1] != self.end_token_id:
                edges = [*compress(range(len(ids)), marks), len(ids)]
                if penalties := self.repeat_penalties([ids[start:end] for start, end in pairwise(edges)]):
                    scores[row, list(penalties)] -= scores.new_tensor(list(penalties.values()))
        if input_ids.shape[1] < self.config.typical_tokens:
            scores[:, self.end_token_id] -= self.config.early_end_penalty
        return scores

    def repeat_penalties(self, words: list[list[int]]) -> dict[int, float]:
        """For the first token of each word that has followed the last words before."""
        penalties = {words[-1][0]: math.inf} if len(words[-1]) == 1 else {}
        for at in [at for at, word in enumerate(words[:-1]) if word == words[-1]]:
            run, token = 1, words[at + 1][0]
            while run <= at and words[at - run] == words[-1 - run]:
                run += 1
            penalty = math.inf if run + 1 >= self.config.no_repeat_words else run * self.config.repeat_penalty
            penalties[token] = max(penalty, penalties.get(token, 0))
        return penalties
