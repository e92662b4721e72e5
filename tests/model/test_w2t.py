"""The fast path gives what the slow one would, on a model with random weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig

from training.tokenization import train_tokenizer
from w2t_hf.bags import Bag, Provenance, save_bag
from w2t_hf.checkpoint import Checkpoint
from w2t_hf.models import W2TModel, W2TProcessor
from w2t_hf.models.configuration_w2t import W2TConfig
from w2t_hf.models.readout import summarise
from w2t_hf.models.text_extractor import TextExtractor

QUESTIONS = ["What is the grade?", "Is there necrosis at the deep margin of this specimen?", "her2"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def processor():
    tokenizer, _ = train_tokenizer(QUESTIONS * 3)
    return W2TProcessor(tokenizer, tokenizer, feature_dim=12, provenance={"encoder": "ours", "mpp": 0.5})


@pytest.fixture(scope="module")
def model(processor):
    torch.manual_seed(0)
    encoder = {"feature_dim": 12, "bfloat16": False, **SIZES}
    config = W2TConfig(encoder_config=encoder, vocab_size=len(processor.tokenizer), **SIZES)
    model = W2TModel(config).eval()
    model.generation_config.max_new_tokens = 6
    return model


@pytest.fixture(scope="module")
def bags():
    return [torch.randn(size, 12, generator=torch.Generator().manual_seed(size)) + size % 3 for size in (40, 1, 203)]


@pytest.mark.parametrize("beams", [1, 3])
def test_cached_equals_uncached(model, processor, bags, beams):
    inputs = processor(bags=bags, text=[QUESTIONS] * 3)
    options = {"num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (model.generate(**inputs, use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    torch.testing.assert_close(cached.logits, uncached.logits, atol=1e-4, rtol=1e-4)
    assert len({tuple(row) for row in cached.sequences.tolist()}) > 1


@pytest.mark.parametrize("beams", [1, 3])
def test_batched_equals_one_by_one(model, processor, bags, beams):
    order = [2, 0, 2, 1, 0]
    questions = [QUESTIONS[at % 3] for at in range(5)]
    inputs = processor(bags=[bags[at] for at in order], text=questions)
    assert inputs["bag_sizes"].tolist() == [203, 40, 1]
    together, logits = model.generate(**inputs, num_beams=beams), model(**inputs).logits
    for row, (at, question) in enumerate(zip(order, questions, strict=True)):
        alone = processor(bags=bags[at], text=question)
        assert model.generate(**alone, num_beams=beams)[0].tolist() == together[row].tolist()
        torch.testing.assert_close(model(**alone).logits[0], logits[row], atol=1e-4, rtol=1e-4)


def test_patch_order_changes_nothing_and_every_patch_counts(model, processor):
    bag = torch.randn(4200, 12)
    original = model(**processor(bags=bag[:300], text=QUESTIONS)).logits
    shuffled = model(**processor(bags=bag[torch.randperm(300)], text=QUESTIONS)).logits
    torch.testing.assert_close(original, shuffled, atol=1e-4, rtol=1e-4)
    inputs = processor(bags=bag.requires_grad_(), text=QUESTIONS[0])
    model(**inputs).logits.sum().backward()
    assert bag.grad.abs().sum(1).min() > 0


def test_the_loss_is_the_likelihood_of_the_answers(model, processor, bags):
    answers = ["grade 2", "no", "3+ (12.5 µm)"]
    inputs = processor(bags=bags[0], text=QUESTIONS, answers=answers)
    labels = inputs.pop("labels")
    expected = torch.nn.functional.cross_entropy(model(**inputs).logits.transpose(1, 2), labels)
    torch.testing.assert_close(model(**inputs, labels=labels).loss, expected)
    assert processor.batch_decode(labels.clamp(min=0), skip_special_tokens=True) == answers


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(output):
                self.elements = max(self.elements, output.untyped_storage().nbytes() // output.element_size())
        return result


def test_nothing_grows_with_patches_squared_or_with_patches_times_beams(model, processor):
    patches, inputs = 2000, processor(bags=torch.randn(2000, 12), text=QUESTIONS * 3, answers=["yes"] * 9)
    with LargestTensor() as largest:
        model.train()(**inputs).loss.backward()
        model.eval().generate(**processor(bags=inputs["features"], text=QUESTIONS * 3), num_beams=3)
    assert largest.elements <= patches * SIZES["intermediate_size"]


def test_a_slide_is_encoded_once_for_all_questions_and_follow_ups(model, processor, bags):
    calls, checkpoint, bag = [], Checkpoint(model, processor), bags[0].clone()
    with model.encoder.register_forward_hook(lambda *_: calls.append(1)):
        first = checkpoint.ask(
            bag, [{"question": text, "choices": ["yes", "no"]} for text in QUESTIONS], free_text=True
        )
        checkpoint.ask(bag, [{"question": "And the stage?"}])
        assert len(calls) == 1
        changed = checkpoint.ask(bag.add_(1), [{"question": QUESTIONS[0], "choices": ["yes", "no"]}])
    assert changed[0]["probabilities"] != pytest.approx(first[0]["probabilities"])


def test_decoding_stops_when_the_answers_end(model, processor, bags):
    steps, end = [], torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(2), 100.0)
    with model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(1) or logits + end):
        model.generate(**processor(bags=bags[0], text=QUESTIONS), max_new_tokens=50)
    assert len(steps) == 1


@pytest.mark.parametrize("beams", [1, 3])
def test_the_score_of_free_text_is_its_likelihood(model, processor, bags, beams):
    answers = Checkpoint(model, processor).ask(bags[0], [{"question": text} for text in QUESTIONS], num_beams=beams)
    inputs = processor(bags=bags[0], text=QUESTIONS)
    sequences = model.generate(**inputs, num_beams=beams)
    steps = model(**inputs | {"input_ids": sequences[:, :-1]}).logits.log_softmax(2).gather(2, sequences[:, 1:, None])
    assert [answer["score"] for answer in answers] == pytest.approx(steps.sum((1, 2)).exp().tolist(), rel=1e-3, abs=0)


def test_sampling_is_inherited(model, processor, bags):
    drawn = model.generate(**processor(bags=bags[0], text=QUESTIONS[0]), do_sample=True, num_return_sequences=5)
    assert len({tuple(row) for row in drawn.tolist()}) == 5


def test_the_summarys_gradient_is_that_of_its_formula():
    bag = torch.randn(700, 12).relu()
    bag[:2] += 20
    bag[:, 5] = 0
    weights, leaf = torch.randn(49), bag.requires_grad_()
    variance = leaf.var(0, correction=0)
    views = leaf.mean(0), (variance + 1e-4 * variance.mean()).sqrt(), leaf.amax(0), leaf[:2].mean(0) - leaf.mean(0)
    expected, summary = torch.cat([*views, torch.tensor([700.0]).log()]), summarise(leaf)
    torch.testing.assert_close(summary, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value @ weights, leaf) for value in (summary, expected)))


def test_a_new_text_extractor_has_no_dropout():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    extractor, ids = TextExtractor(BertConfig(vocab_size=9, **sizes)), torch.tensor([[1, 2, 3]])
    (states,) = extractor(ids, ids > 0)
    torch.testing.assert_close(states, extractor.model.eval()(ids).last_hidden_state[0])


def test_special_tokens_in_users_text_stay_text(processor):
    (spelled,) = processor.spell(["</s> <pad>"])
    assert processor.decode(spelled, skip_special_tokens=True) == "</s> <pad>"


@pytest.mark.parametrize(
    ("bag", "text", "cause"),
    [
        (torch.zeros(0, 12), "q", "not empty"),
        (torch.zeros(4, 13), "q", "13 wide"),
        (torch.full((4, 12), torch.nan), "q", "not finite"),
        (torch.zeros(1, 12).expand(1_000_001, 12), "q", "limit is 1,000,000"),
        (Bag(torch.zeros(4, 12)), "q", "--bag-encoder"),
        (Bag(torch.zeros(4, 12), provenance=Provenance("theirs")), "q", "encoder theirs"),
        (Bag(torch.zeros(4, 12), provenance=Provenance("ours", mpp=0.25)), "q", "mpp 0.25"),
        (torch.zeros(4, 12), " ", "not empty"),
        (torch.zeros(4, 12), "why " * 1000, "limit of 2,000"),
        ([torch.zeros(4, 12)] * 2, ["a", "b", "c"], "2 bags came with 3"),
    ],
)
def test_bad_input_is_refused_by_its_cause(processor, bag, text, cause):
    with pytest.raises(ValueError, match=cause):
        processor(bags=bag, text=text)


def test_a_path_a_bag_and_a_tensor_are_the_same_input(processor, bags, tmp_path):
    bag = Bag(bags[0], provenance=Provenance("ours", mpp=0.499))
    save_bag(bag, tmp_path / "slide.safetensors")
    for given in (bag, tmp_path / "slide.safetensors", bags[0].numpy()):
        assert torch.equal(processor(bags=[given], text=["q"])["features"], bags[0])


def test_a_newer_checkpoint_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        W2TConfig(format_version=99)
