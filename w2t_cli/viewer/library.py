"""The slides that the viewer offers. The browser names one by its key here, and never by a path."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch

from w2t_hf.bags import Bag, Provenance, is_bag, slide_id
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.explain.placing import open_bag_of
from w2t_hf.slides.inputs import find_inputs, find_slides
from w2t_hf.slides.reader import Slide
from w2t_hf.slides.scale import given_scales

BAGS_IN_MEMORY = 4


@dataclass(frozen=True)
class Entry:
    slide: Path | None
    bag: Path | None


class Library:
    def __init__(
        self, source: Path, *, bags: Path | None = None, bag_encoder: str | None = None, slide_mpp: str | None = None
    ) -> None:
        self.bag_encoder, self._roots = bag_encoder, [path.resolve() for path in (source, bags) if path]
        slides, beside = find_slides(source), _bags_in(source)
        found = beside | (_bags_in(bags) if bags else {})
        self.left_out = [path for path in (*slides.values(), *found.values()) if not self._is_inside(path)]
        slides, found = ({k: p for k, p in paths.items() if p not in self.left_out} for paths in (slides, found))
        names = sorted(slides.keys() | (beside.keys() & found.keys()))
        self.entries = {name: Entry(slides.get(name), found.get(name)) for name in names}
        if not self.entries:
            linked = " Links to files outside it are not followed: name the folder that holds them." * bool(
                self.left_out
            )
            raise FileNotFoundError(f"{source} holds no slide or bag.{linked}")
        self._scales = given_scales(slide_mpp, found | slides)
        self._embedded: dict[tuple[str, Provenance], Bag] = {}
        self.bag = lru_cache(BAGS_IN_MEMORY)(self._open_bag)

    @contextmanager
    def slide(self, name: str) -> Iterator[Slide | None]:
        """The pixels, or `None` for a bag that came without its slide."""
        if (path := self._entry(name).slide) is None:
            yield None
        else:
            with Slide(path, mpp=self._scales.get(name)) as slide:
                yield slide

    def _open_bag(self, name: str, checkpoint: Checkpoint) -> Bag:
        entry, key = self._entry(name), (name, checkpoint.provenance)
        if key in self._embedded:
            return self._embedded[key]
        if entry.slide and entry.bag:
            with Slide(entry.slide, mpp=self._scales.get(name)) as slide:
                return open_bag_of(checkpoint, entry.bag, slide, bag_encoder=self.bag_encoder)
        bag = checkpoint.open_bag(
            entry.slide or entry.bag or (), bag_encoder=self.bag_encoder, slide_mpp=self._scales.get(name)
        )
        if entry.slide:
            bag = self._embedded[key] = _on_disk(bag)
        return bag

    def _entry(self, name: str) -> Entry:
        entry = self.entries.get(name)
        if entry is None or not all(self._is_inside(path) for path in (entry.slide, entry.bag) if path):
            raise FileNotFoundError("That slide is not in the viewer's folder. Choose one from the list.")
        return entry

    def _is_inside(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(root) for root in self._roots)


def _bags_in(source: Path) -> dict[str, Path]:
    return {slide_id(path): path for path in find_inputs(source) if is_bag(path)}


def _on_disk(bag: Bag) -> Bag:
    """Any number of embedded slides can then be kept. The file has no name, so it cannot outlive the viewer."""
    with TemporaryFile() as file:
        features = np.memmap(file, np.float32, "w+", shape=tuple(bag.features.shape))
    features[:] = bag.features.numpy()
    return replace(bag, features=torch.from_numpy(features))
