import json
from collections import Counter

import openslide

from dataset_builder.synthetic import draw_cohort, draw_slide
from w2t_hf.slides import Slide


def test_the_cohort_is_balanced_labelled_synthetic_and_repeatable(tmp_path):
    cohort, again = (draw_cohort(tmp_path / name, patients=12) for name in "ab")
    pairs = json.loads(cohort.qa.read_text())
    opened = [pair for pair in pairs if "Task" in pair]
    mixes = Counter((a["Split"], a["Answer"], b["Answer"]) for a, b in zip(opened[::2], opened[1::2], strict=True))
    assert list(mixes.values()) == [1] * 12
    assert {pair["Choice"].index(pair["Answer"]) for pair in pairs if "Choice" in pair} == {0, 1}
    assert {pair["Origin"] for pair in pairs} == {"synthetic"}
    path = cohort.slides / f"{pairs[0]['Id']}.tif"
    with openslide.OpenSlide(path) as slide:
        assert slide.level_count == 2 and "Synthetic" in slide.properties["openslide.comment"]
    assert Slide(path).mpp == 0.5
    assert path.read_bytes() == (again.slides / path.name).read_bytes()


def test_findings_lie_in_their_boxes_and_nowhere_else(tmp_path):
    boxes = draw_slide(tmp_path / "a.tif", {"haemorrhage": "present", "growth_pattern": "solid"}, size=(1300, 600))
    pixels = Slide(tmp_path / "a.tif").read_region(0, 0, 1300, 600).astype(int)
    blood = pixels[..., 0] - pixels[..., 2] > 100
    inside = [blood[y : y + height, x : x + width].sum() for x, y, width, height in boxes["haemorrhage"]]
    assert min(inside) > 10_000 and sum(inside) == blood.sum()
    assert draw_slide(tmp_path / "b.tif", {"haemorrhage": "absent"}) == {"haemorrhage": []}
