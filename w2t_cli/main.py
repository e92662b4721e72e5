"""Gathers the commands. Each module imports its heavy libraries inside its commands, so `--help` stays quick."""

import typer

from w2t_cli import captioning, datasets, flows, hub, inference, scoring, slides, viewer
from w2t_cli.errors import plain_errors
from w2t_cli.startup import spare_libraries_from_collection

app = typer.Typer(
    help="Ask questions of whole-slide pathology images. Research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (flows, slides, inference, captioning, viewer, scoring, hub):
    app.add_typer(module.app)
app.add_typer(datasets.app, name="dataset")


def main() -> None:
    spare_libraries_from_collection()
    with plain_errors():
        app(prog_name="w2t")
