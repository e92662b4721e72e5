"""The three commands that take a model, with real training and a real checkpoint."""

import pandas as pd
import pytest

TINY = "hidden_size=16,intermediate_size=16,encoder_layers=0,decoder_layers=1,heads=1,num_beams=1"


def test_a_folds_checkpoint_gives_the_same_answers_to_every_command(w2t, cohort, results, tmp_path, no_charts):
    scoring = ["--dataset", cohort.root, "--no-meteor", "--out"]
    training = ["--preset", "paper", "--config_overrides", TINY, "--num_train_epochs", 1]
    w2t("crossval", *scoring, tmp_path / "cv", "--only-fold", 0, *training, "--per_device_train_batch_size", 8)
    folded, model = results(tmp_path / "cv"), tmp_path / "cv/runs/paper/seed-42/fold-0/model"
    assert (
        folded.metrics["controls"]["swapped_slides"]["choice_accuracy"]["n"] == 2 * folded.metrics["about"]["patients"]
    )

    assert (
        "trained or validated on" in w2t("evaluate", model, *scoring, tmp_path / "r", "--split", "train", expect=1).err
    )
    w2t("evaluate", model, *scoring, tmp_path / "r")
    tested = results(tmp_path / "r")
    assert all(
        line["prediction"] in line["choices"] and "generated" in line for line in tested.lines if line["choices"]
    )

    bags = sorted((cohort.root.parent / "bags").glob("TCGA-AA-006*"))
    w2t("predict", model, *bags, "--out", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv").query("task == 'marker'").set_index("patient_id")
    scored = {
        line["patient_id"]: line["probabilities"]["positive"] for line in tested.lines if line["task"] == "marker"
    }
    assert table.p_positive.to_dict() == pytest.approx({patient: scored[patient] for patient in table.index}, abs=1e-4)
    assert len(table) == 4 and set(table.checkpoint) == {tested.metrics["about"]["checkpoint"]}
