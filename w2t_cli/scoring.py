"""The commands that score a model, and the one that applies it to a cohort."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer()

Model = Annotated[str, Argument(help="A checkpoint's folder or Hub id.")]
Dataset = Annotated[str, Option(help="A dataset's folder or Hub id.")]
Out = Annotated[Path, Option(help="The folder for metrics.json and report.html.")]
Meteor = Annotated[bool, Option(help="Compute METEOR, whose Java program takes some seconds to start.")]
Lexicon = Annotated[Path | None, Option(help="Entities for Fact_ent, one a line, as: entity | synonym | synonym")]
Diagnoses = Annotated[Path | None, Option(help="A TOML file of rules that read a caption's label from its text.")]


@app.command()
def evaluate(
    model: Model,
    dataset: Dataset,
    out: Out,
    split: Annotated[str, Option(help="train, validation or test.")] = "test",
    allow_training_patients: Annotated[
        bool, Option("--allow-training-patients", help="Score patients whom the checkpoint was trained on.")
    ] = False,
    meteor: Meteor = True,
    lexicon: Lexicon = None,
    diagnoses: Diagnoses = None,
    update_card: Annotated[
        bool, Option("--update-card", help="Also write the figures and controls on the checkpoint's README.md.")
    ] = False,
) -> None:
    """Score a checkpoint beside controls that show whether it used the slide."""
    from training.evaluation import evaluate_checkpoint

    metrics = evaluate_checkpoint(
        model,
        dataset,
        split=split,
        out=out,
        allow_training_patients=allow_training_patients,
        update_card=update_card,
        meteor=meteor,
        lexicon=lexicon,
        diagnoses=diagnoses,
    )
    show_metrics(metrics, out)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def crossval(
    context: typer.Context,
    dataset: Dataset,
    out: Out,
    folds: Annotated[
        Path | None, Option(help="A table of patient_id and fold. Without it, folds are drawn outside the test split.")
    ] = None,
    group_by: Annotated[
        str | None, Option(help="Draw folds that keep groups whole: site, or a column of the --folds table.")
    ] = None,
    num_folds: Annotated[int, Option(min=2, help="How many folds to draw.")] = 5,
    preset: Annotated[
        list[str] | None, Option(help="Repeat it to compare presets. The first gets the controls. [default: default]")
    ] = None,
    seed: Annotated[list[int] | None, Option(help="Repeat it for means over seeds. [default: 42]")] = None,
    without_slides: Annotated[
        bool, Option("--without-slides", "--without_slides", help="Also train without slides, as a control.")
    ] = False,
    only_fold: Annotated[list[str] | None, Option(help="Run only this fold. It can be repeated.")] = None,
    quick: Annotated[bool, Option("--quick", help="Skip free text, swapped slides and METEOR.")] = False,
    meteor: Meteor = True,
    lexicon: Lexicon = None,
    diagnoses: Diagnoses = None,
) -> None:
    """Train and score on patient-level folds. A rerun resumes. Other flags go on to `w2t train`."""
    from training import crossval

    metrics = crossval.crossval(
        dataset,
        out=out,
        folds=folds,
        group_by=group_by,
        num_folds=num_folds,
        presets=preset or ["default"],
        seeds=seed or [42],
        without_slides=without_slides,
        only_folds=only_fold or [],
        quick=quick,
        meteor=meteor,
        lexicon=lexicon,
        diagnoses=diagnoses,
        extra=context.args,
    )
    show_metrics(metrics, out)


@app.command()
def score(
    predictions: Annotated[Path, Argument(help="JSON Lines with patient_id, question and prediction.")],
    out: Out,
    dataset: Annotated[
        str | None, Option(help="The source of true answers, tasks and controls. Without it, lines need `answer`.")
    ] = None,
    meteor: Meteor = True,
    lexicon: Lexicon = None,
    diagnoses: Diagnoses = None,
) -> None:
    """Score any system's predictions."""
    from training.scoring.score import score_predictions

    show_metrics(
        score_predictions(predictions, out=out, dataset=dataset, meteor=meteor, lexicon=lexicon, diagnoses=diagnoses),
        out,
    )


@app.command()
def predict(
    model: Model,
    inputs: Annotated[list[Path], Argument(help="Slides, bags, or folders of them.")],
    out: Annotated[Path, Option(help="The table to write: .csv, .tsv or .xlsx.")],
    questions: Annotated[
        Path | None, Option(help="A .txt with a question a line, a table or JSON. [default: the checkpoint's tasks]")
    ] = None,
    manifest: Annotated[Path | None, Option(help="A table of slide and patient.")] = None,
    bag_encoder: Annotated[str | None, Option(help="The encoder of bags that do not name theirs.")] = None,
    slide_mpp: Annotated[float | None, Option(help="Microns per pixel, for slides that do not say.")] = None,
) -> None:
    """Answer for every patient of a cohort, in one table. A rerun resumes."""
    from training import predict
    from w2t_hf.processes import is_main

    summary = predict.predict(
        model, inputs, out=out, questions=questions, manifest=manifest, bag_encoder=bag_encoder, slide_mpp=slide_mpp
    )
    if is_main():
        typer.echo(summary)
        if summary.failures:
            raise ValueError(f"{len(summary.failures):,} slides failed. The table's error column gives each reason.")


def show_metrics(metrics: dict[str, Any], out: Path) -> None:
    from training.scoring.terminal import format_metrics

    if metrics:
        typer.echo(f"{format_metrics(metrics)}\n\nReport: {out / 'report.html'}")
