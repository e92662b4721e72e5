"""The part of every processor that opens bags and checks them against the checkpoint."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module, util
from os import PathLike
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from .sharing import PrivateByDefault
from .terms import words

# Scanners of one nominal magnification differ by this much.
MPP_TOLERANCE = 0.1
MAX_TEXT_CHARACTERS = 2000
MAX_OPTIONS = 100


def answer_key(text: str) -> str:
    """The dataset builder's rule, repeated because this file travels with a checkpoint."""
    return re.sub(r"^(\d+)\.0$", r"\1", " ".join(text.casefold().split()).rstrip(". ")) or text


def read_bag(bag: Any) -> tuple[str, Tensor, dict[str, Any] | None]:
    """A name for messages, the features, and their provenance, which a bare tensor cannot have."""
    if isinstance(bag, str | PathLike):
        if util.find_spec("w2t_hf") is None:
            with safe_open(bag, framework="pt") as file:
                return (
                    str(bag),
                    file.get_tensor("features"),
                    json.loads((file.metadata() or {}).get("provenance", "{}")),
                )
        bag = import_module("w2t_hf").load_bag(bag)
    if hasattr(bag, "provenance"):
        return f"The bag {bag.slide_id}" if bag.slide_id else "The bag", bag.features, vars(bag.provenance)
    return "The tensor", torch.as_tensor(bag), None


class SlideProcessor(PrivateByDefault, ProcessorMixin):
    """`provenance` says how the training bags were made. Subclasses add their tokenizers.

    `wordings` maps each label or survival task to its known questions.
    """

    def __init__(
        self,
        feature_dim: int = 1024,
        provenance: dict[str, Any] | None = None,
        max_patches: int = 1_000_000,
        wordings: dict[str, list[str]] | None = None,
        **attributes: Any,
    ) -> None:
        self.wordings = wordings or {}
        self.feature_dim, self.provenance, self.max_patches = feature_dim, provenance or {}, max_patches
        super().__init__(**attributes)

    def check_bag(self, bag: Any) -> Tensor:
        """The features of a Bag, a bag file or a tensor, if this checkpoint can read them."""
        name, features, provenance = read_bag(bag)
        if features.ndim != 2 or not len(features):
            raise ValueError(f"{name} has shape {tuple(features.shape)}; a bag is (patches, width), and not empty.")
        if features.shape[1] != self.feature_dim:
            raise ValueError(
                f"{name} has features {features.shape[1]} wide, and this checkpoint reads {self.feature_dim}. "
                f"Embed the slide with {self.provenance.get('encoder') or 'the encoder of the training bags'}."
            )
        if len(features) > self.max_patches:
            raise ValueError(f"{name} has {len(features):,} patches; this checkpoint's limit is {self.max_patches:,}.")
        if provenance is not None and self.provenance.get("encoder"):
            self.check_provenance(name, provenance)
        features = features.float()
        if not features.sum().isfinite():
            raise ValueError(f"{name} holds values that are not finite. Embed the slide again.")
        return features

    def check_provenance(self, name: str, provenance: dict[str, Any]) -> None:
        if not provenance.get("encoder"):
            raise ValueError(
                f"{name} does not say which encoder made it, and this checkpoint reads {self.provenance['encoder']}. "
                "If that made it, declare so with --bag-encoder (in Python: `encoder=` of load_bag, or `bag_encoder=`)."
            )
        for key, expected in self.provenance.items():
            found = provenance.get(key)
            if found is None or expected is None or found == expected:
                continue
            if key != "mpp" or not math.isclose(found, expected, rel_tol=MPP_TOLERANCE):
                raise ValueError(
                    f"{name} was made with {key} {found}, and this checkpoint's bags with {expected}. Give the slide "
                    "itself or embed it again; if --bag-encoder declared the wrong encoder, correct it."
                )

    def encode_bags(self, bags: Sequence[Any]) -> BatchFeature:
        """All the patches, slide after slide, and each slide's count. Nothing is padded or dropped."""
        if not len(bags):
            raise ValueError("No bag was given.")
        checked = [self.check_bag(bag) for bag in bags]
        features = checked[0] if len(checked) == 1 else torch.cat(checked)
        return BatchFeature({"features": features, "bag_sizes": torch.tensor([len(bag) for bag in checked])})

    @cached_property
    def _task_by_words(self) -> dict[tuple[str, ...], str]:
        return {words(question): task for task, questions in self.wordings.items() for question in questions}

    def task_of(self, question: str, declared: str | None = None) -> str | None:
        """The declared task if this checkpoint knows it, or else the task of a known wording."""
        self.check_text(question, "question")
        return declared if declared in self.wordings else self._task_by_words.get(words(question))

    @staticmethod
    def check_text(text: Any, what: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"Each {what} must be text, and not empty; got {text!r}.")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"The {what} {text[:40]!r}... is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")

    def check_question(self, question: Mapping[str, Any]) -> None:
        """Refuses what is past a limit. Call it before a slide is embedded or encoded, which may take minutes."""
        self.check_text(question["question"], "question")
        self.check_choices(question.get("choices") or ())

    def check_choices(self, choices: Sequence[str]) -> list[str]:
        """The distinct options."""
        if isinstance(choices, str) or len(choices) > MAX_OPTIONS:
            raise ValueError(f"`choices` must be a list of at most {MAX_OPTIONS} options.")
        for choice in choices:
            self.check_text(choice, "option")
        return list(dict.fromkeys(choices))

    @staticmethod
    def as_list(bags: Any) -> list[Any]:
        is_many = isinstance(bags, list | tuple) or getattr(bags, "ndim", 0) == 3
        return list(bags) if is_many else [bags]

    def __call__(self, bags: Any, return_tensors: str = "pt") -> BatchFeature:
        return self.encode_bags(self.as_list(bags))
