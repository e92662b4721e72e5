"""The command that opens the viewer."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()


@app.command()
def view(
    model: Annotated[str, Argument(help="A checkpoint's folder or Hub id.")],
    slides: Annotated[Path, Argument(help="A slide or bag, or a folder of them.")],
    bags: Annotated[Path | None, Option(help="A folder of the slides' bags, which spares embedding them.")] = None,
    captioner: Annotated[str | None, Option(help="A captioner's checkpoint, to draft reports.")] = None,
    bag_encoder: Annotated[str | None, Option(help="The encoder that made bags which do not say.")] = None,
    slide_mpp: Annotated[
        str | None, Option(help="Microns per pixel, where slides do not say: a number, or a table by slide.")
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. There is no login, so widen it with care.")
    ] = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="By default, the first free one from 7860.")] = None,
) -> None:
    """Ask slides in the browser, and see where each answer came from."""
    if find_spec("gradio") is None:
        raise ImportError('The viewer needs Gradio. In the project\'s folder, run: pip install ".[viewer]"')
    from w2t_cli.viewer.library import Library
    from w2t_hf.checkpoint import Checkpoint

    library = Library(slides, bags=bags, bag_encoder=bag_encoder, slide_mpp=slide_mpp)
    for path in library.left_out:
        print(f"Left out {path}: it links to a file outside the folder.")
    checkpoint, writer = Checkpoint.load(model), Checkpoint.load(captioner) if captioner else None

    from w2t_cli.viewer.server import serve

    page = serve(library, checkpoint, captioner=writer, host=host, port=port)
    print(f"The viewer is at {page.local_url}  Ctrl+C stops it. Research use only.", flush=True)
    page.block_thread()
