"""The co-attention of a question's and an answer's words over the patches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from w2t_hf.explain.targets import Question
from w2t_hf.explain.words import Part, Word, split_words
from w2t_hf.models.answering_w2t import read_questions
from w2t_hf.models.modeling_w2t import W2TModel
from w2t_hf.models.processing_w2t import plain_question

# For each decoder layer that ran: the queries (heads, tokens, width) and the keys (heads, patches, width).
Layers = list[tuple[Tensor, Tensor]]


@dataclass
class CoAttention:
    """Queries and keys alone are kept, so a long answer on a large slide costs nothing until a word is chosen."""

    words: list[Word] = field(default_factory=list)
    layers: dict[Part, Layers] = field(default_factory=dict)

    def weights(self, words: Sequence[Word]) -> Tensor:
        """Each patch's share of the attention, averaged over the words' tokens, the heads and the layers."""
        tokens = sorted({token for word in words for token in word.tokens})
        shares = [
            (queries[:, tokens] @ keys.mT * keys.shape[-1] ** -0.5).float().softmax(-1).mean((0, 1))
            for queries, keys in self.layers[words[0].part]
        ]
        return torch.stack(shares).mean(0).cpu()


@torch.no_grad()
def co_attention(model: Any, processor: Any, slides: Any, question: Question, answer: str) -> CoAttention:
    """It has no words for a model that pools the patches before any word is read."""
    if not isinstance(model, W2TModel) or model.config.without_slides:
        return CoAttention()
    with _recording(model.layers) as asking:
        context, (task,) = read_questions(model, processor, slides, [[question]])
    # The last layer never runs for the question, so with one layer a question has no co-attention.
    text = plain_question(question["question"])
    words = split_words(text, "question", _tokenise(processor.question_tokenizer, text)[1]) if asking else []

    ids: list[int] = []
    if task and task["name"] in model.config.answer_tokens and not question.get("choices"):
        answer_words = [Word(answer, "answer", (0,))]  # A task's answer is one token, however long.
    else:
        ids, offsets = _tokenise(processor.tokenizer, answer, add_special_tokens=False)
        answer_words = split_words(answer, "answer", offsets)
    # A token's map is that of the step which wrote it, whose input is the token before.
    inputs = torch.tensor([[model.config.bos_token_id, *ids]], device=model.device)
    with _recording(model.layers) as answering:
        model.decode(context, inputs.new_zeros(1), inputs, torch.ones_like(inputs, dtype=torch.bool))
    return CoAttention(words + answer_words, {"question": asking, "answer": answering})


def _tokenise(tokenizer: Any, text: str, **options: Any) -> tuple[list[int], list[tuple[int, int]]]:
    encoded = tokenizer(text, split_special_tokens=True, return_offsets_mapping=True, **options)
    return encoded["input_ids"], encoded["offset_mapping"]


@contextmanager
def _recording(layers: Iterable[Any]) -> Iterator[Layers]:
    recorded: Layers = []

    def record(attention: Any, arguments: tuple) -> None:
        normed, _, ((keys, _),) = arguments
        recorded.append((attention.split_heads(attention.q_proj(normed)), keys[0]))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.co_attention.register_forward_pre_hook(record))
        yield recorded
