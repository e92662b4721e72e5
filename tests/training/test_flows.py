"""`w2t demo` and `w2t reproduce`."""

import json
import shutil

from datasets import load_dataset


def test_the_demo_answers_from_the_slide_and_says_that_it_is_synthetic(demo_run):
    metrics = json.loads((demo_run / "report" / "metrics.json").read_text())
    for figure in ("choice_accuracy", "growth_pattern_accuracy", "haemorrhage_accuracy"):
        assert metrics[figure]["value"] >= 0.9
    assert 0.3 <= metrics["controls"]["swapped_slides"]["choice_accuracy"]["value"] <= 0.7
    for name in ("output.txt", "model/README.md", "wsi-vqa/README.md", "report/report.html"):
        assert "synthetic" in (demo_run / name).read_text().lower()


def test_the_demos_model_answers_on_a_real_slide_and_flags_it(w2t, demo_run, real_data):
    slide = real_data / "slides" / "CMU-1-Small-Region.svs"
    reply = json.loads(w2t("ask", demo_run / "model", slide, "What is the growth pattern?", "--json").out)
    assert reply["answer"] in ("glandular", "solid")
    assert reply["out_of_scope"] == ["The slide is unlike any in training."]


def test_reproduce_scores_real_patients_beside_a_no_slide_baseline(w2t, real_data, planted, tmp_path):
    bags = tmp_path / "bags"
    bags.mkdir()
    for path in sorted((real_data / "hipt").glob("*.pt"))[::5]:
        shutil.copyfile(path, bags / path.name)
    flags = [*planted.flags, "--num_train_epochs", 1, "--no-meteor", "--bags", bags, "--dx1-only"]
    printed = w2t("reproduce", "--from", real_data, "--out", tmp_path / "run", *flags).out
    metrics = json.loads((tmp_path / "run" / "report" / "metrics.json").read_text())
    closed = [
        row for row in load_dataset(str(tmp_path / "run" / "wsi-vqa"), cache_dir=tmp_path)["test"] if row["choices"]
    ]
    assert (
        metrics["choice_accuracy"]["n"] == metrics["controls"]["linear_no_slide"]["choice_accuracy"]["n"] == len(closed)
    )
    assert metrics["choice_accuracy"]["value"] > 0.35 and "Linear" in printed


def test_reproduce_names_what_its_source_lacks(w2t, tmp_path):
    assert "no folder wsi-vqa" in w2t("reproduce", "--from", tmp_path, "--out", tmp_path / "run", expect=1).err
