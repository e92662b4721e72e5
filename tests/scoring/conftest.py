"""A small cohort whose answers are planted in its bags, and a checkpoint that reads them off without training."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dataset_builder.build import build_dataset
from training.presets import PRESETS, Preset
from w2t_hf.bags import Bag, load_bag, save_bag

GRADES = ["grade 1", "grade 2", "grade 3"]


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """90 patients. Feature 0 is the marker, 1 the grade and 2 the risk. Their hospital, one of three, sets `stain`."""
    folder, pairs = tmp_path_factory.mktemp("cohort"), []
    random = torch.Generator().manual_seed(0)
    for number in range(90):
        site = ["AA", "BB", "CC"][number % 3]
        patient, split = (
            f"TCGA-{site}-{number:04d}",
            "test" if number >= 60 else "train" if number < 50 else "validation",
        )
        marker, grade, risk = (int(torch.randint(size, (), generator=random)) for size in (2, 3, 1000))
        features = torch.rand(4, 8, generator=random)
        features[:, :3] = torch.tensor([marker, grade, risk / 1000])
        save_bag(Bag(features), folder / "bags" / f"{patient}-01Z-00-DX1.safetensors")
        asked = [
            {"Question": "What is the grade?", "Choice": GRADES, "Answer": GRADES[grade]},
            {"Question": "Is it <b>tissue</b>?", "Choice": ["no", "yes"][:: (-1) ** number], "Answer": "yes"},
            {"Question": "What is the marker?", "Answer": ["negative", "positive"][marker], "Task": "marker"},
            {"Question": "What is the stain?", "Answer": "dark" if site == "AA" else "pale", "Task": "stain"},
            {"Question": "What is the survival time?", "Answer": str(2000 - risk), "Event": number % 4 > 0},
        ]
        pairs += [pair | {"Id": patient, "Split": split} for pair in asked]
    (folder / "qa.json").write_text(json.dumps(pairs))
    return build_dataset(qa=[folder / "qa.json"], bags=folder / "bags", out=folder / "cohort", synthetic=True).dataset


class Reader:
    """Stands in for a checkpoint. With `blind` it sees the same slide for everyone."""

    preset, hash = "reader", "0123abcd"

    def __init__(self, tasks, training_patients=frozenset(), blind=False, labels_only=False):
        self.tasks, self.training_patients = tasks, training_patients
        self.blind, self.labels_only, self.opened = blind, labels_only, []

    def open_bag(self, paths, **_):
        self.opened += paths
        return load_bag(paths)

    def check_questions(self, questions):
        pass

    def answer(self, bags, questions, *, free_text=True):
        return [[self._answer(bag, one, free_text) for one in own] for bag, own in zip(bags, questions, strict=True)]

    def _answer(self, bag, question, free_text):
        assert "answer" not in question
        marker, grade, risk = [0, 0, 0] if self.blind else bag.features.mean(0)[:3].tolist()
        options = question.get("choices")
        if options and self.labels_only:
            return None
        if question.get("task") == "survival":
            return {"answer": "a risk", "risk": risk - 0.5, "survival": {365: 1 - risk / 2}, "median_days": None}
        if not options:
            options = self.tasks[question.get("task", "marker")].classes
        best = next(
            one
            for one in (GRADES[round(grade)], "yes", ["negative", "positive"][round(marker)], "pale")
            if one in options
        )
        probabilities = {one: 0.9 if one == best else 0.1 / (len(options) - 1) for one in options}
        generated = {"generated": best} if free_text else {}
        return {"answer": best, "score": 0.9, "probabilities": probabilities, **generated}


@pytest.fixture
def reader(cohort, monkeypatch):
    """Every checkpoint is a `Reader`. Training only notes its settings and patients in `reader.trained`."""
    reader = Reader(cohort.tasks, {row["patient_id"] for row in cohort.rows("train", "validation")})
    reader.trained, reader.fail_at, models = [], None, {}

    def train(args, *, train_rows):
        if len(reader.trained) == reader.fail_at:
            raise OSError("the disk is full")
        patients = {row["patient_id"] for row in train_rows}
        reader.trained.append(SimpleNamespace(**vars(args), patients=patients))
        models[args.output_dir] = Reader(cohort.tasks, patients, args.without_slides, args.preset == "labels")
        return Path(args.output_dir)

    checkpoint = SimpleNamespace(load=lambda path: models.get(str(path), reader))
    monkeypatch.setitem(sys.modules, "w2t_hf.checkpoint", SimpleNamespace(Checkpoint=checkpoint))
    monkeypatch.setitem(sys.modules, "training.arguments", SimpleNamespace(training_arguments=SimpleNamespace))
    monkeypatch.setitem(sys.modules, "training.train", SimpleNamespace(train=train))
    monkeypatch.setitem(PRESETS, "labels", Preset("none"))
    return reader


@pytest.fixture
def results():
    def read(folder):
        found = SimpleNamespace(metrics=json.loads((folder / "metrics.json").read_text()))
        found.page = (folder / "report.html").read_text(encoding="utf-8")
        if (folder / "predictions.jsonl").exists():
            found.lines = list(map(json.loads, (folder / "predictions.jsonl").read_text().splitlines()))
        return found

    return read


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a small report's time."""
    for name in ("roc_chart", "calibration_chart", "survival_chart"):
        monkeypatch.setattr(f"training.scoring.charts.{name}", lambda *_: "data:,")
