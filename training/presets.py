"""Named configurations. A preset picks a recipe and sets defaults; any flag overrides them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    # The `Recipe` subclass, as "module:Class" within `training.recipes`.
    recipe: str
    # Defaults of `W2TArguments`.
    training: dict[str, Any] = field(default_factory=dict)
    # Settings that the recipe reads, which `--config_overrides` can change.
    model: dict[str, Any] = field(default_factory=dict)


def _mil(pooling: str, *, learning_rate: float = 1.5e-3, epochs: int = 6, **model: Any) -> Preset:
    training = {"learning_rate": learning_rate, "num_train_epochs": epochs, "weight_decay": 0.05, "warmup_steps": 0.05}
    return Preset(
        "mil:MILRecipe",
        training=training | {"least_steps": 12 * epochs, "per_device_train_batch_size": 32},
        model={"pooling": pooling, "hidden_size": 128, "dropout": 0.25, "batch_patches": 16_384, **model},
    )


def _captioner(training: dict[str, Any], **model: Any) -> Preset:
    """The training arguments are stage two's. Stage one has the settings that start with `matching`."""
    return Preset(
        "captioner:CaptionerRecipe",
        training={
            "text_extractor": "sentence-transformers/all-MiniLM-L6-v2",
            "learning_rate": 4e-3,
            "weight_decay": 0.1,
            "warmup_steps": 0.05,
            "num_train_epochs": 4,
            "least_steps": 200,
            "per_device_train_batch_size": 4,
        }
        | training,
        model={
            "language_model": "distilbert/distilgpt2",
            "lora_rank": 0,
            "hidden_size": 128,
            "intermediate_size": 256,
            "encoder_layers": 1,
            "bfloat16": False,
            "decoder_layers": 2,
            "heads": 4,
            "dropout": 0.0,
            "input_dropout": 0.1,
            "ridge": True,
            "embedding_size": 20,
            "opening_tokens": 40,
            "matching_epochs": 3,
            "matching_rate": 3e-4,
            "matching_batch": 64,
            "num_beams": 1,
            "no_repeat_words": 4,
            "repeat_penalty": 1.0,
            "reuse_penalty": 0.5,
            "early_end_penalty": 5.0,
            "language_dropout": 0.5,
            "language_weight": 0.3,
            "caution": 0.8,
            "opening_caution": 1.5,
        }
        | model,
    )


PRESETS = {
    "default": Preset(
        "w2t:W2TRecipe",
        training={
            "text_extractor": "sentence-transformers/all-MiniLM-L6-v2",
            "learning_rate": 3e-3,
            "weight_decay": 0.05,
            "warmup_steps": 0.05,
            "num_train_epochs": 5,
            "least_steps": 120,
            "per_device_train_batch_size": 8,
        },
        model={
            "hidden_size": 128,
            "intermediate_size": 256,
            "encoder_layers": 0,
            "bfloat16": True,
            "decoder_layers": 2,
            "heads": 4,
            "dropout": 0.1,
            "input_dropout": 0.1,
            "standardise": True,
            "num_beams": 3,
            "spots": 16,
            "readout": True,
        },
    ),
    "paper": Preset(
        "w2t:W2TRecipe",
        training={
            "amsgrad": True,
            "learning_rate": 1e-4,
            "weight_decay": 5e-5,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "num_train_epochs": 20,
            "patience": 3,
            "per_device_train_batch_size": 1,
        },
        model={
            "hidden_size": 512,
            "intermediate_size": 512,
            "encoder_layers": 3,
            "bfloat16": True,
            "decoder_layers": 3,
            "heads": 4,
            "dropout": 0.1,
            "input_dropout": 0.5,
            "standardise": False,
            "num_beams": 3,
            "spots": 0,
            "readout": False,
        },
    ),
    "linear": Preset("mil:LinearRecipe", model={"penalty": 0.0}),
    "max-pooling": _mil("max", learning_rate=2e-3),
    "abmil": _mil("attention", attention_size=64),
    "clam-sb": _mil("attention", attention_size=64, instance_weight=0.3, instances=8),
    "transmil": _mil("transformer", learning_rate=5e-4, epochs=4, heads=4, landmarks=256),
    "captioner": _captioner({}),
    "captioner-scratch": _captioner({}, language_model="scratch"),
    "captioner-paper": _captioner(
        {"text_extractor": "pubmedbert", "learning_rate": 1e-4, "num_train_epochs": 20, "patience": 3},
        language_model="biogpt",
        hidden_size=1024,
        intermediate_size=2048,
        encoder_layers=3,
        decoder_layers=3,
        heads=8,
        dropout=0.1,
        ridge=False,
        embedding_size=768,
        opening_tokens=0,
        language_dropout=0.0,
        language_weight=1.0,
        matching_epochs=30,
        matching_rate=1e-4,
    ),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name}. The presets are: {', '.join(PRESETS)}.")
    return PRESETS[name]
