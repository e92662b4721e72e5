import json
import random
from string import ascii_lowercase

import pytest

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def score(w2t, results, tmp_path):
    def run(lines, *options, expect=0):
        text = lines if isinstance(lines, str) else "\n".join(map(json.dumps, lines))
        (tmp_path / "given.jsonl").write_text(text, encoding="utf-8")
        done = w2t(
            "score", tmp_path / "given.jsonl", "--out", tmp_path / "scored", "--no-meteor", *options, expect=expect
        )
        return done.err if expect else results(tmp_path / "scored")

    return run


def gibberish(seed):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(ascii_lowercase, k=draw.randint(2, 9))) for _ in range(draw.randint(1, 4)))


@pytest.mark.parametrize("source", ["cohort", "real"])
@pytest.mark.parametrize("say", [lambda _: "", gibberish])
def test_empty_and_gibberish_answers_score_no_better_than_chance(score, request, cohort, source, say):
    if source == "real":
        rows = json.loads((request.getfixturevalue("real_data") / "wsi-vqa/WsiVQA_test.json").read_text())
    else:
        rows = cohort.rows("test")
    metrics = score([row | {"prediction": say(at)} for at, row in enumerate(rows)]).metrics
    for key, figure in metrics.items():
        if key.endswith(("_accuracy", "_f1", "fact_ent", "bleu_1", "rouge_l")):
            assert figure["value"] < 0.02, key
    assert metrics["survival_c_index"]["value"] == 0.5
    assert metrics["released"]["choice_accuracy"]["value"] > (0.2 if say is gibberish else 0.99)
    assert all("absent" in control for control in metrics["controls"].values())


def test_the_released_rules_give_their_known_figures_to_constant_answers(score, real_data):
    pairs = json.loads((real_data / "wsi-vqa/WsiVQA_test.json").read_text())
    for pair in pairs:
        open_answer = "infiltrating ductal carcinoma" if "histological" in pair["Question"] else "positive"
        pair["prediction"] = "zzz" if "Choice" in pair else open_answer
    released = score(pairs).metrics["released"]
    figures = [
        released[key]["value"] for key in ("choice_accuracy", "histological_type_f1", "progesterone_receptor_f1")
    ]
    assert figures == pytest.approx([0.99, 0.917, 0.806], abs=1e-3)


def test_our_own_predictions_score_the_same_with_or_without_the_dataset(w2t, score, reader, cohort, results, tmp_path):
    w2t("crossval", "--dataset", cohort.root, "--out", tmp_path / "out", "--no-meteor", "--num-folds", 3)
    ours = results(tmp_path / "out")
    for options in ([], ["--dataset", cohort.root]):
        again = score(ours.lines, *options).metrics
        assert {key: again[key] for key in again if "value" in again[key]} == {
            key: figure for key, figure in ours.metrics.items() if "value" in figure
        }
        assert again["controls"]["hospital_only"]["stain_auroc"]["value"] == 1
        assert again["about"]["synthetic"]
        assert "needs the model" in again["controls"]["swapped_slides"]["absent"]


def test_the_dataset_gives_the_truth_and_skipped_questions_are_wrong(score, cohort):
    closed = [row for row in cohort.rows("test") if row["choices"]]
    lines = []
    for row in closed[1:-2]:
        options = row["choices"][::-1]
        named = {"patient_id": row["patient_id"].lower(), "question": row["question"].upper(), "choices": options}
        lines.append(named | {"prediction": "ABC"[options.index(row["answer"])], "answer": "not this"})
    metrics = score([*lines, lines[0]], "--dataset", cohort.root).metrics
    assert (metrics["choice_accuracy"]["value"], metrics["choice_accuracy"]["n"]) == (pytest.approx(57 / 58), 58)
    notes = " ".join(metrics["about"]["notes"])
    assert "from line 58" in notes and "1 questions" in notes and "29 of the 30 patients" in notes


