"""The command that captions slides."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer()


@app.command()
def caption(
    model: Annotated[str, Argument(help="A captioner's folder or Hub id.")],
    inputs: Annotated[list[Path], Argument(help="Slides, bags, or folders of them.")],
    bag_encoder: Annotated[str | None, Option(help="The encoder of bags that do not name theirs.")] = None,
    slide_mpp: Annotated[float | None, Option(help="Microns per pixel, for slides that do not say.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, with each slide's embedding.")] = False,
) -> None:
    """Write a draft caption for each slide."""
    from w2t_hf.captioning import caption_bags
    from w2t_hf.checkpoint import Checkpoint
    from w2t_hf.slides import find_inputs

    paths, checkpoint = find_inputs(inputs), Checkpoint.load(model)
    opened: list[Path] = []

    def bags() -> Iterator[Any]:
        for path in paths:
            try:
                bag = checkpoint.open_bag(path, bag_encoder=bag_encoder, slide_mpp=slide_mpp)
            except Exception as error:  # Slide readers raise types of their own, and one must not stop the rest.
                typer.echo(f"Failed: {path}: {error}", err=True)
            else:
                opened.append(path)
                yield bag

    for at, reply in enumerate(caption_bags(checkpoint, bags())):
        if as_json:
            typer.echo(json.dumps({"slide": str(opened[at]), **reply}, ensure_ascii=False))
        else:
            typer.echo(f"{opened[at]}\n  {reply['notice']}\n  {reply['caption']}\n")
    if len(opened) < len(paths):
        raise ValueError(f"{len(paths) - len(opened):,} of the {len(paths):,} slides failed, for the reasons above.")
