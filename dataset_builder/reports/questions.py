"""Has a language model write closed questions from reports, and screens them."""

from collections.abc import Sequence

from dataset_builder.filters import MALFORMED, Reject, balance_positions, screen
from dataset_builder.lexicon import Lexicon
from dataset_builder.llm import LanguageModel, Prompt, PromptRefusedError
from dataset_builder.pairs import Pair
from dataset_builder.reports.replies import LINE_STARTS, Draft, format_reply, parse_reply
from dataset_builder.reports.sources import PROMPTS, Source, conversation, texts_for

_OPTIONS = 4
_ATTEMPTS = 2
_TOKENS_PER_LINE = 32
# A small model that always takes the likeliest word asks one question six times.
_TEMPERATURE = 0.5


def write_questions(
    reports: Sequence[Source], model: LanguageModel, *, count: int = 6, lexicon: Lexicon | None = None, seed: int = 0
) -> tuple[list[Pair], list[Reject]]:
    """The pairs that pass the filters, with balanced positions, and everything else with its reason."""
    written = model.map(lambda report: _ask(report, model, count), reports, unit="report")
    texts = texts_for((report.id for report in reports), reports)
    kept, rejects = screen((pair for pairs, _ in written for pair in pairs), reports=texts, lexicon=lexicon)
    return balance_positions(kept, seed=seed), [reject for _, faults in written for reject in faults] + rejects


def _ask(report: Source, model: LanguageModel, count: int) -> tuple[list[Pair], list[Reject]]:
    def to_pair(draft: Draft) -> Pair:
        return Pair(report.id, draft.question, draft.answer, draft.options, origin=model.origin, source=report.place)

    settings = PROMPTS["questions"]
    example = (settings["example_report"], format_reply(settings["example_questions"][:count]))
    rejects: list[Reject] = []
    for attempt in range(_ATTEMPTS):
        try:
            messages = conversation(settings["instruction"].format(count=count), [example], report.text)
            reply = model.reply(Prompt(messages, LINE_STARTS * count, _TOKENS_PER_LINE, _TEMPERATURE, attempt))
        except PromptRefusedError as error:
            return [], [*rejects, Reject(to_pair(Draft("")), "report not used", str(error))]
        drafts = [to_pair(draft) for draft in parse_reply(reply)]
        whole = [pair for pair in drafts if len(pair.choices) == _OPTIONS]
        rejects += [Reject(pair, MALFORMED, f"{len(pair.choices)} options") for pair in drafts if pair not in whole]
        if whole:
            return whole, rejects
        model.count("malformed replies")
        if not drafts:
            rejects.append(Reject(to_pair(Draft("")), MALFORMED, f"no question in the reply: {reply[:300]}"))
    return [], rejects
