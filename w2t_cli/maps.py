"""The files that `w2t ask` writes for a heatmap, and what it prints about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from w2t_hf.files import check_folder

if TYPE_CHECKING:
    from w2t_hf.explain import Heatmap
    from w2t_hf.slides import Slide


@dataclass(frozen=True)
class MapOutputs:
    picture: Path | None = None
    patches: Path | None = None
    geojson: Path | None = None
    top: int = 5

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.picture, self.patches, self.geojson) if path]

    def numbered(self, count: int) -> list["MapOutputs"]:
        """One for each of `count` questions."""

        def name(path: Path | None, number: int) -> Path | None:
            return path.parent / f"{path.stem}-{number}{path.suffix}" if path and count > 1 else path

        return [
            MapOutputs(name(self.picture, n), name(self.patches, n), name(self.geojson, n), self.top)
            for n in range(1, count + 1)
        ]

    def check(self, *, questions: int, inputs: Sequence[Path | None], has_pixels: bool) -> None:
        """Refuse what could not be written, before a slide is embedded for nothing."""
        if not self.paths:
            return
        from w2t_hf.explain.export import PATCH_FOLDER, check_geojson_name
        from w2t_hf.explain.picture import check_picture_name

        if self.patches and not has_pixels:
            raise ValueError("--top-patches needs the slide's pixels, and a bag has none. Add --slide-file SLIDE.")
        for output in self.numbered(questions):
            if output.picture:
                check_picture_name(output.picture)
            if output.geojson:
                check_geojson_name(output.geojson)
            if output.patches:
                check_folder(output.patches, PATCH_FOLDER)
            for path in output.paths:
                if any(given and given.resolve().is_relative_to(path.resolve()) for given in inputs):
                    raise ValueError(f"Writing {path} would replace the slide that is being asked. Name another.")

    def write(self, heatmap: "Heatmap", slide: "Slide | None") -> dict[str, Any]:
        """Returns the map's entry in the reply."""
        from w2t_hf.explain.heatmap import NO_EVIDENCE

        notes, files = [NO_EVIDENCE] * heatmap.is_flat, []
        if heatmap.missing_positions:
            notes.append(heatmap.missing_positions)
        else:
            # First, because it replaces its folder, where the other files may belong.
            if self.patches and slide:
                heatmap.save_patches(self.patches, slide=slide, top=self.top)
            if self.picture:
                heatmap.save(self.picture, slide=slide, top=self.top)
            if self.geojson:
                heatmap.save_geojson(self.geojson, slide=slide, top=self.top)
            files = list(map(str, self.paths))
            if slide is None:
                notes.append("A bag has no pixels. Add --slide-file SLIDE to place the map on the slide.")
        top = [patch._asdict() for patch in heatmap.top(self.top)]
        return {"title": heatmap.title, "unit": heatmap.unit, "top": top, "files": files, "notes": notes}


def describe_map(entry: dict[str, Any]) -> list[str]:
    lines = [f"  {entry['title']} ({entry['unit']}):"]
    for rank, patch in enumerate(entry["top"], 1):
        place = "" if patch["x"] is None else f" at x={patch['x']}, y={patch['y']}"
        lines.append(f"    {rank:2}. {patch['score']:+9.3g}  row {patch['row']}{place}")
    return lines + [f"  Wrote {file}" for file in entry["files"]] + [f"  {note}" for note in entry["notes"]]
