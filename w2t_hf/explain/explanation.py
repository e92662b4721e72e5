"""One question of one slide: its answer, and the maps that show where the answer came from."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from w2t_hf.bags import Bag
from w2t_hf.explain.heatmap import Heatmap
from w2t_hf.explain.words import Word, bare, find_keyword, find_phrase

if TYPE_CHECKING:
    from w2t_hf.checkpoint import Checkpoint
    from w2t_hf.explain.attention import CoAttention


class Explanation:
    """`answer` is what `checkpoint.ask` gives; pass it if you have it already. Maps are made when asked for."""

    def __init__(
        self,
        checkpoint: "Checkpoint",
        bag: Bag,
        question: str,
        *,
        choices: Sequence[str] | None = None,
        answer: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(bag, Bag):
            raise TypeError("A heatmap needs a Bag. Make one with checkpoint.open_bag(path) or load_bag(path).")
        self.checkpoint, self.bag = checkpoint, bag
        self.question: dict[str, Any] = {"question": question, "choices": choices}
        self.answer = answer or checkpoint.ask(bag, [self.question])[0]

    def heatmap(self, option: str | None = None) -> Heatmap:
        """The evidence for and against the answer, or another `option` among the answer's `probabilities`."""
        from w2t_hf.explain.attribution import attribute
        from w2t_hf.explain.targets import answer_score

        options = self.answer.get("probabilities", {})
        if option is not None and option not in options:
            raise ValueError(f"{option!r} is not an option of this question. It has: {', '.join(options) or 'none'}.")
        model, processor, text = self.checkpoint.model, self.checkpoint.processor, option or self.answer["answer"]
        scores = attribute(
            self.checkpoint, self.bag, lambda slides: answer_score(model, processor, slides, self.question, text)
        )
        if "survival" in self.answer:
            return Heatmap(self.bag, scores.numpy(), "Evidence for a higher risk", "log hazard ratio")
        unit = "log-odds" if text in options else "log-likelihood"
        subject = f"“{text}”" if self.question["question"] else "the draft report"
        return Heatmap(self.bag, scores.numpy(), f"Evidence for {subject}", unit)

    def attention(self, keyword: str | Word | None = None) -> Heatmap:
        """The co-attention of a word or phrase of the question or the answer; by default, of the question's keyword."""
        if not self.words:
            raise ValueError(
                f"This {self.checkpoint.preset} model has no co-attention of words. Use the default map, of evidence."
            )
        if keyword is None:
            keyword = find_keyword([word for word in self.words if word.part == "question"] or self.words)
        words = [keyword] if isinstance(keyword, Word) else find_phrase(self.words, keyword)
        title = f"Attention of “{bare(' '.join(word.text for word in words))}”"
        return Heatmap(self.bag, self._co_attention.weights(words).numpy(), title, "share of attention", signed=False)

    @property
    def words(self) -> list[Word]:
        """The words that have a co-attention map: the question's, then the answer's."""
        return self._co_attention.words

    @cached_property
    def _co_attention(self) -> "CoAttention":
        from w2t_hf.explain.attention import co_attention

        model, processor = self.checkpoint.model, self.checkpoint.processor
        return co_attention(model, processor, self.checkpoint.encode([self.bag]), self.question, self.answer["answer"])
