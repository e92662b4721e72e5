"""The command that asks one slide."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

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
) -> None:
    """Answer questions about a slide."""
    from w2t_hf.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(model)
    bag = checkpoint.open_bag(slide, bag_encoder=bag_encoder, slide_mpp=slide_mpp)
    answers = checkpoint.ask(bag, [{"question": question, "choices": choice} for question in questions])
    replies = [{"question": question, **answer} for question, answer in zip(questions, answers, strict=True)]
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
    return "\n".join(lines + [f"  Out of scope: {reason}" for reason in reply.get("out_of_scope", [])])
