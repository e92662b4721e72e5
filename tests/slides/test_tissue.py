import cv2
import numpy as np
import pytest
from PIL import Image

from w2t_hf.slides import Slide
from w2t_hf.slides.tiling import tile_slide
from w2t_hf.slides.tissue import tissue_mask


def glass(colour=(243, 243, 243)):
    return (np.array(colour) + np.random.default_rng(0).normal(0, 0.4, (200, 200, 3))).round().astype(np.uint8)


def stained(colour):
    return (np.array(colour) + np.random.default_rng(0).normal(0, 9, (100, 100, 1))).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("colour", [(243, 243, 243), (238, 226, 236), (240, 236, 220), (255, 255, 255)])
def test_glass_with_a_black_border_dust_and_pen_is_not_tissue(colour):
    pixels = glass(np.minimum(colour, 253))
    pixels[:, :12] = (9, 4, 12)
    pixels[20:23, 150:153] = (190, 120, 170)
    for row, ink in ((50, (40, 140, 110)), (90, (50, 100, 200)), (130, (225, 50, 70)), (170, (45, 35, 50))):
        cv2.line(pixels, (40, row), (180, row), ink, 14)
    assert not tissue_mask(cv2.GaussianBlur(pixels, (3, 3), 0), 8).any()


@pytest.mark.parametrize("colour", [(225, 160, 200), (232, 220, 232), (60, 25, 80), (200, 60, 70), (90, 130, 200)])
def test_tissue_that_is_pale_dark_bloody_or_stained_blue_is_kept(colour):
    pixels = glass()
    pixels[50:150, 50:150] = stained(colour)
    mask = tissue_mask(pixels, 8)
    assert mask[50:150, 50:150].mean() > 0.95 and mask.mean() < 0.28
    assert tissue_mask(stained(colour), 8).mean() > 0.95


def test_fat_is_kept_though_its_walls_are_below_the_threshold():
    pixels = glass()
    pixels[50:151:10, 50:151] = pixels[50:151, 50:151:10] = (238, 233, 238)
    mask = tissue_mask(pixels, 8)
    assert mask[50:150, 50:150].mean() > 0.95 and mask.mean() < 0.28


def test_a_small_biopsy_still_gets_a_large_patch(tmp_path, tissue):
    canvas = Image.new("RGB", (1200, 800), "white")
    canvas.paste(Image.fromarray(tissue), (100, 100))
    canvas.save(tmp_path / "a.png")
    assert tile_slide(Slide(tmp_path / "a.png", mpp=0.5), mpp=0.5, patch_size=4096).coords.tolist() == [[0, 0]]


# Points are (x, y) as shares of the picture's sides, and are model-labelled.
@pytest.mark.parametrize(
    ("name", "mpp", "inside", "outside"),
    [
        ("TCGA-A2-A04Q-01Z-00-DX1_01.png", 12, [(0.25, 0.8), (0.5, 0.73), (0.9, 0.6)], [(0.998, 0.5), (0.5, 0.2)]),
        ("diagnostic-slide-thumb-rgb.png", 40, [(0.33, 0.35), (0.75, 0.55)], [(0.6, 0.06), (0.975, 0.56), (0.5, 0.99)]),
        ("histoprep_slide.jpeg", 0.5, [(0.1, 0.5), (0.5, 0.3), (0.9, 0.65)], []),
        ("histoprep_slide_with_ink.jpeg", 2, [(0.06, 0.25), (0.9, 0.65)], [(0.685, 0.87), (0.3, 0.8)]),
        ("tcga-green-pen.png", 4, [(0.15, 0.2), (0.8, 0.6), (0.08, 0.52)], [(0.5, 0.1), (0.33, 0.6)]),
        ("wsi-blue-pen.png", 50, [(0.5, 0.5), (0.08, 0.55)], [(0.93, 0.51), (0.89, 0.9), (0.8, 0.15)]),
    ],
)
def test_real_overviews(real_data, name, mpp, inside, outside):
    mask = tile_slide(Slide(real_data / "overviews" / name, mpp=mpp), mpp=mpp, patch_size=256).mask
    found = [mask[int(y * mask.shape[0]), int(x * mask.shape[1])] for x, y in inside + outside]
    assert found == [True] * len(inside) + [False] * len(outside)
