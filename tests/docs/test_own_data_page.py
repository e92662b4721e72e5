"""Runs the commands of docs/own-data.md on a small synthetic cohort."""

import json
import re
import shlex
from pathlib import Path

from dataset_builder.folder import open_dataset
from dataset_builder.synthetic import draw_slide

PAGE = (Path(__file__).parents[2] / "docs/own-data.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_page_leads_to_a_model_that_reads_the_slide(w2t, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = blocks("csv")[0].splitlines()
    for number in range(4, 22):
        outcome = f"glandular,{40 + number},alive" if number % 2 else f"solid,{number},dead"
        rows.append(f"S-{number:03d},P{number:02d},{outcome}")
    Path("cohort.csv").write_text("\n".join(rows))
    for seed, row in enumerate(rows[1:]):
        slide, _, pattern, *_ = row.split(",")
        draw_slide(f"slides/{slide}.tif", {"growth_pattern": pattern}, size=(512, 512), seed=seed)

    for block in blocks("sh"):
        program, *arguments = shlex.split(block.replace("\\\n", " "))
        assert program == "w2t"
        # METEOR would start Java, which takes longer than the rest of the evaluation.
        result = w2t(*arguments, *(["--no-meteor"] if arguments[0] == "evaluate" else []))

    assert "glandular" in result.out
    dataset = open_dataset("my-dataset")
    assert {name: task.kind for name, task in dataset.tasks.items()} == {
        "growth_pattern": "label",
        "survival": "survival",
    }
    assert {len(row["bags"]) for row in dataset.rows() if row["patient_id"] == "P02"} == {2}
    assert json.loads(Path("report/metrics.json").read_text())["growth_pattern_accuracy"]["value"] == 1
    assert Path("report/report.html").is_file()
