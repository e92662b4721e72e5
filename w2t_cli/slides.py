"""Commands that work on slide files."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()

Slides = Annotated[list[Path], Argument(help="Slide files, or folders of them.")]
Mpp = Annotated[float, Option(help="Microns per pixel of the patches.")]
SlideMpp = Annotated[
    str | None,
    Option(help="The slides' own microns per pixel, in place of what they state: a number, or a CSV of slide and mpp."),
]


@app.command()
def embed(
    slides: Slides,
    out: Annotated[Path, Option(help="The folder for the bags. A rerun goes on where it stopped.")],
    encoder: Annotated[
        str, Option(help="A name such as dino-vit-s, hipt-4k or uni; a timm or transformers id; or a model folder.")
    ] = "clam-resnet50",
    mpp: Mpp = 0.5,
    patch_size: Annotated[int | None, Option(help="Side of a patch in pixels. [default: 256; hipt-4k: 4096]")] = None,
    slide_mpp: SlideMpp = None,
    weights: Annotated[
        Path | None, Option(envvar="W2T_WEIGHTS", help="A folder with HIPT's checkpoints or copies of Hub models.")
    ] = None,
) -> None:
    """Turn slides into bags of patch features."""
    from w2t_hf.slides import embed_slides

    summary = embed_slides(
        slides, out, encoder=encoder, mpp=mpp, patch_size=patch_size, slide_mpp=slide_mpp, weights=weights
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"{summary}\nBags are in {out}, and pictures of their patches in {out / 'masks'}.")
        raise typer.Exit(1 if summary.failed else 0)
