"""The commands that train: alone, and as part of the whole flow."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from w2t_cli.inference import describe
from w2t_cli.scoring import Meteor, show_metrics

app = typer.Typer()
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
Out = Annotated[Path, Option(help="The folder for wsi-vqa/, model/ and report/.")]


@app.command(context_settings=PASS_ON)
def demo(context: typer.Context, out: Out = Path("w2t-demo")) -> None:
    """Run the whole flow on a small synthetic cohort. It needs no data."""
    from training.flows import run_demo
    from w2t_hf.checkpoint import Checkpoint
    from w2t_hf.explain import Explanation
    from w2t_hf.slides import Slide

    result = run_demo(out, extra=context.args)
    show_metrics(result.metrics, out / "report")
    checkpoint = Checkpoint.load(result.model)
    print(f"\nAsking the held-out synthetic slide {result.slide}:")
    bag = checkpoint.open_bag(result.slide)
    for row, answer in zip(result.rows, checkpoint.ask(bag, result.rows), strict=True):
        print(f"\n{describe({'question': row['question'], **answer})}\n  Planted: {row['answer']}")
    question = checkpoint.tasks["growth_pattern"].questions[0]
    with Slide(result.slide) as slide:
        Explanation(checkpoint, bag, question).heatmap().save(out / "heatmap.png", slide=slide)
    print(f"\nThe heatmap for {question!r} is {out / 'heatmap.png'}")
    print("To ask the slides in a browser (it needs the viewer extra), run:")
    print(f"  {shlex.join(['w2t', 'view', str(result.model), str(result.slide.parent)])}")


@app.command(context_settings=PASS_ON)
def reproduce(
    context: typer.Context,
    source: Annotated[
        Path | None, Option("--from", help="Read wsi-vqa/, hipt/ and clinical/biotab/ here, and download nothing.")
    ] = None,
    out: Out = Path("w2t-benchmark"),
    bags: Annotated[Path | None, Option(help="Your own bags of the TCGA-BRCA slides, in place of HIPT's.")] = None,
    bag_encoder: Annotated[str | None, Option(help="The encoder that made --bags, where they do not say.")] = None,
    mpp: Annotated[float | None, Option(help="The microns per pixel of --bags, where they do not say.")] = None,
    patch_size: Annotated[int | None, Option(help="The patch size of --bags, where they do not say.")] = None,
    preset: Annotated[str, Option(help="default, or paper for the paper's model and optimiser.")] = "default",
    dx1_only: Annotated[
        bool, Option("--dx1-only", help="Use each patient's DX1 slide alone, as the paper did.")
    ] = False,
    meteor: Meteor = True,
) -> None:
    """Download the WSI-VQA benchmark, build it, train and evaluate. Other flags go on to `w2t train`."""
    from training.flows import run_benchmark

    origin = {"bag_encoder": bag_encoder, "mpp": mpp, "patch_size": patch_size}
    metrics = run_benchmark(
        out, source=source, bags=bags, preset=preset, dx1_only=dx1_only, meteor=meteor, extra=context.args, **origin
    )
    show_metrics(metrics, out / "report")


@app.command()
def merge(
    adapter: Annotated[str, typer.Argument(help="A folder that `w2t train --adapt_from` wrote, or its Hub id.")],
    out: Annotated[Path, Option(help="The folder for the whole checkpoint.")],
) -> None:
    """Merge a LoRA adapter into its base model."""
    from w2t_hf.checkpoint import Checkpoint

    Checkpoint.load(adapter, device="cpu").save(out)
    print(f"The checkpoint is in {out}")


@app.command(context_settings=PASS_ON, add_help_option=False)
def train(context: typer.Context) -> None:
    """Train a preset: --dataset NAME --output_dir DIR [--preset NAME]. It is `accelerate launch train.py`."""
    from training import train
    from training.arguments import parse_arguments

    print(f"The checkpoint is in {train.train(parse_arguments(context.args))}")
