import json

import pytest

from training.metrics.diagnosis import SHIPPED, DiagnosisReader


@pytest.mark.parametrize(
    ("rules", "caption", "label"),
    [
        ("colon", "Tubular adenoma with high degree dysplasia.", "high_grade_dysplasia"),
        ("colon", "Tubular adenoma, no high-grade dysplasia or malignancy.", "low_grade_dysplasia"),
        ("colon", "Adenocarcinoma on villous adenoma. No lymphovascular invasion is identified.", "adenocarcinoma"),
        ("colon", "Hyperplastic polyp. Adenocarcinoma is not seen.", "hyperplasia"),
        ("colon", "No abnormalities, no dysplasia or malignancy.", "normal"),
        ("colon", "ED ED ED", None),
        ("tumour_types", "Squamous cell carcinoma of the left upper lobe.", "lusc"),
        ("tumour_types", "Squamous cell carcinoma of the tongue.", "hnsc"),
        ("tumour_types", "Squamous cell carcinoma.", None),
        ("tumour_types", "Anaplastic astrocytoma, with no evidence of glioblastoma.", "lgg"),
    ],
)
def test_the_shipped_rules(rules, caption, label):
    assert DiagnosisReader.load(SHIPPED / f"{rules}.toml").read(caption) == label


def test_labels_pick_the_shipped_rules_or_else_stand_for_themselves():
    assert DiagnosisReader.for_labels(["brca", "LUAD"]).read("Lobular carcinoma.") == "brca"
    own = DiagnosisReader.for_labels(["Solid", "papillary"])
    assert own.read("Solid growth, with no papillary areas.") == "solid"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("normal | benign", "not valid TOML"),
        ('rules = ["normal"]', "not a file of diagnosis rules"),
        ('rules = [["normal", "benign"]]\n[terms]\nbenign = "bland"', "not a file of diagnosis rules"),
        ('rules = [["normal", "benign"]]', "no rule for the label 'adenocarcinoma'"),
    ],
)
def test_bad_rules_are_refused_before_training(w2t, cohort, tmp_path, content, message):
    (tmp_path / "rules.toml").write_text(content)
    options = "--dataset", cohort.dataset.root, "--diagnoses", tmp_path / "rules.toml", "--out", tmp_path / "out"
    assert message in w2t("crossval", "--preset", "captioner", *options, expect=1).err
    assert not (tmp_path / "out").exists()


def test_cross_validation_sets_the_captioner_beside_its_controls(w2t, cohort, tmp_path):
    options = "--dataset", cohort.dataset.root, "--out", tmp_path, "--only-fold", 0, "--num-folds", 3, "--no-meteor"
    run = w2t("crossval", "--preset", "captioner", *options, *cohort.flags(epochs=12))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    controls, compared = metrics["controls"], metrics["compared"]
    for system in (metrics, controls["nearest_slide"], compared["supervised_classifier"], compared["true_captions"]):
        assert system["diagnosis_macro_f1"]["value"] == 1
    assert metrics["recall_at_1"]["value"] > 0.8 > controls["swapped_slides"]["recall_at_1"]["value"]
    assert controls["swapped_slides"]["diagnosis_accuracy"]["value"] < 0.7
    assert "no text" in compared["supervised_classifier"]["bleu_4"]["absent"]
    assert "Diagnosis: Macro-F1" in run.out and "Nearest slide" in (tmp_path / "report.html").read_text()
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    truth = {name: text for name, text, *_ in cohort.table}
    assert all(line["answer"] == truth[line["patient_id"]] and "draft" in line["notice"] for line in lines)


def test_a_caption_that_denies_the_diagnosis_is_wrong(w2t, cohort, tmp_path):
    lines = [
        {"patient_id": name, "task": "caption", "prediction": text.replace("Invasive", "No")}
        for name, text, _, split in cohort.table
        if split == "test"
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    w2t("score", tmp_path / "p.jsonl", "--dataset", cohort.dataset.root, "--out", tmp_path / "out", "--no-meteor")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["diagnosis_accuracy"]["value"] == pytest.approx(2 / 3)
    assert metrics["diagnosis_macro_f1"]["value"] == pytest.approx((1 + 2 / 3 + 0) / 3)
