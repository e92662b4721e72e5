import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataset_builder.answers import match_option
from dataset_builder.pairs import Pair, read_captions, read_pairs, read_sources, write_pairs
from w2t_hf.tables import clean_text, write_table

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
texts = st.text("abAB07 ,;\"'=+-\n\u2028é乳{}[]", min_size=1, max_size=8).map(clean_text).filter(bool)
options = st.lists(texts, min_size=2, max_size=4, unique=True).map(tuple)
pairs = st.builds(
    Pair,
    id=texts,
    question=texts,
    answer=texts,
    choices=st.just(()) | options,
    task=st.none() | texts,
    time=st.none() | st.floats(-10, 1e5),
    event=st.none() | st.booleans(),
    split=st.sampled_from([None, "train", "validation", "test"]),
)
GRADE = Pair("007", "Grade?", "two", ("one", "two"))


@seeded
@given(pairs=st.lists(pairs, max_size=4), suffix=st.sampled_from([".json", ".jsonl"]))
def test_written_pairs_are_read_back(tmp_path_factory, pairs, suffix):
    path = tmp_path_factory.getbasetemp() / f"pairs{suffix}"
    write_pairs(path, pairs)
    assert read_pairs(path) == pairs


@seeded
@given(questions=st.lists(st.tuples(texts, options, st.integers(0, 1)), min_size=1, max_size=4))
def test_a_letter_means_its_column_whatever_the_options_say(tmp_path_factory, questions):
    path = tmp_path_factory.getbasetemp() / "lettered.csv"
    rows = [
        {"ID": 1, "Slide": "s", "Question": question, "Answer": "AB"[right]} | dict(zip("ABCD", choices, strict=False))
        for question, choices, right in questions
    ]
    write_table(path, rows)
    assert read_pairs(path) == [Pair("s", question, choices[right], choices) for question, choices, right in questions]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qa.json", '\ufeff[{"id": " 007", "QUESTION": "Grade?", "choices": ["one", "two"], "answer": "two "}]'),
        (
            "qa.json",
            '{"data": [{"Id": "007", "Question": "Grade?", "Choice": {"X": "one", "Y": "two"}, "Answer": "Y"}]}',
        ),
        ("qa.jsonl", '\n{"Id": "007", "Question": "Grade?", "Choice": ["one", "", "two"], "Answer": "C"}\r\n\n'),
        ("qa.csv", "Questions\n\nPatient ID;Question;Option A;Option B;Option C;Answer\n007;Grade?;one;;two;c\n"),
        ("qa.tsv", 'Id\tQuestion\tChoice\tAnswer\n007\tGrade?\t["one", "two"]\ttwo\n'),
    ],
)
def test_every_form_gives_the_same_pair(lab, name, text):
    assert read_pairs(lab.write(name, text)) == [GRADE]


def test_numbers_stay_as_written(lab):
    (pair,) = read_pairs(lab.write("qa.json", '[{"Id": 12, "Question": "Size?", "Choice": [1.10, 2], "Answer": 1.10}]'))
    assert (pair.id, pair.choices, pair.answer) == ("12", ("1.10", "2"), "1.10")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qa.json", '[{"Id": "a",\n"Question": }]', "line 2, column 13: not JSON"),
        ("qa.json", '[{"Id": "a", "Question": "q", "Answer": "b"}, 3]', "pair 2: expected an object"),
        ("qa.json", '[{"Id": "a", "Question": "q", "Answer": "b", "Answer": "c"}]', "has Answer twice"),
        ("qa.csv", "Id,Question,Reply\na,q,b\n", "has no Answer"),
        ("qa.csv", "Id,Question,Answer,Answer\na,q,b,c\n", "two columns named answer"),
        ("qa.csv", "Id;Question;Answer;Time\na;q;b;1,234\n", "line 2: Time is '1,234'"),
        ("qa.csv", "Id,Question,Answer,Event\na,q,b,2\n", "line 2: Event is '2'"),
        ("qa.csv", "Id,Question,Answer,Choice\na,q,b,b or c\n", "Choice must be a list"),
    ],
)
def test_a_faulty_file_is_refused_even_in_a_folder(lab, name, text, message):
    lab.write("questions/good.json", [GRADE.to_record()])
    with pytest.raises(ValueError, match=message):
        read_sources([lab.write(f"questions/{name}", text).parent])


def test_a_folder_may_hold_other_files(lab):
    good = lab.write("questions/good.json", [GRADE.to_record()])
    others = [lab.write("questions/folds.csv", "patient_id,fold\na,1\n"), lab.write("questions/notes.txt", "")]
    assert read_sources([good.parent, good]) == ({good: [GRADE]}, others)


def test_a_review_sheet_is_not_read_as_pairs(lab):
    good = lab.write("questions/good.json", [GRADE.to_record()])
    judged = lab.write("questions/sheet.csv", "id,question,answer,verdict,corrected_answer\n007,Age?,50,no,\n")
    assert read_sources([good.parent]) == ({good: [GRADE]}, [judged])


def test_captions_leave_their_prompt_behind(lab):
    path = lab.write("captions.csv", "ID,Slide,Tumor,Question,Caption\n1,s,BLCA,Describe this bladder,A carcinoma.\n")
    assert read_captions(path) == [Pair("s", "", "A carcinoma.", task="caption", label="BLCA")]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("6 MM.", "6 mm"),
        ("the correct option is b(6 mm).", "6 mm"),
        ("the correct option(a-5 mm). ", "5 mm"),
        ("the correct option(not mentioned)", "not mentioned"),
        ("(B)", "6 mm"),
        ("not mentioned4.", "not mentioned"),
        ("the correct option is a(6 mm).", None),
        ("pt25.", None),
        ("6", None),
        ("e", None),
        ("5 mm or 6 mm", None),
    ],
)
def test_an_answer_is_repaired_only_beyond_doubt(answer, expected):
    assert match_option(answer, ["5 mm", "6 mm", "pt2", "not mentioned"]) == expected
