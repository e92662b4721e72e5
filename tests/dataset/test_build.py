import json
import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from huggingface_hub import DatasetCard
from PIL import Image

import w2t_hf
from dataset_builder.build import build_dataset
from dataset_builder.figure import question_type
from dataset_builder.folder import DESCRIPTION_FILE, group_by_patient, open_dataset
from dataset_builder.splits import split_of_file


def load(lab, name="wsi-vqa"):
    return datasets.load_dataset(name, cache_dir=str(lab.root / "cache"))


def placement(dataset):
    return {patient: split for split in dataset.splits for patient in group_by_patient(dataset.rows(split))}


def test_the_command_writes_what_load_dataset_opens(lab, w2t):
    lab.bags("a1", "a2", "b", "c", "stray")
    manifest = lab.write("m.csv", "slide,patient,site\na1.svs,A,Oslo\na2.svs,A,Oslo\nb.svs,B,\nc.svs,C,\n")
    closed = {"Question": "Which?", "Choice": ["x", "y"], "Answer": "y."}
    train = lab.write("qa_train.json", [closed | {"Id": "B"}, closed | {"Id": "nobody"}])
    test = lab.write("qa_test.json", [closed | {"Id": "a2"}])
    run = w2t("dataset", "build", "--qa", train, test, "--bags", "bags", "--manifest", manifest, "--terms", "<CC BY>")
    assert "1  left out: no bag has this id" in run.out and "stray.safetensors" in run.out

    loaded = load(lab)
    assert list(loaded) == ["train", "test"]
    row = loaded["test"][0]
    assert (row["patient_id"], row["site"], row["answer"], row["task"]) == ("A", "Oslo", "y", "choice")
    assert [row] == open_dataset("wsi-vqa").rows("test")
    pooled = torch.cat([w2t_hf.load_bag(f"bags/{name}.safetensors").features for name in ("a1", "a2")])
    assert w2t_hf.load_bag(row["bags"], dataset="wsi-vqa").features.equal(pooled)

    files = [path for path in Path("wsi-vqa").rglob("*") if path.is_file()]
    assert sorted(path.stem for path in files if path.parent.name == "bags") == ["a1", "a2", "b"]
    assert not [path for path in files if lab.root.name.encode() in path.read_bytes()]
    card = DatasetCard.load("wsi-vqa/README.md").text
    assert "| test | 1 | 2 | 1 |" in card and "| qa_train.json | 1 |" in card and r"\<CC BY\>" in card
    assert Image.open("wsi-vqa/overview.png").width > 1000

    shutil.rmtree("bags")
    Path("wsi-vqa").rename("moved")
    assert open_dataset("moved").load_bag(load(lab, "moved")["test"][0]["bags"]).features.equal(pooled)


def test_a_rebuild_is_never_served_stale(lab):
    for answers in (["old", "older"], ["new", "newer"]):
        lab.build(lab.asked(answers))
        assert list(load(lab)["train"]["answer"]) == answers


def test_the_fingerprint_follows_rows_and_bags_alone(lab):
    pairs = lab.asked(["1", "2"])
    first = lab.build(pairs).dataset.fingerprint
    assert lab.build(pairs, out=lab.root / "elsewhere").dataset.fingerprint == first
    w2t_hf.save_bag(w2t_hf.Bag(torch.ones(3, 4), provenance=w2t_hf.Provenance("test-encoder")), "bags/p0.safetensors")
    assert lab.build(pairs).dataset.fingerprint != first


def test_a_patient_in_two_splits_stays_in_test(lab):
    pairs = lab.asked(["a", "b"]) + lab.asked(["c"], "Anything else?", Split="test")
    dataset = lab.build(pairs).dataset
    assert placement(dataset) == {"p1": "train", "p0": "test"}
    assert [row["answer"] for row in dataset.rows("test")] == ["c"]
    assert lab.changes() == [("p0", "left out", "the patient is also in test")]


def test_a_manifest_holds_a_patient_out_with_all_their_pairs(lab):
    manifest = lab.write("m.csv", "slide,patient,split\np0,p0,test\np1,p1,\np2,p2,val\n")
    pairs = lab.asked(["a", "b"]) + lab.asked(["c"], Id="p2", Split=None)
    assert placement(lab.build(pairs, manifest=manifest).dataset) == {"p0": "test", "p1": "train", "p2": "validation"}


