"""One slide to one bag."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
from tqdm.auto import tqdm

from w2t_hf.bags import Bag, Provenance, canonical_encoder, is_bag, load_bag, slide_id
from w2t_hf.bags.encoder_table import LOCAL
from w2t_hf.processes import my_cores
from w2t_hf.slides.encoder import FLOAT32, Encoder, load_encoder
from w2t_hf.slides.reader import Slide
from w2t_hf.slides.scale import given_scales
from w2t_hf.slides.tiling import Tiling, tile_slide

# Reduced precision is tried on this many patches of each slide, if the slide has enough more to repay the trial.
TRIAL_PATCHES = 8
# Half of the 0.001 by which any patch may drift, since the trial sees few of them.
MIN_COSINE = 0.9995
MAX_READERS = 16


def open_bag(
    path: str | Path,
    *,
    provenance: Provenance,
    bag_encoder: str | None = None,
    slide_mpp: float | str | Path | None = None,
    progress: bool = True,
) -> Bag:
    """Load a bag file, or embed a raw slide exactly as `provenance` says.

    `bag_encoder` declares a bag file's encoder. For a slide, it can name the folder of a local encoder.
    """
    path = Path(path)
    scale = given_scales(slide_mpp, {slide_id(path): path}).get(slide_id(path))
    if is_bag(path):
        return load_bag(path, encoder=bag_encoder, slide_mpp=scale)
    with Slide(path, mpp=scale) as slide:
        name, mpp, patch_size = provenance.encoder, provenance.mpp, provenance.patch_size
        if not (name and mpp and patch_size and provenance.pooling and provenance.normalisation):
            unknown = ", ".join(key.replace("_", " ") for key, value in vars(provenance).items() if value is None)
            raise ValueError(
                f"{path.name} cannot be embedded as the model's training bags were (unknown: {unknown}). "
                "Give a bag made in the same way. Or train on bags from `w2t embed`, or on bags declared with "
                "--bag-encoder (one that W2T knows by name), --mpp and --patch-size."
            )
        if bag_encoder and name.startswith(LOCAL) and canonical_encoder(bag_encoder) == name:
            name = bag_encoder
        tiling = tile_slide(slide, mpp=mpp, patch_size=patch_size)
        encoder = load_encoder(name)
        if (made := encoder.provenance(mpp=mpp, patch_size=patch_size)) != provenance:
            raise ValueError(
                f"{path.name} would be embedded with {made}, but the model's training bags have {provenance}. "
                "Give a bag made by the tool that made those."
            )
        with tqdm(total=len(tiling.coords), desc=path.name, unit="patch", disable=None if progress else True) as bar:
            return embed_tiling(tiling, encoder, provenance, fastest_precision(tiling, encoder), advance=bar.update)


def fastest_precision(tiling: Tiling, encoder: Encoder) -> str:
    """The encoder's reduced precision, if that leaves the features of this slide as they are."""
    count, trial = len(tiling.coords), min(TRIAL_PATCHES, 2 * encoder.batch_size)
    if not encoder.reduced or count < 4 * trial:
        return FLOAT32
    pixels = encoder.prepare(tiling.read(slice(0, trial * (count // trial), count // trial)))
    holds = torch.cosine_similarity(encoder(pixels), encoder(pixels, encoder.reduced)).min() >= MIN_COSINE
    return encoder.reduced if holds else FLOAT32


def embed_tiling(
    tiling: Tiling, encoder: Encoder, provenance: Provenance, precision: str, *, advance: Callable[[int], object]
) -> Bag:
    count, slide = len(tiling.coords), tiling.slide
    if not count:
        raise ValueError(f"{slide.path.name} shows no tissue: only glass, pen or black. Check the scan and its scale.")
    features, done = torch.empty(0), 0
    with closing(_encode(tiling, encoder, precision)) as batches:
        for batch in batches:
            features = features if done else torch.empty(count, batch.shape[1])
            features[done : done + len(batch)] = batch
            done += len(batch)
            advance(len(batch))
    return Bag(features, torch.from_numpy(tiling.coords), slide_id(slide.path), slide.size, tiling.extent, provenance)


def _encode(tiling: Tiling, encoder: Encoder, precision: str) -> Generator[torch.Tensor, None, None]:
    def read(indices: slice) -> torch.Tensor:
        return encoder.prepare(tiling.read(indices))

    batches = (slice(start, start + encoder.batch_size) for start in range(0, len(tiling.coords), encoder.batch_size))
    cores = my_cores() if "LOCAL_WORLD_SIZE" in os.environ else torch.get_num_threads()
    if encoder.device.type == "cpu":
        # Each core reads and encodes batches of its own, so none waits for another at the end of each layer.
        yield from _in_threads(lambda batch: encoder(read(batch), precision), batches, cores)
    else:
        yield from (encoder(pixels, precision) for pixels in _in_threads(read, batches, min(cores, MAX_READERS)))


def _in_threads(work: Callable[[slice], torch.Tensor], items: Iterable[slice], threads: int) -> Iterator[torch.Tensor]:
    """`map` in order, with few results waiting, and with torch on one core in each thread."""
    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    waiting: deque[Future[torch.Tensor]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
