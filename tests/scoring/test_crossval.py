import re
from collections import Counter

import pytest
from sklearn.metrics import roc_auc_score

from training.presets import PRESETS
from training.scoring.folds import assign_folds

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def crossval(w2t, cohort, tmp_path):
    command = ["crossval", "--dataset", cohort.root, "--out", tmp_path / "out", "--num-folds", 3, "--no-meteor"]
    return lambda *options, **more: w2t(*command, *options, **more)


def patient_folds(cohort, **options):
    rows, notes = assign_folds(cohort, **{"table": None, "group_by": None, "count": 3} | options)
    return {row["patient_id"]: row["fold"] for row in rows}, notes


def test_presets_and_seeds_share_folds_and_no_model_meets_its_patients(crossval, reader, cohort, results, tmp_path):
    run = crossval(
        *["--preset=paper", "--preset", "labels", "--seed=1", "--seed=2", "--without-slides", "--learning_rate", "1e-3"]
    )
    found = results(tmp_path / "out")
    metrics, everyone = found.metrics, {row["patient_id"] for row in cohort.rows("train", "validation")}
    assert len(found.lines) == 300
    assert len(reader.trained) == 3 * 2 * 3
    for job in reader.trained:
        held_out = {line["patient_id"] for line in found.lines if f"fold-{line['fold']}" in job.output_dir}
        assert job.patients == everyone - held_out and held_out
        assert job.extra == ["--learning_rate", "1e-3"]
    assert metrics["controls"]["without_slides"]["marker_auroc"]["value"] == 0.5
    assert metrics["gains"]["without_slides"]["marker_auroc"]["low"] == 0.5
    assert metrics["compared"]["labels"]["marker_f1"]["value"] == 1
    assert "answers none" in metrics["compared"]["labels"]["choice_accuracy"]["absent"]
    assert metrics["seeds"]["2"]["choice_accuracy"] == 1
    assert re.search(r"^\| Answer text: ROUGE-L .*\| +- \|$", run.out, re.MULTILINE)
    assert "| Marker: F1" in run.out and 'id="presets"' in found.page


def test_a_rerun_resumes_by_fold_and_never_mixes_settings(crossval, reader, results, tmp_path, monkeypatch):
    reader.fail_at = 2
    assert "disk is full" in crossval(expect=1).err
    reader.fail_at = None
    assert "training flags" in crossval("--learning_rate", "1", expect=1).err
    assert "folds" in crossval("--num-folds", "4", expect=1).err
    crossval()
    first = results(tmp_path / "out").metrics
    crossval()
    assert [job.output_dir[-12:-6] for job in reader.trained] == ["fold-0", "fold-1", "fold-2"]
    assert results(tmp_path / "out").metrics == first
    monkeypatch.setitem(PRESETS, "default", PRESETS["paper"])
    assert "preset's definition" in crossval(expect=1).err


def test_a_quick_run_of_one_fold_says_so_and_a_full_run_completes_it(crossval, reader, results, tmp_path):
    assert "Only 1 of the 3 folds" in crossval("--quick", "--only-fold", "1").out
    quick = results(tmp_path / "out")
    assert {line["fold"] for line in quick.lines} == {1}
    assert "--quick" in quick.metrics["controls"]["swapped_slides"]["absent"]
    assert "options unseen" in quick.metrics["released"]["choice_accuracy"]["absent"]
    crossval()
    assert results(tmp_path / "out").metrics["controls"]["swapped_slides"]["choice_accuracy"]["n"] == 120
    assert "There is no fold 7" in crossval("--only-fold", "7", expect=1).err
    assert "--output_dir" in crossval("--output_dir", "elsewhere", expect=1).err


def test_figures_are_means_over_seeds_and_auroc_is_a_mean_over_folds(cohort):
    import numpy as np

    from dataset_builder.lexicon import Lexicon
    from training.metrics.text import rouge_l
    from training.scoring.scorecard import scorecard
    from training.scoring.study import Study

    rows = [row for row in assign_folds(cohort, table=None, group_by=None, count=3)[0] if row["task"] == "marker"]
    true, folds = np.array([row["answer"] == "positive" for row in rows]), np.array([row["fold"] for row in rows])
    scores = (np.random.default_rng(0).random((2, len(rows))) + 0.3 * true + folds) / 4
    runs = [
        [{"prediction": "positive", "probabilities": {"negative": 1 - p, "positive": p}} for p in run] for run in scores
    ]
    study = Study(rows, cohort.tasks, runs, {"majority": "absent"}, {}, seeds=[1, 2])

    def meteor(said, true):
        return lambda weights: {"meteor": rouge_l(said, true)(weights)["rouge_l"]}

    metrics = scorecard(study, lexicon=Lexicon.load(), meteor=meteor)
    expected = [np.mean([roc_auc_score(true[folds == k], run[folds == k]) for k in range(3)]) for run in scores]
    assert [metrics["seeds"][seed]["marker_auroc"] for seed in "12"] == pytest.approx(expected)
    assert metrics["marker_auroc"]["value"] == pytest.approx(np.mean(expected))
    assert metrics["marker_accuracy"]["value"] == pytest.approx(true.mean())


def test_drawn_folds_are_stratified_seeded_and_leave_out_the_test_split(cohort):
    folds, _ = patient_folds(cohort)
    assert folds == patient_folds(cohort)[0]
    assert folds.keys() == {row["patient_id"] for row in cohort.rows("train", "validation")}
    for answer in ("positive", "negative", "dark"):
        counts = Counter(
            folds[row["patient_id"]] for row in cohort.rows("train", "validation") if row["answer"] == answer
        )
        assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 2


def test_groups_stay_whole(cohort, tmp_path):
    folds, _ = patient_folds(cohort, group_by="hospital")
    assert len({(patient[5:7], fold) for patient, fold in folds.items()}) == len(set(folds.values())) == 3
    with pytest.raises(ValueError, match="3 patients or groups.*--num-folds"):
        patient_folds(cohort, group_by="site", count=4)
    table = tmp_path / "scanners.csv"
    table.write_text("patient,Scanner\n" + "".join(f"{patient},S{patient[-1]}\n" for patient in folds))
    by_scanner, _ = patient_folds(cohort, table=table, group_by="scanner")
    assert len({(patient[-1], fold) for patient, fold in by_scanner.items()}) == 10


def test_a_table_of_folds_is_followed_or_refused_by_line(cohort, tmp_path):
    table = tmp_path / "folds.csv"
    table.write_text("Patient ID;Fold\ntcga-aa-0000;0\nTCGA-BB-0001;1.0\nTCGA-AA-0060;1\nTCGA-ZZ-0000;2\n")
    folds, notes = patient_folds(cohort, table=table)
    assert folds == {"TCGA-AA-0000": 0, "TCGA-BB-0001": 1, "TCGA-AA-0060": 1}
    assert all(words in " ".join(notes) for words in ("TCGA-ZZ-0000", "58 training patients", "test split"))
    for rows, message in {
        "TCGA-AA-0000,0\nTCGA-AA-0000,1": "line 3.*already has fold 0",
        "TCGA-AA-0000,0\nTCGA-BB-0001,": "line 3.*empty",
        "TCGA-AA-0000,0\nTCGA-BB-0001,0": "two or more",
        "TCGA-AA-0000,0\nTCGA-BB-0001,NA": "line 3.*empty",
        "TCGA-AA-0000,1\nTCGA-BB-0001,-1": "one is '-1'",
        "nobody,0": "names no patient",
    }.items():
        table.write_text(f"patient_id,fold\n{rows}\n")
        with pytest.raises(ValueError, match=message):
            patient_folds(cohort, table=table)
