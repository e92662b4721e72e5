"""Has a language model cut captions down to what the tissue shows, and refuses rewrites that change the findings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dataset_builder.lexicon import Lexicon
from dataset_builder.llm import LanguageModel, Prompt, PromptRefusedError
from dataset_builder.reports.sources import PROMPTS, Source, conversation
from dataset_builder.support import Evidence, read_claims
from w2t_hf.tables import read_table

# A new word of this length is taken for a finding, even if the lexicon lacks it.
_LONG_WORD = 7
_DOUBT = re.compile(r"suspicious|suggestive|possibl|probabl|cannot be (excluded|ruled out)", re.IGNORECASE)


class Cleaned(NamedTuple):
    """A row of the output. `caption` is the rewrite if that passed, and otherwise the text that it was made from."""

    id: str
    caption: str
    label: str | None
    original: str
    translation: str | None = None
    origin: str | None = None
    reason: str | None = None
    detail: str | None = None
    rejected_rewrite: str | None = None


def read_examples(path: str | Path) -> list[tuple[str, str]]:
    table = read_table(path, required=("original", "cleaned"))
    examples = list(zip(table["original"], table["cleaned"], strict=True))
    if not examples or not all(map(all, examples)):
        raise ValueError(f"{path} needs an original and a cleaned caption in every row.")
    return examples


def clean_captions(
    captions: Sequence[Source],
    model: LanguageModel,
    *,
    translate: bool = False,
    examples: Sequence[Sequence[str]] = (),
    lexicon: Lexicon | None = None,
) -> list[Cleaned]:
    entities = lexicon or Lexicon.load()

    def rewrite(step: str, shots: Sequence[Sequence[str]], text: str) -> str:
        messages = conversation(PROMPTS[step]["instruction"], shots, text)
        return " ".join(model.reply(Prompt(messages, [""], 24 + len(text) // 3)).split())

    def clean(source: Source) -> Cleaned:
        row = Cleaned(source.id, source.text, source.label, source.text)
        try:
            if translate:
                english = rewrite("translation", [], source.text)
                if not english or _numbers(english) != _numbers(source.text):
                    detail = "its numbers differ" if english else "the reply is empty or cut short"
                    return row._replace(reason="translation failed", detail=detail, rejected_rewrite=english)
                row = row._replace(caption=english, translation=english, origin=model.origin)
            cleaned = rewrite("cleaning", examples or PROMPTS["cleaning"]["examples"], row.caption)
        except PromptRefusedError as error:
            return row._replace(reason="caption not used", detail=str(error))
        if fault := rewrite_fault(row.caption, cleaned, entities):
            return row._replace(reason=fault[0], detail=fault[1], rejected_rewrite=cleaned)
        return row._replace(caption=cleaned, origin=model.origin)

    return model.map(clean, captions, unit="caption")


def rewrite_fault(original: str, rewrite: str, lexicon: Lexicon) -> tuple[str, str] | None:
    """The reason to reject `rewrite`, and the words at fault. Leaving some findings out is no fault."""
    evidence, claims = Evidence(original, lexicon), read_claims(rewrite, lexicon)
    if not claims:
        return "malformed", "the reply is empty or cut short"
    for claim in claims:
        is_finding = claim.is_entity or claim.is_number or len(claim.name) >= _LONG_WORD
        if is_finding and not evidence.states(claim, claim.negated):
            return "flips a negation" if evidence.mentions(claim) else "adds a finding", claim.name
    if evidence.findings and not any(claim.is_entity for claim in claims):
        return "drops every finding", ""
    if certain := (_sure_findings(rewrite, lexicon) & evidence.findings) - _sure_findings(original, lexicon):
        return "drops a doubt", min(certain)[0]
    return None


def _sure_findings(text: str, lexicon: Lexicon) -> set[tuple[str, bool]]:
    """All findings but those in the same clause as a word of doubt."""
    doubted = [clause for clause in re.split(r"[.,;:]\s", text) if _DOUBT.search(clause)]
    sure = ". ".join(clause for clause in re.split(r"[.,;:]\s", text) if clause not in doubted)
    names = {name for clause in doubted for name, _ in lexicon.findings(clause)}
    names -= {name for name, _ in lexicon.findings(sure)}
    return {finding for finding in lexicon.findings(text) if finding[0] not in names}


def _numbers(text: str) -> set[str]:
    return set(re.findall(r"\d+", text))
