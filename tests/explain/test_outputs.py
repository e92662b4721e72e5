"""That a map lands where its patches are, in every file that holds one."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import openslide
import pytest
import torch
from PIL import Image

from w2t_hf import Bag, save_bag
from w2t_hf.explain import Heatmap
from w2t_hf.explain.heatmap import COLOURS
from w2t_hf.slides import Slide, embed_slides, reader
from w2t_hf.slides.reader import Thumbnail

GROWTH, BLOOD = "What is the growth pattern?", "What is the haemorrhage status?"


@pytest.fixture
def offset_scan(monkeypatch, tmp_path):
    """A wide scan that starts far from (0, 0), with one black patch in its far corner, and a map of that patch."""
    bounds, extent = {"x": 701, "y": 333, "width": 4387, "height": 1177}, 107
    coords = torch.cartesian_prod(torch.arange(41), torch.arange(11)) * extent + torch.tensor([701, 333])
    canvas, (x, y) = Image.new("RGB", (5300, 1700), "white"), coords[-1].tolist()
    canvas.paste("black", (x, y, x + extent, y + extent))

    class Bounded(openslide.ImageSlide):
        properties = {f"openslide.bounds-{key}": value for key, value in bounds.items()}

    monkeypatch.setattr(reader, "_open", lambda _: Bounded(canvas))
    bag = Bag(torch.zeros(len(coords), 1), coords, "scan", canvas.size, extent)
    return Slide(tmp_path / "scan.mrxs"), Heatmap(bag, np.eye(len(coords))[-1], 'A "$\\bad{$" title', "units")


def extent_of(mask):
    rows, columns = mask.nonzero()
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


@pytest.mark.parametrize("side", [300, 2048])
def test_the_overlay_is_within_a_pixel_at_the_far_corner_of_an_offset_scan(offset_scan, side):
    slide, heatmap = offset_scan
    thumbnail = slide.thumbnail(side)
    is_red = (heatmap.overlay(thumbnail) == (*COLOURS[-1], 255)).all(2)
    assert np.abs(extent_of(is_red) - extent_of(thumbnail.pixels[..., 0] < 128)).max() <= 1


def test_overlaps_are_averaged_gaps_are_clear_and_tiny_patches_show():
    page = Thumbnail(np.zeros((1, 5, 3), np.uint8), (0, 0), 10)
    bag = Bag(torch.zeros(2, 1), torch.tensor([[0, 0], [10, 0]]), patch_extent=20)
    overlay = Heatmap(bag, np.array([-1.0, 1.0]), "", "").overlay(page)[0]
    assert overlay[:3, :3].tolist() == [list(colour) for colour in COLOURS[::2]]
    assert overlay[:, 3].tolist() == [255, 255, 255, 0, 0]
    tiny = Heatmap(replace(bag, patch_extent=2), np.array([-1.0, 1.0]), "", "").overlay(page)[0]
    assert tiny[:, 3].tolist() == [255, 255, 0, 0, 0]


def test_geojson_counts_level_0_pixels_from_where_qupath_does(offset_scan, tmp_path):
    slide, heatmap = offset_scan
    heatmap.save_geojson(tmp_path / "map.geojson", slide=slide, top=1)
    collection = json.loads((tmp_path / "map.geojson").read_text(encoding="utf-8"))
    *tiles, best = collection["features"]
    assert collection["level0_origin"] == [701, 333] and len(tiles) == 451
    assert best["geometry"]["coordinates"] == [[[4280, 1070], [4387, 1070], [4387, 1177], [4280, 1177], [4280, 1070]]]
    assert (best["properties"]["objectType"], tiles[-1]["geometry"]) == ("annotation", best["geometry"])
    measured = {f"{heatmap.title} (units)": 1}
    assert tiles[-1]["properties"] == {"objectType": "tile", "color": list(COLOURS[-1]), "measurements": measured}


def test_a_title_stays_text_and_a_map_refuses_another_slide(offset_scan, drawn, tmp_path, monkeypatch):
    slide, heatmap = offset_scan
    heatmap.save(tmp_path / "map.png", slide=slide)
    assert Image.open(tmp_path / "map.png").width > 1000
    monkeypatch.undo()
    with Slide(drawn[0]) as other, pytest.raises(ValueError, match="came from a slide of 5300 by 1700"):
        heatmap.save(tmp_path / "other.png", slide=other)


def test_ask_writes_each_questions_picture_patches_and_geojson(w2t, demo_run, drawn, tmp_path):
    path, boxes = drawn
    files = ["--heatmap", tmp_path / "m.png", "--top-patches", tmp_path / "top", "--geojson", tmp_path / "m.geojson"]
    replies = json.loads(w2t("ask", demo_run / "model", path, GROWTH, BLOOD, *files, "--top", 2, "--json").out)
    for number, (reply, own) in enumerate(zip(replies, boxes.values(), strict=True), 1):
        top = [(patch["x"], patch["y"], 256, 256) for patch in reply["heatmap"]["top"]]
        assert sorted(top) == sorted(own)
        with Slide(path) as slide:
            best = Image.open(tmp_path / f"top-{number}" / f"01_x{top[0][0]}_y{top[0][1]}.png")
            assert (np.array(best) == slide.read_region(*top[0])).all()
        picture = np.array(Image.open(tmp_path / f"m-{number}.png"), int)
        right = (
            picture[:, picture.shape[1] // 2 :]
            if picture.shape[1] > picture.shape[0] * 1.5
            else picture[len(picture) // 2 :]
        )
        assert (right[..., 0] - right[..., 2] > 80).mean() > 0.05
        assert len(json.loads((tmp_path / f"m-{number}.geojson").read_bytes())["features"]) == 8 + 2


def test_a_bag_is_drawn_on_its_own_slide_only(w2t, demo, demo_run, drawn, tmp_path):
    embed_slides([drawn[0]], tmp_path / "bags", encoder=demo.provenance.encoder)
    ask = ["ask", demo_run / "model", tmp_path / "bags" / "case.safetensors", GROWTH, "--heatmap", tmp_path / "m.png"]
    assert "Attention of “growth”" in w2t(*ask, "--attention", "--slide-file", drawn[0]).out
    assert "--slide-file" in w2t(*ask, "--keyword", "Growth pattern").out
    other = next((demo_run / "synthetic-cohort" / "slides").glob("*.tif"))
    assert "another slide" in w2t(*ask, "--slide-file", other, expect=1).err
    failed = w2t(*ask, "--keyword", "stroma", expect=1)
    assert "Choose from: what, is, the, growth, pattern, glandular" in failed.err and "glandular" in failed.out


def test_a_bag_without_coordinates_gets_a_ranked_list_and_the_reason(w2t, planted, planted_model, tmp_path):
    bag = planted.dataset.load_bag(planted.dataset.rows("test")[0]["bags"])
    save_bag(bag, tmp_path / "a.safetensors")
    out = w2t(
        "ask", planted_model, tmp_path / "a.safetensors", "What is the marker?", "--heatmap", tmp_path / "m.png"
    ).out
    assert "holds no patch coordinates" in out and " 3. " in out
    assert not (tmp_path / "m.png").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.png", "--heatmap", "a.png"], "would replace the slide"),
        (["a.png", "--heatmap", "b.svs"], "not a picture's name"),
        (["a.png", "--geojson", "b.txt"], ".geojson"),
        (["a.png", "--top-patches", "."], "holds files"),
        (["a.pt", "--top-patches", "top"], "--slide-file"),
        (["a.png", "--keyword", "grade"], "Add --heatmap"),
    ],
)
def test_ask_refuses_wrong_outputs_before_it_loads_a_model(w2t, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(b"kept")
    assert cause in w2t("ask", "no-model", arguments[0], GROWTH, *arguments[1:], expect=1).err
    assert (tmp_path / "a.png").read_bytes() == b"kept"


def test_the_demo_ends_with_a_heatmap_and_the_viewers_command(demo_run):
    assert Image.open(demo_run / "heatmap.png").format == "PNG"
    command = shlex.split((demo_run / "output.txt").read_text().splitlines()[-1])
    assert command == ["w2t", "view", str(demo_run / "model"), str(demo_run / "synthetic-cohort" / "slides")]


def test_the_manuals_example_runs(demo_run, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "heatmaps.md").read_text(encoding="utf-8")
    (tmp_path / "w2t-demo").symlink_to(demo_run)
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].split("```")[0], {})
    assert {"map.png", "map.geojson", "top-patches"} <= {path.name for path in tmp_path.iterdir()}
