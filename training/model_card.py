"""Writes the card that travels with a checkpoint."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from training.recipes.base import Recipe
from w2t_hf.bags import encoder_terms


def write_model_card(folder: Path, recipe: Recipe, model: Any) -> None:
    dataset, encoder = recipe.dataset, recipe.dataset.provenance.encoder
    rows = recipe.train_rows + recipe.validation_rows
    tags = ["w2t", "pathology", "whole-slide-imaging", *["synthetic"] * dataset.synthetic]
    ModelCard.from_template(
        ModelCardData(library_name="transformers", license="other", tags=tags),
        template_path=str(Path(__file__).with_suffix(".jinja")),
        dataset=dataset,
        preset=recipe.args.preset,
        without_slides=recipe.args.without_slides,
        tasks=recipe.tasks.values(),
        patients=len({row["patient_id"] for row in rows}),
        questions=len(rows),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        terms=dict.fromkeys(filter(None, [*dataset.terms, encoder and encoder_terms(encoder)])),
    ).save(folder / "README.md")
