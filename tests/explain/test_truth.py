"""That the maps point at what the model used."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from dataset_builder.synthetic import draw_slide
from w2t_hf import Bag, Checkpoint, Explanation, Provenance
from w2t_hf.explain.targets import answer_score
from w2t_hf.explain.words import find_keyword, find_phrase, split_words
from w2t_hf.models import layers

MARKER, SURVIVAL, GRADE = "What is the marker?", "What is the survival time?", "What is the grade?"
GRADES = ["grade 1", "grade 2", "grade 3"]


@pytest.fixture
def bag():
    """Its patches disagree about the planted marker, grade and risk."""
    features = torch.randn(12, 16, generator=torch.Generator().manual_seed(0))
    features[:, :3] = 0.3 * features[:, :3] + torch.tensor([0.6, 1.2, 0.5])
    return Bag(features, provenance=Provenance("planted"))


def score_of(why, features):
    checkpoint = why.checkpoint
    with torch.no_grad():
        slides = checkpoint.encode([replace(why.bag, features=features)])
        return answer_score(checkpoint.model, checkpoint.processor, slides, why.question, why.answer["answer"]).item()


@pytest.mark.parametrize("pattern", ["glandular", "solid"])
def test_each_question_finds_its_own_planted_finding(demo, tmp_path, pattern):
    boxes = draw_slide(tmp_path / "a.tif", {"growth_pattern": pattern, "haemorrhage": "present"}, seed=len(pattern))
    bag = demo.open_bag(tmp_path / "a.tif")
    for task, own in boxes.items():
        is_own = [(x, y, 256, 256) in own for x, y in bag.coords.tolist()]
        assert roc_auc_score(is_own, Explanation(demo, bag, demo.tasks[task].questions[0]).heatmap().scores) >= 0.9


@pytest.mark.parametrize(
    ("preset", "question", "choices"),
    [
        ("default", MARKER, None),
        ("default", SURVIVAL, None),
        ("default", GRADE, GRADES),
        ("paper", GRADE, GRADES),
        ("paper", SURVIVAL, None),
        ("linear", SURVIVAL, None),
        ("abmil", MARKER, ["positive", "negative"]),
        ("transmil", MARKER, None),
        ("captioner-scratch", "", None),
    ],
)
def test_evidence_predicts_the_effect_of_making_a_patch_ordinary(model_of, bag, preset, question, choices):
    if preset in ("paper", "transmil"):
        # Their slopes turn quickly, and only patches this alike have one slope all the way to the average.
        bag = replace(bag, features=torch.lerp(bag.features.mean(0), bag.features, 0.02))
    why = Explanation(Checkpoint.load(model_of(preset)), bag, question, choices=choices)
    heatmap, before = why.heatmap(), score_of(why, bag.features)
    if "survival" in why.answer:
        assert before == pytest.approx(why.answer["risk"], abs=1e-4)
    elif "probabilities" in why.answer:
        assert 1 / (1 + math.exp(-before)) == pytest.approx(why.answer["score"], abs=1e-4)
    mean = bag.features.mean(0)
    falls = [before - score_of(why, torch.lerp(bag.features, mean, 0.1 * one[:, None])) for one in torch.eye(12)]
    assert np.corrcoef(heatmap.scores, falls)[0, 1] > 0.8


def test_patches_that_saturate_a_network_are_its_top_evidence(model_of):
    checkpoint = Checkpoint.load(model_of("linear"))
    for network in checkpoint.model.networks:
        network.embed = torch.nn.Tanh()
    standard = 0.1 * torch.randn(50, 16, generator=torch.Generator().manual_seed(0))
    standard[:, 0] += torch.tensor([8] * 5 + [1] * 20 + [-2] * 25)
    features = checkpoint.model.standardise.mean + checkpoint.model.standardise.scale * standard
    scores, backwards = (
        Explanation(checkpoint, Bag(rows, provenance=Provenance("planted")), MARKER).heatmap("Positive").scores
        for rows in (features, features.flip(0))
    )
    assert scores[:5].min() > scores[5:25].max() and scores[5:25].min() > 0 > scores[25:].max()
    np.testing.assert_allclose(backwards[::-1], scores, atol=1e-4)


def test_the_other_of_two_options_has_the_opposite_map(model_of, bag):
    why = Explanation(Checkpoint.load(model_of("default")), bag, MARKER)
    first, second = (why.heatmap(option).scores for option in why.answer["probabilities"])
    assert first.any()
    np.testing.assert_allclose(first, -second, atol=1e-4)
    with pytest.raises(ValueError, match="not an option"):
        why.heatmap("maybe")


def test_an_answer_that_no_patch_can_change_has_a_flat_map(model_of, bag):
    checkpoint = Checkpoint.load(model_of("default"))
    assert Explanation(checkpoint, bag, GRADE, choices=["grade 1"]).heatmap().top() == []
    checkpoint.model.config.without_slides = True
    assert Explanation(checkpoint, replace(bag), MARKER).heatmap().is_flat


def test_explaining_leaves_the_model_as_it_was_and_works_in_inference_mode(model_of, bag):
    checkpoint = Checkpoint.load(model_of("paper"))
    why = Explanation(checkpoint, bag, GRADE, choices=GRADES)
    scores = why.heatmap().scores
    why.attention()
    assert checkpoint.ask(bag, [why.question]) == [why.answer]
    assert not bag.features.requires_grad and all(weight.grad is None for weight in checkpoint.model.parameters())
    assert not any(module._forward_pre_hooks for module in checkpoint.model.modules())
    with torch.inference_mode():
        again = Explanation(checkpoint, replace(bag, features=bag.features.clone()), GRADE, choices=GRADES).heatmap()
    np.testing.assert_allclose(again.scores, scores, atol=1e-5)


def test_attention_is_the_decoders_own_averaged_over_a_words_tokens(model_of, bag, monkeypatch):
    checkpoint, question, used = Checkpoint.load(model_of("paper")), "What is the nottingham grade?", []
    why = Explanation(checkpoint, bag, question, choices=GRADES)
    word = find_phrase(why.words, "Nottingham")[0]
    tokens = checkpoint.processor.encode_texts([question])[0][0]
    assert len(word.tokens) > 1
    assert checkpoint.processor.question_tokenizer.decode(tokens[list(word.tokens)]).strip() == "nottingham"

    def attend(queries, keys, values, mask=None, real=layers.scaled_dot_product_attention):
        if mask is None and queries.shape[2] == len(tokens):  # Identity values make the output the weights.
            used.append(real(queries, keys, torch.eye(12).expand(1, keys.shape[1], -1, -1)))
        return real(queries, keys, values, mask)

    monkeypatch.setattr(layers, "scaled_dot_product_attention", attend)
    checkpoint.ask(bag, [why.question])
    heatmap = why.attention()
    assert heatmap.title == "Attention of “nottingham”" and len(used) == 2
    np.testing.assert_allclose(heatmap.scores, torch.cat(used)[:, :, list(word.tokens)].mean((0, 1, 2)), atol=1e-5)
    assert " ".join(word.text for word in why.words if word.part == "answer") == why.answer["answer"]
    assert why.attention(why.words[-1]).scores.sum() == pytest.approx(1)


def test_a_model_without_co_attention_says_so(model_of, bag):
    with pytest.raises(ValueError, match="linear model has no co-attention"):
        Explanation(Checkpoint.load(model_of("linear")), bag, MARKER).attention()


@pytest.mark.parametrize(
    ("question", "keyword"),
    [
        ("what is the result of her2 in the slide?", "her2"),
        ("can you help the pathologist to predict vital status?", "vital"),
        ("what is this patient's progesterone receptor status?", "progesterone"),
        ("what is it?", "what"),
    ],
)
def test_the_keyword_is_what_the_question_is_about(question, keyword):
    letters = [(place, place + 1) for place in range(len(question))]
    word = find_keyword(split_words(question, "question", letters))
    assert "".join(question[place] for place in word.tokens) == keyword
