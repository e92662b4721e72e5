import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, pipeline

from training.frozen_states import FrozenStates, caption_meanings
from training.pretrained import load_language_model
from w2t_hf import Checkpoint
from w2t_hf.captioning import caption_bags
from w2t_hf.models.decoding_captioner import StyleRules


@pytest.fixture
def checkpoint(trained):
    return Checkpoint.load(trained)


@pytest.fixture
def bags(cohort):
    """One unseen patient of each class, in the order of `cohort.said`."""
    return [cohort.root / "bags" / f"p{number}.safetensors" for number in (30, 31, 32)]


def test_the_pipeline_writes_each_unseen_slides_caption_and_stops(cohort, trained, bags):
    write = pipeline("slide-captioning", model=str(trained))
    replies, alone = write(bags), write(bags[1])
    assert [reply["caption"] for reply in replies] == list(cohort.said.values())
    assert alone["caption"] == replies[1]["caption"] and "Generated draft" in alone["notice"]
    assert alone["embedding"] == pytest.approx(replies[1]["embedding"], abs=1e-5)
    assert write(bags[2], max_new_tokens=2)["caption"] == "Invasive adenocarcinoma"


def test_the_command_goes_on_past_a_bad_bag(w2t, cohort, trained, bags, tmp_path):
    (tmp_path / "bad.safetensors").write_text("not a bag")
    run = w2t("caption", trained, tmp_path / "bad.safetensors", *bags, "--json", expect=1)
    written = {line["slide"]: line["caption"] for line in map(json.loads, run.out.splitlines())}
    assert written == dict(zip(map(str, bags), cohort.said.values(), strict=True))
    assert "bad.safetensors" in run.err and "1 of the 4 slides failed" in run.err
    assert "Generated draft" in w2t("caption", trained, bags[0]).out
    assert "cannot answer" in w2t("ask", trained, bags[0], "What is the grade?", expect=1).err


def test_a_model_of_another_kind_is_refused(checkpoint, bags):
    checkpoint.tasks = {}
    with pytest.raises(ValueError, match="--preset captioner"):
        next(caption_bags(checkpoint, bags))


