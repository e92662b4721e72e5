"""Prepares bags and captions for the captioner."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

from .modeling_slide import IGNORED
from .processing_slide import SlideProcessor
from .processing_w2t import pad_rows

_WHOLE_SENTENCES = re.compile(r".*(?:[.!?](?=\s)|(?<!\d)[.!?]$)", re.DOTALL)


class CaptionerProcessor(SlideProcessor):
    """`tokenizer` is the language model's; `encoder_tokenizer` is the text encoder's, or the same one."""

    def __init__(
        self,
        tokenizer: Any,
        encoder_tokenizer: Any,
        feature_dim: int = 1024,
        provenance: dict[str, Any] | None = None,
        max_patches: int = 1_000_000,
    ) -> None:
        super().__init__(feature_dim, provenance, max_patches, tokenizer=tokenizer, encoder_tokenizer=encoder_tokenizer)

    def __call__(  # type: ignore[override]
        self, bags: Any, captions: Sequence[str] | None = None, return_tensors: str = "pt"
    ) -> BatchFeature:
        """A bag is a `Bag`, a path or a tensor. With `captions`, one for each bag, the result also holds `labels`."""
        if return_tensors != "pt":
            raise ValueError('This processor returns PyTorch tensors only: use return_tensors="pt".')
        bags = self.as_list(bags)
        if captions is None:
            return self.encode_bags(bags)
        if isinstance(captions, str) or len(captions) != len(bags):
            raise ValueError(f"`captions` must be a list with one caption for each of the {len(bags)} bags.")
        return BatchFeature({**self.encode_bags(bags), **self.teacher_force(self.spell(captions))})

    @property
    def start_token_id(self) -> int:
        return self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def spell(self, captions: Sequence[str]) -> list[list[int]]:
        """What the language model reads: the start token, and then the caption."""
        rows = self.tokenizer(list(captions), add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [[self.start_token_id, *row] for row in rows["input_ids"]]

    def teacher_force(self, spelled: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        end = self.tokenizer.eos_token_id
        return {"input_ids": pad_rows(spelled, end), "labels": pad_rows([[*row[1:], end] for row in spelled], IGNORED)}

    def encode_texts(self, captions: Sequence[str]) -> BatchFeature:
        """For `model.embed_captions`. The text encoder reads a caption as far as its own limit."""
        rows = self.encoder_tokenizer(list(captions), truncation=True, split_special_tokens=True)["input_ids"]
        ids = pad_rows(rows, -1)
        return BatchFeature({"text_ids": ids.clamp(min=0), "text_mask": ids >= 0})

    def decode_captions(self, sequences: Tensor) -> list[str]:
        """As `batch_decode`, but a caption that ran into the length limit loses its unfinished sentence."""
        has_ended = torch.any(sequences[:, 1:] == self.tokenizer.eos_token_id, dim=1).tolist()
        texts = [text.strip() for text in self.tokenizer.batch_decode(sequences, skip_special_tokens=True)]
        return [
            whole[0] if not ended and (whole := _WHOLE_SENTENCES.match(text)) else text
            for text, ended in zip(texts, has_ended, strict=True)
        ]
