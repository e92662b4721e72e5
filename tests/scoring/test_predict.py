import json
import shutil

import pandas as pd
import pytest


@pytest.fixture
def bags(cohort, tmp_path):
    """Three patients, the first of them with two slides."""
    folder, sources = tmp_path / "bags", sorted((cohort.root.parent / "bags").iterdir())
    folder.mkdir()
    for source in sources[:3]:
        shutil.copy(source, folder)
    shutil.copy(sources[0], folder / sources[0].name.replace("DX1", "DX2"))
    return folder


def test_each_patient_gets_the_checkpoints_own_tasks_as_numbers(w2t, reader, cohort, bags, tmp_path):
    w2t("predict", "model", bags, "--out", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert list(table.task) == ["marker", "stain", "survival"] * 3
    assert table.slides[0] == "TCGA-AA-0000-01Z-00-DX1; TCGA-AA-0000-01Z-00-DX2"
    truth = {row["patient_id"]: row["answer"] for row in cohort.rows() if row["task"] == "marker"}
    markers = table[table.task == "marker"]
    assert list(markers.answer) == [truth[patient] for patient in markers.patient_id]
    assert list(markers.p_positive + markers.p_negative) == pytest.approx([1] * 3)
    assert table.risk.dtype == table.survival_365d.dtype == float and table.risk.min() < 0
    assert set(table.checkpoint) == {reader.hash} and table.error.isna().all()


def test_a_bad_slide_gets_a_row_and_a_rerun_does_only_what_changed(w2t, reader, bags, tmp_path):
    command, broken = ["predict", "model", bags, "--out", tmp_path / "table.csv"], bags / "broken.safetensors"
    broken.write_bytes(b"half a file")
    assert "Failed: broken" in w2t(*command, expect=1).out
    table = pd.read_csv(tmp_path / "table.csv")
    assert len(table) == 10 and "broken.safetensors" in table.set_index("slides").error["broken"]
    shutil.copy(sorted(bags.iterdir())[0], broken)
    reader.opened.clear()
    assert "4 patients answered, 3 of them by an earlier run" in w2t(*command).out
    assert reader.opened == [broken]
    reader.hash = "another"
    assert "0 of them" in w2t(*command).out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.csv", "Question;A;B;C\n=Grade?;grade 1;grade 2;grade 3\nMarker, please;;;\n"),
        (
            "q.json",
            json.dumps(
                [{"Question": "=Grade?", "Choice": ["grade 1", "grade 2", "grade 3"]}] * 2
                + [{"question": "Marker, please"}]
            ),
        ),
        ("q.txt", "\ufeff=Grade?\r\n\r\nMarker, please\r\n"),
    ],
)
def test_questions_come_from_a_file_and_stay_text(w2t, reader, bags, tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    w2t("predict", "model", bags, "--questions", tmp_path / name, "--out", tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert list(table.question) == ["'=Grade?", "Marker, please"] * 3
    assert ("p_grade 3" in table) == (name != "q.txt")


def test_a_manifest_pools_slides_and_is_never_overwritten(w2t, reader, bags, tmp_path):
    for number, path in enumerate(sorted(bags.iterdir())):
        path.rename(path.with_stem(f"s{number}"))
    manifest = tmp_path / "manifest.csv"
    manifest.write_text(text := "slide,patient\ns0,007\ns1,007\ns2,008\n")
    command = ["predict", "model", bags, "--manifest", manifest, "--out"]
    assert "did not write it" in w2t(*command, manifest, expect=1).err
    assert manifest.read_text() == text
    w2t(*command, tmp_path / "table.xlsx", expect=1)
    table = pd.read_excel(tmp_path / "table.xlsx", dtype=str).drop_duplicates("slides").set_index("slides")
    assert table.patient_id.dropna().to_dict() == {"s0; s1": "007", "s2": "008"}
    assert "no row for slide s3" in table.error["s3"]
