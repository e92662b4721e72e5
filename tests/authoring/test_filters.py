from collections import Counter

import openpyxl
import pytest

from dataset_builder.filters import balance_positions, screen
from dataset_builder.pairs import Pair, read_pairs, read_sources, write_pairs
from w2t_hf.tables import read_table, write_table

REPORT = (
    "Infiltrating ductal carcinoma, grade II, 3 cm, with a cribriform pattern and necrosis. No lymphovascular "
    "invasion. Margins are free of tumor, the closest at 5 mm. ER is positive and HER2 is negative."
)
UNSUPPORTED, UNSEEN = "not supported by the report", "not inferable from a slide"


@pytest.mark.parametrize(
    ("question", "answer", "other", "reason"),
    [
        ("What is the diagnosis?", "invasive ductal carcinoma", "lymphoma", None),
        ("What is the diagnosis?", "invasive lobular carcinoma", "lymphoma", UNSUPPORTED),
        ("What is the grade?", "grade 2", "grade 1", None),
        ("What is the grade?", "grade 3", "grade 1", UNSUPPORTED),
        ("How close is the margin?", "5mm", "1mm", None),
        ("How close is the margin?", "5 cm", "1mm", UNSUPPORTED),
        ("Is there vascular invasion?", "No", "Yes", None),
        ("Is there vascular invasion?", "Yes", "No", UNSUPPORTED),
        ("Is there perineural invasion?", "absent", "present", UNSUPPORTED),
        ("What else is seen?", "lymphovascular invasion", "keratin", UNSUPPORTED),
        ("What else is seen?", "no necrosis", "keratin", UNSUPPORTED),
        ("Are the margins free of tumor?", "yes", "no", None),
        ("What is the margin status?", "positive", "negative", UNSUPPORTED),
        ("What is the HER2 status?", "negative", "positive", None),
        ("What is the estrogen receptor status?", "negative", "positive", UNSUPPORTED),
        ("What is the patient's age?", "50", "60", UNSEEN),
        ("Where is the tumor?", "left breast", "right breast", UNSEEN),
        ("When was it removed?", "March", "April", UNSEEN),
        ("Who signed it?", "Dr. Vale", "Dr. Hill", UNSEEN),
        ("WHO grade of the tumor?", "grade 2", "grade 1", None),
        ("What is the pattern?", "cribriform", "Cribriform.", "repeated options"),
        ("", "cribriform", "solid", "malformed"),
    ],
)
def test_reasons(question, answer, other, reason):
    kept, rejects = screen([Pair("p", question, answer, (answer, other))], reports={"p": REPORT})
    assert [reject.reason for reject in rejects] == ([reason] if reason else [])
    assert len(kept) == (reason is None)


def test_repair_and_duplicates():
    pairs = [
        Pair(id_, "ER?", answer, ("ER+", "ER-"))
        for id_, answer in (("a", "x"), ("a", "er+."), ("a", "ER+"), ("b", "B"))
    ]
    kept, rejects = screen(pairs)
    assert [(pair.id, pair.answer) for pair in kept] == [("a", "ER+"), ("b", "ER-")]
    assert [reject.reason for reject in rejects] == ["answer not among the options", "duplicate"]


def test_positions_are_balanced_and_seeded():
    pairs = [Pair(str(n), "?", "w", tuple("wxyz")) for n in range(40)]
    balanced = balance_positions(pairs)
    assert Counter(pair.choices.index("w") for pair in balanced) == dict.fromkeys(range(4), 10)
    assert {tuple(sorted(pair.choices)) for pair in balanced} == {tuple("wxyz")}
    assert balanced == balance_positions(pairs) != balance_positions(pairs, seed=1)
    pinned = [Pair("p", "?", "x", ("x", "y", "z", last)) for last in ("All of the above", "both A and B")] * 4
    assert balance_positions(pinned) == pinned


def test_every_released_pair_is_kept_or_listed(real_data, w2t, tmp_path):
    w2t("dataset", "filter", real_data / "wsi-vqa", "--out", tmp_path / "kept.json")
    rejects = read_table(tmp_path / "kept.rejects.csv")
    assert len(read_pairs(tmp_path / "kept.json")) + len(rejects) == 8672
    assert "what was the age of the patient?" in set(rejects["rejected_question"])


@pytest.fixture
def qa(tmp_path):
    pairs = [Pair(f"00{n}", f"=1+{n}?", "1-2", ("1-2", "+3"), origin="model-written (x)") for n in range(4)]
    write_pairs(tmp_path / "qa.json", pairs)
    return tmp_path / "qa.json"


def test_review_round_trip(w2t, qa, tmp_path):
    sheet, out = tmp_path / "review.xlsx", tmp_path / "reviewed.json"
    w2t("dataset", "review-sheet", qa, "--out", sheet)
    assert {cell.data_type for row in openpyxl.load_workbook(sheet).active for cell in row if cell.value} == {"s"}
    rows = read_table(sheet).to_dict("records")
    rows[0]["verdict"], rows[2]["corrected_answer"] = " Keep", "b"
    rows[1] |= {"verdict": "reject", "comment": "ambiguous"}
    write_table(sheet, reversed(rows))
    assert "may hold verdicts" in w2t("dataset", "review-sheet", qa, "--out", sheet, expect=1).err
    w2t("dataset", "apply-review", qa, "--sheet", sheet, "--out", out)
    assert [(pair.id, pair.answer, pair.origin) for pair in read_pairs(out)] == [
        ("000", "1-2", "model-written (x); kept in review"),
        ("002", "+3", "model-written (x); corrected in review"),
        ("003", "1-2", "model-written (x)"),
    ]
    assert read_table(tmp_path / "reviewed.rejects.csv")["detail"].tolist() == ["ambiguous"]
    w2t("dataset", "apply-review", qa, "--sheet", sheet, "--out", out, "--reviewed-only")
    assert [pair.id for pair in read_pairs(out)] == ["000", "002"]
    # Rejected pairs must not come back when the whole folder is given to a build.
    assert {path.name for path in read_sources([tmp_path])[0]} == {"qa.json", "reviewed.json"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "holds no verdict"),
        ({"verdict": "maybe"}, "line 2: the verdict is 'maybe'"),
        ({"verdict": "keep", "answer_given": "+3"}, "corrected_answer"),
        ({"corrected_answer": "7"}, "not one of the options"),
        ({"verdict": "keep", "key": "k0"}, "no pair has the key"),
    ],
)
def test_unclear_reviews_are_refused(w2t, qa, tmp_path, change, message):
    sheet = tmp_path / "review.csv"
    w2t("dataset", "review-sheet", qa, "--out", sheet, "--sample", 1)
    (row,) = read_table(sheet).to_dict("records")
    write_table(sheet, [row | change])
    assert message in w2t("dataset", "apply-review", qa, "--sheet", sheet, "--out", tmp_path / "o.json", expect=1).err


def test_the_input_is_never_overwritten(w2t, qa):
    assert "also an input" in w2t("dataset", "filter", qa, "--out", qa, expect=1).err
