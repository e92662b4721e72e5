"""The captioner's first stage: it learns to match slides with their captions."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dataset_builder.answers import answer_key
from training.frozen_states import caption_meanings
from training.readout.findings import Design
from training.readout.optimise import principal_axes
from training.trainer import Patient
from w2t_hf.models.embedding_captioner import Embedder

if TYPE_CHECKING:
    from training.recipes.captioner import CaptionerRecipe

# The linear maps are chosen among this many of the captions' principal axes for each number in an embedding.
AXES_PER_NUMBER = 1.6


def fit_embedder(recipe: "CaptionerRecipe") -> None:
    model, settings, rows = recipe.model, recipe.settings, recipe.train_rows + recipe.validation_rows
    embedder, statistics = model.embedder, recipe.read_bags(rows)
    mean, scale = statistics.patch_mean_and_scale()
    embedder.encoder.feature_mean.copy_(mean)
    embedder.encoder.feature_scale.copy_(scale)
    texts = list(dict.fromkeys(row["answer"] for row in rows))
    read = caption_meanings(model, recipe.processor, texts, quiet=recipe.args.disable_tqdm)
    meanings = dict(zip(texts, read, strict=True))
    unseen: dict[str, Tensor] = {}
    if settings["ridge"]:
        # One row a patient, so that leaving a row out leaves the slide out.
        captions = {row["patient_id"]: meanings[row["answer"]] for row in rows}
        paired = torch.stack([captions[patient] for patient in statistics.summaries])
        left_out = fit_linear_maps(embedder, torch.stack(list(statistics.summaries.values())), paired)
        unseen = dict(zip(statistics.summaries, left_out, strict=True))

    def collate(patients: list[Patient]) -> dict[str, Any]:
        # One caption a patient: a slide must not be its own negative, and every process needs as many pairs.
        drawn = [patient.draws.choice(patient.rows) if patient.draws else patient.rows[0] for patient in patients]
        features, bag_sizes = recipe.visible_bags(patients)
        return {
            "features": features,
            "bag_sizes": bag_sizes,
            "meanings": torch.stack([meanings[row["answer"]] for row in drawn]),
            "labels": torch.tensor([zlib.crc32(answer_key(row["answer"]).encode()) for row in drawn]),
            "linear": torch.stack([unseen[row["patient_id"]] for row in drawn]) if unseen else None,
        }

    recipe.run_trainer(
        embedder,
        collate,
        stage="matching",
        num_train_epochs=settings["matching_epochs"],
        learning_rate=settings["matching_rate"],
        per_device_train_batch_size=settings["matching_batch"],
        per_device_eval_batch_size=settings["matching_batch"],
        gradient_accumulation_steps=1,
        least_steps=0,
    )


@torch.no_grad()
def fit_linear_maps(embedder: Embedder, summaries: Tensor, meanings: Tensor) -> Tensor:
    """Ridge regression onto the directions of the captions that slides predict best. Gives leave-one-out outputs.

    The networks beside the maps start from zero, so training starts from this fit.
    """
    size, centred = embedder.slide_head.out_features, meanings - meanings.mean(0)
    axes, variances = principal_axes(centred, round(AXES_PER_NUMBER * size))
    if not len(variances):
        raise ValueError("Every training caption reads the same, so there is nothing to match slides with.")
    whiten = axes / variances.sqrt()
    targets, design, count = centred @ whiten, Design.of(summaries), len(summaries)
    fits = [design.regress(torch.arange(count), torch.zeros(count), target, torch.ones(count)) for target in targets.T]
    weights, left_out = (torch.stack(part, 1) for part in zip(*fits, strict=True))
    agreement = left_out.T @ targets
    best = torch.linalg.eigh(agreement + agreement.T).eigenvectors.flip(1)[:, :size]
    best = pad(best, (0, size - best.shape[1]))
    embedder.summary_mean.copy_(design.mean)
    embedder.summary_weight.copy_(design.projection @ weights @ best)
    embedder.meaning_mean.copy_(meanings.mean(0))
    embedder.meaning_weight.copy_(whiten @ best)
    for weight in (*embedder.slide_head.parameters(), *embedder.caption_head.parameters()):
        weight.zero_()
    return left_out @ best
