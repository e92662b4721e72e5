import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from training.scoring.answering import answer_rows, derangement
from training.scoring.controls import fitted_controls
from training.scoring.folds import assign_folds


def test_controls_show_which_answers_came_from_the_slide(w2t, reader, cohort, results, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    run = w2t("evaluate", "model", "--dataset", cohort.root, "--out", tmp_path)
    found = results(tmp_path)
    metrics, controls, gains = found.metrics, found.metrics["controls"], found.metrics["gains"]
    assert metrics["choice_accuracy"] == {"value": 1, "low": 1, "high": 1, "n": 60}
    assert metrics["marker_auroc"]["value"] == metrics["survival_c_index"]["value"] == 1
    assert metrics["log_rank"]["survival"]["p"] < 0.001
    assert len(controls) == 5
    for name in controls:
        for key in ("choice_accuracy", "marker_auroc", "survival_c_index"):
            assert gains[name][key]["low"] > 0.05, (name, key)
    assert controls["majority"]["marker_auroc"]["value"] == 0.5
    assert 0.55 < controls["linear_no_slide"]["choice_accuracy"]["value"] < 0.8
    assert controls["hospital_only"]["stain_accuracy"]["value"] == 1
    assert gains["hospital_only"]["stain_accuracy"]["high"] < 0
    assert gains["swapped_slides"]["stain_accuracy"] == {"value": 0, "low": 0, "high": 0, "n": 30}
    assert metrics["bleu_1"]["n"] == 120 and "that many words" in metrics["bleu_4"]["absent"]
    assert metrics["released_controls"]["empty_answer"]["choice_accuracy"]["value"] == 1
    assert "bare number" in metrics["released"]["survival_c_index"]["absent"]
    assert metrics["meteor"]["value"] is None
    for shown in (run.out, found.page):
        assert "needs Java" in shown and "synthetic data" in shown.lower() and "Swapped" in shown
    assert len(found.lines) == 150
    assert {"patient_id", "question", "choices", "answer", "prediction", "task", "generated"} <= found.lines[0].keys()
    assert {"risk", "time", "event"} <= found.lines[4].keys()
    assert found.page.count('<img src="data:image/svg+xml') == 5
    assert not re.search(r'<script|<link|(src|href)="(?!data:|#)', found.page)


def test_training_patients_are_refused_unless_meant(w2t, reader, cohort, results, tmp_path, no_charts):
    command = ["evaluate", "model", "--dataset", cohort.root, "--out", tmp_path / "out", "--no-meteor"]
    assert "10 of the 10 scored patients" in w2t(*command, "--split", "val", expect=1).err
    reader.training_patients.add("TCGA-AA-0060")
    assert re.search("TCGA-AA-0060.*--allow-training-patients", w2t(*command, expect=1).err)
    assert not (tmp_path / "out").exists()
    w2t(*command, "--allow-training-patients")
    assert "1 of the 30 scored patients" in results(tmp_path / "out").page
    reader.training_patients = None
    assert "no record" in w2t(*command, "--split", "train", expect=1).err
    assert "could not be checked" in w2t(*command).out


def test_a_folder_of_other_files_is_left_alone(w2t, reader, cohort, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    assert "new or empty folder" in w2t("evaluate", "model", "--dataset", cohort.root, "--out", tmp_path, expect=1).err
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_no_patient_keeps_their_slides_and_hospitals_stay_whole():
    patients = {name: {"site": site} for name, site in zip("abcdefg", [*"XXXYYZ", None], strict=True)}
    anyone, within = derangement(patients, within=None), derangement(patients, within="site")
    assert sorted(anyone) == sorted(anyone.values()) == list("abcdefg")
    assert sorted(within) == sorted(within.values()) == list("abcde")
    assert all(one != other for one, other in [*anyone.items(), *within.items()])
    assert all(patients[one] == patients[other] for one, other in within.items())


def test_controls_see_neither_the_scored_answers_nor_the_order_of_options(cohort):
    rows = cohort.rows("test")
    altered = [row | {"answer": "x", "choices": row["choices"][::-1], "time": 1, "event": True} for row in rows]
    honest = fitted_controls(rows, cohort.tasks, cohort.rows("train"))
    assert fitted_controls(altered, cohort.tasks, cohort.rows("train") + altered) == honest
    assert "none besides those scored" in fitted_controls(rows, cohort.tasks, rows)["majority"]


def test_the_linear_control_reaches_its_known_accuracy_on_the_real_folds(real_data):
    from types import SimpleNamespace

    from training.scoring.controls import linear
    from w2t_hf.tasks import Task

    files = [real_data / f"wsi-vqa/WsiVQA_{split}.json" for split in ("train", "val")]
    closed = [
        {"patient_id": pair["Id"], "question": pair["Question"], "choices": pair["Choice"], "answer": pair["Answer"]}
        for pair in (pair for file in files for pair in json.loads(file.read_text()))
        if pair["Answer"] in pair.get("Choice", ())
    ]
    dataset = SimpleNamespace(splits=["train"], rows=lambda *_: closed)
    rows, _ = assign_folds(dataset, table=real_data / "wsi-vqa/folds.csv", group_by=None, count=5)
    right = []
    for fold in range(5):
        scored, training = ([row for row in rows if (row["fold"] == fold) == side] for side in (True, False))
        answers = linear(training, scored, Task("choice", "choice"), hospital=False)
        right += [answer["prediction"] == row["answer"] for answer, row in zip(answers, scored, strict=True)]
    assert sum(right) / len(right) == pytest.approx(0.529, abs=0.01)


WORKER = """
import json, runpy, sys
from dataset_builder.folder import open_dataset
from training.scoring.answering import answer_rows
data = open_dataset(sys.argv[2])
reader, seen = runpy.run_path(sys.argv[1])["Reader"](data.tasks), []
answer = reader.answer
reader.answer = lambda bags, asked, free_text: seen.extend(bags * free_text) or answer(bags, asked, free_text=free_text)
print(json.dumps([answer_rows(reader, data, data.rows("test")[:-5], full=True), len(seen)]))
"""


def test_two_processes_share_an_odd_number_of_patients_and_answer_each_question_once(
    reader, cohort, monkeypatch, free_port
):
    alone = answer_rows(reader, cohort, cohort.rows("test")[:-5], full=True)
    port = free_port()
    settings = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    command, workers = [sys.executable, "-c", WORKER, Path(__file__).with_name("conftest.py"), cohort.root], []
    for rank in range(2):
        for name, value in (settings | {"RANK": rank, "LOCAL_RANK": rank}).items():
            monkeypatch.setenv(name, str(value))
        workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    try:
        outputs = [json.loads(worker.communicate(timeout=240)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert outputs == [[alone, 15], [alone, 14]]