def test_drawn_splits_are_seeded_and_stratified(lab):
    pairs = lab.asked(["rare"] * 20 + ["common"] * 80, Split=None)
    pairs += lab.asked(["yes", "no", "no", "no", "no"] * 20, "Necrosis?", Split=None)
    dataset = lab.build(pairs).dataset
    for split, share in (("train", 0.7), ("validation", 0.15), ("test", 0.15)):
        counts = Counter(row["answer"] for row in dataset.rows(split))
        assert [counts[answer] for answer in ("rare", "common", "yes")] == pytest.approx(
            [20 * share, 80 * share, 20 * share], abs=1
        )
    first = placement(dataset)
    assert sum(len(group_by_patient(dataset.rows(split))) for split in dataset.splits) == 100
    assert placement(lab.build(pairs[::-1]).dataset) == first
    assert placement(lab.build(pairs, seed=1).dataset) != first


def test_three_patients_fill_three_splits(lab):
    assert lab.build(lab.asked("abc", Split=None)).dataset.splits == ["train", "validation", "test"]


@pytest.mark.parametrize(
    ("name", "split"),
    [("WsiVQA_val", "validation"), ("qaTrain2", "train"), ("TEST", "test"), ("latest", None), ("train_test", None)],
)
def test_a_file_name_gives_a_split(name, split):
    assert split_of_file(Path(f"{name}.json")) == split


def test_no_pair_is_lost_without_a_word(lab):
    lab.bags("p0")
    faults = [
        {},
        {},
        {"Id": ""},
        {"Question": ""},
        {"Answer": None},
        {"Choice": ["a", "A."]},
        {"Choice": ["x", "y"], "Answer": "maybe"},
    ]
    report = lab.build([lab.asked(["a"])[0] | fault for fault in faults])
    assert len(report.dataset.rows()) == 1
    assert len({reason for _, action, reason in lab.changes() if action == "left out"}) == 6


def test_dx1_only_keeps_the_first_diagnostic_slide(lab):
    lab.bags("TCGA-AA-0001-01Z-00-DX1.x", "TCGA-AA-0001-01Z-00-DX10.x", "TCGA-BB-0002-01Z-00-DX2.x")
    pairs = lab.asked("a", Id="tcga-aa-0001") + lab.asked("b", Id="TCGA-BB-0002-01Z-00-DX2")
    (row,) = lab.build(pairs, dx1_only=True).dataset.rows()
    assert (row["site"], row["bags"]) == ("AA", ["bags/TCGA-AA-0001-01Z-00-DX1.x.safetensors"])
    assert lab.changes() == [("TCGA-BB-0002-01Z-00-DX2", "left out", "the patient has no DX1 slide")]


def test_ids_that_lost_their_zeros_are_named(lab):
    lab.bags("007", "100")
    with pytest.raises(ValueError, match="7 and 007. Spreadsheets drop leading zeros"):
        lab.build(lab.asked("a", Id=7) + lab.asked("b", Id=100))


def test_ids_that_match_nothing_are_refused(lab):
    lab.bags("p0-slide1")
    with pytest.raises(ValueError, match="ids look like p0.*p0-slide1.*--manifest"):
        lab.build(lab.asked("a"))


def test_a_patient_column_is_never_passed_over(lab):
    lab.bags("s1", "s2")
    table = lab.write("qa.csv", "Slide,Patient,Question,Answer\ns1,P,Type?,a\ns2,P,Size?,b\n")
    with pytest.raises(ValueError, match="--manifest"):
        lab.build([], qa=[table])
    assert placement(lab.build([], qa=[table], manifest=table).dataset) == {"P": "train"}


def test_a_failed_build_keeps_the_earlier_dataset(lab):
    before = lab.build(lab.asked("ab")).dataset
    lab.bags("p2", encoder="another")
    with pytest.raises(ValueError, match="made in different ways"):
        lab.build(lab.asked("abc"))
    assert open_dataset("wsi-vqa") == before and len(before.rows()) == 2


def test_one_slide_under_two_names_cannot_straddle_splits(lab):
    lab.bags("p0")
    shutil.copy("bags/p0.safetensors", "bags/copy.safetensors")
    with pytest.raises(ValueError, match="hold the same features"):
        lab.build(lab.asked("a") + lab.asked("a", Id="copy", Split="test"))


