"""Strict choice accuracy, and the reading of free text as one of the options."""

from collections.abc import Sequence

from rapidfuzz import fuzz

from dataset_builder.answers import answer_key, match_option
from dataset_builder.negation import read_words
from training.metrics.statistic import Statistic, mean_of

# Out of 100. Unrelated words, and "positive" against "negative", stay below it.
LEAST_SIMILARITY = 60


def pick_option(text: str, choices: Sequence[str], *, letters: bool = True) -> str | None:
    """The option that `text` names or most resembles. None for an empty answer, a tie, or no resemblance."""
    if not text.strip():
        return None
    options = {answer_key(option): option for option in choices}
    if named := match_option(text, choices) if letters else options.get(answer_key(text)):
        return named
    said = _stated(text)
    # "Not lobular" resembles "lobular", and means the opposite.
    stated = {option: _stated(option) for option in options.values() if not _contradicts(text, option)}
    quoted = [option for option, words in stated.items() if words and f" {words} " in f" {said} "]
    if quoted:
        # An option may hold a shorter one. Naming that one elsewhere too is a tie.
        longest = max(quoted, key=len)
        rest = f" {said} ".replace(f" {stated[longest]} ", " | ")
        rivals = [option for option in quoted if f" {stated[option]} " in rest or stated[option] == stated[longest]]
        return longest if rivals == [longest] else None
    similarity = {option: fuzz.token_set_ratio(said, words) for option, words in stated.items()}
    best = [option for option, score in similarity.items() if score == max(LEAST_SIMILARITY, *similarity.values())]
    return best[0] if len(best) == 1 else None


def is_right(prediction: str, reference: str, choices: Sequence[str]) -> bool:
    picked = pick_option(prediction, choices)
    return picked is not None and answer_key(picked) == answer_key(match_option(reference, choices) or reference)


def choice_accuracy(
    predictions: Sequence[str], references: Sequence[str], choices: Sequence[Sequence[str]]
) -> Statistic:
    return mean_of("choice_accuracy", [is_right(*row) for row in zip(predictions, references, choices, strict=True)])


def _stated(text: str) -> str:
    return " ".join(word.text for word in read_words(text) if word.text[:1].isalnum())


def _contradicts(text: str, option: str) -> bool:
    """Whether the two share words, and one negates every such word that the other affirms."""
    said, offered = ({(word.text, word.negated) for word in read_words(side)} for side in (text, option))
    return not said & offered and any((word, not negated) in offered for word, negated in said)
