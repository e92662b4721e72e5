import csv
import io
import string

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2t_hf.patients import Identity, identify, read_manifest
from w2t_hf.tables import clean_text, read_table, write_table

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
cells = st.text(string.ascii_letters[:3] + "07 ,;\t|\"'=+-@#\n.é乳", max_size=8).map(clean_text)
rows = st.lists(
    st.fixed_dictionaries({"id": st.integers(0, 999).map("{:03}".format), "a": cells, "b": cells}), max_size=5
)
CLEAN = [{"slide_id": "007", "grade": "NA", "note": "a, b"}, {"slide_id": "010", "grade": "2", "note": ""}]


def read(tmp_path, text, **options):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "table.csv", **options)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
@settings(seeded, max_examples=30)
@given(rows=rows)
def test_what_is_written_is_read_back(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.getbasetemp() / f"table{suffix}"
    write_table(path, rows, columns=["id", "a", "b"])
    assert read_table(path).to_dict("records") == rows


@seeded
@given(
    rows=rows.filter(bool),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], [["Cohort, 2024"]], [["Cohort", "", ""], []], [["# exported"], ["", "", ""]]]),
    header=st.sampled_from([["id", "a", "b"], [" ID", "A ", "B"]]),
    mark=st.sampled_from(["", "\ufeff"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_the_way_a_file_was_saved_changes_nothing(
    tmp_path_factory, rows, delimiter, ending, above, header, mark, quoting
):
    rows = [{name: row[name].lstrip("' \t\n") for name in ("id", "a", "b")} for row in rows]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(
        [*above, header, *(r.values() for r in rows), []]
    )
    text = mark + buffer.getvalue().replace("\r\n", ending)
    assert read(tmp_path_factory.getbasetemp(), text).to_dict("records") == rows


@pytest.mark.parametrize(
    "text",
    [
        'Slide ID,Grade,Note\n007,NA,"a, b"\n010,2,\n',
        "sep=;\nSLIDE_ID;grade;note\n007;NA;a, b\n010;2\n",
        "Our cohort;;\nExported:;today;\n\nslide-id;grade;note\n 007\xa0;NA;a,\xa0b\n;;\n010;2;\n",
        "#Slide\tGrade\tNote\n#STRING\tSTRING\tSTRING\nslide_id\tgrade\tnote\n007\tNA\ta, b\n010\t2\t\n",
        '#slide_id,grade,note\n007,NA,"a, b"\n010,2,\n',
        ',slide_id,grade,note,,\n,007,NA,"a, b",,\n,slide_id,grade,note,,\n,010,2,,,\n',
    ],
)
@pytest.mark.parametrize("required", [(), ("slide id", "grade")])
def test_tables_as_people_save_them(tmp_path, text, required):
    assert read(tmp_path, text, required=required).to_dict("records") == CLEAN


def test_the_index_is_the_line_number(tmp_path):
    assert list(read(tmp_path, 'Title\n\na,b\n1,"two\nlines"\n\n3,4\n').index) == [4, 7]


def test_one_column_keeps_its_commas(tmp_path):
    assert list(read(tmp_path, "question\nIs it ductal, or lobular?\nGrade?\n")["question"]) == [
        "Is it ductal, or lobular?",
        "Grade?",
    ]


def test_repeated_and_unnamed_columns_are_kept(tmp_path):
    assert list(read(tmp_path, ",id,ID,id_2\n0,a,b,c\n")) == ["column_1", "id", "id_3", "id_2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3: 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", "line 2: 3 cells"),
        ('a,b\n1,"open\n3,4\n', "line 2: a quote is not closed"),
        ("a,b\n1,é\n".encode("cp1252"), "not UTF-8"),
        ("\n\n", "is empty"),
        ("x,y\n1,2\n", "no column a. Its columns are: x, y"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, required=["a"])


def test_a_workbook_reads_as_it_looks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Cover page"])
    sheet = book.create_sheet()
    for row in (["Cohort"], [], ["Slide ID", "Grade", "Note"], [7, "NA", "a, b"], ["010", 2.0]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "book.xlsx")
    assert read_table(tmp_path / "book.xlsx").to_dict("records") == CLEAN


def test_written_cells_are_never_formulas(tmp_path):
    rows = [{"a": "=1+1", "b": "@SUM(A1)", "c": -7}]
    write_table(tmp_path / "out.csv", rows)
    write_table(tmp_path / "out.xlsx", rows)
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == "'=1+1,'@SUM(A1),-7"
    assert [cell.data_type for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]] == ["s", "s", "n"]


@pytest.mark.parametrize(
    ("name", "column", "count"),
    [
        ("cbioportal_pancan/data_clinical_patient.txt", "patient_id", 1084),
        ("gdc_portal_2019/clinical.tsv", "submitter_id", 2072),
    ],
)
def test_real_exports_open_as_tables(real_data, name, column, count):
    assert (
        read_table(real_data / "clinical" / name)[column].str.fullmatch(r"TCGA-\w\w-\w{4}").tolist() == [True] * count
    )


def test_a_manifest_names_patients(lab):
    manifest = read_manifest(
        lab.write("m.csv", "Slide;Patient;Site;Split\nC:\\scans\\A.1.svs;p1;Oslo;Val\nb;P1;OSLO;\n")
    )
    assert identify("a.1", manifest) == Identity("p1", "Oslo", "validation")
    assert identify("b", manifest) == Identity("p1", "Oslo")
    with pytest.raises(ValueError, match="no row for slide c"):
        identify("c", manifest)


def test_without_a_manifest_only_a_barcode_joins_slides():
    assert identify("TCGA-A2-A0YC-01Z-00-DX1.abc") == Identity("TCGA-A2-A0YC", "A2")
    assert identify("case-1-a") == Identity("case-1-a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide,patient\na,p1\na,p2\n", "line 3: slide a is listed twice"),
        ("slide,patient,split\na,p1,holdout\n", "'holdout' is not a split"),
        ("slide,patient\na,\nb,p\n", "line 2: the slide or the patient is empty"),
        ("slide,owner\na,p1\n", "needs the columns slide and patient"),
    ],
)
def test_a_faulty_manifest_is_refused(lab, text, message):
    with pytest.raises(ValueError, match=message):
        read_manifest(lab.write("m.csv", text))
