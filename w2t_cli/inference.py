"""The command that asks one slide."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from w2t_cli.maps import MapOutputs, describe_map

app = typer.Typer()


@app.command()
def ask(
    model: Annotated[str, Argument(help="A checkpoint's folder or Hub id.")],
    slide: Annotated[Path, Argument(help="A slide, or its bag.")],
    questions: Annotated[list[str], Argument(help="One or more questions.")],
    choice: Annotated[
        list[str] | None, Option(help="An option. Repeat it for each; they apply to every question.")
    ] = None,
    bag_encoder: Annotated[str | None, Option(help="The encoder that made a bag which does not say.")] = None,
    slide_mpp: Annotated[float | None, Option(help="The slide's microns per pixel, where it does not say.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON: an object for one question, a list for more.")] = False,
    heatmap: Annotated[
        Path | None, Option(help="Draw where the answer came from in this picture. Several questions get numbers.")
    ] = None,
    top_patches: Annotated[Path | None, Option(help="Write the top patches at full resolution in this folder.")] = None,
    geojson: Annotated[Path | None, Option(help="Write the map to this file, for QuPath.")] = None,
    top: Annotated[int, Option(min=1, help="How many top patches to list, mark and write.")] = 5,
    attention: Annotated[
        bool, Option("--attention", help="Map the co-attention of the question's keyword, and not the evidence.")
    ] = False,
    keyword: Annotated[str | None, Option(help="Map the co-attention of this word of the question or answer.")] = None,
    slide_file: Annotated[Path | None, Option(help="The slide to draw on, when SLIDE is its bag.")] = None,
) -> None:
    """Answer questions about a slide, and show where each answer came from."""
    from w2t_hf.bags import is_bag
    from w2t_hf.checkpoint import Checkpoint

    outputs = MapOutputs(heatmap, top_patches, geojson, top)
    if (attention or keyword or slide_file) and not outputs.paths:
        raise ValueError("--attention, --keyword and --slide-file are for a map. Add --heatmap FILE.png.")
    if slide_file and not is_bag(slide):
        raise ValueError(f"--slide-file names the slide of a bag, and {slide.name} is a slide already. Drop it.")
    pixels = slide_file if is_bag(slide) else slide
    outputs.check(questions=len(questions), inputs=[slide, pixels], has_pixels=pixels is not None)

    with ExitStack() as stack:
        image = None
        if outputs.paths:
            from w2t_hf.explain import Explanation
            from w2t_hf.explain.placing import open_bag_of
            from w2t_hf.slides import Slide

            image = stack.enter_context(Slide(pixels, mpp=slide_mpp)) if pixels else None
        checkpoint, asked = Checkpoint.load(model), [{"question": text, "choices": choice} for text in questions]
        checkpoint.check_questions(asked)
        if slide_file and image:
            bag = open_bag_of(checkpoint, slide, image, bag_encoder=bag_encoder)
        else:
            bag = checkpoint.open_bag(slide, bag_encoder=bag_encoder, slide_mpp=slide_mpp)
        answers = checkpoint.ask(bag, asked)
        replies = [{"question": question, **answer} for question, answer in zip(questions, answers, strict=True)]
        # The answers are printed even if a map then fails: embedding the slide may have taken minutes.
        stack.callback(_print_replies, replies, as_json)
        for reply, output in zip(replies, outputs.numbered(len(replies)), strict=True) if outputs.paths else ():
            why = Explanation(checkpoint, bag, reply["question"], choices=choice, answer=reply)
            reply["heatmap"] = output.write(why.attention(keyword) if attention or keyword else why.heatmap(), image)


def _print_replies(replies: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(replies if len(replies) > 1 else replies[0], indent=2, ensure_ascii=False))
    else:
        print("\n\n".join(map(describe, replies)))


def describe(reply: dict[str, Any]) -> str:
    lines = [reply["question"], f"  {reply['answer']}" + (f"  ({reply['score']:.0%})" if "score" in reply else "")]
    ranked = sorted(reply.get("probabilities", {}).items(), key=lambda entry: -entry[1])
    lines += [f"    {probability:4.0%}  {label}" for label, probability in ranked]
    if curve := list(reply.get("survival", {}).items()):
        lines.append(f"    risk {reply['risk']:+.2f} (log hazard ratio to the average training patient)")
        lines += [f"    {alive:4.0%}  survive {day:,} days" for day, alive in curve[:: max(1, len(curve) // 4)]]
    if "task" in reply:
        lines.append(f"  Read as the task: {reply['task']}")
    lines += [f"  Out of scope: {reason}" for reason in reply.get("out_of_scope", [])]
    return "\n".join(lines + (describe_map(reply["heatmap"]) if "heatmap" in reply else []))
