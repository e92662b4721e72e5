"""Trains the answer tokenizer. It works on bytes, so it can spell any number or unseen word."""

import json
from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


def train_tokenizer(
    texts: Iterable[str], *, whole_answers: Sequence[str] = (), vocab_size: int = 2048
) -> tuple[PreTrainedTokenizerFast, dict[str, int]]:
    """Also returns a token for each of `whole_answers`. No merge leads to those, so they never split other text."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Digits stay apart, so that no number in the training data, which might point to a patient, becomes a token.
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}]+|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=3,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)

    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    tokens = {
        text: vocabulary.setdefault(to_bytes.pre_tokenize_str(text)[0][0], len(vocabulary)) for text in whole_answers
    }
    finished = Tokenizer.from_str(json.dumps(description))
    return PreTrainedTokenizerFast(tokenizer_object=finished, model_max_length=512, **SPECIAL_TOKENS), tokens
