import os
import tracemalloc

import cv2
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from w2t_hf.slides import Slide, reader
from w2t_hf.slides.scale import given_scales
from w2t_hf.slides.tiling import tile_slide


def plain_pixels(path, x, y, extent, size):
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((x, y), 0, (extent, extent))
    white = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region).convert("RGB")
    return cv2.resize(np.array(white), (size, size), interpolation=cv2.INTER_AREA).astype(int)


@pytest.mark.parametrize(("tile", "rgb"), [(240, True), (256, False)])
def test_the_fast_path_gives_openslides_pixels(write_svs, tissue, monkeypatch, tile, rgb):
    path = write_svs(cv2.resize(tissue, (1100, 900), interpolation=cv2.INTER_CUBIC), tile=tile, rgb=rgb)
    boxes = [(231, 477, 300, 300), (-40, 700, 300, 300), (2000, 0, 8, 8), (512, 512, 512, 256), (3, 5, 483, 256)]
    expected = [plain_pixels(path, *box) for box in boxes]
    monkeypatch.setattr(openslide.OpenSlide, "read_region", None)
    with Slide(path) as slide:
        for (x, y, extent, size), pixels in zip(boxes, expected, strict=True):
            error = np.abs(slide.read_region(x, y, extent, extent, size=(size, size)) - pixels)
            assert error.mean() < 1 if extent == 2 * size else error.max() <= 1


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "camelyon_jpeg.dcm"])
def test_real_slides_give_openslides_pixels(real_data, name):
    path = real_data / "slides" / name
    with Slide(path) as slide:
        assert np.abs(slide.read_region(901, 603, 400, 400) - plain_pixels(path, 901, 603, 400, 400)).max() <= 1


@pytest.mark.parametrize(
    ("says", "outcome"),
    [
        ("AppMag = 40|MPP = 0.265", 0.265),
        ("AppMag = 40", 0.25),
        ("Date = 1", "states neither"),
        ("MPP = 1000", "no slide scanner"),
        ("AppMag = 20|MPP = 0.25", "20x objective contradicts"),
    ],
)
def test_scale(write_svs, tissue, says, outcome):
    path = write_svs(tissue, says)
    assert Slide(path, mpp=0.3).mpp == 0.3
    if isinstance(outcome, float):
        assert Slide(path).mpp == pytest.approx(outcome)
    else:
        with pytest.raises(ValueError, match=f"slide.svs.*{outcome}.*--slide-mpp"):
            assert Slide(path).mpp


def test_scales_from_a_spreadsheet(tmp_path):
    slides = {name: tmp_path / f"{name}.svs" for name in ("007", "b.1", "c")}
    table = tmp_path / "scales.csv"
    table.write_text("\ufeffSlide ID;MPP\r\n007;0,25\r\nD:\\scans\\B.1.svs; 0,5 \r\nc;\r\n")
    assert given_scales(str(table), slides) == {"007": 0.25, "b.1": 0.5}
    assert given_scales("0.5", slides) == dict.fromkeys(slides, 0.5)
    table.write_text("slide,mpp\n007,0.25\nc,40x\n")
    with pytest.raises(ValueError, match="line 3"):
        given_scales(table, slides)


@pytest.mark.parametrize(("mpp", "extent"), [(0.25, 512), (0.2527, 512), (0.265, 483), (0.499, 256), (0.125, 1024)])
def test_patches_are_cut_by_microns_and_not_by_pyramid_level(write_svs, tissue, mpp, extent):
    path = write_svs(cv2.resize(tissue, (1024, 1024)), f"MPP = {mpp}", levels=(1, 4))
    tiling = tile_slide(Slide(path), mpp=0.5, patch_size=256)
    assert tiling.extent == extent
    assert np.abs(tiling.read(slice(1))[0] - plain_pixels(path, *tiling.coords[0], extent, 256)).mean() < 3


