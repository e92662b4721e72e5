import pytest

from dataset_builder.wording import load_knowledge, wordings

DUCTAL, LOBULAR = "Infiltrating Ductal Carcinoma", "Infiltrating Lobular Carcinoma"


def test_every_template_gives_its_subject_back():
    assert {load_knowledge().subject_of(text.upper()) for text in wordings("gleason_group")} == {"gleason group"}


def test_tasks_come_from_keys_templates_and_repeats(lab):
    pairs = [
        *lab.asked(["a", "b", "c"], "Which one?", Task="Cell Type"),
        *lab.asked(["low", "high"] * 2, "Could you predict gleason_group?")[:2],
        *lab.asked(["low", "high"] * 2, "what is GLEASON GROUP according to the slide?")[2:],
        *lab.asked(["no", "yes"] * 2, "Is there necrosis?"),
        *lab.asked(["one", "two", "three", "four"], "What is the finding?"),
        *lab.asked(["x"], "Pick one", Choice=["x", "y"]),
    ]
    tasks = lab.build(pairs).dataset.tasks
    assert {name: (task.kind, task.classes) for name, task in tasks.items()} == {
        "cell_type": ("label", ["a", "b", "c"]),
        "gleason_group": ("label", ["high", "low"]),
        "is_there_necrosis": ("label", ["no", "yes"]),
        "text": ("text", []),
        "choice": ("choice", []),
    }
    assert tasks["is_there_necrosis"].questions == ["Is there necrosis?"]
    assert {*wordings("gleason group"), "Could you predict gleason_group?"} < set(tasks["gleason_group"].questions)


def test_the_test_split_teaches_no_class_spelling_or_wording(lab):
    pairs = lab.asked(["Low", "Low", "High", "High", "LOW", "LOW", "LOW", "Odd"], Task="grade")
    for pair in pairs[4:]:
        pair |= {"Split": "test", "Question": "A wording of the test split?"}
    dataset = lab.build(pairs).dataset
    task = dataset.tasks["grade"]
    assert (task.classes, task.excluded) == (["High", "Low"], ["Odd"])
    assert "A wording of the test split?" not in task.questions
    assert [row["answer"] for row in dataset.rows("test")] == ["Low", "Low", "Low", "Odd"]


@pytest.mark.parametrize(
    ("answers", "positive"),
    [
        (["Positive", "positive ", "Positive", "Negative", "Indeterminate"], "Positive"),
        (["detected", "detected", "not detected"], "detected"),
        (["high grade", "high grade", "low grade"], "high grade"),
        (["0", "1", "1.0"], "1"),
        (["common", "common", "a rare one"], "a rare one"),
    ],
)
def test_a_two_class_label_gets_a_positive_class(lab, answers, positive):
    task = lab.build(lab.asked(answers, Task="marker")).dataset.tasks["marker"]
    assert (len(task.classes), task.positive) == (2, positive)


def test_breast_classes_are_not_forced_on_other_cohorts(lab):
    answers = [DUCTAL, LOBULAR, "Melanoma", "Glioma"] * 2
    task = lab.build(lab.asked(answers, "What is the histological type?")).dataset.tasks["histological_type"]
    assert (len(task.classes), task.excluded, task.positive) == (4, [], None)


def test_aliases_join_a_task_unless_they_answer_differently(lab):
    pairs = [
        *lab.asked(["Positive", "Negative"] * 2, "What is the PR status?")[:2],
        *lab.asked(["Positive", "Negative"] * 2, "What is the progesterone receptor?")[2:],
        *lab.asked(["ductal", "lobular"] * 2, "What is the histological type?"),
        *lab.asked(["primary", "recurrent"] * 2, "What is the tumor type?"),
    ]
    report = lab.build(pairs)
    assert report.task_sizes == {"progesterone_receptor": 4, "histological_type": 4, "tumor_type": 4}
    tasks = report.dataset.tasks
    assert not set(tasks["histological_type"].questions) & set(tasks["tumor_type"].questions)


