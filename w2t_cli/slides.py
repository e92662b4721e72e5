"""Commands that work on slide files."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from w2t_hf.processes import is_main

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
    float32: Annotated[bool, Option("--float32", help="Never use reduced precision, which is faster.")] = False,
) -> None:
    """Turn slides into bags of patch features."""
    from w2t_hf.slides import embed_slides

    summary = embed_slides(
        slides,
        out,
        encoder=encoder,
        mpp=mpp,
        patch_size=patch_size,
        slide_mpp=slide_mpp,
        weights=weights,
        float32=float32,
    )
    if is_main():
        print(f"{summary}\nBags are in {out}, and pictures of their patches in {out / 'masks'}.")
        raise typer.Exit(1 if summary.failed else 0)


@app.command()
def pretrain_encoder(
    slides: Slides,
    out: Annotated[Path, Option(help="The folder for the encoder. A rerun goes on where it stopped.")],
    architecture: Annotated[str, Option(help="One of timm's ViTs.")] = "vit_small_patch16_224",
    image_size: Annotated[int, Option(min=32, help="Side of the network's input.")] = 224,
    mpp: Mpp = 0.5,
    patch_size: Annotated[int, Option(help="Side of a patch in pixels.")] = 256,
    slide_mpp: SlideMpp = None,
    steps: int = 100_000,
    batch_size: Annotated[int, Option(help="Patches in a step, for each process.")] = 64,
    learning_rate: float = 5e-4,
    local_views: Annotated[int, Option(min=0, help="Small crops of each patch, beside two large ones.")] = 8,
    prototypes: Annotated[int, Option(min=2, help="Outputs of DINO's head.")] = 65_536,
    workers: Annotated[int, Option(min=0, help="Processes that read and crop patches.")] = min(8, os.cpu_count() or 1),
    seed: int = 0,
) -> None:
    """Pre-train a patch encoder with DINO on your own slides. Leave test patients out."""
    from training import pretrain_encoder as dino

    settings = dino.PretrainSettings(
        architecture=architecture,
        image_size=image_size,
        mpp=mpp,
        patch_size=patch_size,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        local_views=local_views,
        prototypes=prototypes,
        seed=seed,
    )
    losses = dino.pretrain_encoder(slides, out, settings, slide_mpp=slide_mpp, workers=workers)
    if is_main():
        use = f"w2t embed SLIDES --encoder {out} --out DIR"
        print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. Use it: {use}")
