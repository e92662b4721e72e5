import json

import pytest
from transformers import pipeline

from dataset_builder.answers import answer_key
from w2t_hf import Checkpoint
from w2t_hf.models import processing_slide


@pytest.mark.parametrize(
    ("question", "choices", "message"),
    [("x" * 2001, [], "2,000 characters"), ("q " * 900, [], "tokens"), ("Grade?", list(map(str, range(101))), "100")],
)
def test_a_question_past_a_limit_is_refused_before_the_slide_is_opened(
    planted_model, w2t, monkeypatch, tmp_path, question, choices, message
):
    monkeypatch.setattr(Checkpoint, "open_bag", lambda *_, **__: pytest.fail("the slide was opened"))
    (slide := tmp_path / "a.svs").touch()
    with pytest.raises(ValueError, match=message):
        pipeline("slide-question-answering", model=str(planted_model))(slide, question, choices)
    assert message in w2t("ask", planted_model, slide, question, *(f"--choice={one}" for one in choices), expect=1).err
    (asked := tmp_path / "asked.json").write_text(json.dumps([{"Question": question, "Choice": choices}]))
    assert (
        message in w2t("predict", planted_model, slide, "--questions", asked, "--out", tmp_path / "t.csv", expect=1).err
    )


def test_the_model_and_the_builder_agree_on_which_answers_are_the_same():
    texts = ["2.0", "2.05", " Grade  2 . ", "3+", ".", "STRASSE"]
    assert list(map(processing_slide.answer_key, texts)) == list(map(answer_key, texts))
