"""Captions many slides, in batches: a language model writes for dozens at little more than the cost of one."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from w2t_hf.checkpoint import Checkpoint

BATCH_SLIDES, BATCH_PATCHES = 48, 20_000


def caption_bags(checkpoint: "Checkpoint", bags: Iterable[Any], **generation: Any) -> Iterator[dict[str, Any]]:
    """For each bag its `caption`, a `notice` that this is a generated draft, and the slide's `embedding`."""
    if not any(task.kind == "caption" for task in checkpoint.tasks.values()):
        raise ValueError(f"This {checkpoint.preset} model writes no captions. Train one with --preset captioner.")
    for batch in _batches(map(checkpoint.processor.check_bag, bags)):
        for (reply,) in checkpoint.answer(batch, [[{"question": ""}]] * len(batch), **generation):
            yield {"caption": reply.pop("answer"), **reply}


def _batches(bags: Iterable[Any]) -> Iterator[list[Any]]:
    batch = []
    for features in bags:
        batch.append(features)
        if len(batch) == BATCH_SLIDES or sum(map(len, batch)) > BATCH_PATCHES:
            yield batch
            batch = []
    if batch:
        yield batch
