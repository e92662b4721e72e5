import json
from collections import Counter

import pytest

from dataset_builder.clinical import ClinicalRecord, read_clinical
from dataset_builder.pairs import read_pairs, read_sources


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "lab.csv").write_text(text, encoding="utf-8")
        return read_clinical([tmp_path / "lab.csv"], id_column="id", **options)

    return run


@pytest.fixture
def survival(read):
    def run(time, event, *rows, **options):
        text = "\n".join([f"id;{time};{event}", *(f"p{n};{row}" for n, row in enumerate(rows))])
        records = read(text, time_column=time, event_column=event, **options)
        return [(record.time, record.event) for record in records.values()]

    return run


@pytest.fixture(scope="module")
def biotab(real_data):
    return read_clinical([real_data / "clinical/biotab"])


def test_biotab_follow_ups_are_merged(real_data, w2t, tmp_path):
    result = w2t("dataset", "from-clinical", real_data / "clinical/biotab", "--out", tmp_path / "qa.json")
    assert "1,097 patients, 152 with the event" in result.out
    pairs = read_pairs(tmp_path / "qa.json")
    assert Counter(pair.task for pair in pairs) == {
        "vital_status": 1097,
        "histological_type": 1096,
        "survival": 1095,
        "estrogen_receptor": 1048,
        "progesterone_receptor": 1047,
        "her2": 622,
    }
    assert sum(pair.answer == "Dead" for pair in pairs) == 152
    assert sum(bool(pair.event) for pair in pairs) == 151  # One death has no date.
    assert not [pair for pair in pairs if pair.answer.startswith("[")]
    alone = read_clinical((real_data / "clinical/biotab").glob("*patient*"))
    assert sum(record.event for record in alone.values()) == 104


@pytest.mark.parametrize(
    ("name", "patients", "deaths", "shared", "same"),
    [
        ("gdc_portal_2019", 1036, 144, 1036, 1000),
        ("cbioportal_pancan", 1084, 151, 1084, 1080),
        ("TCGA-CDR-SupplementalTableS1.xlsx", 11160, 3622, 1097, 1095),
    ],
)
def test_other_formats_agree_with_biotab(real_data, biotab, name, patients, deaths, shared, same):
    records = read_clinical([real_data / "clinical" / name])
    assert (len(records), sum(bool(record.event) for record in records.values())) == (patients, deaths)
    pairs = [(record, biotab[patient]) for patient, record in records.items() if patient in biotab]
    assert len(pairs) >= shared - 1
    assert sum(a.event == b.event and abs((a.time or 0) - (b.time or 0)) < 1 for a, b in pairs) >= same


def test_released_answers_are_biotabs(real_data, biotab):
    found, _ = read_sources([real_data / "wsi-vqa"])
    for task, count in (("histological_type", 944), ("progesterone_receptor", 902), ("her2", 542)):
        pairs = [pair for pairs in found.values() for pair in pairs if not pair.choices and task in pair.question]
        assert sum(biotab[pair.id].fields.get(task) == pair.answer for pair in pairs) == len(pairs) == count


def test_a_spreadsheet_as_people_save_it(read):
    messy = (
        "\ufeffOur cohort;;\n\nID;Grade;Notes\n 007 ;high;x\n;;\n008;HIGH;\n009;[Not Available];\n010;high;\n011;--;\n"
    )
    records = read(messy, fields=["grade"])
    assert {patient: record.fields.get("grade") for patient, record in records.items()} == {
        "007": "high",
        "008": "high",
        "009": None,
        "010": "high",
        "011": None,
    }


def test_a_dash_is_an_answer_only_beside_a_plus(read):
    records = read("id,er,necrosis\na,+,none\nb,-,-\n", fields=["er", "necrosis"])
    assert [record.fields for record in records.values()] == [{"er": "+", "necrosis": "none"}, {"er": "-"}]


def test_nothing_is_lost_without_a_word(read):
    notes = []
    text = "id,grade,days,dead\na,1,10,0\nA,2,30,1\n,3,5,0\nb,1,-4,0\nc,1,9,\n"
    records = read(text, fields=["grade"], time_column="days", event_column="dead", note=notes.append)
    assert records["a"] == ClinicalRecord({}, 30, True)
    assert records["b"].time is records["c"].time is None
    assert [note.rpartition(": ")[2] for note in notes] == ["line 4.", "a.", "b, c."]


@pytest.mark.parametrize(
    ("dead", "alive"),
    [("1", "0"), ("1.0", "0.0"), ("Dead", "alive"), ("YES", "no"), ("TRUE", "FALSE"), ("1:DECEASED", "0:LIVING")],
)
def test_event_codings(survival, dead, alive):
    assert survival("days", "status", f"10;{dead}", f"20;{alive}") == [(10, True), (20, False)]


def test_units_and_named_events(survival):
    assert survival("OS (months)", "status", "12;1", "1,5;0") == [(365.2, True), (45.7, False)]
    assert survival("time", "status", "2;2", "1;1", time_unit="years", event_value="2") == [
        (730.5, True),
        (365.2, False),
    ]
    assert survival("days", "alive", "5;no", "6;yes", event_value="no") == [(5, True), (6, False)]


@pytest.mark.parametrize(
    ("time", "event", "row", "options", "message"),
    [
        ("time", "status", "5;1", {}, "--time-unit"),
        ("months", "status", "5;1", {"time_unit": "days"}, "says months"),
        ("days", "status", "5;2", {}, "line 2.*--event-value"),
        ("days", "alive", "5;1", {}, "--event-value"),
        ("days", "censored", "5;yes", {}, "--event-value"),
        ("days", "status", "5;1", {"event_value": "dead"}, "one other value"),
        ("days", "status", "1,234;1", {}, "thousands"),
        ("days", "status", "1.234;1", {}, "thousands"),
        ("days", "status", "2021-03-04;1", {}, "plain number"),
        ("days", "status", "5 months;1", {}, "plain number"),
    ],
)
def test_ambiguous_survival_is_refused(survival, time, event, row, options, message):
    with pytest.raises(ValueError, match=message):
        survival(time, event, row, "7;0", **options)


def test_command_names_what_is_missing(w2t, tmp_path):
    table, out = tmp_path / "lab.csv", tmp_path / "qa.json"
    table.write_text("Case,Tumour grade,ER\n01,low,positive\n")
    command = ("dataset", "from-clinical", table, "--out", out)
    assert "--id-column" in w2t(*command, expect=1).err
    assert "--fields" in w2t(*command, "--id-column", "case", expect=1).err
    assert "tumour_grade" in w2t(*command, "--id-column", "case", "--fields", "stage", expect=1).err
    assert "--event-column" in w2t(*command, "--id-column", "case", "--time-column", "er", expect=1).err
    assert not out.exists()
    w2t(*command, "--fields", "Tumour grade", "ER", "--id-column", "case")
    grade, _ = json.loads(out.read_text())
    assert "tumour grade" in grade.pop("Question")
    assert grade == {
        "Id": "01",
        "Answer": "low",
        "Task": "tumour_grade",
        "Subject": "tumour grade",
        "Origin": "clinical table",
    }