def test_a_build_replaces_neither_a_users_folder_nor_its_own_input(lab):
    with pytest.raises(FileExistsError):
        lab.build(lab.asked("ab"), out=lab.write("mine/notes.txt", "keep").parent)
    lab.build(lab.asked("ab"))
    with pytest.raises(ValueError, match="which a build replaces"):
        lab.build([], qa=[lab.write("wsi-vqa/more.json", lab.asked("ab"))])


def test_an_earlier_build_among_the_bags_is_not_read(lab):
    reports = [lab.build(lab.asked("ab"), out=lab.root / "bags/set") for _ in range(2)]
    assert reports[0].dataset == reports[1].dataset


def test_other_tools_bags_are_declared_and_keep_their_size(lab):
    features = np.random.default_rng(0).normal(size=(500, 192)).astype("float16")
    (lab.root / "bags").mkdir()
    np.save("bags/p0.npy", features)
    dataset = lab.build(lab.asked("a", Origin="model-written (x)"), bag_encoder="hipt", mpp=0.5, synthetic=True).dataset
    bag = dataset.load_bag(dataset.rows()[0]["bags"])
    assert (bag.provenance, bag.provenance.encoder, dataset.feature_dim) == (dataset.provenance, "hipt-4k", 192)
    assert np.array_equal(bag.features, features)
    assert Path("wsi-vqa/bags/p0.safetensors").stat().st_size < 1.1 * features.nbytes
    card = Path("wsi-vqa/README.md").read_text()
    assert "**Synthetic.**" in card and "non-commercial" in card and "1 of the questions are marked" in card


def test_opening_names_what_is_wrong(lab):
    with pytest.raises(ValueError, match="has no test split. It has: train"):
        lab.build(lab.asked("ab")).dataset.rows("test")
    with pytest.raises(FileNotFoundError, match="no dataset folder wsi-vqb"):
        open_dataset("wsi-vqb")
    with pytest.raises(ValueError, match="not a W2T dataset"):
        open_dataset("bags")
    lab.write(f"wsi-vqa/{DESCRIPTION_FILE}", {"format_version": 99})
    with pytest.raises(ValueError, match="format 99"):
        open_dataset("wsi-vqa")


def test_a_hub_id_opens_the_downloaded_copy(lab, monkeypatch):
    root = lab.build(lab.asked("ab")).dataset.root
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, repo_type: str(root / file))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, repo_type: str(root))
    dataset = open_dataset("user/wsi-vqa")
    assert (dataset.name, len(dataset.rows())) == ("user/wsi-vqa", 2)


def test_question_types():
    questions = ["What, if any?", "Is it ductal?", "From the slide, can you infer it?", "Grade?"]
    assert list(map(question_type, questions)) == ["what", "yes or no", "request", "other"]


def test_the_real_benchmark(real_data, tmp_path):
    report = build_dataset(
        qa=[real_data / "wsi-vqa"], bags=real_data / "hipt", clinical=[real_data / "clinical/biotab"], out=tmp_path
    )
    dataset, actions = report.dataset, Counter(change.action for change in report.changes.entries)
    assert [size[0] for size in report.sizes.values()] == [754, 78, 80]
    assert len(placement(dataset)) == 754 + 78 + 80
    assert report.pairs_read == len(dataset.rows()) + actions["left out"] - actions["added"] == 8672
    ductal, lobular = "Infiltrating Ductal Carcinoma", "Infiltrating Lobular Carcinoma"
    assert {name: (task.kind, task.classes, task.positive) for name, task in dataset.tasks.items()} == {
        "choice": ("choice", [], None),
        "her2": ("label", ["0", "1+", "3+"], "3+"),
        "histological_type": ("label", [ductal, lobular], lobular),
        "progesterone_receptor": ("label", ["Negative", "Positive"], "Positive"),
        "survival": ("survival", [], None),
        "vital_status": ("label", ["Alive", "Dead"], "Dead"),
    }
    events = [row["event"] for row in dataset.rows("train", "validation") if row["task"] == "survival"]
    assert (len(events), sum(events)) == (832, 121)
    assert all(row["answer"] in row["choices"] for row in dataset.rows() if row["choices"])
    released = json.loads((real_data / "wsi-vqa/WsiVQA_test.json").read_text())
    kept = [(row["patient_id"], row["question"], row["answer"]) for row in dataset.rows("test") if row["choices"]]
    patients = {patient for patient, _, _ in kept}
    assert kept == [(p["Id"], p["Question"], p["Answer"]) for p in released if "Choice" in p and p["Id"] in patients]