def test_ties_excluded_answers_and_predicted_times(score):
    def line(number, question, answer, prediction, **more):
        return {"patient_id": number, "question": question, "answer": answer, "prediction": prediction, **more}

    def her2(number, answer, prediction, *shares):
        return line(
            number, "HER2?", answer, prediction, probabilities=dict(zip(["0", "2+", "3+"], shares, strict=True))
        )

    metrics = score(
        [
            line(1, "Which?", "x", "x", choices=["x", "y"], probabilities={"x": 0.5, "y": 0.5}),
            her2(1, "3+", "2+", 0.02, 0.9, 0.08),
            her2(2, "0", "0", 0.7, 0.0, 0.3),
            her2(3, "2+", "3+", 0.0, 0.0, 1.0),
            *(line(n, "survival time", n * 100, f"{n * 9} days", time=n * 100, event=1) for n in (1, 2, 3)),
        ]
    ).metrics
    assert metrics["choice_accuracy"]["value"] == 0
    assert (metrics["her2_auroc"]["value"], metrics["her2_accuracy"]["value"], metrics["her2_f1"]["n"]) == (1, 1, 2)
    assert metrics["survival_c_index"]["value"] == 1


def test_controls_land_at_chance_on_balanced_classes(score):
    lines = [
        {"patient_id": n, "question": "Side?", "task": "side", "answer": "xy"[n % 2], "prediction": "x", "fold": n // 4}
        for n in range(8)
    ]
    assert score(lines).metrics["controls"]["majority"]["side_accuracy"]["value"] == 0.5


def test_captions_get_the_text_figures_with_the_users_lexicon(score, tmp_path):
    (tmp_path / "words.txt").write_text("blue cells | basophils\n")
    lines = [
        {"patient_id": "a", "task": "caption", "answer": "Blue cells are seen.", "prediction": "basophils are seen"}
    ]
    assert score(lines).metrics["fact_ent"]["value"] == 0
    metrics = score(lines, "--lexicon", tmp_path / "words.txt").metrics
    assert (metrics["fact_ent"]["value"], metrics["released"]) == (1, {})
    assert metrics["rouge_l"]["value"] == pytest.approx(2.44 * 2 / (3 + 1.44 * 4))


def test_users_text_stays_text_in_the_report(score, monkeypatch):
    monkeypatch.undo()
    classes = ["<img src=x onerror=alert(1)>", r"$\oops{$ & {{ 7 * 7 }}", "_plain"]
    page = score(
        {"patient_id": f"<i>{n}", "question": "<script>alert(1)</script>", "task": "<u>t", "answer": classes[n % 3]}
        | {"prediction": classes[0], "probabilities": dict(zip(classes, [0.5, 0.3, 0.2], strict=True))}
        for n in range(9)
    ).page
    assert "&lt;script&gt;alert(1)" in page and "{{ 7 * 7 }}" in page and "ROC curves" in page
    assert not any(raw in page for raw in ("<script", "<img src=x", "<i>1", "<u>"))


GOOD = {"patient_id": "a", "question": "Which?", "choices": ["x", "y"], "answer": "x", "prediction": "x"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"patient_id": "a",', "line 2: this is not a JSON object"),
        (json.dumps({"patient_id": "a", "question": "q", "output": "x"}), "line 2: there is no prediction"),
        (json.dumps(GOOD | {"answer": None}), "line 2: there is no true answer"),
        (json.dumps(GOOD | {"choices": "x, y"}), "a list of options"),
        (json.dumps(GOOD | {"probabilities": {"x": -2.5}}), "not to a logit"),
        (json.dumps(GOOD | {"event": "perhaps"}), "true or false"),
        (json.dumps(GOOD | {"fold": 1}), "two folds"),
    ],
)
def test_a_bad_line_is_refused_by_number(score, tmp_path, second, message):
    assert message in score(f"{json.dumps(GOOD)}\n{second}", expect=1)
    assert not (tmp_path / "scored").exists()
