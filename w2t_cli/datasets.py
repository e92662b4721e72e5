"""The `w2t dataset` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from w2t_cli import authoring
from w2t_cli.options import ManyValues

app = typer.Typer(help="Write questions, and build a dataset from questions and bags.", no_args_is_help=True)
app.add_typer(authoring.app)


@app.command(cls=ManyValues)
def build(
    bags: Annotated[Path, Option(metavar="DIR", help="The folder of bags, from `w2t embed` or another tool.")],
    qa: Annotated[
        list[Path] | None, Option(metavar="FILE_OR_DIR...", help="Questions: JSON, JSON Lines, CSV or xlsx.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="The dataset folder to write.")] = Path("wsi-vqa"),
    captions: Annotated[Path | None, Option(metavar="FILE", help="A table of slides and captions.")] = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="A table of slide, patient, and optionally site and split.")
    ] = None,
    clinical: Annotated[
        list[Path] | None, Option(metavar="FILE_OR_DIR...", help="Clinical tables, for survival's time and event.")
    ] = None,
    id_column: Annotated[str | None, Option(help="The patient's column in your own clinical table.")] = None,
    time_column: Annotated[str | None, Option(help="Its column of follow-up times.")] = None,
    event_column: Annotated[str | None, Option(help="Its column of events.")] = None,
    time_unit: Annotated[str | None, Option(help="days, weeks, months or years.")] = None,
    event_value: Annotated[str | None, Option(help="The value that means the event happened.")] = None,
    tasks: Annotated[
        Path | None, Option(metavar="TOML", help="Your own templates, classes and positive classes.")
    ] = None,
    bag_encoder: Annotated[str | None, Option(help="The encoder of bags that do not name theirs.")] = None,
    mpp: Annotated[float | None, Option(help="Their microns per pixel.")] = None,
    patch_size: Annotated[int | None, Option(help="Their patch size in pixels.")] = None,
    dx1_only: Annotated[bool, Option("--dx1-only", help="Keep only each TCGA patient's DX1 slide.")] = False,
    seed: Annotated[int, Option(help="Seeds the splits of patients who were given none.")] = 0,
    terms: Annotated[list[str] | None, Option(metavar="TEXT...", help="Sources and licences, for the card.")] = None,
) -> None:
    """Pair questions with bags, and write a folder that `load_dataset` opens."""
    from dataset_builder.build import build_dataset

    report = build_dataset(
        qa=qa or (),
        bags=bags,
        out=out,
        captions=captions,
        manifest=manifest,
        clinical=clinical or (),
        clinical_columns={
            "id_column": id_column,
            "time_column": time_column,
            "event_column": event_column,
            "time_unit": time_unit,
            "event_value": event_value,
        },
        tasks=tasks,
        bag_encoder=bag_encoder,
        mpp=mpp,
        patch_size=patch_size,
        dx1_only=dx1_only,
        seed=seed,
        terms=terms or (),
    )
    print(report)
