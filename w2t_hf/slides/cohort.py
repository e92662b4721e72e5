"""Many slides to a folder of bags: resumable, shared among processes, and never stopped by one bad slide."""

import glob
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError
from tqdm.auto import tqdm

from w2t_hf.bags import Provenance, save_bag, slide_id
from w2t_hf.bags.encoder_table import DEFAULT_ENCODER
from w2t_hf.bags.formats import read_header
from w2t_hf.files import check_folder, claim_folder, write_json
from w2t_hf.processes import gather, is_main, my_share, rank, wait_for_everyone
from w2t_hf.slides.embedding import embed_tiling, fastest_precision
from w2t_hf.slides.encoder import FLOAT32, Encoder, load_encoder
from w2t_hf.slides.inputs import MASKS, Paths, find_slides, fingerprint
from w2t_hf.slides.reader import Slide
from w2t_hf.slides.scale import given_scales
from w2t_hf.slides.tiling import tile_slide

KIND = "bag folder"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


@dataclass
class EmbedSummary:
    """By slide id: patches `embedded`, slides `skipped` as done, why each `failed`, and the files of the `renamed`."""

    embedded: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"Slides embedded: {len(self.embedded)} ({sum(self.embedded.values()):,} patches). "
            f"Already done: {len(self.skipped)}. Failed: {len(self.failed)}."
        ]
        lines += [
            f"  {path} shares its name with another slide, so it is {name}" for name, path in self.renamed.items()
        ]
        return "\n".join(lines + [f"  {name} failed: {cause}" for name, cause in sorted(self.failed.items())])


def embed_slides(
    paths: Paths,
    out: str | Path,
    *,
    encoder: str | Path = DEFAULT_ENCODER,
    mpp: float = 0.5,
    patch_size: int | None = None,
    slide_mpp: float | str | Path | None = None,
    weights: str | Path | None = None,
    float32: bool = False,
    progress: bool = True,
) -> EmbedSummary:
    """Write `out/<slide id>.safetensors` and a picture in `out/masks/` for each slide among files and folders.

    `patch_size` defaults to the encoder's own. `slide_mpp` overrules the slides' scale: a number, or a table's path.
    `float32` forgoes reduced precision.
    """
    slides = find_slides(paths)
    if not slides:
        raise FileNotFoundError("No slide was found. Name slide files, such as .svs, .ndpi or .tif, or their folder.")
    scales = given_scales(slide_mpp, slides)
    if slide_mpp is not None and not scales:
        raise ValueError(f"{slide_mpp} gives a scale for none of the slides, such as {next(iter(slides))}.")
    out = check_folder(out, KIND) if is_main() else Path(out)
    model = load_encoder(encoder, weights=weights)
    provenance = model.provenance(mpp=mpp, patch_size=patch_size)
    (summary,) = gather([_plan(slides, scales, out, provenance, float32=float32)] if is_main() else [])
    sizes = {name: slides[name].stat().st_size for name in slides.keys() - {*summary.skipped, *summary.failed}}
    share = my_share(sorted(sizes, key=lambda name: (-sizes[name], name)))
    mine = EmbedSummary()
    # Time left is judged by bytes, since tissue takes both the space in a file and the time.
    with tqdm(total=sum(map(sizes.__getitem__, share)), bar_format=_BAR, disable=not (progress and share),
              position=rank(), smoothing=0.02, mininterval=0.5 if os.isatty(2) else 30) as bar:  # fmt: skip
        for number, name in enumerate(sorted(share), 1):
            bar.set_description_str(f"Slide {number} of {len(share)}", refresh=False)
            end = bar.n + sizes[name]
            try:
                with Slide(slides[name], mpp=scales.get(name)) as slide:
                    mine.embedded[name] = _embed(name, slide, model, provenance, out, bar, float32=float32)
            except Exception as error:
                mine.failed[name] = str(error) if isinstance(error, ValueError | OSError) else repr(error)
            bar.update(end - bar.n)
    for part in gather([mine]):
        summary.embedded |= part.embedded
        summary.failed |= part.failed
    if is_main():
        write_json(out / "summary.json", {"provenance": asdict(provenance), **asdict(summary)})
    wait_for_everyone()  # The launcher kills all once one exits with a failure.
    return summary


def _plan(
    slides: Mapping[str, Path], scales: Mapping[str, float], out: Path, provenance: Provenance, *, float32: bool
) -> EmbedSummary:
    """What is done already, and what must not be done."""
    headers = {}
    for path in out.glob("*.safetensors"):
        try:
            headers[path.stem] = read_header(path)
        except SafetensorError:
            continue  # Cut short by a copy, so it is made again.
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}.") from error
        if (earlier := Provenance(**json.loads(headers[path.stem].get("provenance", "{}")))) != provenance:
            raise ValueError(f"{path} was made with {earlier}, not {provenance}. Name another folder with --out.")
    claim_folder(out, KIND)
    summary = EmbedSummary(renamed={name: str(path) for name, path in slides.items() if name != slide_id(path)})
    for name, path in slides.items():
        header = headers.get(name)
        try:
            mark = fingerprint(path) if header or not path.exists() else None
        except OSError as error:
            summary.failed[name] = str(error)
            continue
        if header and header.get("slide_fingerprint") != mark:
            summary.failed[name] = (
                f"{out / name}.safetensors came from another slide than {path}. Rename the slide, or delete the bag."
            )
        elif float32 and header and header.get("precision") != FLOAT32:
            continue
        elif header and (name not in scales or float(header["slide_mpp"]) == scales[name]):
            summary.skipped.append(name)
    return summary


def _embed(
    name: str, slide: Slide, encoder: Encoder, provenance: Provenance, out: Path, bar: tqdm, *, float32: bool
) -> int:
    assert provenance.mpp and provenance.patch_size
    for folder, suffix in ((out, "safetensors"), (out / MASKS, "jpg")):
        for partial in folder.glob(f".{glob.escape(name)}.{suffix}.*.partial"):  # Left by a run that was killed.
            partial.unlink()
    tiling = tile_slide(slide, mpp=provenance.mpp, patch_size=provenance.patch_size)
    tiling.save_picture(out / MASKS / f"{name}.jpg")
    step = slide.path.stat().st_size // max(1, len(tiling.coords))
    precision = FLOAT32 if float32 else fastest_precision(tiling, encoder)
    bag = embed_tiling(tiling, encoder, provenance, precision, advance=lambda patches: bar.update(patches * step))
    notes = {"slide_fingerprint": fingerprint(slide.path), "slide_mpp": repr(slide.mpp), "precision": precision}
    save_bag(replace(bag, slide_id=name), out / f"{name}.safetensors", notes=notes)
    return len(bag.features)
