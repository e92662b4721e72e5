"""A trained default preset, through the public interfaces."""

import json
import re
import subprocess
import sys

import pytest
import torch
from lifelines.utils import concordance_index
from transformers import AutoModel, AutoProcessor, pipeline

from w2t_hf.models.answering_w2t import UNFAMILIAR_QUESTION, UNFAMILIAR_SLIDE

GRADES = ["grade 1", "grade 2", "grade 3"]
MARKER, SURVIVAL = "What is the marker?", "What is the survival time?"


@pytest.fixture(scope="module")
def ask(planted_model):
    return pipeline("slide-question-answering", model=str(planted_model))


@pytest.fixture(scope="module")
def held_out(planted):
    return [(planted.dataset.load_bag(row["bags"]), row) for row in planted.dataset.rows("test")]


def test_held_out_answers_come_from_the_slide(ask, held_out):
    asked = [(bag, row) for bag, row in held_out if row["task"] != "survival"]
    right = [ask(bag, row["question"], row["choices"])["answer"] == row["answer"] for bag, row in asked]
    assert sum(right) / len(right) >= 0.9


def test_an_open_answer_is_what_generate_gives(ask, planted_model, held_out):
    model, processor = AutoModel.from_pretrained(planted_model), AutoProcessor.from_pretrained(planted_model)
    questions = [MARKER, SURVIVAL, "What is the grade?", "Tell me this patient's marker, please"]
    for bag, _ in held_out[::16]:
        generated = model.generate(**processor(bags=[bag], text=questions, return_tensors="pt"))
        texts = processor.batch_decode(generated, skip_special_tokens=True)
        assert texts == [answer["answer"] for answer in ask(bag, question=questions)]
        assert texts[0] == texts[3] and texts[2] in GRADES


def test_the_order_of_options_and_patches_changes_nothing(ask, held_out):
    features = held_out[0][0].features
    forward = ask(features, question="What is the grade?", choices=GRADES)
    backward = ask(features.flip(0), question="What is the grade?", choices=GRADES[::-1])
    assert backward["probabilities"] == pytest.approx(forward["probabilities"], abs=1e-4)
    assert sum(forward["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    assert forward["score"] == forward["probabilities"][forward["answer"]] == max(forward["probabilities"].values())


def test_a_label_gets_the_same_probabilities_asked_open_or_closed(ask, held_out):
    opened, closed = ask(held_out[0][0], question=[MARKER, MARKER], choices=[None, ["positive", "negative"]])
    assert closed["probabilities"]["positive"] == pytest.approx(opened["probabilities"]["Positive"], abs=1e-5)


def test_survival_is_a_curve_and_never_a_follow_up_time(ask, held_out):
    rows = [row for _, row in held_out if row["task"] == "survival"]
    answers = [ask(bag, SURVIVAL) for bag, row in held_out if row["task"] == "survival"]
    times, events = ([row[key] for row in rows] for key in ("time", "event"))
    assert concordance_index(times, [-answer["risk"] for answer in answers], events) > 0.8
    for answer in answers:
        curve = list(answer["survival"].values())
        assert curve == sorted(curve, reverse=True)
        if min(curve) > 0.5:
            assert answer["median_days"] is None and answer["answer"].startswith("median survival not reached by")
        else:
            assert answer["survival"][answer["median_days"]] <= 0.5
            assert answer["answer"] == f"median survival about {answer['median_days']} days"
    # The fittest were all censored. Taking their follow-up times for deaths would give them a median.
    assert min(answers, key=lambda answer: answer["risk"])["median_days"] is None
    assert max(answers, key=lambda answer: answer["risk"])["median_days"] < 500
    assert not re.fullmatch(r"[\d. ]+", ask(held_out[0][0], "Days until death, roughly")["answer"])


def test_what_is_unlike_training_is_flagged(ask, held_out):
    assert sum(bool(ask(bag, MARKER)["out_of_scope"]) for bag, _ in held_out[::4]) <= 1
    assert ask(held_out[0][0], "Who won yesterday's football match?")["out_of_scope"] == [UNFAMILIAR_QUESTION]
    assert ask(held_out[0][0].features + 5, MARKER)["out_of_scope"] == [UNFAMILIAR_SLIDE]


def test_a_question_on_another_subject_is_not_taken_for_a_task(ask, held_out):
    assert "task" not in ask(held_out[0][0], "Can you help the pathologist to predict the mitotic count?")


def test_lists_of_slides_and_questions_keep_their_shape(ask, planted):
    paths = [str(planted.dataset.root / row["bags"][0]) for row in planted.dataset.rows("test")[:12:4]]
    answers = ask(paths, [MARKER, SURVIVAL, "Is there tissue?"], batch_size=2)
    assert [len(own) for own in answers] == [3, 3, 3]
    assert answers[1][0]["probabilities"] == pytest.approx(ask(paths[1], MARKER)["probabilities"], abs=1e-5)


def test_a_saved_pipeline_loads_without_remote_code(ask, held_out, tmp_path):
    ask.save_pretrained(tmp_path)
    again = pipeline("slide-question-answering", model=str(tmp_path))
    assert again(held_out[0][0], MARKER) == ask(held_out[0][0], MARKER)


def test_a_checkpoint_answers_where_the_package_is_absent(ask, planted, planted_model, tmp_path):
    bag = str(planted.dataset.root / planted.dataset.rows("test")[0]["bags"][0])
    program = f"""
import sys
sys.modules["w2t_hf"] = None
from transformers import AutoModel, AutoProcessor
model = AutoModel.from_pretrained({str(planted_model)!r}, trust_remote_code=True)
processor = AutoProcessor.from_pretrained({str(planted_model)!r}, trust_remote_code=True)
inputs = processor(bags=[{bag!r}], text=[{MARKER!r}, {SURVIVAL!r}], return_tensors="pt")
print(*processor.batch_decode(model.generate(**inputs), skip_special_tokens=True), sep="|")
"""
    environment = {"HF_MODULES_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert done.stdout.strip().split("|") == [answer["answer"] for answer in ask(bag, [MARKER, SURVIVAL])], done.stderr


def test_the_ask_command(w2t, ask, planted, planted_model, tmp_path):
    bag = planted.dataset.root / planted.dataset.rows("test")[0]["bags"][0]
    reply = json.loads(
        w2t("ask", planted_model, bag, "What is the grade?", *(f"--choice={g}" for g in GRADES), "--json").out
    )
    assert reply["probabilities"] == pytest.approx(ask(str(bag), "What is the grade?", GRADES)["probabilities"])
    assert "survive" in w2t("ask", planted_model, bag, SURVIVAL).out

    torch.save(torch.zeros(3, 16), tmp_path / "bare.pt")
    assert "--bag-encoder" in w2t("ask", planted_model, tmp_path / "bare.pt", MARKER, expect=1).err
    assert MARKER in w2t("ask", planted_model, tmp_path / "bare.pt", MARKER, "--bag-encoder", "planted").out
    assert "no checkpoint folder" in w2t("ask", tmp_path / "absent", bag, MARKER, expect=1).err