def test_a_thumbnail_does_not_drift(write_svs):
    pixels = np.full((1237, 5003, 3), 240, np.uint8)
    pixels[1088:1152, 4864:4928] = 0
    for options in ({}, {"levels": (1, 4)}, {"compression": "lzw"}):
        thumbnail = Slide(write_svs(pixels, **options)).thumbnail(400)
        dark = np.argwhere(thumbnail.pixels[..., 0] < 120) * thumbnail.downsample
        assert (thumbnail.downsample, dark.min(0).tolist(), dark.max(0).tolist()) == (16, [1088, 4864], [1136, 4912])


def test_a_slide_with_no_pyramid_is_never_in_memory_whole(tmp_path, tissue):
    side, path = 12_288, tmp_path / "flat.tif"
    tiles = (cv2.imencode(".jpg", tissue)[1].tobytes(),) * (side // 512) ** 2
    tifffile.imwrite(path, iter(tiles), shape=(side, side, 3), dtype="uint8", tile=(512, 512), compression="jpeg")
    tracemalloc.start()
    tiling = tile_slide(Slide(path, mpp=0.25), mpp=0.5, patch_size=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tiling.coords) == 24 * 24
    assert peak < side * side * 3 / 20


def test_unscanned_areas_are_white_and_not_tissue(tmp_path, tissue):
    pixels = np.zeros((512, 1024, 4), np.uint8)
    pixels[:, 512:] = np.dstack([tissue, np.full((512, 512), 255)])
    Image.fromarray(pixels).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(256, 256), extrasamples=["assocalpha"])
    for name in ("a.png", "a.tif"):
        slide = Slide(tmp_path / name, mpp=0.5)
        assert (slide.read_region(0, 0, 512, 512) == 255).all()
        assert set(tile_slide(slide, mpp=0.5, patch_size=256).coords[:, 0]) == {512, 768}


def test_the_grid_starts_at_the_scans_bounds(tmp_path, tissue, monkeypatch):
    class Bounded(openslide.ImageSlide):
        properties = {f"openslide.bounds-{k}": v for k, v in {"x": 700, "y": 300, "width": 512, "height": 512}.items()}

    canvas = Image.new("RGBA", (1500, 1000))
    canvas.paste(Image.fromarray(tissue), (700, 300))
    monkeypatch.setattr(reader, "_open", lambda _: Bounded(canvas))
    tiling = tile_slide(Slide(tmp_path / "a.mrxs", mpp=0.5), mpp=0.5, patch_size=256)
    assert tiling.coords.tolist() == [[700, 300], [956, 300], [700, 556], [956, 556]]
    assert (tiling.read(slice(3, 4))[0] == tissue[256:, 256:]).all()


def test_damage_is_an_error_and_never_grey_pixels(write_svs, tissue):
    path = write_svs(tissue)
    with tifffile.TiffFile(path) as file:
        middle = file.pages[0].dataoffsets[3] + 2000
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd9" * 50)
    with pytest.raises(OSError, match="slide.svs is damaged"):
        Slide(path).read_region(0, 0, 512, 512)
    os.truncate(path, 100)
    with pytest.raises(OSError, match="slide.svs cannot be read"):
        Slide(path)


def test_a_huge_image_without_tiles_is_refused(tmp_path, tissue, monkeypatch):
    Image.fromarray(tissue).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ValueError, match="vips tiffsave"):
        Slide(tmp_path / "a.png")


def test_a_closed_slide_frees_its_tile_table_without_a_garbage_collection(tmp_path, tissue):
    path, tile = tmp_path / "many.tif", cv2.imencode(".jpg", tissue[:16, :16])[1].tobytes()
    tifffile.imwrite(
        path, iter([tile] * 200**2), shape=(3200, 3200, 3), dtype="uint8", tile=(16, 16), compression="jpeg"
    )
    tracemalloc.start()
    with Slide(path):
        while_open = tracemalloc.get_traced_memory()[0]
    closed = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert closed < while_open / 10
