"""Checks that a map is drawn on the slide that it came from."""

from contextlib import suppress
from pathlib import Path

from w2t_hf.bags import Bag
from w2t_hf.bags.formats import read_header
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.slides.inputs import fingerprint
from w2t_hf.slides.reader import Slide


def check_fit(bag: Bag, slide: Slide) -> None:
    if bag.slide_size and tuple(bag.slide_size) != slide.size:
        fault = "came from a slide of {} by {} pixels".format(*bag.slide_size)
    elif bag.coords is not None and (bag.coords.amax(0).numpy() >= slide.size).any():
        fault = "has patches beyond the slide's edge"
    else:
        return
    raise ValueError(
        f"The bag {bag.slide_id} {fault}, and {slide.path.name} is {slide.size[0]} by {slide.size[1]}. "
        "Give the slide that the bag was made from."
    )


def open_bag_of(checkpoint: Checkpoint, bag_file: Path, slide: Slide, *, bag_encoder: str | None = None) -> Bag:
    """A bag file that is said to have been made from `slide`."""
    mpp = None
    with suppress(ValueError):  # Only coordinates in micrometres need the slide's scale.
        mpp = slide.mpp
    bag = checkpoint.open_bag(bag_file, bag_encoder=bag_encoder, slide_mpp=mpp)
    # A bag from `w2t embed` records its slide, whatever either is called now.
    recorded = read_header(bag_file).get("slide_fingerprint") if bag_file.suffix == ".safetensors" else None
    if recorded and recorded != fingerprint(slide.path):
        raise ValueError(
            f"{bag_file.name} was made from another slide than {slide.path.name}. Give its own slide, or embed again."
        )
    check_fit(bag, slide)
    return bag
