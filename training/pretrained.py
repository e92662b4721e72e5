"""Loads the pretrained text models that travel inside a checkpoint, and tunes them with LoRA."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

PAPER_MODELS = {
    "pubmedbert": "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext",
    "bioclinicalbert": "emilyalsentzer/Bio_ClinicalBERT",
    "biogpt": "microsoft/biogpt",
}


def load_extractor(name: str) -> tuple[Any, Any]:
    """A text encoder and its tokenizer. Both are `None` for scratch."""
    model, tokenizer = _load(name, AutoModel, "text extractor", "--text_extractor")
    if tokenizer is not None:
        tokenizer.model_max_length = min(tokenizer.model_max_length, 512)
    return model, tokenizer


@torch.no_grad()
def load_language_model(name: str) -> tuple[Any, Any]:
    """A causal model without its head, and its tokenizer. Both are `None` for scratch."""
    model, tokenizer = _load(name, AutoModelForCausalLM, "language model", "the setting language_model")
    if model is None:
        return None, None
    # BERT loads as a causal model too, and would let training read the word that it has to predict.
    first, other = model.base_model(input_ids=torch.tensor([[5, 6], [5, 7]])).last_hidden_state[:, 0]
    if not torch.allclose(first, other, atol=1e-5 * float(first.abs().max())) or tokenizer.eos_token_id is None:
        raise ValueError(f"{name} is not a causal language model with an end token. Name one such as distilgpt2.")
    return model.base_model, tokenizer


def _load(name: str, auto_class: Any, what: str, option: str) -> tuple[Any, Any]:
    if name == "scratch":
        return None, None
    name = PAPER_MODELS.get(name.lower(), name)
    try:
        model, tokenizer = auto_class.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, ImportError) as error:
        raise OSError(
            f"The {what} {name} did not load. Offline, give {option} a local folder, or scratch. "
            f"The cause: {str(error).strip().splitlines()[0]}"
        ) from error
    # The weights travel inside the checkpoint, which must hold no local path.
    model.config.name_or_path = ""
    return model, tokenizer


@contextmanager
def tuned_with_lora(model: Any, rank: int) -> Iterator[None]:
    """LoRA weights are merged afterwards, so the checkpoint stands alone."""
    from peft import LoraConfig, get_peft_model

    # Nothing reads BERT's pooler, and GPT-2 stores its weights transposed.
    unread = r"pooler\..*" if hasattr(model, "pooler") else None
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", exclude_modules=unread, fan_in_fan_out=is_transposed
    )
    adapted = get_peft_model(model, config)
    yield
    adapted.merge_and_unload().requires_grad_(False)
