"""Prepares bags for the multiple-instance baselines."""

from typing import Any

from .processing_slide import SlideProcessor


class MILProcessor(SlideProcessor):
    """It has no tokenizer: a question is matched against `wordings`, and never read."""

    # The signature lists what `save_pretrained` stores.
    def __init__(
        self,
        feature_dim: int = 1024,
        provenance: dict[str, Any] | None = None,
        max_patches: int = 1_000_000,
        wordings: dict[str, list[str]] | None = None,
    ) -> None:
        super().__init__(feature_dim, provenance, max_patches, wordings)