@pytest.mark.parametrize("num_beams", [1, 3])
def test_cached_generation_equals_uncached(trained, bags, num_beams):
    model, inputs = AutoModel.from_pretrained(trained), AutoProcessor.from_pretrained(trained)(bags)
    options = {
        "num_beams": num_beams,
        "min_new_tokens": 24,
        "max_new_tokens": 24,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cached, uncached = (model.generate(**inputs, **options, use_cache=use) for use in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-4)


def test_the_loss_prefers_the_slides_own_caption(cohort, checkpoint, bags):
    captions = list(cohort.said.values())
    own, other = (checkpoint.model(**checkpoint.processor(bags, texts)).loss for texts in (captions, captions[::-1]))
    assert own < 0.2 < other


def test_slides_lie_nearest_their_captions_whatever_the_order_of_patches(cohort, checkpoint, bags):
    model, processor, captions = checkpoint.model, checkpoint.processor, list(cohort.said.values())
    slides, texts = model.embed_slides(**processor(bags)), processor.encode_texts(captions)
    assert (slides @ model.embed_captions(**texts).T).argmax(1).tolist() == [0, 1, 2]
    torch.testing.assert_close(model.embed_slides(**processor(processor.check_bag(bags[2]).flip(0)))[0], slides[2])
    stored = caption_meanings(model, processor, captions, quiet=True)
    torch.testing.assert_close(stored, model.meanings(**texts), atol=1e-3, rtol=0)


def test_a_name_in_one_patients_caption_cannot_be_written(checkpoint):
    assert "Q" not in checkpoint.processor.tokenizer.decode(checkpoint.model.decoder.token_ids)


def test_a_caption_cut_by_the_length_limit_loses_its_unfinished_sentence(checkpoint):
    processor = checkpoint.processor
    for text in ("No dysplasia. ED ED", "No dysplasia. It is 1.5", "No dysplasia. It is 1.", "No dysplasia."):
        assert processor.decode_captions(torch.tensor(processor.spell([text]))) == ["No dysplasia."]
    ended = [*processor.spell(["Polyp. No dysplasia"])[0], processor.tokenizer.eos_token_id]
    assert processor.decode_captions(torch.tensor([ended])) == ["Polyp. No dysplasia"]


def test_repeats_are_counted_in_words_and_an_early_end_is_costly(checkpoint):
    config, decoder = checkpoint.model.config, checkpoint.model.decoder
    config.update({"no_repeat_words": 3, "repeat_penalty": 1.5, "early_end_penalty": 4, "typical_tokens": 3})
    config.reuse_penalty = 0
    decoder.opens_word[:10] = torch.arange(10) < 6

    def penalties(*ids):
        scores = StyleRules(config, decoder, 9)(torch.tensor([[0, *ids]]), torch.zeros(1, 10))
        return {token: -score for token, score in enumerate(scores[0].tolist()) if score}

    # 1 7 8 is one word of three tokens, which no rule may cut.
    assert penalties(3, 1, 7, 8, 2, 3, 1, 7) == {}
    assert penalties(4, 1, 7, 8, 2, 3, 1, 7, 8) == {2: 1.5}
    assert penalties(3, 1, 7, 8, 2, 3, 1, 7, 8) == {2: torch.inf}
    assert penalties(4) == {4: torch.inf, 9: 4}


def test_captions_that_end_early_leave_the_batch(checkpoint, bags):
    model, rows = checkpoint.model, []
    model.decoder.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    inputs = checkpoint.processor(bags)
    sequences = model.generate(**inputs)
    assert rows[0] == 3 > rows[-1]
    assert torch.equal(sequences, model.generate(**inputs, use_cache=False))


def test_frozen_states_are_computed_once_for_each_model_and_text(cohort):
    (model, _), passes = load_language_model(str(cohort.root / "gpt")), []
    model.register_forward_hook(lambda *_: passes.append(1))
    first = FrozenStates(model, [[9, 8, 7]], quiet=True)[[9, 8, 7]]
    assert torch.equal(FrozenStates(model, [[9, 8, 7]], quiet=True)[[9, 8, 7]], first) and len(passes) == 1
    model.wte.weight.data[8, 5] += 1
    assert not torch.equal(FrozenStates(model, [], quiet=True)[[9, 8, 7]], first)


def test_training_never_reads_the_labels(cohort):
    relabelled = cohort.build("relabelled", [[name, text, "x", split] for name, text, _, split in cohort.table])
    folders = cohort.fit("first"), cohort.fit("second", data=relabelled)
    assert len({Checkpoint.load(folder).hash for folder in folders}) == 1


def test_only_lora_changes_the_language_model_and_it_is_merged(cohort, trained):
    name = "language_model.h.0.attn.c_attn.weight"
    original = load_file(cohort.root / "gpt/model.safetensors")[name.replace("language_model", "transformer")]
    frozen, tuned = (load_file(one / "model.safetensors") for one in (trained, cohort.fit("lora", "lora_rank=2")))
    assert frozen.keys() == tuned.keys() and torch.equal(frozen[name], original)
    assert torch.linalg.matrix_rank(tuned[name] - original, atol=1e-6) == 2
    assert not any(str(cohort.root) in file.read_text() for file in (cohort.root / "lora").glob("*config.json"))


def test_the_transformer_learns_without_the_ridge_or_any_pretrained_model(cohort, bags):
    settings = "language_model=scratch,ridge=false,matching_epochs=12,matching_rate=3e-3"
    checkpoint = Checkpoint.load(cohort.fit("scratch", settings, epochs=12, extra=["--text_extractor", "scratch"]))
    assert checkpoint.model.language_model is None and not checkpoint.model.embedder.summary_weight.any()
    assert [reply["caption"] for reply in caption_bags(checkpoint, bags)] == list(cohort.said.values())


def test_a_model_trained_without_slides_ignores_them(cohort, bags):
    checkpoint = Checkpoint.load(cohort.fit("blind", extra=["--without_slides=1"]))
    first, *others = caption_bags(checkpoint, bags)
    assert all(other["caption"] == first["caption"] for other in others)
    assert all(other["embedding"] == pytest.approx(first["embedding"], abs=1e-5) for other in others)


def test_what_cannot_train_is_refused_with_the_cause(cohort):
    with pytest.raises(ValueError, match="not a causal language model"):
        cohort.fit("bad", f"language_model={cohort.root / 'bert'}")
    with pytest.raises(ValueError, match="lora_rank tunes a pretrained model"):
        cohort.fit("bad", "language_model=scratch,lora_rank=2")
    wordy = cohort.build("wordy", [["p0", "polyp " * 50, "normal", "train"], *cohort.table[1:]])
    with pytest.raises(ValueError, match="caption of p0 has .* tokens, and the language model reads 40"):
        cohort.fit("bad", data=wordy)


def test_the_checkpoint_carries_its_own_code(trained, bags, checkpoint, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(trained, tmp_path / "captioner")
    name = "modeling_captioner.CaptionerModel"
    model = dynamic_module_utils.get_class_from_dynamic_module(name, folder).from_pretrained(folder)
    inputs = checkpoint.processor(bags)
    assert type(model) is not type(checkpoint.model)
    assert torch.equal(model.generate(**inputs), checkpoint.model.generate(**inputs))


def test_each_use_of_a_word_makes_the_next_costlier(checkpoint):
    config, decoder = checkpoint.model.config, checkpoint.model.decoder
    config.update({"no_repeat_words": 9, "repeat_penalty": 0, "typical_tokens": 0, "reuse_penalty": 0.5})
    full_stop, once = (checkpoint.processor.spell([text])[0][-1] for text in ("No dysplasia.", "Invasive"))
    assert 0 < decoder.reuse_cost[full_stop] < decoder.reuse_cost[once]
    decoder.opens_word[:10], decoder.reuse_cost[:10] = torch.arange(10) < 6, 2
    scores = StyleRules(config, decoder, 9)(torch.tensor([[0, 1, 2, 1, 7]]), torch.zeros(1, 10))
    assert scores[0, [1, 2, 3, 7]].tolist() == [-2, -1, 0, 0]


def test_the_language_model_has_its_full_weight_in_the_opening(checkpoint):
    model, ids = checkpoint.model, torch.tensor(checkpoint.processor.spell(["Hyperplastic polyp. No dysplasia."]))
    slides, logits = torch.ones(1, model.config.embedding_size), []
    for weight in (0, 1):
        model.config.update({"opening_tokens": 2, "language_weight": weight})
        logits.append(model(ids, slide_embeddings=slides).logits[0])
    assert logits[0][:2].equal(logits[1][:2]) and not logits[0][2].equal(logits[1][2])
