import csv
import json
import zlib
from types import SimpleNamespace

import pytest
import torch

from dataset_builder.build import build_dataset
from w2t_hf.bags import Bag, Provenance, save_bag


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A working directory in which to write bags and questions, and to build."""
    monkeypatch.chdir(tmp_path)

    def bags(*names, width=4, encoder="test-encoder"):
        for name in names:
            features = torch.randn(3, width, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            save_bag(Bag(features, provenance=Provenance(encoder)), tmp_path / "bags" / f"{name}.safetensors")

    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return tmp_path / name

    def build(pairs, **options):
        """Without a folder of bags, each id gets a bag. Drawing takes most of a small build's time."""
        if not (tmp_path / "bags").exists():
            bags(*{pair["Id"] for pair in pairs})
        with monkeypatch.context() as patch:
            patch.setattr("dataset_builder.card.draw_overview", lambda *_, **__: None)
            options = {"qa": [write("qa.json", pairs)] if pairs else [], "out": tmp_path / "wsi-vqa"} | options
            return build_dataset(bags=tmp_path / "bags", **options)

    def changes():
        with (tmp_path / "wsi-vqa/changes.csv").open(encoding="utf-8-sig", newline="") as file:
            return [(row["id"], row["action"], row["reason"]) for row in csv.DictReader(file)]

    def asked(answers, question="What is the grade?", **keys):
        """The same question for patients p0, p1 and so on. They are in train unless `keys` says otherwise."""
        return [
            {"Id": f"p{number}", "Question": question, "Answer": answer, "Split": "train"} | keys
            for number, answer in enumerate(answers)
        ]

    return SimpleNamespace(root=tmp_path, bags=bags, write=write, build=build, changes=changes, asked=asked)
