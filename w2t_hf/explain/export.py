"""A heatmap for other tools: its top patches as images, and GeoJSON for QuPath."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from w2t_hf.explain.heatmap import Heatmap
from w2t_hf.explain.placing import check_fit
from w2t_hf.files import atomic_folder, write_text
from w2t_hf.slides.reader import Slide

PATCH_FOLDER = "folder of top patches"
# Filling a template is several times quicker than encoding 100,000 nested objects.
_FEATURE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
    '"properties":{%s,"color":[%d,%d,%d],"measurements":{%s:%.6g}}}'
)


def save_patches(heatmap: Heatmap, folder: Path, slide: Slide, top: int) -> None:
    boxes = heatmap.boxes().round().astype(int)
    check_fit(heatmap.bag, slide)
    with atomic_folder(folder, PATCH_FOLDER) as partial:
        for rank, patch in enumerate(heatmap.top(top), 1):
            left, upper, right, lower = boxes[patch.row].tolist()
            pixels = slide.read_region(left, upper, right - left, lower - upper)
            Image.fromarray(pixels).save(partial / f"{rank:02d}_x{left}_y{upper}.png", compress_level=1)


def check_geojson_name(path: Path) -> None:
    if path.suffix.lower() not in (".geojson", ".json"):
        raise ValueError(f"QuPath would not take {path.name} for GeoJSON. End the name in .geojson.")


def save_geojson(heatmap: Heatmap, path: Path, slide: Slide | None, top: int) -> None:
    check_geojson_name(path)
    boxes, origin = heatmap.boxes(), (0, 0)
    if slide is not None:
        check_fit(heatmap.bag, slide)
        origin = slide.bounds[:2]  # QuPath crops a slide to its scanned area, and counts from that corner.
    rings = (boxes - np.tile(origin, 2)).round().astype(int)[:, [0, 1, 2, 1, 2, 3, 0, 3, 0, 1]].tolist()
    colours, scores = heatmap.colours(heatmap.scores).tolist(), heatmap.scores.tolist()
    measurement = json.dumps(f"{heatmap.title} ({heatmap.unit})", ensure_ascii=False)

    def feature(row: int, kind: str) -> str:
        return _FEATURE % (*rings[row], kind, *colours[row], measurement, scores[row])

    features = [feature(row, '"objectType":"tile"') for row in range(len(scores))]
    for rank, patch in enumerate(heatmap.top(top), 1):
        features.append(feature(patch.row, f'"objectType":"annotation","name":"Top patch {rank}"'))
    header = f'"type":"FeatureCollection","level0_origin":[{origin[0]},{origin[1]}]'
    write_text(path, "{" + header + ',"features":[\n' + ",\n".join(features) + "\n]}\n")
