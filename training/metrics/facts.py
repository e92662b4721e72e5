"""Fact_ent: the F1 of the facts that an answer states, against those of the true answer."""

from collections.abc import Sequence
from functools import lru_cache

from dataset_builder.lexicon import Lexicon
from dataset_builder.negation import read_words
from training.metrics.statistic import Statistic, mean_of
from training.metrics.text import spaced_words


def fact_ent(predictions: Sequence[str], references: Sequence[str], lexicon: Lexicon) -> Statistic:
    return mean_of("fact_ent", fact_scores(predictions, references, lexicon))


def fact_scores(predictions: Sequence[str], references: Sequence[str], lexicon: Lexicon) -> list[float]:
    pairs = ((_facts(said, lexicon), _facts(true, lexicon)) for said, true in zip(predictions, references, strict=True))
    return [2 * len(said & true) / (len(said) + len(true)) if said else 0.0 for said, true in pairs]


@lru_cache(maxsize=2**16)
def _facts(text: str, lexicon: Lexicon) -> frozenset[tuple[str, bool]]:
    """Entities and numbers, each affirmed or negated. An answer with neither, such as "yes", is one fact itself."""
    mentions = lexicon.mentions(text)
    named = {at for mention in mentions for at in range(mention.start, mention.end)}
    facts = {(mention.entity, mention.negated) for mention in mentions}
    facts |= {(w.text, w.negated) for at, w in enumerate(read_words(text)) if at not in named and w.text[:1].isdigit()}
    if not facts and spaced_words(text):
        facts = {(spaced_words(text), False)}
    return frozenset(facts)
