"""Writes the card that travels with a checkpoint, and puts an evaluation's figures on it."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dataset_builder.markdown import render_markdown
from training.pretrained import PAPER_MODELS
from training.scoring import table
from training.scoring.controls import DESCRIPTIONS
from w2t_hf.bags import encoder_terms
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.files import write_text
from w2t_hf.models.sharing import CARD, FIGURES, NO_FIGURES

if TYPE_CHECKING:
    from training.recipes.base import Recipe

_TEMPLATES = Path(__file__).parent
_TERMS = re.compile(r"^## Terms$(.*?)^## ", re.DOTALL | re.MULTILINE)


def write_model_card(folder: Path, recipe: "Recipe", model: Any) -> None:
    args, dataset, rows = recipe.args, recipe.dataset, recipe.train_rows + recipe.validation_rows
    base_terms = _TERMS.search(recipe.base_card or "")
    pretrained = [] if args.adapt_from else [args.text_extractor, recipe.settings.get("language_model", "scratch")]
    wordings = [task.questions[0] for task in recipe.tasks.values() if task.questions]
    card = render_markdown(
        _TEMPLATES / "model_card.jinja",
        dataset=dataset,
        config=model.config,
        is_adapter=bool(args.adapt_from),
        seed=args.seed,
        tasks=recipe.tasks.values(),
        kinds={task.kind for task in recipe.tasks.values()},
        question=wordings[0] if wordings else "What is the diagnosis?",
        patients=len({row["patient_id"] for row in rows}),
        questions=len(rows),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        figures=NO_FIGURES,
        terms=dict.fromkeys(filter(None, [*dataset.terms, encoder_terms(dataset.provenance.encoder)])),
        text_models=[_public_name(name) for name in pretrained if name != "scratch"],
        base_terms=re.findall(r"^- (.*)", base_terms[1], re.MULTILINE) if base_terms else [],
    )
    write_text(folder / CARD, card)


def _public_name(name: str) -> str:
    name = PAPER_MODELS.get(name.lower(), name)
    return Path(name).resolve().name if Path(name).exists() else name


def read_report(folder: Path) -> dict[str, Any]:
    if not (file := folder if folder.is_file() else folder / "metrics.json").is_file():
        raise FileNotFoundError(f"{folder} has no metrics.json. Name the --out folder of `w2t evaluate`.")
    return json.loads(file.read_bytes())


def check_card(checkpoint: Checkpoint) -> str:
    """Its card, if that has a place for figures."""
    if checkpoint.card is None or not FIGURES.search(checkpoint.card):
        raise ValueError(
            f"{checkpoint.folder} has no {CARD} with a place for figures. "
            "Add the lines <!-- figures --> and <!-- end of figures --> where they should go."
        )
    return checkpoint.card


def card_with_figures(checkpoint: Checkpoint, metrics: dict[str, Any]) -> str:
    """Its card, with these figures in place of any earlier ones. What the user wrote elsewhere on it stays."""
    if metrics.get("about", {}).get("checkpoint") != checkpoint.hash:
        raise ValueError(f"That report is not of the weights in {checkpoint.folder}. Run `w2t evaluate` on them.")
    about, controls = metrics["about"], table.present(metrics["controls"])
    every = table.lines(about["sections"], metrics, controls, metrics["gains"])
    shown = [line for line in every if line.label in table.HEADLINE]
    figures = render_markdown(
        _TEMPLATES / "model_card_figures.jinja",
        about=about,
        controls=controls,
        descriptions=DESCRIPTIONS,
        lines=[line for line in shown if "absent" not in line.cells[0].figure],
        absences=table.absences(shown, metrics["controls"]),
        table=table,
    )
    return FIGURES.sub(lambda _: figures, check_card(checkpoint), count=1)