def test_a_users_file_sets_classes_and_templates(lab):
    text = 'templates = ["Quel est le {subject} ?"]\n[tasks.grade]\nexcluded = ["2"]\npositive = "1"\n'
    text += 'aliases = ["G"]\nquestions = ["How bad?"]'
    pairs = lab.asked(["1", "2", "3"] * 2, "Quel est le grade ?")
    task = lab.build(pairs, tasks=lab.write("tasks.toml", text)).dataset.tasks["grade"]
    assert (task.classes, task.positive, task.excluded) == (["1", "3"], "1", ["2"])
    assert {"Quel est le G ?", "How bad?"} < set(task.questions)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tasks.grade]\npositive = "4"', "makes '4' positive in grade. Its classes are: 1, 2"),
        ('[tasks.garde]\npositive = "1"', "describes garde, but the tasks are: grade"),
        ('[tasks.grade]\npostive = "1"', "'postive' is not a setting"),
        ("[tasks.grade]\npositive = 1", "positive must be a quoted text"),
        ('templates = ["What?"]', "must hold {subject} once"),
    ],
)
def test_a_mistake_in_the_users_file_is_named(lab, text, message):
    with pytest.raises(ValueError, match=message):
        lab.build(lab.asked(["1", "2"] * 2), tasks=lab.write("tasks.toml", text))


def test_a_patient_has_one_answer_for_a_label(lab):
    pairs = lab.asked(["1", "2", "1", "2"]) + lab.asked(["1", "1"], "Please predict grade?")
    assert [row["patient_id"] for row in lab.build(pairs).dataset.rows()] == ["p0", "p2", "p3"]
    assert [change[0] for change in lab.changes()] == ["p0", "p1", "p1"]


def outcomes(dataset):
    return {row["patient_id"]: (row["time"], row["event"]) for row in dataset.rows() if row["task"] == "survival"}


def survival_pairs(lab):
    times = lab.asked(["100", "-7", "300", "soon", "500"], "Could you predict survival time?")
    return times + lab.asked(["Dead", "Alive", "Alive", "Alive"], "please predict vital_status?")


def test_survival_comes_from_time_and_status_pairs(lab):
    assert outcomes(lab.build(survival_pairs(lab)).dataset) == {"p0": (100, True), "p1": (0, False), "p2": (300, False)}
    assert [change[:2] for change in lab.changes()] == [("p1", "repaired"), ("p3", "left out"), ("p4", "left out")]


def test_a_clinical_record_gives_both_time_and_event(lab):
    table = lab.write("follow-up.csv", "case,days,died\np0,100,1\nP2,900,1\np5,50,0\nstranger,1,1\n")
    pairs = survival_pairs(lab) + lab.asked(["x"], "Pick one", Id="p5", Choice=["x", "y"])
    columns = {"id_column": "case", "time_column": "days", "event_column": "died"}
    dataset = lab.build(pairs, clinical=[table], clinical_columns=columns).dataset
    assert outcomes(dataset) == {"p0": (100, True), "p1": (0, False), "p2": (900, True), "p5": (50, False)}
    assert [change[:2] for change in lab.changes() if change[0] in ("p0", "p2", "p5")] == [
        ("p5", "added"),
        ("p2", "disagrees"),
        ("p2", "disagrees"),
    ]


def test_only_times_make_a_survival_task(lab):
    pairs = [
        *lab.asked(["good", "poor"] * 2, "What is the prognosis?"),
        *lab.asked(["1", "2"] * 2, Time=400, Event=1),
        *lab.asked(["400"] * 4, "When did it return?", Task="recurrence", Time=400, Event=1),
    ]
    dataset = lab.build(pairs).dataset
    assert {name: task.kind for name, task in dataset.tasks.items()} == {
        "prognosis": "label",
        "grade": "label",
        "recurrence": "survival",
    }
    assert {row["task"] for row in dataset.rows() if row["time"]} == {"recurrence"}
