"""The command that uploads to the Hugging Face Hub."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


@app.command()
def push(
    folder: Annotated[Path, Argument(exists=True, file_okay=False, help="A checkpoint, an adapter or a dataset.")],
    repo_id: Annotated[str, Argument(help="The repository, such as user/name. It is created if need be.")],
    public: Annotated[bool, Option("--public", help="Create a public repository, or write to one.")] = False,
    base_model: Annotated[str | None, Option(help="The Hub id of an adapter's base model.")] = None,
    report: Annotated[
        Path | None, Option(help="A folder from `w2t evaluate`, whose figures go on the uploaded card.")
    ] = None,
) -> None:
    """Upload a checkpoint, an adapter, or a dataset with its bags, to a private repository."""
    from dataset_builder.folder import DESCRIPTION_FILE

    if (folder / DESCRIPTION_FILE).is_file():
        if base_model or report:
            raise ValueError(f"{folder} is a dataset, and --base-model and --report are for models. Drop them.")
        from dataset_builder.hub import push_dataset

        where = push_dataset(folder, repo_id, public=public)
    else:
        from training.model_card import card_with_figures, read_report
        from w2t_hf.checkpoint import Checkpoint
        from w2t_hf.hub import push_checkpoint

        checkpoint = Checkpoint.load(folder, device="cpu")
        card = card_with_figures(checkpoint, read_report(report)) if report else None
        where = push_checkpoint(checkpoint, repo_id, public=public, base_model=base_model, card=card)
    print(f"Pushed to {where}")
